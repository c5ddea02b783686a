"""Gives access to a saved sequence's columns, and *expands* rows into ordinary nodes and arrays.

Code that needs one item at a time, such as a foreign format's writer or a `keep_live` pattern,
works on expanded rows. That is as slow as a sequence without columns, and has the same result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, Protocol

import numpy as np
from msgspec import structs

from keepstep.graph import values, view_positions
from keepstep.manifest import column_reading, columns, paths
from keepstep.manifest.columns import Column
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Entry, Node, NodeRef
from keepstep.runtime.walking import walking


class ArrayStore(Protocol):
    """The arrays of an open checkpoint, by their indices in its graph."""

    def read_array(self, array: int) -> Array:
        """Read a whole array into new memory, and verify it."""

    def add_array(self, info: ArrayInfo, values: Array) -> int:
        """Add an array that is not in the checkpoint's files, and return its index."""


class StoredColumns:
    """The validated columns of the sequence at the node `index`, read into memory.

    Attributes:
        top: The column that has a row for each item.
        expanded: The entry of each record and array that has been expanded, by column and row.
    """

    def __init__(self, graph: SavedGraph, index: int, path: str, store: ArrayStore) -> None:
        self.graph, self._index, self._path, self._store = graph, index, path, store
        self.top = column_reading.read(graph, index, path, store.read_array)
        self.expanded: dict[Column, dict[int, Entry]] = defaultdict(dict)
        self._values: dict[Column, list[Any]] = {}
        self._positions: dict[Column, Array] = {}
        self._numbered = [column for column in self.top.walk() if column.form in columns.NUMBERED]
        self._ends = np.cumsum([column.count for column in self._numbered], dtype=np.int64)

    def expand(self) -> None:
        """Replace the sequence's node in the graph by one with an ordinary entry for each item."""
        node = columns.as_ordinary(self.graph.nodes[self._index])
        with walking():
            node.values = self.entries(self.top, np.arange(self.top.count))
        self.graph.set_node(self._index, node)

    def expand_only(self, rows: Array) -> None:
        """Replace the sequence's node by a dict of only some items, which keep their paths."""
        with walking():
            entries = self.entries(self.top, rows)
        self.graph.set_node(self._index, Node("dict", entries, list(map(str, rows.tolist()))))

    def sources(self, column: Column, rows: Array) -> Iterator[tuple[Array, Column, Array]]:
        """Follow some rows of a column to the columns that hold their values.

        For each of those, yield the ascending positions in `rows`, the column, and its own rows.
        """
        if column.form == columns.LOOKUP:
            yield from self.sources(column.parts[0], column.data[rows].astype(np.int64))
        elif column.form == columns.MIXED:
            which, positions = column.data[rows], self._positions_in_parts(column)[rows]
            for number in np.flatnonzero(np.bincount(which.astype(np.intp))).tolist():
                at = np.flatnonzero(which == number)
                for inner, source, own in self.sources(column.parts[number], positions[at]):
                    yield at[inner], source, own
        elif column.form == columns.SHARED:
            numbers = column.data[rows].astype(np.int64)
            owners = self._ends.searchsorted(numbers, "right")
            for owner in np.flatnonzero(np.bincount(owners)):
                at, source = np.flatnonzero(owners == owner), self._numbered[owner]
                yield at, source, numbers[at] - (self._ends[owner] - source.count)
        elif len(rows):
            yield np.arange(len(rows)), column, rows

    def entries(self, column: Column, rows: Array) -> list[Entry]:
        """Return an ordinary entry for each of some rows. A shared object gets one entry."""
        found: list[Entry] = [None] * len(rows)
        for at, source, own in self.sources(column, rows):
            if source.form == columns.OTHERS:
                by_row = self.graph.nodes[source.others.index].values
                entries = list(map(by_row.__getitem__, own.tolist()))
            elif source.form in columns.NUMBERED:
                known = self.expanded[source]
                if new := sorted({row for row in own.tolist() if row not in known}):
                    known.update(zip(new, self._objects(source, np.array(new)), strict=True))
                entries = list(map(known.__getitem__, own.tolist()))
            else:
                entries = list(map(values.encode, self.values(source, own), repeat(self._path)))
            for position, entry in zip(at.tolist(), entries, strict=True):
                found[position] = entry
        return found

    def values(self, column: Column, rows: Array) -> list[Any]:
        """Return the values in some rows of a column whose form is in `IMMUTABLE`."""
        if column not in self._values:
            self._values[column] = columns.values_of(column)
        return list(map(self._values[column].__getitem__, rows.tolist()))

    def edges(self, column: Column, rows: Array) -> list[Edge]:
        """Like `entries`, but return an edge to each, from a new node that nothing leads to."""
        if not len(rows):
            return []
        holder = self.graph.add_node(Node("list", self.entries(column, rows)))
        return [Edge(holder.index, position) for position in range(len(rows))]

    def _positions_in_parts(self, mixed: Column) -> Array:
        """Return which row of its part each row of a `MIXED` column is."""
        if mixed not in self._positions:
            counts = np.array([part.count for part in mixed.parts])
            starts = np.repeat(counts.cumsum() - counts, counts)
            positions = self._positions[mixed] = np.empty(mixed.count, np.int64)
            positions[mixed.data.argsort(kind="stable")] = np.arange(mixed.count) - starts
        return self._positions[mixed]

    def _objects(self, column: Column, rows: Array) -> list[Entry]:
        if column.form == columns.ROWS:
            return [self._array(column, row) for row in rows.tolist()]
        if column.form == columns.RAGGED:
            lengths = column.data[rows].astype(np.int64)
            flat = self.entries(column.parts[0], columns.item_rows(column, rows, lengths))
        else:
            lengths = np.full(len(rows), len(column.parts))
            fields = [self.entries(part, rows) for part in column.parts]
            flat = list(chain.from_iterable(zip(*fields, strict=True)))
        nodes = (structs.replace(column.record, values=v) for v in columns.cut(flat, lengths))
        return list(map(self.graph.add_node, nodes))

    def _array(self, column: Column, row: int) -> Entry:
        place = view_positions.OWN
        if column.places:
            place = view_positions.place_of_row(self._path, *(int(p[row]) for p in column.places))
        info = structs.replace(column.row, key=f"{column.row.key}[{row}]", place=place)
        return ArrayRef(self._store.add_array(info, column.data[row, ...]))


