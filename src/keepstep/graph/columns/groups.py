"""Sorts the values of a column into groups that can be handled together.

A save uses the groups to choose columns, and a restore to compare live values with saved columns.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from math import prod
from operator import attrgetter
from typing import Any, Self, TypeVar

import numpy as np

from keepstep.graph import live, registry, values
from keepstep.graph.adapter import (
    BulkArrays,
    BulkRecords,
    CodeAdapter,
    ContainerAdapter,
    Placement,
    RefusedError,
    RowType,
    ValueAdapter,
    locate,
)
from keepstep.graph.live import Resolved
from keepstep.graph.view_positions import NumpyBufferFinder
from keepstep.manifest import dtypes
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import Holds
from keepstep.manifest.schema import Node
from keepstep.runtime.errors import UnsupportedError

T = TypeVar("T")

# How deeply records in columns may be nested.
MAX_DEPTH = 8
# From this many bytes on, an array's own entry in the manifest costs little beside its values.
_SMALL = 4096
# Each group has a fixed cost, so values of rarer kinds than these are left ungrouped.
_MOST_GROUPS = 32
_MOST_FIELDS = 256


@dataclass
class Group:
    """Values of one class. This base class is for those that only their own adapter can handle.

    Attributes:
        rows: The position of each value in its column, in ascending order.
    """

    items: list[Any]
    rows: Array

    def only(self, at: Array) -> Self:
        """Return the group of the values at some ascending positions."""
        return replace(self, items=take(self.items, at), rows=self.rows[at])

    def objects(self) -> Iterable[Any]:
        """Return the user's own objects, without any `Resolved` around them."""
        is_wrapped = bool(self.items) and type(self.items[0]) is Resolved
        return map(attrgetter("obj"), self.items) if is_wrapped else self.items

    def addresses(self) -> Array:
        """Return numbers that are equal for two values only if they are the same object."""
        return integers(map(id, self.objects()), len(self.items))


class Values(Group):
    """Immutable values, such as numbers and strings."""


@dataclass
class Arrays(Group):
    """Small arrays of one type."""

    bulk: BulkArrays
    type: RowType

    def addresses(self) -> Array:
        return integers(self.bulk.addresses(self.items), len(self.items))

    def places(self, lenders: NumpyBufferFinder | None) -> tuple[Array, ...]:
        """Return each view's base, the size of that base, and the view's offset in it.

        The size is 0 if it is unknown, and -1 if the base is a file.
        """
        places = self.bulk.places(self.items, partial(map, partial(_placement, lenders)))
        return tuple(integers(numbers, len(self.items)) for numbers in places)

    def fill(self, rows: Array) -> None:
        """Copy each row into its array."""
        self.bulk.fill(self.items, rows)


@dataclass
class Records(Group):
    """Containers with the same keys, or else lists or tuples of any lengths.

    Attributes:
        node: The node that each would have, without its values.
        keys: Their keys, or `None` for sequences.
        contents: The values in each container.
    """

    bulk: BulkRecords
    is_mutable: bool
    node: Node
    keys: Any
    contents: Sequence[Collection[Any]] = field(repr=False)

    def only(self, at: Array) -> Self:
        return replace(super().only(at), contents=take(self.contents, at))

    def lengths(self) -> Array:
        """Return how many values each container has."""
        return integers(map(len, self.contents), len(self.items))

    def fill(self, fields: list[list[Any]]) -> None:
        """Set the values of mutable containers, given a list for each field."""
        self.bulk.fill(self.items, self.keys, fields)


def groups_of(items: list[Any]) -> Iterator[Group]:
    """Yield groups that have each of the items once."""
    classes: list[Any] = list(map(type, items))
    if Resolved in set(classes):
        classes = [
            (type(i.adapter), type(i.obj)) if type(i) is Resolved else type(i) for i in items
        ]
    for rows, is_alike in partition(classes):
        some = take(items, rows)
        cls = type(some[0])
        adapter = registry.adapter_for_class(cls)
        records = registry.bulk_records.get(type(adapter))
        if not is_alike:
            yield Group(some, rows)
        elif isinstance(adapter, ValueAdapter) and not isinstance(adapter, CodeAdapter):
            yield Values(some, rows)
        elif arrays := registry.bulk_arrays.get(cls):
            yield from _arrays(some, rows, arrays)
        elif records is not None:
            yield from _records(some, rows, records)
        else:
            yield Group(some, rows)


