"""Fork and exit handlers, and setting a failure status for a process that is already exiting.

Every module that keeps process-wide state registers its handlers here.
"""

import _thread
import atexit
import contextlib
import ctypes
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from keepstep.runtime.errors import printable

FAILED = 1

# These run at exit after all of keepstep's other handlers, which may wait for saves.
last_exit_handlers: list[Callable[[], object]] = []


def at_fork(**handlers: Callable[[], object]) -> None:
    """Call `os.register_at_fork` with these keywords, on platforms that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def at_exit(handler: Callable[[], object]) -> None:
    """Call `handler` at interpreter exit. Handlers run in reverse order of registration."""
    atexit.register(handler)


def print_failure(headline: str, error: BaseException) -> None:
    """Print an error with its traceback on standard error."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    print(f"keepstep: {headline}", *map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def fail_now(message: str) -> NoReturn:
    """Print a message and end the process with status `FAILED`, from any thread.

    As when a signal ends a process, no `finally` block and no exit handler runs.
    """
    done = _thread.allocate_lock()
    done.acquire()

    def report() -> None:
        with contextlib.suppress(Exception):
            print(f"keepstep: {message}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        done.release()

    try:
        _thread.start_new_thread(report, ())  # Printing blocks if nobody reads the pipe.
        done.acquire(timeout=1)
    finally:
        os._exit(FAILED)


def fail_at_the_end() -> None:
    """Make the process exit with status `FAILED`. Call this from an exit handler.

    Python ignores a `SystemExit` that is raised there, and has no other way to set the status.
    """
    if sys.platform == "win32":
        sys.stdout.flush()
        os._exit(FAILED)
    # The C library's exit handlers run after Python's, and after it has flushed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(FAILED), None)


def _run_last_exit_handlers() -> None:
    for handler in list(last_exit_handlers):
        handler()


at_exit(_run_last_exit_handlers)
