"""The errors and the warning that keepstep raises. Plain I/O errors stay `OSError`."""

import os
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


def printable(text: str) -> str:
    """Escape what a terminal would act on, so that keys and paths stay text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


class KeepstepError(Exception):
    """The base of keepstep's own errors.

    Attributes:
        file: The path of the file that is damaged or cannot be read, if it is about one.
    """

    def __init__(self, message: str, *, file: str | None = None) -> None:
        super().__init__(_printable_lines(message))
        self.file = file


class NotFoundError(KeepstepError, FileNotFoundError):
    """There is no checkpoint at a path, or no such key in a checkpoint."""


class CorruptError(KeepstepError, ValueError):
    """A checkpoint is damaged. Nothing was loaded from it."""


class MismatchError(KeepstepError, ValueError):
    """A checkpoint does not fit the live objects. None of them has changed.

    Attributes:
        problems: Every problem as a live path and a text, however many the message shows.
    """

    problems: Sequence[tuple[str, str]] = ()


class UnsupportedError(KeepstepError, TypeError):
    """An object, a location or a format version is beyond what keepstep handles."""


class PartialRestoreError(KeepstepError, RuntimeError):
    """A restore failed after it had begun to change objects. The message names them."""


class KeepstepWarning(UserWarning):
    """Something was skipped, dropped or worked around."""


def warn(message: str) -> None:
    """Issue a `KeepstepWarning` that points at the nearest caller outside the package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), KeepstepWarning, stacklevel=level)


def listed(names: list[str], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    shown = ", ".join(printable(name) or "(the root)" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