def hold_objects(items: list[Any], depth: int = 0) -> bool:
    """Whether there are weights or stateful objects among some values, or inside them."""
    for group in groups_of(items):
        if isinstance(group, Records) and depth < MAX_DEPTH:
            if hold_objects(list(chain.from_iterable(group.contents)), depth + 1):
                return True
        elif not isinstance(group, Values | Arrays):
            try:
                if Holds.OBJECTS in live.holds(group.items, ""):
                    return True
            except UnsupportedError:  # The ordinary way raises this with the right path.
                return True
    return False


def _arrays(items: list[Any], rows: Array, bulk: BulkArrays) -> Iterator[Group]:
    for at, is_alike in partition(bulk.traits(items)):
        some = take(items, at)
        found = bulk.row_type(some[0]) if is_alike else None
        if found and 0 < prod(found.shape) * dtypes.get(found.dtype).size < _SMALL:
            yield Arrays(some, rows[at], bulk, found)
        else:
            yield Group(some, rows[at])


def _records(items: list[Any], rows: Array, bulk: BulkRecords) -> Iterator[Group]:
    try:
        read = bulk.read(items)
    except RefusedError:  # The ordinary way raises this with the right path.
        read = None
    if read is None:
        yield Group(items, rows)
        return
    all_keys, contents = read
    for at, is_alike in partition(all_keys):
        some, keys = take(items, at), all_keys[at[0]]
        adapter, first = registry.resolve(some[0], "")
        assert isinstance(adapter, ContainerAdapter)
        node = Node(adapter.kind, [], None, adapter.info(first))
        if isinstance(keys, tuple):
            is_alike &= len(keys) <= _MOST_FIELDS and (bool(keys) or node.kind == "dict")
            node.keys = [values.encode(key, "") for key in keys] if is_alike else None
        if is_alike:
            yield Records(some, rows[at], bulk, adapter.mutable, node, keys, take(contents, at))
        else:
            yield Group(some, rows[at])


def _placement(lenders: NumpyBufferFinder | None, array: object) -> Placement:
    found = locate(registry.array_adapter(array), array)
    assert found is not None
    found = lenders.resolve(found) if lenders else found
    if found.file:
        return found._replace(base_size=-1)
    return found._replace(base_size=0) if found.is_borrowed and found.covers_base else found


def partition(keys: list[Any]) -> Iterator[tuple[Array, bool]]:
    """Yield the positions of each distinct key, with `True`, in the order of first appearance.

    If there are too many, the positions of all the rarest keys come last, with `False`.
    """
    if not keys:
        return
    if keys.count(keys[0]) == len(keys):
        yield np.arange(len(keys)), True
        return
    numbers: dict[Hashable, int] = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    codes = np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))
    common = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MOST_GROUPS])
    for code in common:
        yield np.flatnonzero(codes == code), True
    if len(common) < len(numbers):
        yield np.flatnonzero(~np.isin(codes, common)), False


def take(items: Sequence[T], positions: Array) -> list[T]:
    """Return the items at distinct, ascending positions. The result may be `items` itself."""
    if len(positions) == len(items) and isinstance(items, list):
        return items
    return list(map(items.__getitem__, positions.tolist()))


def integers(numbers: Any, count: int) -> Array:
    """Return an array of the `count` integers that an iterable yields."""
    return np.fromiter(numbers, np.int64, count)


def contains(ascending: Array, wanted: Array) -> Array:
    """Return whether each of the `wanted` numbers is in a sorted array."""
    if not len(ascending):
        return np.zeros(len(wanted), bool)
    found: Array = ascending.take(ascending.searchsorted(wanted), mode="clip") == wanted
    return found


def union(some: Iterable[Array]) -> Array:
    """Return the distinct addresses in some arrays, in ascending order."""
    ascending = np.sort(np.concatenate([np.empty(0, np.int64), *some]))
    return ascending.compress(np.diff(ascending, prepend=-1) != 0)
