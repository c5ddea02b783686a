"""Raises an error when a forked child process tries to use a bucket.

obstore starts one thread pool per process. A child that is forked afterwards does not inherit those
threads, so its first request would hang forever.
"""

import contextlib
import errno
import os
import sys
from pathlib import Path

from keepstep.runtime.process import at_fork

_started_in: int | None = None


def record_threads() -> None:
    """Record that obstore's threads are running in this process, or are about to start."""
    global _started_in
    _started_in = _started_in or os.getpid()


def check(path: str) -> None:
    """Raise `OSError` if obstore's threads were started in a parent process."""
    if _started_in not in (None, os.getpid()):
        raise OSError(
            errno.ENOTSUP,
            "This process was forked from one that had used a bucket, and obstore does not work "
            "after that. Start it with multiprocessing.get_context('spawn') or 'forkserver', or "
            "have the parent read and write",
            path,
        )


def _before_fork() -> None:
    # The user's program may have used obstore directly.
    if _started_in is None and "obstore" in sys.modules:
        for name in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                if name.read_bytes().startswith(b"tokio"):
                    record_threads()


at_fork(before=_before_fork)
