"""Registered pytrees, such as a `TrainState` or an Equinox module.

What JAX counts as their structure is code, and is not saved: static fields, and the leaves that
are functions. They are values, so a restore makes new ones, down to the dicts and lists in them.
"""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax import tree_util

from keepstep.adapters.jax import private
from keepstep.adapters.python.containers import is_named_tuple
from keepstep.adapters.python.objects import Unknown, has_state_dict
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Children, DataAdapter, Info
from keepstep.graph.values import snapshot, stands_as_is


def _parts(obj: Any) -> tuple[dict[Any, Any], Any, bool]:
    """One level of a pytree by key, its structure, and whether the keys are just positions."""
    if type(obj) in (dict, list):  # JAX reads them item by item, while other threads may run.
        obj = snapshot(obj)
    pairs, structure = tree_util.tree_flatten_with_path(obj, is_leaf=lambda part: part is not obj)
    keys = [path[0] for path, _ in pairs]
    positional = tree_util.SequenceKey, tree_util.FlattenedIndexKey
    names = [_name(key) for key in keys]
    is_positional = keys and all(isinstance(key, positional) for key in keys)
    if isinstance(obj, list) or is_positional or len(set(names)) < len(names):
        return dict(enumerate(part for _, part in pairs)), structure, True
    return dict(zip(names, (part for _, part in pairs), strict=True)), structure, False


def _name(key: Any) -> Any:
    field = next((name for name in ("name", "key", "idx") if hasattr(key, name)), None)
    return str(key) if field is None else getattr(key, field)


def _is_code(part: Any) -> bool:
    if not callable(part) or has_state_dict(part):
        return private.is_shared_marker(part)
    adapter = registry.adapter_for_class(type(part))
    return isinstance(adapter, Unknown)


@dataclass
class _Branch:
    """A built-in container inside a pytree."""

    container: Any


class _BranchAdapter(Adapter):
    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        container = obj.container
        if isinstance(container, dict):
            return _MAPPINGS, container
        if is_named_tuple(type(container)):
            return _NAMED_TUPLES, container
        return (_LISTS if isinstance(container, list) else _TUPLES), container


registry.add(_BranchAdapter(), _Branch)


def as_child(part: Any) -> Any:
    """What to track for a part of a pytree. Containers of simple values stay plain data."""
    if not isinstance(part, dict | list | tuple) or not private.is_tree_node(type(part)):
        return part
    return part if all(map(stands_as_is, tree_util.tree_leaves(part))) else _Branch(part)


class PytreeAdapter(DataAdapter):
    """Pytrees that are stored as nodes of one kind."""

    mutable = False

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def serves(self, cls: type) -> bool:
        """Whether this adapter is for the class. Python's own containers have their own."""
        if issubclass(cls, dict | list | tuple | type(None)) or has_state_dict(cls):
            return False
        return private.is_tree_node(cls) and self is _adapter_for(cls)

    def children(self, obj: Any) -> Children:
        parts, _, positional = _parts(obj)
        if positional:
            return [None if _is_code(part) else as_child(part) for part in parts.values()]
        return {key: as_child(part) for key, part in parts.items() if not _is_code(part)}

    def info(self, obj: Any) -> Info | None:
        records = self.kind in ("dataclass", "namedtuple")
        return {"class": registry.class_name(type(obj))} if records else None

    def static_parts(self, obj: Any) -> list[Any]:
        by_key, structure, _ = _parts(obj)
        parts = list(by_key.values())
        held = {id(part) for part in parts}
        static = [value for value in getattr(obj, "__dict__", {}).values() if id(value) not in held]
        auxiliary = tree_util.tree_leaves((structure.node_data() or (None, None))[1])
        fields = static if dataclasses.is_dataclass(obj) else ()
        return [*filter(_is_code, parts), *fields, *auxiliary]

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        for name, value in changes.items():
            setattr(obj, name, value)

    def create(self, like: Any, cls: Any, info: Info, children: Children) -> Any:
        parts, structure, _ = _parts(like)
        for key, part in parts.items():
            if not _is_code(part):
                new = children[key]
                parts[key] = new.container if isinstance(new, _Branch) else new
        return structure.unflatten(parts.values())


class _MutableAdapter(PytreeAdapter):
    """A dataclass that is not frozen is filled in place, registered or not."""

    mutable = True

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        parts = _parts(obj)[0].items()
        are_fields = all(type(k) is str and getattr(obj, k, None) is part for k, part in parts)
        return (self if are_fields else _RECORDS), obj

    def create(self, like: Any, cls: Any, info: Info, children: Children) -> Any:
        return copy.copy(like)


class _SubclassAdapter(PytreeAdapter):
    """A subclass of dict, list or tuple that flattens itself, as `OptimizerState` does.

    It is tracked by its items if those are all its state and can be saved, and else as a pytree.
    """

    def serves(self, cls: type) -> bool:
        is_container = issubclass(cls, dict | list | tuple) and not has_state_dict(cls)
        return is_container and private.is_custom_node(cls)

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        in_items = tree_util.tree_leaves(list(obj.values() if isinstance(obj, dict) else obj))
        leaves, held = {id(leaf) for leaf in tree_util.tree_leaves(obj)}, set(map(id, in_items))
        if not (leaves <= held and all(registry.knows(type(item)) for item in in_items)):
            return _RECORDS, obj
        kind = next(cls.__name__ for cls in (dict, list, tuple) if isinstance(obj, cls))
        adapter = registry.named("namedtuple" if is_named_tuple(type(obj)) else kind)
        assert adapter is not None
        return adapter, obj


def _adapter_for(cls: Any) -> PytreeAdapter:
    if issubclass(cls, Mapping):
        return _MAPPINGS
    settable = cls.__setattr__ is object.__setattr__
    return _MUTABLE if dataclasses.is_dataclass(cls) and settable else _RECORDS


_MAPPINGS, _LISTS, _TUPLES, _NAMED_TUPLES, _RECORDS = map(
    PytreeAdapter, ("dict", "list", "tuple", "namedtuple", "dataclass")
)
_MUTABLE = _MutableAdapter("dataclass")
ADAPTERS = (_MAPPINGS, _RECORDS, _MUTABLE, _SubclassAdapter("dataclass"))
