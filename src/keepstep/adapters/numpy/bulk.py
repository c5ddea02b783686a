"""Stacks many small NumPy arrays into one and back, for columns."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter, sub
from typing import Any

import numpy as np

from keepstep.graph.adapter import BulkArrays, Placement, RowType
from keepstep.manifest import dtypes
from keepstep.manifest.dtypes import Array

# NumPy needs temporary memory for each array that it concatenates.
_BATCH = 4096


def _addresses(arrays: Iterable[Array]) -> list[int]:
    return [interface["data"][0] for interface in map(attrgetter("__array_interface__"), arrays)]


class BulkNumpy(BulkArrays):
    """Handles arrays of the class `ndarray` itself."""

    origin = "numpy"

    def traits(self, arrays: list[Array]) -> list[Hashable]:
        getters = [attrgetter(name) for name in ("dtype", "shape", "flags.num")]
        first, count = arrays[0], len(arrays)
        if all(list(map(get, arrays)).count(get(first)) == count for get in getters):
            return [None] * count
        return list(zip(*(map(get, arrays) for get in getters), strict=True))

    def row_type(self, array: Array) -> RowType | None:
        name, flags = dtypes.name_of(array.dtype), array.flags
        if name is None or not flags.c_contiguous or array.dtype != dtypes.to_numpy(name):
            return None
        return RowType(self.origin, name, array.shape, "", not (flags.owndata and flags.writeable))

    def addresses(self, arrays: list[Array]) -> Iterable[int]:
        return map(id, arrays)

    def places(
        self, arrays: list[Array], one_by_one: Callable[[list[Any]], Iterable[Placement]]
    ) -> tuple[Iterable[Any], Iterable[int], Iterable[int]]:
        bases: list[Any] = list(map(attrgetter("base"), arrays))
        ids = list(map(id, bases))
        distinct = dict(zip(ids, bases, strict=True))
        if not all(type(base) is np.ndarray and base.base is None for base in distinct.values()):
            return super().places(arrays, one_by_one)
        starts = dict(zip(distinct, _addresses(distinct.values()), strict=True))
        offsets = map(sub, _addresses(arrays), map(starts.__getitem__, ids))
        return ids, map(attrgetter("nbytes"), bases), offsets

    def stack(self, arrays: list[Array], out: Array) -> None:
        for start in range(0, len(arrays), _BATCH):
            batch, rows = arrays[start : start + _BATCH], out[start : start + _BATCH]
            if out.ndim == 1:
                np.concatenate(batch, None, rows)
            else:
                np.concatenate(batch, 0, rows.reshape(-1, *out.shape[2:]))

    def unstack(self, like: object, device: object, saved_device: str, rows: Array) -> list[Array]:
        if rows.ndim == 1:  # Iterating would give scalars.
            return [rows[position, ...].copy() for position in range(len(rows))]
        return list(map(np.ndarray.copy, rows))

    def fill(self, arrays: list[Array], rows: Array) -> None:
        for array, row in zip(arrays, rows, strict=True):
            array[...] = row
