"""Makes a column of immutable values that all have one class."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keepstep.graph.columns.groups import Values, integers, take
from keepstep.manifest import columns, dtypes
from keepstep.manifest.columns import Column, narrow
from keepstep.manifest.dtypes import Array


def column_of_values(
    group: Values, others: Callable[[list[Any], Array], Column]
) -> tuple[Array, Column]:
    """Return the rows whose values fit a column, and that column.

    `others` returns a column that stores the given values, at the given rows, in the ordinary way.
    """
    items, rows, count = group.items, group.rows, len(group.items)
    cls = type(items[0])
    if items[0] is None:
        return rows, Column(columns.NONE, count, np.zeros(count, np.uint8))
    if cls is float or cls is bool:
        return rows, Column(columns.NUMBERS, count, np.fromiter(items, cls, count))
    if cls is int:
        return _of_integers(items, rows)
    if cls is str:
        return rows, _of_strings(items)
    if issubclass(cls, np.generic) and _is_plain_number(cls):
        return rows, Column(columns.SCALARS, count, np.fromiter(items, cls, count))
    # Such values are often a few objects again and again, as an enum's members are.
    _, first, index = np.unique(
        integers(map(id, items), count), return_index=True, return_inverse=True
    )
    at = np.sort(first)
    distinct = others(take(items, at), rows[at])
    return rows, Column(columns.LOOKUP, count, narrow(at.searchsorted(first)[index]), [distinct])


def _is_plain_number(cls: type[np.generic]) -> bool:
    dtype = np.dtype(cls)
    return dtype.type is cls and dtype.kind in "biufc" and dtypes.name_of(dtype) is not None


def _of_integers(items: list[int], rows: Array) -> tuple[Array, Column]:
    try:
        numbers = integers(items, len(items))
    except OverflowError:
        at = np.flatnonzero([-(2**63) <= item < 2**63 for item in items])
        numbers, rows = integers(take(items, at), len(at)), rows[at]
    return rows, Column(columns.NUMBERS, len(rows), narrow(numbers))


def _of_strings(items: list[str]) -> Column:
    distinct = list(dict.fromkeys(items))
    data = np.frombuffer("".join(distinct).encode("utf-8", "surrogatepass"), np.uint8)
    lengths = narrow(integers(map(len, distinct), len(distinct)))
    text = Column(columns.TEXT, len(distinct), lengths, [Column(columns.NUMBERS, len(data), data)])
    if len(distinct) == len(items):
        return text
    positions = dict(zip(distinct, range(len(distinct)), strict=True))
    index = narrow(integers(map(positions.__getitem__, items), len(items)))
    return Column(columns.LOOKUP, len(items), index, [text])