# Returns the columns at a node, given its index and its path.
ReadColumns = Callable[[int, str], StoredColumns]


def sequences(graph: SavedGraph, root: Edge = ROOT) -> dict[str, int]:
    """Return the index of each node under `root` that is stored as columns, by its first path."""
    found: dict[int, str] = {}
    if any(map(columns.is_columns, graph.nodes)):
        walk = graph.walk(graph.at(root), enter=lambda ref: not columns.is_columns(graph.node(ref)))
        for path, entry in walk:
            if type(entry) is NodeRef:
                found.setdefault(entry.index, path)
    return {path: index for index, path in found.items()}


def find(graph: SavedGraph, path: str, read: ReadColumns) -> Edge | None:
    """Return the edge at a path, or `None`. Of any columns on the way, expand only one item."""
    start, rest = ROOT, path
    while (route := graph.route(rest, start)) is None:
        if (found := _first_columns(graph, rest, start)) is None:
            return None
        above, index = found
        position, _, rest = rest[len(above) :].lstrip("/").partition("/")
        stored = read(index, above)
        if len(position) > 18 or str(row := int(position)) != position or row >= stored.top.count:
            return None
        start = stored.edges(stored.top, np.array([row]))[0]
    return route[-1]


def expand_along(graph: SavedGraph, path: str, read: ReadColumns) -> None:
    """Expand the sequences into whose items a path leads."""
    while found := _first_columns(graph, path, ROOT):
        read(found[1], found[0]).expand()


def _first_columns(graph: SavedGraph, path: str, start: Edge) -> tuple[str, int] | None:
    """Return the path and the node of the first columns into whose items a path leads."""
    above = ""
    for segment in path.split("/"):
        route = graph.route(above, start) if segment.isdecimal() else None
        entry = graph.at(route[-1]) if route else None
        if type(entry) is NodeRef and columns.is_columns(graph.node(entry)):
            return above, entry.index
        above = paths.join(above, segment)
    return None
