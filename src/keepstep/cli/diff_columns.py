"""Finds which items differ between two sequences that are stored as columns.

Equal sequences can have different columns, as when only one of them holds views, so `keepstep diff`
cannot compare the stored arrays. Nor can it afford an ordinary entry for each item.
"""

from operator import ne

import numpy as np

from keepstep.cli import measures
from keepstep.graph.columns.groups import MAX_DEPTH
from keepstep.graph.columns.stored import StoredColumns
from keepstep.manifest import columns
from keepstep.manifest.columns import Column
from keepstep.manifest.dtypes import Array

# What is known about a pair of values. A record has the highest verdict of its fields.
SAME, UNKNOWN, DIFFERENT = 0, 1, 2


class Comparison:
    """Compares the items at equal positions. `tolerance` applies to the values of arrays."""

    def __init__(
        self, first: StoredColumns, second: StoredColumns, tolerance: float | None
    ) -> None:
        self._first, self._second, self._tolerance = first, second, tolerance

    def verdicts(self) -> Array:
        """Return a verdict for each position that both sequences have."""
        one, other = self._first.top, self._second.top
        rows = np.arange(min(one.count, other.count))
        return self._rows(one, rows, other, rows, 0)

    def _rows(self, one: Column, rows: Array, other: Column, others: Array, depth: int) -> Array:
        found = np.full(len(rows), UNKNOWN, np.uint8)
        if depth <= MAX_DEPTH:  # Shared records can lead deeper than any column is nested.
            for at, source, own in self._first.sources(one, rows):
                for inner, their_source, theirs in self._second.sources(other, others[at]):
                    found[at[inner]] = self._alike(source, own[inner], their_source, theirs, depth)
        return found

    def _alike(
        self, one: Column, rows: Array, other: Column, others: Array, depth: int
    ) -> Array | int:
        """Compare rows of two columns that hold their own values."""
        if _layout(one) != _layout(other) or one.form == columns.OTHERS:
            return UNKNOWN
        if one.form == columns.RECORDS:
            fields = zip(one.parts, other.parts, strict=True)
            found: Array = np.max([self._rows(a, rows, b, others, depth + 1) for a, b in fields], 0)
            return found
        if one.form == columns.RAGGED:
            return self._ragged(one, rows, other, others, depth)
        if one.form == columns.ROWS:
            return self._arrays(one.data[rows], other.data[others], one.row.dtype)
        if one.form == columns.TEXT:
            a, b = self._first.values(one, rows), self._second.values(other, others)
            return np.where(list(map(ne, a, b)), DIFFERENT, SAME)
        x, y = one.data[rows], other.data[others]
        return np.where((x != y) & ((x == x) | (y == y)), DIFFERENT, SAME)

    def _ragged(self, one: Column, rows: Array, other: Column, others: Array, depth: int) -> Array:
        is_as_long = one.data[rows] == other.data[others]
        lengths = one.data[rows].astype(np.int64) * is_as_long
        items, theirs = (columns.item_rows(*of, lengths) for of in ((one, rows), (other, others)))
        found = np.where(is_as_long, SAME, UNKNOWN)
        verdicts = self._rows(one.parts[0], items, other.parts[0], theirs, depth + 1)
        np.maximum.at(found, np.repeat(np.arange(len(rows)), lengths), verdicts)
        return found

    def _arrays(self, first: Array, second: Array, dtype: str) -> Array:
        x, y = first.reshape(len(first), -1), second.reshape(len(second), -1)
        differs = (x.view(np.uint8) != y.view(np.uint8)).any(1)
        found: Array = DIFFERENT * differs
        if self._tolerance is not None and measures.is_numeric(dtype):
            with np.errstate(all="ignore"):
                gaps = np.abs(measures.widened(x[differs]) - measures.widened(y[differs])).max(1)
            found[differs] = np.where(np.isnan(gaps), UNKNOWN, DIFFERENT * (gaps > self._tolerance))
        return found


def _layout(column: Column) -> tuple[object, ...]:
    # Integers are stored in the smallest dtype that holds them all, so only its kind matters.
    kind = column.data.dtype.kind.replace("u", "i") if column.form in columns.IMMUTABLE else ""
    row = column.row
    return column.form, kind, row.dtype, row.shape, column.record.keys, len(column.parts)
