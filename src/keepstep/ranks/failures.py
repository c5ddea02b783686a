"""Serialising errors, so that every rank can raise an error of the same class."""

from collections.abc import Mapping

from keepstep.runtime import errors

# An error's class name, message, errno and rank. It is a list once msgpack has decoded it.
PackedError = tuple[str, str, int | None, int]

_KINDS: dict[str, type[Exception]] = {
    cls.__name__: cls
    for cls in (
        *errors.KeepstepError.__subclasses__(),
        *OSError.__subclasses__(),
        *(
            errors.KeepstepError,
            OSError,
            EOFError,
            MemoryError,
            TypeError,
            ValueError,
            RuntimeError,
        ),
    )
    if cls.__module__ in ("builtins", errors.__name__)
}


def pack(error: BaseException, rank: int) -> PackedError:
    """Serialise an error. A class that other ranks may not know becomes its nearest known base."""
    known = (cls.__name__ for cls in type(error).__mro__ if _KINDS.get(cls.__name__) is cls)
    kind, text = next(known, "RuntimeError"), str(error)
    number = error.errno if isinstance(error, OSError) else None
    if number is not None:
        text = text.removeprefix(f"[Errno {number}] ")
    if kind != type(error).__name__:
        text = f"{type(error).__name__}: {text}"
    return kind, "\n".join(map(errors.printable, text.split("\n"))), number, rank


def unpack(packed: PackedError, *, remote: bool = True) -> Exception:
    """Rebuild a serialised error. If `remote` is true, its message names the rank it came from."""
    kind, text, number, rank = packed
    text = f"On rank {rank}: {text}" if remote else text
    return _KINDS[kind](text) if number is None else _KINDS[kind](number, text)


def most_serious(failures: Mapping[int, PackedError]) -> PackedError:
    """Choose the error that all ranks raise, given each failed rank's error.

    The lowest rank wins, but `CorruptError` comes last: a manager would respond to that by falling
    back to an older checkpoint, which would hide the other error.
    """
    return min(failures.items(), key=lambda item: (item[1][0] == "CorruptError", item[0]))[1]
