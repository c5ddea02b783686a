"""Python's containers: dicts, sequences, named tuples and dataclasses."""

import copy
import dataclasses
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from keepstep.graph.adapter import CollectionAdapter, DataAdapter, Info, Subtree
from keepstep.graph.attributes import read_at_once
from keepstep.graph.registry import class_name
from keepstep.graph.values import snapshot
from keepstep.manifest import notes
from keepstep.manifest.schema import Key

_DICT_TYPES: dict[Key, type[Any]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[Key, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


class _Collection(CollectionAdapter):
    def children(self, obj: Any) -> Any:
        return list(obj)

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        for key, value in changes.items():
            obj[key] = value

    def reset(self, obj: Any, children: Any) -> None:
        obj.clear()
        obj.extend(children)


class DictAdapter(_Collection):
    """Dicts and their subclasses."""

    kind = "dict"

    def children(self, obj: Any) -> Any:
        return snapshot(obj)

    def info(self, obj: Any) -> Info | None:
        if isinstance(obj, defaultdict):
            factory = next((k for k, v in _FACTORIES.items() if v is obj.default_factory), None)
            return {"container": "defaultdict", "factory": factory}
        name = next((name for name, cls in _DICT_TYPES.items() if isinstance(obj, cls)), None)
        noted = getattr(obj, "__dict__", {}).get(notes.ATTRIBUTE) if name else None
        return {"container": name, **notes.dict_info(noted)} if name else None

    def reset(self, obj: Any, children: Any) -> None:
        obj.clear()
        self.update(obj, children)

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        if like is not None:
            return copy.copy(like)  # Which keeps its factory, or a state dict's `_metadata`.
        if info.get("container") == "defaultdict":
            return defaultdict(_FACTORIES.get(info.get("factory")))
        if noted := notes.of_dict(info):
            state_dict: OrderedDict[Any, Any] = OrderedDict()
            setattr(state_dict, notes.ATTRIBUTE, noted)
            return state_dict
        return _DICT_TYPES.get(info.get("container"), dict)()


class SubtreeAdapter(DictAdapter):
    """Dicts that stand for another kind of node."""

    def info(self, obj: Any) -> Info | None:
        return obj.info or None

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return Subtree(like.kind, info)


class ListAdapter(_Collection):
    """Lists and their subclasses."""

    kind = "list"

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return [] if like is None or type(like) is list else copy.copy(like)


class DequeAdapter(_Collection):
    """Deques. A live one keeps its own `maxlen`."""

    kind = "deque"

    def info(self, obj: Any) -> Info | None:
        return None if obj.maxlen is None else {"maxlen": obj.maxlen}

    def capacity_error(self, obj: Any, count: int) -> str | None:
        if obj.maxlen is not None and count > obj.maxlen:
            return f"live deque with maxlen {obj.maxlen}, saved {count} items"
        return None

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        maxlen = info.get("maxlen")
        return deque(maxlen=maxlen if isinstance(maxlen, int) else None)


class TupleAdapter(_Collection):
    """Tuples and their subclasses."""

    kind = "tuple"
    mutable = False

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        # A subclass's own `__new__` may take any arguments. It is needed only to set attributes.
        if cls and inspect.isfunction(cls.__new__) and not getattr(like, "__dict__", None):
            return tuple.__new__(cls, children)
        return (cls or tuple)(children)


class _Record(DataAdapter):
    """A class with fixed fields. Without the class, it comes back as a dict."""

    def info(self, obj: Any) -> Info | None:
        return {"class": class_name(type(obj))}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        if type(obj) is dict:
            obj.update(changes)
            return
        for name, value in changes.items():
            object.__setattr__(obj, name, value)


def is_named_tuple(cls: type) -> bool:
    """Whether a class is a named tuple."""
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


class NamedTupleAdapter(_Record):
    """Named tuples, matched by field."""

    kind = "namedtuple"
    mutable = False

    def children(self, obj: Any) -> Any:
        return dict(zip(obj._fields, obj, strict=True))

    def can_create(self, cls: Any, keys: list[Key]) -> bool:
        return is_named_tuple(cls) and set(cls._fields) == set(keys)

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return children if cls is None else tuple.__new__(cls, map(children.get, cls._fields))


class DataclassAdapter(_Record):
    """Dataclasses, matched by field. One is made without running its `__init__`."""

    kind = "dataclass"

    def children(self, obj: Any) -> Any:
        names = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        return read_at_once(obj, names)

    def can_create(self, cls: type, keys: list[Key]) -> bool:
        if not dataclasses.is_dataclass(cls):
            return False
        fields = dataclasses.fields(cls)
        return {f.name for f in fields if f.init} <= set(keys) <= {f.name for f in fields}

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        new = {} if cls is None else object.__new__(cls) if like is None else copy.copy(like)
        self.update(new, children)
        return new


class FrozenDataclassAdapter(DataclassAdapter):
    """Frozen dataclasses, which are replaced in their parent."""

    mutable = False
