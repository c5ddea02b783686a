"""Adapters for Python's containers: dicts, sequences, named tuples and dataclasses."""

import copy
import dataclasses
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from keepstep.graph import optimizer_helpers
from keepstep.graph.adapter import Children, CollectionAdapter, DataAdapter, Info, Subtree
from keepstep.graph.introspection import read_at_once
from keepstep.graph.registry import class_name
from keepstep.graph.values import decode_metadata, encode_metadata, snapshot
from keepstep.manifest import module_metadata
from keepstep.manifest.schema import Key

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_DICT_TYPES: dict[Key, type[dict[Any, Any]]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
}
_FACTORIES: dict[Key, Callable[[], object]] = {
    cls.__name__: cls for cls in (list, dict, set, int, float, str)
}


class _Collection(CollectionAdapter):
    """The defaults for collections, which suit a mutable sequence."""

    def children(self, obj: Any) -> Children:
        return list(obj)

    def update(self, obj: Any, changes: dict[Any, object]) -> None:
        for key, value in changes.items():
            obj[key] = value

    def reset(self, obj: Any, children: Any) -> None:
        obj.clear()
        obj.extend(children)


class DictAdapter(_Collection):
    """Handles dicts and their subclasses."""

    kind = "dict"

    def children(self, obj: dict[Hashable, object]) -> Children:
        return snapshot(obj)

    def info(self, obj: dict[Hashable, object]) -> Info | None:
        if isinstance(obj, defaultdict):
            factory = next((k for k, v in _FACTORIES.items() if v is obj.default_factory), None)
            return {"container": "defaultdict", "factory": factory}
        name = next((name for name, cls in _DICT_TYPES.items() if isinstance(obj, cls)), None)
        if name is None:
            return None
        metadata = vars(obj).get(module_metadata.ATTRIBUTE)
        return {"container": name, **module_metadata.dict_info(metadata, encode_metadata)}

    def reset(self, obj: dict[Hashable, object], children: dict[Hashable, object]) -> None:
        obj.clear()
        self.update(obj, children)

    def create(
        self,
        like: dict[Hashable, object] | None,
        cls: object,
        info: Info,
        children: dict[Hashable, object],
    ) -> dict[Hashable, object]:
        if metadata := module_metadata.of_dict(info, decode_metadata):
            state_dict = copy.copy(like) if isinstance(like, OrderedDict) else OrderedDict()
            setattr(state_dict, module_metadata.ATTRIBUTE, metadata)
            return state_dict
        if like is not None:
            return copy.copy(like)  # A copy keeps the class, and a `defaultdict`'s factory.
        if info.get("container") == "defaultdict":
            return defaultdict(_FACTORIES.get(info.get("factory")))
        return _DICT_TYPES.get(info.get("container"), dict)()


class SubtreeAdapter(DictAdapter):
    """Handles `Subtree`, a dict that chooses its own kind of saved node, such as `"module"`."""

    def info(self, obj: Any) -> Info | None:
        return obj.info or None

    def create(self, like: Any, cls: object, info: Info, children: object) -> Subtree:
        return Subtree(like.kind, info)


class ListAdapter(_Collection):
    """Handles lists and their subclasses."""

    kind = "list"

    def create(
        self, like: list[object] | None, cls: object, info: Info, children: object
    ) -> list[object]:
        return [] if like is None or type(like) is list else copy.copy(like)


class DequeAdapter(_Collection):
    """Handles deques. A live deque keeps its own `maxlen`."""

    kind = "deque"

    def info(self, obj: deque[object]) -> Info | None:
        return None if obj.maxlen is None else {"maxlen": obj.maxlen}

    def capacity_error(self, obj: deque[object], count: int) -> str | None:
        if obj.maxlen is not None and count > obj.maxlen:
            return f"live deque with maxlen {obj.maxlen}, saved {count} items"
        return None

    def create(self, like: object, cls: object, info: Info, children: object) -> deque[object]:
        maxlen = info.get("maxlen")
        return deque(maxlen=maxlen if isinstance(maxlen, int) else None)


class TupleAdapter(_Collection):
    """Handles tuples and their subclasses."""

    kind = "tuple"
    mutable = False

    def create(
        self, like: object, cls: type[tuple[object, ...]] | None, info: Info, children: list[object]
    ) -> tuple[object, ...]:
        # A subclass's own `__new__` may take any arguments, so it is bypassed unless it is needed
        # to set attributes.
        if cls and inspect.isfunction(cls.__new__) and not getattr(like, "__dict__", None):
            return tuple.__new__(cls, children)
        return (cls or tuple)(children)


class _Record(DataAdapter):
    """The base for named tuples and dataclasses. One of an unknown class is restored as a dict."""

    def info(self, obj: object) -> Info | None:
        return {"class": class_name(type(obj))}

    def update(self, obj: object, changes: dict[str, object]) -> None:
        if type(obj) is dict:
            obj.update(changes)
            return
        if not dataclasses.is_dataclass(obj):
            optimizer_helpers.ADAPTER.update(obj, changes)
            return
        for name, value in changes.items():
            object.__setattr__(obj, name, value)


def is_named_tuple(cls: type) -> bool:
    """Whether a class is a named tuple."""
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


class NamedTupleAdapter(_Record):
    """Handles named tuples, whose items are matched by field name."""

    kind = "namedtuple"
    mutable = False

    def children(self, obj: NamedTuple) -> dict[str, object]:
        return dict(zip(obj._fields, obj, strict=True))

    def can_create(self, cls: type[NamedTuple], keys: list[Key]) -> bool:
        return is_named_tuple(cls) and set(cls._fields) == set(keys)

    def create(
        self, like: object, cls: type[NamedTuple] | None, info: Info, children: dict[str, object]
    ) -> object:
        return children if cls is None else tuple.__new__(cls, map(children.get, cls._fields))


class DataclassAdapter(_Record):
    """Handles dataclasses by field name. A new instance is created without running `__init__`."""

    kind = "dataclass"

    def children(self, obj: "DataclassInstance") -> dict[str, object]:
        names = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        return read_at_once(obj, names)

    def can_create(self, cls: type, keys: list[Key]) -> bool:
        if not dataclasses.is_dataclass(cls):  # `Attributes` stores a list's plain objects so.
            return optimizer_helpers.is_inert(cls) and all(type(key) is str for key in keys)
        fields = dataclasses.fields(cls)
        return {f.name for f in fields if f.init} <= set(keys) <= {f.name for f in fields}

    def create(
        self, like: object, cls: type | None, info: Info, children: dict[str, object]
    ) -> object:
        new = {} if cls is None else object.__new__(cls) if like is None else copy.copy(like)
        self.update(new, children)
        return new


class FrozenDataclassAdapter(DataclassAdapter):
    """Handles frozen dataclasses, which a restore replaces in their parent."""

    mutable = False
