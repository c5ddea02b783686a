"""The `keepstep` logger, which has one INFO line for each save, restore, fallback and deletion."""

import logging
import sys
from types import FrameType

from keepstep.runtime.errors import printable

_logger = logging.getLogger("keepstep")


def info(message: str) -> None:
    """Log one line at INFO level. Control characters are escaped, since paths can contain any."""
    _logger.info("%s", printable(message), stacklevel=2)


def byte_count(count: float) -> str:
    """Format a number of bytes for display, such as `1.5 GiB`."""
    unit, larger = "B", ["KiB", "MiB", "GiB", "TiB"]
    while count >= 1024 and larger:
        count, unit = count / 1024, larger.pop(0)
    return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"


def is_interrupted() -> bool:
    """Whether this thread is in the middle of a call to `logging`, and so may hold its locks.

    That happens when a signal handler interrupts such a call. The handler would deadlock if it then
    waited for another thread that logs.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(logging):
        frame = frame.f_back
    return frame is not None


def notice(message: str) -> None:
    """Log one line at WARNING level, so that users see it by default. It is not a failure."""
    _logger.warning("%s", printable(message), stacklevel=2)
