"""The text that a script has given to an environment, such as a path or an access token.

A trainer saves its environments without being asked to. Such text must then not reach a checkpoint,
and a restore must not bring back the path of another machine. So the trainer records it before it
starts, and it is saved only if it has changed since.
"""

import copy
import functools
import inspect
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keepstep.graph.introspection import is_installed_class

# A shorter value, such as "1", may equal that of an environment variable by chance.
_SHORTEST_VARIABLE = 8
_TEXT = (str, bytes, os.PathLike)
_PLAIN = (*_TEXT, int, float, type(None))

# For each live object, by `id`: copies of the settings that it had at the start.
_at_start: dict[int, dict[str, object]] = {}


def record(obj: object, attributes: Mapping[str, object]) -> None:
    """Record the settings among the attributes of a user's object, unless that has been done."""
    cls: type = type(obj)
    if id(obj) in _at_start or is_installed_class(cls) or not hasattr(obj, "__weakref__"):
        return
    variables = [value for value in os.environ.values() if len(value) >= _SHORTEST_VARIABLE]

    def is_setting(name: str, value: object) -> bool:
        if not all(isinstance(leaf, _PLAIN) for leaf in leaves(value)):
            return False
        texts = [str(leaf) for leaf in leaves(value) if isinstance(leaf, _TEXT)]
        is_from_outside = any(variable in text for text in texts for variable in variables)
        return is_from_outside or bool(texts and is_argument(cls, name))

    _at_start[id(obj)] = copy.deepcopy({n: v for n, v in attributes.items() if is_setting(n, v)})
    weakref.finalize(obj, _at_start.pop, id(obj))


def unchanged(obj: object) -> list[str]:
    """Return the names of an object's recorded settings that are as they were at the start."""
    recorded = _at_start.get(id(obj), {})
    return [name for name, value in recorded.items() if _equal(getattr(obj, name, None), value)]


def to_undo(obj: object, names: Iterable[str]) -> dict[str, object]:
    """Return the values at the start of those of the named settings that have changed since."""
    recorded = _at_start.get(id(obj), {})
    changed = (recorded.keys() & names) - set(unchanged(obj))
    return {name: copy.deepcopy(recorded[name]) for name in changed}


def is_argument(cls: type, name: str) -> bool:
    """Whether an attribute is named after an argument of a constructor of its class."""
    return name.lstrip("_") in _arguments_of(cls)


def has_text(value: object) -> bool:
    """Whether a value is a string, bytes or a path, or a collection with one in it."""
    return any(isinstance(leaf, _TEXT) for leaf in leaves(value))


def leaves(value: Any, seen: set[int] | None = None) -> Iterator[object]:
    """Yield what is in nested lists, tuples, deques and dicts, or any other value itself."""
    seen = set() if seen is None else seen
    if not isinstance(value, list | tuple | deque | dict):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from leaves(item, seen)


def _equal(live: object, recorded: object) -> bool:
    return repr(live) == repr(recorded)  # The live value may hold an array by now.


@functools.lru_cache(maxsize=1024)
def _arguments_of(cls: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    return {name.lstrip("_") for signature in signatures for name in signature.parameters}
