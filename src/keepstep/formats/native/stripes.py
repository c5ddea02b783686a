"""Cuts large buffers into stripes, so that a small change touches only a few small files.

A file is linked whole or not at all, so the bytes that change together must lie together. A
*stripe* is one file with the same rows of every field of a buffer. A *bank* is a set of stripes
that covers all rows.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from keepstep.formats.native.buffers import Buffer
from keepstep.formats.native.extents import Extent, OwnArrays
from keepstep.formats.native.rings import Field

# A window of 1% of the rows touches at most two stripes, which are 3.6% of the buffer. Two banks
# leave room for the other files among the 128 that a reader holds open.
STRIPES, BANKS = 56, 2
# An extent is not cut where a stripe ends, if a stripe has room for this many of its size.
_FEWEST_UNCUT = 16


class Cell(NamedTuple):
    """An extent and the number of its stripe, or `None` if the extent is stored with others."""

    extent: Extent
    stripe: int | None


class Stripes:
    """The cells into which one save cuts its buffers.

    Args:
        own: The arrays that this process writes.
        buffers: The large buffers among them.
        is_alone: Whether this is the only process that saves. Otherwise a buffer gets one bank.

    Attributes:
        in_use: The striped arrays of the buffers that are in use.
    """

    def __init__(self, own: OwnArrays, buffers: list[Buffer], *, is_alone: bool) -> None:
        self._own = own
        self._cells: dict[int, list[Cell]] = defaultdict(list)
        self.in_use = {a for t in buffers if t.is_in_use for c in t.striped for a in c.arrays}
        striped = [buffer.striped for buffer in buffers if buffer.striped]
        for number, fields in enumerate(striped):
            rings = _rings(fields)
            has_all_banks = is_alone and len(striped) == 1
            banks = _halves(rings) if has_all_banks else [number % BANKS] * len(rings)
            for ring, bank in zip(rings, banks, strict=True):
                self._cut(ring, bank)
        # The other fields share files, but their chunks are fine enough to show how they change.
        for ring in _rings([field for buffer in buffers for field in buffer.others]):
            for extent in ring:
                if extent.size < own.sizes[extent.array]:
                    self._cells[extent.array].append(Cell(extent, None))

    def cells(self, extent: Extent) -> Iterator[Cell]:
        """Divide an extent where stripes end. Only a buffer's extent has more than one cell."""
        if (cells := self._cells.get(extent.array)) is None:
            yield Cell(extent, None)
            return
        first = bisect_right(cells, extent.start, key=attrgetter("extent.stop"))
        for (array, start, stop), stripe in map(cells.__getitem__, range(first, len(cells))):
            if start >= extent.stop:
                return
            yield Cell(Extent(array, max(start, extent.start), min(stop, extent.stop)), stripe)

    def _cut(self, ring: list[Extent], bank: int) -> None:
        """Cut a ring evenly, so that no stripe is shorter than the others where the ring wraps."""
        size = _size(ring)
        unit = self._own.row_size(ring[0].array, size // STRIPES)
        ends = [size // unit * (stripe + 1) // STRIPES * unit for stripe in range(STRIPES)]
        offset = 0  # Of the current extent within the ring.
        for array, start, stop in ring:
            stays_whole = (stop - start) * _FEWEST_UNCUT * STRIPES <= size
            while start < stop:
                stripe = bisect_right(ends, offset)
                end = stop if stays_whole else min(stop, start + ends[stripe] - offset)
                self._cells[array].append(Cell(Extent(array, start, end), bank * STRIPES + stripe))
                offset, start = offset + end - start, end


def _size(ring: list[Extent]) -> int:
    return sum(extent.size for extent in ring)


def _rings(fields: list[Field]) -> list[list[Extent]]:
    """Return a buffer's rings, with those of one environment or one object next to each other."""
    placed = [(at / len(c.rings), ring) for c in fields for at, ring in enumerate(c.rings)]
    return [ring for _, ring in sorted(placed)]


def _halves(rings: list[list[Extent]]) -> list[int]:
    """Give each half of a buffer a bank, so that it costs less if the halves change differently."""
    ends = list(accumulate(map(_size, rings)))
    last = min(range(len(ends)), key=lambda ring: abs(2 * ends[ring] - ends[-1]))
    is_even = ends[-1] <= 4 * ends[last] <= 3 * ends[-1]
    return [int(is_even and ring > last) for ring in range(len(rings))]
