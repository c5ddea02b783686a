"""Errors as plain data, so that every rank can raise the same kind."""

from typing import Any

from keepstep.runtime import errors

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


def pack(error: BaseException, rank: int) -> list[Any]:
    """An error's nearest known kind, its text, its number and its rank."""
    known = (cls.__name__ for cls in type(error).__mro__ if _KINDS.get(cls.__name__) is cls)
    kind, text = next(known, "RuntimeError"), str(error)
    number = error.errno if isinstance(error, OSError) else None
    if number is not None:
        text = text.removeprefix(f"[Errno {number}] ")
    if kind != type(error).__name__:
        text = f"{type(error).__name__}: {text}"
    return [kind, "\n".join(map(errors.printable, text.split("\n"))), number, rank]


def unpack(packed: list[Any], *, remote: bool = True) -> Exception:
    """The error again. If `remote`, it says which rank it is from."""
    kind, text, number, rank = packed
    text = f"On rank {rank}: {text}" if remote else text
    return _KINDS[kind](text) if number is None else _KINDS[kind](number, text)


def gravest(failures: dict[int, Any]) -> Any:
    """The error that all raise. Damage comes last, since a manager would fall back past it."""
    return min(failures.items(), key=lambda item: (item[1][0] == "CorruptError", item[0]))[1]
