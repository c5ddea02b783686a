"""Takes many of Python's containers apart at once, and puts them together, for columns."""

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter, setitem
from typing import Any, cast

from keepstep.adapters.python import containers
from keepstep.graph import live, optimizer_helpers, registry
from keepstep.graph.adapter import Adapter, BulkRecords, ContainerAdapter
from keepstep.manifest.saved import RECORDS

_Read = tuple[list[Hashable], Sequence[Collection[Any]]] | None


def _run(calls: Iterable[object]) -> None:
    deque(calls, maxlen=0)


def _as_dicts(keys: Iterable[Any], fields: list[list[Any]]) -> Iterable[dict[Any, Any]]:
    return map(dict, map(zip, repeat(keys), zip(*fields, strict=True)))


def _has_plain_keys(dicts: list[Any]) -> bool:
    # Keys of other types may be equal without being alike, as 1 and True are.
    return set(map(type, chain.from_iterable(dicts))) <= {str, int}


class _Tuples(BulkRecords):
    def read(self, records: list[Any]) -> _Read:
        return ([None] * len(records), records) if type(records[0]) is tuple else None

    def create(self, cls: type, keys: None, fields: list[list[Any]]) -> list[Any]:
        return list(zip(*fields, strict=True))


class _Lists(BulkRecords):
    def read(self, records: list[Any]) -> _Read:
        is_plain = type(records[0]) is list
        return ([None] * len(records), list(map(tuple, records))) if is_plain else None

    def create(self, cls: type, keys: None, fields: list[list[Any]]) -> list[Any]:
        return list(map(list, zip(*fields, strict=True)))

    def fill(self, records: list[Any], keys: None, fields: list[list[Any]]) -> None:
        _run(map(list.__setitem__, records, repeat(slice(None)), zip(*fields, strict=True)))


class _Dicts(BulkRecords):
    def read(self, records: list[Any]) -> _Read:
        cls = type(records[0])
        if cls is not dict and (cls is not OrderedDict or any(map(vars, records))):
            return None
        copies = list(map(dict, records))
        if not _has_plain_keys(copies):
            return None
        return list(map(tuple, copies)), list(map(dict.values, copies))

    def create(self, cls: Any, keys: list[Any], fields: list[list[Any]]) -> list[Any]:
        records = list(map(cls.copy, repeat(cls.fromkeys(keys), len(fields[0]))))
        self.fill(records, keys, fields)
        return records

    def fill(self, records: list[Any], keys: list[Any], fields: list[list[Any]]) -> None:
        for key, values in zip(keys, fields, strict=True):
            _run(map(setitem, records, repeat(key), values))


class _NamedTuples(BulkRecords):
    def read(self, records: list[Any]) -> _Read:
        names = type(records[0])._fields
        return [names] * len(records), records

    def create(self, cls: Any, keys: list[Any], fields: list[list[Any]]) -> list[Any]:
        in_order = (fields[keys.index(name)] for name in cls._fields)
        return list(map(tuple.__new__, repeat(cls), zip(*in_order, strict=True)))


class _Dataclasses(BulkRecords):
    def read(self, records: list[Any]) -> _Read:
        names = tuple(field.name for field in dataclasses.fields(records[0]))
        # Attributes beside the fields need the ordinary way, which checks and keeps them.
        ends = (getattr(record, "__dict__", {}) for record in (records[0], records[-1]))
        if not names or any(attributes.keys() - names for attributes in ends):
            return None
        try:
            values = list(map(attrgetter(*names), records))
        except AttributeError:
            return None
        return [names] * len(records), values if len(names) > 1 else list(zip(values))

    def create(self, cls: type, keys: list[Any], fields: list[list[Any]]) -> list[Any]:
        records: list[Any] = list(map(object.__new__, repeat(cls, len(fields[0]))))
        if dataclasses.is_dataclass(cls) or not any(hasattr(cls, key) for key in keys):
            self.fill(records, keys, fields)
        else:  # A plain object's saved names are not checked, and must not trigger a property.
            _run(map(optimizer_helpers.ADAPTER.update, records, _as_dicts(keys, fields)))
        return records

    def fill(self, records: list[Any], keys: list[Any], fields: list[list[Any]]) -> None:
        # `setattr` is faster, and does the same unless the class is frozen or overrides it.
        own: object = type(records[0]).__setattr__ if records else None
        is_plain = own is object.__setattr__
        for key, values in zip(keys, fields, strict=True):
            _run(map(setattr if is_plain else object.__setattr__, records, repeat(key), values))


class _WithOwnAdapters(BulkRecords):
    """Handles records that each come with an adapter, as plain objects under `Attributes` do."""

    def read(self, records: list[live.Resolved]) -> _Read:
        adapter, cls = records[0].adapter, type(records[0].obj)
        if not isinstance(adapter, ContainerAdapter) or adapter.stateful:
            return None
        if adapter.kind not in RECORDS and cls not in (dict, list, tuple):
            return None
        children = [record.adapter.children(record.obj) for record in cast("Any", records)]
        if isinstance(children[0], list):
            return [None] * len(records), children
        if not _has_plain_keys(children):
            return None
        return list(map(tuple, children)), list(map(dict.values, children))

    def create(self, cls: type, keys: Any, fields: list[list[Any]]) -> list[Any]:
        raise AssertionError("the adapter of a saved record's kind creates it")

    def fill(self, records: list[Any], keys: Any, fields: list[list[Any]]) -> None:
        changes = _as_dicts(keys or range(len(fields)), fields)
        for record, values in zip(records, changes, strict=True):
            record.adapter.update(record.obj, values)


BY_ADAPTER: dict[type[Adapter], BulkRecords] = {
    containers.TupleAdapter: _Tuples(),
    containers.ListAdapter: _Lists(),
    containers.DictAdapter: _Dicts(),
    containers.NamedTupleAdapter: _NamedTuples(),
    containers.DataclassAdapter: _Dataclasses(),
    containers.FrozenDataclassAdapter: _Dataclasses(),
    type(registry.adapter_for_class(live.Resolved)): _WithOwnAdapters(),
}
