"""Pairs the items of a live sequence with the rows of saved columns, many at a time."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from keepstep.graph import registry, values
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter, ValueAdapter
from keepstep.graph.columns import groups
from keepstep.graph.columns.groups import Arrays, Group, Records, Values
from keepstep.graph.columns.stored import StoredColumns
from keepstep.graph.live import Resolved
from keepstep.manifest import columns
from keepstep.manifest.columns import Column, PathOf
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, NodeRef

# How deeply layouts are compared. There has to be a limit, since a record may contain itself.
_DEEPEST = 3


class Pair(NamedTuple):
    """Some live values, and the row of `column` that was saved in the place of each.

    Attributes:
        path_of: Returns the path of the value at a position in `live`.
        fits: Whether the live values have the column's type, so that they can be handled together.
            If not, each has to be matched in the ordinary way.
        are_items: Whether the values are the sequence's own items, and not parts of those.
    """

    live: Group
    column: Column
    rows: Array
    path_of: PathOf
    fits: bool = False
    are_items: bool = False

    def only(self, at: Array) -> "Pair":
        """Return the pair of the values at some ascending positions."""
        path_of = columns.path_in_part(self.path_of, at)
        return self._replace(live=self.live.only(at), rows=self.rows[at], path_of=path_of)


def pairs(stored: StoredColumns, items: list[Any], path: str) -> Iterator[Pair]:
    """Pair the records and arrays in a live sequence with those at the same paths in a saved one.

    Records vary, and a saved one need not have the layout of the live one at its position. Live
    values of another layout are therefore left out, so that the saved ones replace them. They are a
    mismatch only in a field that has one saved layout, which none of the live values has.
    """
    count = min(len(items), stored.top.count)
    path_of = columns.path_in_sequence(path)
    return _pairs(stored, stored.top, np.arange(count), items[:count], path_of, False)


def _pairs(
    stored: StoredColumns,
    column: Column,
    rows: Array,
    items: list[Any],
    path_of: PathOf,
    varies: bool,
) -> Iterator[Pair]:
    """Pair the values of one field. `varies` says that it is a part of a field that varies."""
    found: list[Pair] = []
    for group in groups.groups_of(items):
        for at, source, own in stored.sources(column, rows[group.rows]):
            if not isinstance(group, Values):
                below = columns.path_in_part(path_of, group.rows[at])
                pair = Pair(group.only(at), source, own, below, are_items=column is stored.top)
                found += _by_fit(pair)
    varies = varies or (bool(found) and _has_several_layouts(stored, column))
    alike = [pair if pair.fits else _with_saved_layout(stored, pair) for pair in found]
    may_replace = varies or any(pair.live.items for pair in alike)
    for pair, part in zip(found, alike, strict=True):
        # Arrays that are the items themselves may be weights, whose shapes must be checked.
        is_strict = not may_replace or (pair.are_items and not isinstance(pair.live, Records))
        if pair.fits or is_strict or groups.hold_objects(pair.live.items):
            yield pair
        elif part.live.items:
            yield part
        if pair.fits and isinstance(pair.live, Records):
            yield from _fields(stored, pair, pair.live, varies)


def _has_several_layouts(stored: StoredColumns, column: Column) -> bool:
    """Whether a field's saved values differ in kind, apart from `None` and ordinary entries."""
    layouts = {
        (one.row.dtype, one.row.shape, one.record.kind, *(one.record.keys or [len(one.parts)]))
        if one.form in columns.NUMBERED
        else None
        for _, one, _ in stored.sources(column, np.arange(column.count))
        if one.form not in (columns.NONE, columns.OTHERS)
    }
    return len(layouts) > 1


def _with_saved_layout(stored: StoredColumns, pair: Pair) -> Pair:
    """Of live values that do not fit their column, return those that are like the saved ones."""
    if pair.column.form != columns.OTHERS and type(pair.live) is not Group:
        return pair.only(np.arange(0))
    both = zip(pair.live.items, stored.entries(pair.column, pair.rows), strict=True)
    return pair.only(np.flatnonzero([_has_layout(stored.graph, *one) for one in both]))


def _by_fit(pair: Pair) -> list[Pair]:
    live, column = pair.live, pair.column
    if isinstance(live, Arrays):
        saved = column.row.origin, column.row.dtype, column.row.shape
        return [pair._replace(fits=column.form == columns.ROWS and live.type[:3] == saved)]
    if not isinstance(live, Records):
        return [pair]
    fits = column.form in (columns.RECORDS, columns.RAGGED) and live.node == column.record
    # A tuple under `Attributes` may have untracked items, which only its adapter can keep.
    fits &= live.is_mutable or type(live.items[0]) is not Resolved
    if not fits or column.form == columns.RAGGED or live.node.keys is not None:
        return [pair._replace(fits=fits)]
    is_whole = live.lengths() == len(column.parts)
    both = (np.flatnonzero(is_whole), True), (np.flatnonzero(~is_whole), False)
    return [pair.only(at)._replace(fits=fits) for at, fits in both if len(at)]


def _fields(stored: StoredColumns, pair: Pair, live: Records, varies: bool) -> Iterator[Pair]:
    column = pair.column
    if column.form == columns.RAGGED:
        lengths = np.minimum(live.lengths(), column.data[pair.rows].astype(np.int64))
        flat = list(chain.from_iterable(map(islice, live.contents, lengths.tolist())))
        path_of = columns.path_in_ragged(pair.path_of, lengths)
        rows = columns.item_rows(column, pair.rows, lengths)
        yield from _pairs(stored, column.parts[0], rows, flat, path_of, varies)
        return
    flat, width = list(chain.from_iterable(live.contents)), len(column.parts)
    for position, segment in enumerate(columns.segments_of(column.record, width)):
        path_of = columns.path_in_field(pair.path_of, segment)
        part, items = column.parts[position], flat[position::width]
        yield from _pairs(stored, part, pair.rows, items, path_of, varies)


def _has_layout(graph: SavedGraph, item: object, entry: Entry, depth: int = 0) -> bool:
    """Whether a live value has the keys, the dtypes and the shapes of a saved one."""
    adapter, obj = registry.resolve(item, "")
    if isinstance(adapter, ArrayAdapter) and type(entry) is ArrayRef:
        view, info = adapter.view(obj), graph.arrays[entry.index]
        return (view.dtype, view.shape) == (info.dtype, info.shape)
    if isinstance(adapter, ContainerAdapter) and (node := graph.node(entry)):
        keys, _, children = values.split(adapter.children(obj), adapter.kind, "")
        if (adapter.kind, keys, len(children)) != (node.kind, node.keys, len(node.values)):
            return False
        both = zip(children, node.values, strict=True)
        return depth >= _DEEPEST or all(_has_layout(graph, *one, depth + 1) for one in both)
    is_value = isinstance(adapter, ValueAdapter) and not isinstance(entry, ArrayRef | NodeRef)
    return is_value or (depth > 0 and (obj is None or entry is None))
