"""Flattening nested inputs and outputs into arrays and a `TreeNode`, and rebuilding them."""

import collections
import copy
import dataclasses
import functools
import keyword
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.description import TreeNode, UnfaithfulError

Builder = Callable[[Iterator[Any]], Any]

_SEQUENCES = {"tuple": tuple, "list": list}
_MAX_DEPTH = 50


def parts_of(obj: object) -> tuple[str, dict[Any, Any]] | None:
    """Return a container's kind and its children by key or position, or `None` for a leaf."""
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return _record(dict(zip(obj._fields, obj, strict=True)))
    if isinstance(obj, tuple) and hasattr(obj, "__match_args__"):  # As `torch.max` returns.
        return _record(dict(zip(obj.__match_args__, obj, strict=False)))
    if isinstance(obj, tuple | list):
        return "tuple" if isinstance(obj, tuple) else "list", dict(enumerate(obj))
    if isinstance(obj, Mapping):
        return _record(dict(obj)) if dataclasses.is_dataclass(obj) else ("dict", dict(obj))
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return _record({f.name: getattr(obj, f.name) for f in dataclasses.fields(obj)})
    return None


def _record(children: dict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    return "record" if all(map(_is_field, children)) else "dict", children


def _is_field(name: str) -> bool:
    return str(name).isidentifier() and not (name.startswith("_") or keyword.iskeyword(name))


def below(path: str, kind: str, key: object) -> str:
    """Return the path of a container's child in Python syntax, such as `x['a']` or `x.a`."""
    return f"{path}[{key!r}]" if kind in ("dict", *_SEQUENCES) else f"{path}.{key}"


def flatten(obj: object, arrays: Arrays, path: str = "output") -> tuple[TreeNode, dict[str, Any]]:
    """Return a tree's structure, and its arrays by path.

    An object of an unknown class is reduced to those of its attributes that hold arrays.
    """
    leaves: dict[str, Any] = {}
    return _flatten(obj, arrays, path, leaves, 0), leaves


def _flatten(obj: Any, arrays: Arrays, path: str, leaves: dict[str, Any], depth: int) -> TreeNode:
    if arrays.is_array(obj):
        leaves[path] = obj
        return TreeNode("array")
    if obj is None or type(obj) in (bool, int, str) or (type(obj) is float and math.isfinite(obj)):
        return TreeNode("constant", value=obj)
    found = arrays.split(obj)
    if found is None and hasattr(obj, "log_prob"):
        raise UnfaithfulError(
            f"{path} is a {type(obj).__name__}, which is not among the distributions that can be "
            "rebuilt. Return its parameters instead"
        )
    found = found or parts_of(obj) or _attributes(obj, arrays)
    if found is None or depth > _MAX_DEPTH:
        raise UnfaithfulError(
            f"{path} is a {type(obj).__name__}. Use arrays, alone or in tuples, lists, dicts, "
            "named tuples or dataclasses"
        )
    kind, children = found
    if odd := [key for key in children if type(key) not in (int, str)]:
        raise UnfaithfulError(f"{path} has the key {odd[0]!r}. Use strings or integers")
    nodes = tuple(
        _flatten(child, arrays, below(path, kind, key), leaves, depth + 1)
        for key, child in children.items()
    )
    name = type(obj).__name__ if kind == "record" else ""
    return TreeNode(kind, name, keys=tuple(children), children=nodes)


def _attributes(obj: object, arrays: Arrays) -> tuple[str, dict[Any, Any]] | None:
    """Like `parts_of`, for the attributes of an object that hold arrays. `None` if none do."""

    def holds(value: object, depth: int) -> bool:
        if arrays.is_array(value) or callable(value) or depth > 4:
            return arrays.is_array(value)
        _, children = parts_of(value) or ("", getattr(value, "__dict__", {}))
        return any(holds(child, depth + 1) for child in children.values())

    if not holds(obj, 0):
        return None
    return _record({key: value for key, value in vars(obj).items() if holds(value, 1)})


def count(node: TreeNode) -> int:
    """Return the number of arrays that a tree is flattened to."""
    return (node.kind in ("array", "size")) + sum(map(count, node.children))


def constants(node: TreeNode, path: str = "output") -> dict[str, object]:
    """Return the constants of a tree, by path."""
    found: dict[str, object] = {path: node.value} if node.kind == "constant" else {}
    for key, child in zip(node.keys, node.children, strict=True):
        found |= constants(child, below(path, node.kind, key))
    return found


def mapped(obj: object, is_leaf: Callable[[object], bool], change: Callable[[Any], object]) -> Any:
    """Copy a tree, keeping its classes, with `change` applied to each leaf in `flatten`'s order."""
    if is_leaf(obj):
        return change(obj)
    if (found := parts_of(obj)) is None:
        return obj
    children = {key: mapped(child, is_leaf, change) for key, child in found[1].items()}
    cls: Any = type(obj)
    if isinstance(obj, tuple | list):
        items = children.values()
        return cls(*items) if hasattr(obj, "_fields") else cls(items)
    if isinstance(obj, Mapping) and not isinstance(obj, dict):
        return cls(children)
    new: Any = copy.copy(obj)
    for key, child in children.items():
        if isinstance(obj, dict):
            new[key] = child
        else:
            object.__setattr__(new, key, child)
    return new


def leaves(obj: object, is_leaf: Callable[[object], bool]) -> list[Any]:
    """Return the leaves of a tree, in the order in which `mapped` visits them."""
    found: list[Any] = []
    mapped(obj, is_leaf, found.append)
    return found


def converted(obj: object, arrays: Arrays) -> Any:
    """Copy a tree, with its NumPy arrays converted to the framework's arrays."""
    return mapped(obj, lambda leaf: isinstance(leaf, np.ndarray | np.generic), arrays.convert)


def builder(node: TreeNode, arrays: Arrays) -> Builder:
    """Return a function that builds the tree from its arrays. User classes become named tuples."""
    if node.kind in ("array", "size"):
        return lambda leaves: next(leaves)
    if node.kind == "constant":
        return lambda _: node.value
    keys, children = node.keys, [builder(child, arrays) for child in node.children]
    if node.kind in _SEQUENCES:
        sequence = _SEQUENCES[node.kind]
        return lambda leaves: sequence([child(leaves) for child in children])
    pairs: list[tuple[Any, Builder]] = list(zip(keys, children, strict=True))
    if node.kind == "dict":
        return lambda leaves: {key: child(leaves) for key, child in pairs}
    make = (
        _record_class(node.name, keys) if node.kind == "record" else arrays.constructor(node.kind)
    )
    if make is None:
        raise UnsupportedError(f"It returns a {node.kind!r}, which this keepstep cannot create.")
    return lambda leaves: make(**{key: child(leaves) for key, child in pairs})


@functools.cache
def _record_class(name: str, fields: tuple[Any, ...]) -> Any:
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "Record"
    return collections.namedtuple(name, fields)
