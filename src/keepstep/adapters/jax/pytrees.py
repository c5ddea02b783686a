"""Adapters for registered pytrees, such as a `TrainState` or an Equinox module.

Static fields and leaves that are functions count as code, and are not saved. Pytrees are treated as
immutable values, so a restore creates new ones, including the dicts and lists inside them.
"""

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax import tree_util

from keepstep.adapters.jax import private
from keepstep.adapters.python.containers import is_named_tuple
from keepstep.adapters.python.objects import Unknown, has_state_dict
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Children, DataAdapter, Info
from keepstep.graph.values import is_json_value, snapshot


def _parts(obj: object) -> tuple[dict[Any, object], tree_util.PyTreeDef, bool]:
    """Flatten one level of a pytree.

    Returns:
        The children by key, the tree definition, and whether the keys are only positions.
    """
    # JAX reads these item by item, and another thread may change them meanwhile.
    if type(obj) is dict or type(obj) is list:
        obj = snapshot(obj)
    pairs, structure = tree_util.tree_flatten_with_path(obj, is_leaf=lambda part: part is not obj)
    keys = [path[0] for path, _ in pairs]
    positional = tree_util.SequenceKey, tree_util.FlattenedIndexKey
    names = [_name(key) for key in keys]
    is_positional = keys and all(isinstance(key, positional) for key in keys)
    if isinstance(obj, list) or is_positional or len(set(names)) < len(names):
        return dict(enumerate(part for _, part in pairs)), structure, True
    return dict(zip(names, (part for _, part in pairs), strict=True)), structure, False


def _name(key: object) -> Hashable:
    """Return the attribute name, dict key or index in one entry of a JAX key path."""
    field = next((name for name in ("name", "key", "idx") if hasattr(key, name)), None)
    return str(key) if field is None else getattr(key, field)


def _is_code(part: object) -> bool:
    """Whether a pytree's child is not saved: a function, or Equinox's tied-weight placeholder."""
    if not callable(part) or has_state_dict(part):
        return private.is_shared_marker(part)
    adapter = registry.adapter_for_class(type(part))
    return isinstance(adapter, Unknown)


@dataclass
class _Branch:
    """Wraps a built-in container inside a pytree, so that it is rebuilt rather than changed."""

    container: dict[Hashable, object] | list[object] | tuple[object, ...]


class _BranchAdapter(Adapter):
    def resolve(self, obj: _Branch) -> tuple[Adapter, object]:
        container = obj.container
        if isinstance(container, dict):
            return _MAPPINGS, container
        if is_named_tuple(type(container)):
            return _NAMED_TUPLES, container
        return (_LISTS if isinstance(container, list) else _TUPLES), container


registry.add(_BranchAdapter(), _Branch)


def as_child(part: object) -> object:
    """Wrap a dict, list or tuple from a pytree, so that a restore rebuilds it and never edits it.

    Any other child is returned as it is, and so is a container of only simple values, such as
    numbers and strings.
    """
    if not isinstance(part, dict | list | tuple) or not private.is_tree_node(type(part)):
        return part
    return part if all(map(is_json_value, tree_util.tree_leaves(part))) else _Branch(part)


class PytreeAdapter(DataAdapter):
    """Handles pytrees. There is one instance for each `kind` of saved node, such as `"dict"`."""

    mutable = False

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def serves(self, cls: type) -> bool:
        """Whether this adapter handles a class. Python's own containers have other adapters."""
        if issubclass(cls, dict | list | tuple | type(None)) or has_state_dict(cls):
            return False
        return private.is_tree_node(cls) and self is _adapter_for(cls)

    def children(self, obj: object) -> Children:
        parts, _, positional = _parts(obj)
        if positional:
            return [None if _is_code(part) else as_child(part) for part in parts.values()]
        return {key: as_child(part) for key, part in parts.items() if not _is_code(part)}

    def info(self, obj: object) -> Info | None:
        records = self.kind in ("dataclass", "namedtuple")
        return {"class": registry.class_name(type(obj))} if records else None

    def static_parts(self, obj: object) -> list[object]:
        by_key, structure, _ = _parts(obj)
        parts = list(by_key.values())
        held = {id(part) for part in parts}
        static = [value for value in getattr(obj, "__dict__", {}).values() if id(value) not in held]
        auxiliary = tree_util.tree_leaves((structure.node_data() or (None, None))[1])
        fields = static if dataclasses.is_dataclass(obj) else ()
        return [*filter(_is_code, parts), *fields, *auxiliary]

    def update(self, obj: object, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            setattr(obj, name, value)

    def create(self, like: object, cls: object, info: Info, children: Children) -> object:
        parts, structure, _ = _parts(like)
        for key, part in parts.items():
            if not _is_code(part):
                new = children[key]
                parts[key] = new.container if isinstance(new, _Branch) else new
        return structure.unflatten(parts.values())


class _MutableAdapter(PytreeAdapter):
    """Handles dataclass pytrees that are not frozen, which are restored in place."""

    mutable = True

    def resolve(self, obj: object) -> tuple[Adapter, object]:
        parts = _parts(obj)[0].items()
        are_fields = all(type(k) is str and getattr(obj, k, None) is part for k, part in parts)
        return (self if are_fields else _RECORDS), obj

    def create(self, like: object, cls: object, info: Info, children: Children) -> object:
        return copy.copy(like)


class _SubclassAdapter(PytreeAdapter):
    """Handles a subclass of dict, list or tuple with its own flattening, like `OptimizerState`.

    If its items hold all of its state and can be saved, it is tracked as the built-in container.
    Otherwise it is tracked as a pytree.
    """

    def serves(self, cls: type) -> bool:
        is_container = issubclass(cls, dict | list | tuple) and not has_state_dict(cls)
        return is_container and private.is_custom_node(cls)

    def resolve(self, obj: dict[Hashable, object] | Sequence[object]) -> tuple[Adapter, object]:
        in_items = tree_util.tree_leaves(list(obj.values() if isinstance(obj, dict) else obj))
        leaves, held = {id(leaf) for leaf in tree_util.tree_leaves(obj)}, set(map(id, in_items))
        if not (leaves <= held and all(registry.knows(type(item)) for item in in_items)):
            return _RECORDS, obj
        kind = next(cls.__name__ for cls in (dict, list, tuple) if isinstance(obj, cls))
        adapter = registry.named("namedtuple" if is_named_tuple(type(obj)) else kind)
        assert adapter is not None
        return adapter, obj


def _adapter_for(cls: type) -> PytreeAdapter:
    if issubclass(cls, Mapping):
        return _MAPPINGS
    settable = cls.__setattr__ is object.__setattr__
    return _MUTABLE if dataclasses.is_dataclass(cls) and settable else _RECORDS


_MAPPINGS, _LISTS, _TUPLES, _NAMED_TUPLES, _RECORDS = map(
    PytreeAdapter, ("dict", "list", "tuple", "namedtuple", "dataclass")
)
_MUTABLE = _MutableAdapter("dataclass")
ADAPTERS = (_MAPPINGS, _RECORDS, _MUTABLE, _SubclassAdapter("dataclass"))
