"""Making a process fail that is already on its way out."""

import ctypes
import os
import sys
import traceback

from keepstep.errors import printable

FAILED = 1


def print_failure(headline: str, error: BaseException) -> None:
    """Print an error with its traceback on standard error."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    print(f"keepstep: {headline}", *map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def fail_at_the_end() -> None:
    """From an exit handler, make the exit status `FAILED`. Python has no call for that."""
    if sys.platform == "win32":
        sys.stdout.flush()
        os._exit(FAILED)
    # The C library's exit handlers run after Python's, and after it has flushed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(FAILED), None)
