"""Converts immutable values and dict keys to and from their stored form."""

import contextlib
import struct
import sys
import threading
from collections.abc import Callable
from math import isfinite
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import Children, RefusedError, ValueAdapter
from keepstep.manifest import paths
from keepstep.manifest.schema import (
    ABSENT,
    CODE,
    LOST,
    MAX_DEPTH,
    UNBUILT,
    UNMAPPED,
    UNREADABLE,
    Atom,
    Key,
    is_unreadable,
)
from keepstep.runtime.errors import CorruptError, KeepstepError, UnsupportedError

_UNINTERRUPTED_SECONDS = 10.0
_switching = threading.RLock()


def is_json_value(obj: object) -> bool:
    """Whether JSON holds the value exactly, so that it is stored as it is."""
    if type(obj) is str:
        return obj.isascii()
    if type(obj) is int:
        return -(2**63) <= obj < 2**63
    if type(obj) is float:
        return isfinite(obj)
    return obj is None or type(obj) is bool


def encode(obj: Any, path: str, depth: int = 0) -> Key:
    """Return the stored form of a value, or of a tuple of values."""
    if is_json_value(obj):
        return obj  # type: ignore[no-any-return]
    if depth > MAX_DEPTH // 4:
        raise registry.refusal(path, "a key or a frozen set in it is nested too deeply")
    if isinstance(obj, tuple):
        return Atom("tuple", "", tuple(encode(part, path, depth + 1) for part in obj))
    adapter, obj = registry.resolve(obj, path)
    if not isinstance(adapter, ValueAdapter):
        raise registry.refusal(
            path, f"it has a {type(obj).__name__} as a key. Use strings, numbers, tuples or enums"
        )
    try:
        return adapter.encode(obj, lambda part: encode(part, path, depth + 1))
    except RefusedError as error:
        raise registry.refusal(path, error) from None


def decode(stored: Key, find_class: Callable[[str], Any], frameworks: Callable[[str], bool]) -> Any:
    """Rebuild a value from its stored form.

    `find_class` returns the class with a stored name. `frameworks` is given a stored type name, and
    returns whether to rebuild that type. If not, the value's stored text is returned.
    """
    if type(stored) is not Atom:
        return stored
    if stored in (ABSENT, CODE, LOST, UNBUILT, UNMAPPED):
        return None
    if stored.kind == UNREADABLE:
        raise UnsupportedError(
            f"{stored.text}. Read the rest with select= or keep_live=. If you trust the file and "
            "need that value, load it with the library that wrote it."
        )
    parts = [decode(part, find_class, frameworks) for part in stored.parts]
    if stored.kind == "tuple":
        return tuple(parts)
    if not frameworks(stored.kind):
        return stored.text
    adapter = registry.named(stored.kind)
    try:
        if isinstance(adapter, ValueAdapter):
            return adapter.decode(stored, parts, find_class)
    except KeepstepError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, struct.error):
        pass
    raise CorruptError(f"The manifest holds a {stored.kind!r} value that cannot be read.")


def plain(stored: Any) -> Any:
    """Decode a stored value without using any class of the user's or of a framework."""
    if is_unreadable(stored):
        return "<cannot be read>"
    return decode(stored, lambda _: None, lambda kind: "." not in kind or "numpy" in kind)


def encode_metadata(obj: object) -> Key:
    """Return the stored form of a value in a state dict's `_metadata`."""
    try:
        return encode(obj, "")
    except UnsupportedError:
        raise RefusedError(
            f"its state dict's _metadata holds a {type(obj).__name__}, which is not a plain value. "
            "Put that into the state dict itself"
        ) from None


def decode_metadata(stored: Key) -> Any:
    """Rebuild a value of a state dict's `_metadata`, without importing a framework for it."""
    return decode(
        stored,
        registry.classes.get,
        lambda kind: "." not in kind or kind.partition(".")[0] in sys.modules,
    )


def snapshot(children: Children) -> Children:
    """Return a consistent copy of a list or a dict, even if another thread is changing it."""
    if isinstance(children, list):
        return list(children)
    if type(children).items is dict.items and type(children).__iter__ is dict.__iter__:
        return dict.copy(children)  # This runs no Python code, so no other thread gets a turn.
    # An `OrderedDict` hashes each key that it passes, and raises if it has changed meanwhile.
    with contextlib.suppress(RuntimeError, KeyError):
        return dict(list(children.items()))
    with _switching:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_UNINTERRUPTED_SECONDS)
        try:
            # A thread that was already waiting still gets its turn, once.
            for _ in range(threading.active_count()):
                with contextlib.suppress(RuntimeError, KeyError):
                    return dict(list(children.items()))
            return dict(list(children.items()))
        finally:
            sys.setswitchinterval(interval)


def split(
    children: Children, kind: str, path: str
) -> tuple[list[Key] | None, list[str], list[Any]]:
    """Return a container's stored keys (`None` for a list), its path segments and its values."""
    children = snapshot(children)
    if isinstance(children, list):
        return None, paths.segments(kind, None, len(children)), children
    keys: list[Key] = list(children)
    try:
        text = "\0".join(keys)  # type: ignore[arg-type]
    except TypeError:
        text = "%"
    # Nearly always, every key is a plain string that needs no escaping in a path.
    simple = text.isascii() and not ("/" in text or "%" in text or "[" in text)
    if simple and "" not in children and set(map(type, keys)) <= {str}:
        return keys, keys, list(children.values())  # type: ignore[return-value]
    keys = [encode(key, path) for key in keys]
    segments = paths.segments(kind, keys, len(keys))
    if len(set(segments)) < len(segments) or len(set(keys)) < len(keys):
        raise registry.refusal(path, "two of its keys cannot be told apart, as with two NaNs")
    return keys, segments, list(children.values())
