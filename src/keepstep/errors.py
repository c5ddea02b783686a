"""The errors and the warning that keepstep raises. Plain I/O errors stay `OSError`."""

import contextlib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType

_PACKAGE = os.path.dirname(__file__) + os.sep
# `torch.compiler.disable` puts a frame of this file between two of keepstep's.
_COMPILER = os.path.join("torch", "_dynamo", "eval_frame.py")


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

    Examples:
        >>> try:
        ...     keepstep.load("runs/none")
        ... except keepstep.KeepstepError as error:
        ...     print(type(error).__name__)
        NotFoundError
    """

    def __init__(self, message: str, *, file: str | None = None) -> None:
        super().__init__(_printable_lines(message))
        self.file = file


class NotFoundError(KeepstepError, FileNotFoundError):
    """There is no checkpoint at a path, or no such key in a checkpoint.

    Examples:
        >>> try:
        ...     keepstep.load("runs/none")
        ... except keepstep.NotFoundError as error:
        ...     print(error)
        There is no checkpoint at .../runs/none...
    """


class CorruptError(KeepstepError, ValueError):
    """A checkpoint is damaged. Nothing was loaded from it.

    Examples:
        >>> import pathlib
        >>> path = pathlib.Path(keepstep.save("runs/final", {"bias": np.ones(2)}))
        >>> data = next(path.glob("*.safetensors"))
        >>> size = data.write_bytes(data.read_bytes()[:-1] + b"!")
        >>> try:
        ...     keepstep.load(path)
        ... except keepstep.CorruptError as error:
        ...     print(error.file == str(data))
        True
    """


class MismatchError(KeepstepError, ValueError):
    """A checkpoint does not fit the live objects. None of them has changed.

    Attributes:
        problems: Every problem as a live path and a text, however many the message shows.

    Examples:
        >>> path = keepstep.save("runs/final", {"bias": np.ones(2)})
        >>> try:
        ...     keepstep.Checkpoint(bias=np.ones(3)).restore(path)
        ... except keepstep.MismatchError as error:
        ...     print([path for path, _ in error.problems])
        ['bias']
    """

    problems: Sequence[tuple[str, str]] = ()


class UnsupportedError(KeepstepError, TypeError):
    """An object, a location or a format version is beyond what keepstep handles.

    Examples:
        >>> try:
        ...     keepstep.save("runs/final", {"lock": object()})
        ... except keepstep.UnsupportedError as error:
        ...     print(error)
        Cannot track 'lock': ...
    """


class PartialRestoreError(KeepstepError, RuntimeError):
    """A restore failed after it had begun to change objects. The message names them.

    Examples:
        >>> class Broken:
        ...     count = 1
        ...     def state_dict(self):
        ...         return {"count": self.count}
        ...     def load_state_dict(self, state):
        ...         self.count += 1
        ...         raise RuntimeError("It takes no state, not even its old one")
        >>> ckpt = keepstep.Checkpoint(broken=Broken())
        >>> try:
        ...     ckpt.restore(ckpt.write("runs/final"))
        ... except keepstep.PartialRestoreError as error:
        ...     print(error)
        Restoring 'broken' failed ... Build those objects again.
    """


class KeepstepWarning(UserWarning):
    """A resume may not be exact, or something was skipped, dropped or worked around.

    An exact run draws none. Each names the path and the remedy.

    Examples:
        >>> import warnings
        >>> path = keepstep.save("runs/final", {"step": 1})
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     status = keepstep.Checkpoint(step=0).restore(path, keep_live="stpe")
        >>> print(caught[0].category.__name__, caught[0].message)
        KeepstepWarning Nothing matches keep_live's stpe, ...
    """


def warn(message: str) -> None:
    """Issue a `KeepstepWarning` that points at the nearest caller outside the package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_inside(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(_printable_lines(message), KeepstepWarning, stacklevel=level)
    except KeepstepWarning as error:
        raise_warning(error)


# By process and thread, the warnings that a filter has made errors and that are yet to be raised.
_postponed: dict[tuple[int, int], list[KeepstepWarning]] = {}


def raise_warning(error: KeepstepWarning) -> None:
    """Raise a warning that a filter has made an error, now or when `warnings_raised_last` ends."""
    postponed = _postponed.get((os.getpid(), threading.get_ident()))
    if postponed is None:
        raise error
    postponed.append(error)


@contextlib.contextmanager
def warnings_raised_last() -> Iterator[None]:
    """A block that runs to its end even if a filter makes keepstep's warnings errors.

    Without it, a save could be committed and not counted, or a restore applied and not recorded.
    The first such warning is raised after the outermost block. Any others are shown.
    """
    thread = os.getpid(), threading.get_ident()
    if thread in _postponed:
        yield
        return
    postponed: list[KeepstepWarning] = []
    try:
        _postponed[thread] = postponed
        yield
        if postponed:
            raise postponed.pop(0)
    finally:
        _postponed.pop(thread, None)
        for error in postponed:
            warnings.showwarning(error, KeepstepWarning, __file__, 0)


def _is_inside(file: str) -> bool:
    return file.startswith(_PACKAGE) or file.endswith(_COMPILER) or file == contextlib.__file__


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}). Install "
            f"keepstep with its {extra!r} extra."
        ) from error


def listed(names: list[str], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    shown = ", ".join(printable(name) or "(the root)" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
