"""Statistics of one array, and the difference between two, computed one box at a time."""

import math
from dataclasses import dataclass

import numpy as np

from keepstep.convert import items
from keepstep.convert.items import BoxReader
from keepstep.manifest import dtypes
from keepstep.storage.progress_bar import ProgressListener


@dataclass
class Stats:
    """Statistics of an array. The range and the mean cover only its finite elements.

    For a complex array, they are computed from the magnitudes.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass
class Difference:
    """How two arrays of one shape differ.

    Attributes:
        elements: How many elements differ. Arrays of the same dtype are compared bit for bit.
        largest: The largest absolute difference. It is infinite if only one side has a NaN.
        relative: The norm of the difference, divided by the norm of the first array.
    """

    elements: int = 0
    largest: float | None = None
    relative: float | None = None


def is_numeric(dtype: str) -> bool:
    """Whether NumPy can do arithmetic on a dtype."""
    return dtype not in ("complex32", "float4_e2m1fn_x2") and dtype[0] not in "SUdt"


def widened(window: dtypes.Array) -> dtypes.Array:
    """Convert numbers to 64-bit floats, or to complex numbers of those."""
    return window.astype(complex if window.dtype.kind == "c" else float)


def stats(reader: BoxReader, array: int, progress: ProgressListener) -> Stats:
    """Compute the statistics of an array. A non-numeric array is only read and verified."""
    info, found = reader.stored.graph.arrays[array], Stats()
    count, total, scale = 0, 0.0, max(math.prod(info.shape), 1)
    for box in items.chunk_boxes(info.shape, info.dtype):
        data = reader.raw(array, box)
        elements = dtypes.view(data, info.dtype, (-1,)) if is_numeric(info.dtype) else np.empty(0)
        for _, window in items.windows(elements):
            with np.errstate(all="ignore"):
                wide = np.abs(widened(window)) if window.dtype.kind == "c" else widened(window)
                if not (finite := np.isfinite(wide)).all():
                    found.nan += (nans := int(np.isnan(wide).sum()))
                    found.inf += len(wide) - int(finite.sum()) - nans
                    wide = wide[finite]
                if len(wide):
                    exact = window if window.dtype.kind in "iu" else wide
                    low, high = exact.min().item(), exact.max().item()
                    found.min = low if found.min is None else min(low, found.min)
                    found.max = high if found.max is None else max(high, found.max)
                    count, total = count + len(wide), total + float((wide / scale).sum())
        progress.advance(len(data))
    found.mean = total * (scale / count) if count else None
    return found


def difference(
    first: BoxReader, a: int, second: BoxReader, b: int, progress: ProgressListener
) -> Difference:
    """Compare two arrays of the same shape. They must have the same dtype, or both be numeric."""
    one, other = first.stored.graph.arrays[a], second.stored.graph.arrays[b]
    numeric, found = is_numeric(one.dtype), Difference()
    largest = norm = gap_norm = 0.0
    for box in items.chunk_boxes(one.shape, one.dtype, other.dtype):
        x, y = first.raw(a, box), second.raw(b, box)
        if one.dtype == other.dtype:
            width = dtypes.get(one.dtype).size
            bits = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
            found.elements += int(
                np.count_nonzero(np.frombuffer(x, bits) != np.frombuffer(y, bits))
            )
        progress.advance(len(x))
        if not numeric:
            continue
        others = dtypes.view(y, other.dtype, (-1,))
        for at, window in items.windows(dtypes.view(x, one.dtype, (-1,))):
            with np.errstate(all="ignore"):
                old, new = widened(window), widened(others[at])
                gap, size = np.abs(new - old), np.abs(old)
                if not np.isfinite(gap).all():
                    same = (old == new) | (np.isnan(old) & np.isnan(new))
                    gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
                    size = size[np.isfinite(size)]
                if one.dtype != other.dtype:
                    found.elements += int(np.count_nonzero(gap))
                largest = max(largest, float(gap.max()))
                norm += float(np.square(size).sum())
                gap_norm += float(np.square(gap).sum())
    if numeric:
        found.largest = largest
        found.relative = math.sqrt(gap_norm / norm) if norm else None
    return found
