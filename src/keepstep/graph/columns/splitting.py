"""Splits the items of one sequence into columns."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from keepstep.graph import registry
from keepstep.graph.columns import groups
from keepstep.graph.columns.groups import Arrays, Records, Values, contains, integers, take, union
from keepstep.graph.columns.values import column_of_values
from keepstep.graph.view_positions import NumpyBufferFinder
from keepstep.manifest import columns, dtypes
from keepstep.manifest.columns import Column, narrow
from keepstep.manifest.dtypes import Array
from keepstep.manifest.schema import ArrayInfo

# Lists and tuples of one length, up to this one, have a column for each position.
_MOST_POSITIONS = 64

# Some rows of a column, and the column that has their values.
_Part = tuple[Array, Column]


class Others(NamedTuple):
    """Values that fit no column, and that the caller stores in the ordinary way for `column`."""

    column: Column
    items: list[Any]
    path_of: columns.PathOf


class _Numbers:
    """The numbers of the objects of one type by their addresses. It is -1 until they have one."""

    def __init__(self) -> None:
        self.addresses = self._numbers = np.empty(0, np.int64)

    def add(self, addresses: Array) -> None:
        """Add new addresses, which are in ascending order."""
        at = self.addresses.searchsorted(addresses)
        self.addresses = np.insert(self.addresses, at, addresses)
        self._numbers = np.insert(self._numbers, at, -1)

    def set(self, addresses: Array, numbers: Array) -> None:
        self._numbers[self.addresses.searchsorted(addresses)] = numbers

    def of(self, addresses: Array) -> Array:
        if not len(self.addresses):
            return np.full(len(addresses), -1)
        found = self._numbers.take(self.addresses.searchsorted(addresses), mode="clip")
        return np.where(contains(self.addresses, addresses), found, -1)


class Split:
    """The columns of one sequence. An object that occurs several times is in them once.

    Args:
        taken: The sorted addresses of the objects and of the memory that are stored elsewhere.
        fewest: How many objects of a type it takes to start a column for them.
        lenders: Finds the arrays whose memory tensors borrow.

    Attributes:
        top: The column of the items. Its `ROWS` have no data until `stack` is called.
        others: The values that fit no column.
        fitted: How many arrays and immutable values fit one.
    """

    def __init__(
        self,
        items: list[Any],
        path_of: columns.PathOf,
        taken: Array,
        fewest: int,
        lenders: NumpyBufferFinder | None,
    ) -> None:
        self.others: list[Others] = []
        self.fitted = 0
        self._taken, self._fewest, self._lenders = taken, fewest, lenders
        self._numbers: dict[object, _Numbers] = {}
        self._count = 0
        self._arrays: list[tuple[Column, Arrays]] = []
        self._owners: list[Array] = []
        self._alive: list[list[Any]] = []  # An address is unique only while its object lives.
        self.top = self._column(items, path_of, 0)

    def addresses(self) -> Array:
        """Return the addresses of the objects in the columns, and of their views' bases.

        An address occurs twice if its memory is in the columns both as an array and as a base, or
        as arrays of two shapes.
        """
        return np.concatenate([*self._owners, self._bases()])

    def has(self, obj: object) -> bool:
        """Whether a record or an array is in the columns."""
        bulk = registry.bulk_arrays.get(type(obj))
        kind = bulk.row_type(obj) if bulk else type(obj)
        if (numbers := self._numbers.get(kind)) is None:
            return False
        address = integers(bulk.addresses([obj]) if bulk else [id(obj)], 1)
        return bool(contains(numbers.addresses, address)[0])

    def stack(self) -> None:
        """Copy the arrays' values into their columns, and number the bases of the views."""
        # Addresses differ between processes, so the bases are numbered in the order of their use.
        used = [column.places[0] for column, _ in self._arrays if column.places]
        bases, first = np.unique(np.concatenate([np.empty(0, np.int64), *used]), return_index=True)
        order = first.argsort().argsort()
        for column, group in self._arrays:
            column.data = dtypes.empty(group.type.dtype, (column.count, *group.type.shape))
            group.bulk.stack(group.items, column.data)
            if column.places:
                numbers = order[bases.searchsorted(column.places[0])], *column.places[1:]
                column.places = tuple(map(narrow, numbers))

    def _bases(self) -> Array:
        return union([column.places[0] for column, _ in self._arrays if column.places])

    def _column(self, items: list[Any], path_of: columns.PathOf, depth: int) -> Column:
        parts: list[_Part] = []
        is_other = np.ones(len(items), bool)
        for group in groups.groups_of(items):
            if isinstance(group, Values):
                parts += self._values(group, path_of)
            elif isinstance(group, Arrays | Records) and depth < groups.MAX_DEPTH:
                some: list[Arrays] | list[Records]
                some = _by_length(group) if isinstance(group, Records) else [group]
                for alike in some:
                    parts += self._objects(alike, path_of, depth)
        for rows, _ in parts:
            is_other[rows] = False
        if is_other.any() or not parts:
            rows = np.flatnonzero(is_other)
            parts.append((rows, self._others(take(items, rows), path_of, rows)))
        if len(parts) == 1:
            return parts[0][1]
        which = np.empty(len(items), np.min_scalar_type(len(parts)))
        for number, (rows, _) in enumerate(parts):
            which[rows] = number
        return Column(columns.MIXED, len(items), which, [part for _, part in parts])

    def _others(self, items: list[Any], path_of: columns.PathOf, rows: Array) -> Column:
        column = Column(columns.OTHERS, len(items))
        self.others.append(Others(column, items, columns.path_in_part(path_of, rows)))
        return column

    def _values(self, group: Values, path_of: columns.PathOf) -> list[_Part]:
        rows, column = column_of_values(
            group, lambda items, rows: self._others(items, path_of, rows)
        )
        self.fitted += len(rows)
        return [(rows, column)] if len(rows) else []

    def _objects(self, group: Arrays | Records, path_of: columns.PathOf, depth: int) -> list[_Part]:
        """Return a column of the objects that are new, and one that refers to the known ones."""
        kind = group.type if isinstance(group, Arrays) else type(next(iter(group.objects())))
        if len(group.items) < self._fewest and kind not in self._numbers:
            return []
        numbers = self._numbers.setdefault(kind, _Numbers())
        found = group.addresses()
        addresses, first, inverse = np.unique(found, return_index=True, return_inverse=True)
        is_new = ~(contains(numbers.addresses, addresses) | contains(self._taken, addresses))
        at = np.sort(first[is_new])
        places: tuple[Array, ...] = ()
        if isinstance(group, Arrays) and group.type.is_view and len(at):
            places = group.only(at).places(self._lenders)
            is_free = ~contains(self._taken, places[0]) & (places[1] >= 0)
            is_new[inverse[at]] = is_free
            at, places = at[is_free], tuple(some[is_free] for some in places)
        parts: list[_Part] = []
        if len(at):
            new, addresses_of_new = group.only(at), addresses[is_new]
            numbers.add(addresses_of_new)
            self._alive.append(new.items)
            self._owners += [] if places else [addresses_of_new]
            if isinstance(new, Arrays):
                parts.append((new.rows, self._rows(new, places)))
            else:
                below = columns.path_in_part(path_of, new.rows)
                parts.append((new.rows, self._records(new, below, depth + 1)))
            positions = np.empty(len(found), np.int64)
            positions[at] = np.arange(self._count, self._count + len(at))
            numbers.set(addresses_of_new, positions[first[is_new]])
            self._count += len(at)
        if len(at) < len(found):
            # A record that contains itself has no number yet, and is left to the ordinary way.
            known = numbers.of(addresses)[inverse]
            known[at] = -1
            if len(rows := group.rows[known >= 0]):
                parts.append((rows, Column(columns.SHARED, len(rows), narrow(known[known >= 0]))))
                self.fitted += len(rows)
        return parts

    def _rows(self, group: Arrays, places: tuple[Array, ...]) -> Column:
        origin, dtype, shape, device, _ = group.type
        row = ArrayInfo("", dtype, shape, origin, device=device)
        column = Column(columns.ROWS, len(group.items), row=row, places=places)
        self._arrays.append((column, group))
        self.fitted += column.count
        return column

    def _records(self, group: Records, path_of: columns.PathOf, depth: int) -> Column:
        count, flat = len(group.items), list(chain.from_iterable(group.contents))
        column = Column(columns.RECORDS, count, record=group.node)
        width = len(group.node.keys or group.contents[0])
        if group.node.keys is None or not width:
            lengths = group.lengths()
            if not 0 < width <= _MOST_POSITIONS or (lengths != width).any():
                column.form, column.data = columns.RAGGED, narrow(lengths)
                column.parts = [self._column(flat, columns.path_in_ragged(path_of, lengths), depth)]
                return column
        for position, segment in enumerate(columns.segments_of(group.node, width)):
            below = columns.path_in_field(path_of, segment)
            column.parts.append(self._column(flat[position::width], below, depth))
        return column


def _by_length(group: Records) -> list[Records]:
    """Set the few lists or tuples of an unusual length apart, so that the rest have fields."""
    if group.node.keys is not None:
        return [group]
    lengths = group.lengths()
    is_usual = lengths == np.bincount(lengths).argmax()
    if not 0.75 <= is_usual.mean() < 1:
        return [group]
    return [group.only(np.flatnonzero(chosen)) for chosen in (is_usual, ~is_usual)]
