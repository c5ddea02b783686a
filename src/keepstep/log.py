"""The `keepstep` logger, which has one INFO line for each save, restore, fallback and deletion."""

import logging
import sys
from types import FrameType

from keepstep.errors import printable

_logger = logging.getLogger("keepstep")


def info(message: str) -> None:
    """Log one line. Whatever a terminal would act on is escaped, since paths are users' text."""
    _logger.info("%s", printable(message), stacklevel=2)


def size(count: int) -> str:
    """A number of bytes, for a person to read."""
    amount, units = float(count), ["KiB", "MiB", "GiB", "TiB"]
    unit = "B"
    while amount >= 1024 and units:
        amount, unit = amount / 1024, units.pop(0)
    return f"{count} B" if unit == "B" else f"{amount:.1f} {unit}"


def is_interrupted() -> bool:
    """Whether this thread is in the middle of a call to `logging`, and so may hold its locks.

    That happens when a signal handler runs. It must then not wait for a thread that logs.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(logging):
        frame = frame.f_back
    return frame is not None
