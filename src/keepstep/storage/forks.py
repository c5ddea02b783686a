"""Telling a forked child that it cannot reach a bucket.

obstore has one set of threads for a process. A child that is forked after those have started has
none of them, and its first request would wait for ever.
"""

import contextlib
import errno
import os
import sys
from pathlib import Path

from keepstep.runtime.process import at_fork

_started_in: int | None = None


def note_threads() -> None:
    """Note that obstore's threads are running, or are about to."""
    global _started_in
    _started_in = _started_in or os.getpid()


def check(path: str) -> None:
    """Raise if those threads were left behind in a parent."""
    if _started_in not in (None, os.getpid()):
        raise OSError(
            errno.ENOTSUP,
            "This process was forked from one that had used a bucket, and obstore does not work "
            "after that. Start it with multiprocessing.get_context('spawn') or 'forkserver', or "
            "have the parent read and write",
            path,
        )


def _before_fork() -> None:
    # The program may have used obstore by itself.
    if _started_in is None and "obstore" in sys.modules:
        for name in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                if name.read_bytes().startswith(b"tokio"):
                    note_threads()


at_fork(before=_before_fork)
