"""The errors that keepstep raises. Plain I/O errors stay `OSError`."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType


def printable(text: str) -> str:
    """Escape control characters, so that a key or a path cannot send commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(message: str) -> str:
    """Like `printable`, but keep line breaks."""
    return "\n".join(map(printable, message.split("\n")))


class KeepstepError(Exception):
    """The base class of keepstep's own errors.

    Attributes:
        file: The path of the damaged or unreadable file, if the error is about a file.

    Examples:
        >>> try:
        ...     keepstep.load("runs/none")
        ... except keepstep.KeepstepError as error:
        ...     print(type(error).__name__)
        NotFoundError
    """

    def __init__(self, message: str, *, file: str | None = None) -> None:
        super().__init__(printable_lines(message))
        self.file = file


class NotFoundError(KeepstepError, FileNotFoundError):
    """There is no checkpoint at a path, or no such key in a checkpoint.

    In a program that has imported TensorFlow, it is also a `tf.errors.NotFoundError`.

    Examples:
        >>> try:
        ...     keepstep.load("runs/none")
        ... except keepstep.NotFoundError as error:
        ...     print(error)
        There is no checkpoint at .../runs/none...
    """

    # These are the attributes of TensorFlow's error.
    op = node_def = None
    error_code = 5

    def __init__(self, message: str, *, file: str | None = None) -> None:
        super().__init__(message, file=file)
        theirs = getattr(
            getattr(sys.modules.get("tensorflow"), "errors", None), "NotFoundError", None
        )
        if theirs is not None and not isinstance(self, theirs):
            NotFoundError.__bases__ += (theirs,)

    @property
    def message(self) -> str:
        """The error's text, under TensorFlow's name for it."""
        return str(self)

    @property
    def experimental_payloads(self) -> dict[bytes, bytes]:
        """Nothing. TensorFlow reads this when it passes an error on."""
        return {}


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
    """A checkpoint does not match the live objects. None of the objects has changed.

    Attributes:
        problems: All problems, as pairs of a live path and a description. The message may show only
            some of them.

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
    """keepstep does not support an object, a location or a format version.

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


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or raise an error that names the keepstep extra that installs it."""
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
