"""Reads a sequence's stored columns, and validates them so that later code can trust them.

Every row is backed by at least one stored byte or entry, and `validate` allows no column to be used
twice. So the memory that a sequence takes is proportional to the size of its checkpoint.
"""

from collections.abc import Callable

import numpy as np
from msgspec import structs

from keepstep.manifest import columns, dtypes
from keepstep.manifest.columns import Column
from keepstep.manifest.saved import RECORDS, SEQUENCES, SavedGraph
from keepstep.manifest.schema import ArrayRef, Atom, Entry, Key, Node, NodeRef
from keepstep.runtime.errors import CorruptError

# A writer nests records 8 deep, and each level may be inside a `MIXED` column.
_MAX_DEPTH = 24
# The kinds of dtype that each form of one-dimensional array may have.
_DTYPE_KINDS = {
    columns.NUMBERS: "biuf",
    columns.SCALARS: "biufc",
    columns.NONE: "u",
    columns.SHARED: "u",
}


def read(
    graph: SavedGraph, index: int, path: str, read_array: Callable[[int], dtypes.Array]
) -> Column:
    """Read the columns of the sequence at the node `index`, or raise `CorruptError`."""
    node, reader = graph.nodes[index], _Reader(graph, path, read_array)
    is_sequence = node.keys == [columns.EVERY] and columns.as_ordinary(node).kind in SEQUENCES
    reader.require(is_sequence, "they are not those of a sequence")
    top = reader.column(node.values[0], 0)
    reader.require(top.count == (node.info or {}).get("length"), "their length is wrong")
    return top


class _Reader:
    def __init__(
        self, graph: SavedGraph, path: str, read_array: Callable[[int], dtypes.Array]
    ) -> None:
        self._graph, self._path, self._read_array = graph, path, read_array
        self._numbered = 0

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise CorruptError(
                f"The columns of {self._path or 'the root'!r} are invalid: {cause}. The checksums "
                "match, so the checkpoint was written wrongly. Restore another one."
            )

    def column(self, entry: Entry, depth: int) -> Column:
        self.require(isinstance(entry, NodeRef | ArrayRef) and depth < _MAX_DEPTH, "one is missing")
        if isinstance(entry, ArrayRef):
            return self._array(entry.index)
        assert isinstance(entry, NodeRef)
        node = self._graph.nodes[entry.index]
        if node.kind == "list" and node.keys is None:
            return Column(columns.OTHERS, len(node.values), others=entry)
        form = (node.info or {}).get("form")
        self.require(node.kind == columns.COLUMN and node.values, "one is of an unknown kind")
        if form == columns.RECORDS:
            return self._records(node, [self.column(part, depth + 1) for part in node.values])
        self.require(form in columns.INDEX_KEYS and len(node.values) > 1, "one has no known form")
        data = self._integers(node.values[0])
        parts = [self.column(part, depth + 1) for part in node.values[1:]]
        column = Column(str(form), len(data), data, parts)
        if form == columns.VIEWS:
            return self._views(column)
        self.require(self._fits_its_parts(column), "an index or a length is out of range")
        if form == columns.RAGGED:
            record = column.record = structs.replace(columns.as_ordinary(node), keys=None)
            is_empty_dict = record.kind == "dict" and not parts[0].count
            self.require(is_empty_dict or record.kind in ("list", "tuple"), "a kind is unknown")
            record.keys = [] if is_empty_dict else None
            self._numbered += column.count
        return column

    def _array(self, index: int) -> Column:
        info = self._graph.arrays[index]
        self.require(info.shape and 0 not in info.shape[1:], f"{info.key!r} has no rows")
        if info.origin.startswith(columns.ROWS_PREFIX):
            origin = info.origin.removeprefix(columns.ROWS_PREFIX)
            row = structs.replace(info, shape=info.shape[1:], origin=origin, role="", place="")
            self._numbered += info.shape[0]
            return Column(columns.ROWS, info.shape[0], self._read_array(index), row=row)
        form, data = info.origin.removeprefix(columns.PREFIX), self._read_array(index)
        is_known = data.ndim == 1 and data.dtype.kind in _DTYPE_KINDS.get(form, "")
        self.require(is_known, f"{info.key!r} has the wrong origin, dtype or shape")
        if form == columns.SHARED:
            self.require(_are_below(data, self._numbered), "an index is out of range")
        return Column(form, len(data), data)

    def _integers(self, entry: Entry) -> dtypes.Array:
        self.require(type(entry) is ArrayRef, "an index is missing")
        assert isinstance(entry, ArrayRef)
        data = self._read_array(entry.index)
        self.require(data.ndim == 1 and data.dtype.kind == "u", "an index is not one of integers")
        return data

    def _records(self, node: Node, parts: list[Column]) -> Column:
        record, count = columns.as_ordinary(node), parts[0].count
        kinds = ("list", "tuple") if record.keys is None else ("dict", *RECORDS)
        self.require(record.kind in kinds, "a kind is unknown")
        self.require(all(map(_is_name, record.keys or ())), "a key is no string or integer")
        self.require(all(part.count == count for part in parts), "their lengths differ")
        self._numbered += count
        return Column(columns.RECORDS, count, parts=parts, record=record)

    def _views(self, column: Column) -> Column:
        found = [(part.form, part.count) for part in column.parts]
        forms = columns.NUMBERS, columns.NUMBERS, columns.ROWS
        self.require(found == [(form, column.count) for form in forms], "views lack their places")
        sizes, offsets, rows = column.parts
        self.require(sizes.data.dtype.kind == offsets.data.dtype.kind == "u", "a place is invalid")
        rows.places = column.data, sizes.data, offsets.data
        return rows

    def _fits_its_parts(self, column: Column) -> bool:
        data, parts = column.data, column.parts
        if column.form == columns.MIXED:
            return _are_below(data, len(parts)) and [part.count for part in parts] == (
                np.bincount(data.astype(np.intp), minlength=len(parts)).tolist()
            )
        total = parts[0].count
        if len(parts) > 1:
            return False
        if column.form == columns.LOOKUP:
            return _are_below(data, total)
        if column.form == columns.TEXT:
            try:
                total = len(columns.text_of(column)) if parts[0].form == columns.NUMBERS else -1
            except UnicodeDecodeError:
                return False
        return _are_below(data, total + 1) and int(data.sum(dtype=np.uint64)) == total


def _is_name(key: Key) -> bool:
    return type(key) in (str, int) or (type(key) is Atom and key.kind in ("str", "int"))


def _are_below(numbers: dtypes.Array, limit: int) -> bool:
    return not len(numbers) or int(numbers.max()) < limit
