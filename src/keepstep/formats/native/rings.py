"""Arranges possible buffers as fields, and finds the axis along which each one is filled.

A *field* is one array, or many numbered arrays or views that are treated as if concatenated. It
has one *ring* of rows, or several that are filled side by side, such as one for each environment.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from keepstep.formats.native.changes import Change
from keepstep.formats.native.extents import Extent, OwnArrays

# Numbered arrays, and the entries of a short leading axis, are *blocks*. Up to this many blocks may
# be separate rings, which takes a chunk for each block in each stripe.
_MOST_BLOCKS = 128
# Until a change has been seen, this many arrays or entries are taken for one per environment.
_LIKELY_ARRAYS, _LIKELY_ENTRIES = 8, 64
_SHORTEST_RING = 64
# A block has at least this many chunks. A short window of rows changes at most two of them, so it
# differs from a change to the whole block.
CHUNKS_PER_BLOCK = 4
_SMALLEST_DIVIDED_BLOCK = 16 << 10
_NO_DIGITS = str.maketrans("", "", "0123456789")


@dataclass(eq=False)
class Field:
    """One array, or many that are treated as if they were concatenated.

    Attributes:
        rings: The extents of each ring, in order. No chunk may span two extents.
        rows: The length of a ring.
        change: The total change of the arrays since the previous checkpoint.
        allocations: An id for each block of memory that the arrays lie in.
    """

    arrays: set[int]
    rings: list[list[Extent]]
    rows: int
    size: int
    change: Change
    allocations: set[Hashable]


class _Blocks(NamedTuple):
    """Extents that may each be a ring of `rows` rows, or may together be one.

    `are_likely_rings` is the guess that applies until a change has been seen.
    """

    extents: list[Extent]
    rows: int
    are_likely_rings: bool

    @property
    def geometry(self) -> tuple[int, int]:
        """A value that is equal for the fields of one buffer."""
        return len(self.extents), self.rows


class FieldFinder:
    """Divides arrays into fields, and those into rings."""

    def __init__(self, own: OwnArrays, changes: Mapping[int, Change]) -> None:
        self._own, self._changes = own, changes

    def fields(self, arrays: list[int]) -> Iterator[Field]:
        """Yield fields that together hold each of the arrays once."""
        lists = list(map(self._listed_blocks, self._siblings(arrays)))
        single: list[_Blocks] = []
        for blocks, are_rings in zip(lists, self._are_rings(lists), strict=True):
            if are_rings:
                single += map(self._leading_blocks, blocks.extents)
            else:
                yield self._field([self._finer(blocks)], sum(map(self._length, blocks.extents)))
        for blocks, are_rings in zip(single, self._are_rings(single), strict=True):
            if are_rings:
                yield self._field([self._quarters(e) for e in blocks.extents], blocks.rows)
            else:
                yield self._field([self._finer(blocks)], self._length(blocks.extents[0]))

    def _siblings(self, arrays: list[int]) -> list[list[Extent]]:
        """Group the arrays with equal rows that are views of one base, or differ by a number."""
        bases = list(map(self._base, arrays))
        views = Counter(filter(None, bases))
        siblings: dict[Hashable, list[Extent]] = defaultdict(list)
        for array, base in zip(arrays, bases, strict=True):
            info = self._own.infos[array]
            name = base if views[base] > 1 else info.key.translate(_NO_DIGITS)
            siblings[name, info.dtype, info.shape[1:]].append(self._own.whole(array))
        return list(siblings.values())

    def _base(self, array: int) -> str:
        """Return the id of the memory that an array is a view of, or an empty string."""
        base = self._own.infos[array].place.partition(" ")[0]
        return "" if base in ("own", "file") else base

    def _allocations(self, arrays: set[int]) -> set[Hashable]:
        return {self._base(array) or array for array in arrays}

    def _length(self, extent: Extent) -> int:
        """Return the length of the first axis of an extent's array."""
        return prod(self._own.infos[extent.array].shape[:1])

    def _listed_blocks(self, extents: list[Extent]) -> _Blocks:
        if len(self._allocations({extent.array for extent in extents})) == 1:
            # The `place` of a view has strides after three fields, if it cuts across the rows.
            has_strides = len(self._own.infos[extents[0].array].place.split()) > 3
            is_likely = has_strides and len(extents) <= _MOST_BLOCKS
        else:
            is_likely = len(extents) <= _LIKELY_ARRAYS
        return _Blocks(extents, self._length(extents[0]), is_likely)

    def _leading_blocks(self, whole: Extent) -> _Blocks:
        """Divide an array before its first long axis, or before a longer one that follows it."""
        shape, count, rows = self._own.infos[whole.array].shape, 1, self._length(whole)
        for axis in range(1, len(shape)):
            if prod(shape[:axis]) <= _MOST_BLOCKS and shape[axis] >= max(rows, _SHORTEST_RING):
                count, rows = prod(shape[:axis]), shape[axis]
                break
        return _Blocks(_divided(whole, count, whole.size // count), rows, count <= _LIKELY_ENTRIES)

    def _are_rings(self, some: list[_Blocks]) -> list[bool]:
        """Decide which blocks are separate rings: those of which most have changed, but in part.

        The fields of a buffer are decided alike, since some of them may not have changed. A window
        of one ring may lie in two blocks, so three or fewer always count as rings.
        """
        seen: dict[tuple[int, int], bool] = {}
        for blocks in some:
            if len(blocks.extents) <= _MOST_BLOCKS and (shares := self._changed_shares(blocks)):
                is_side_by_side = 2 * sum(share <= 0.75 for share in shares) > len(blocks.extents)
                seen[blocks.geometry] = is_side_by_side or seen.get(blocks.geometry, False)
        return [len(b.extents) <= 3 or seen.get(b.geometry, b.are_likely_rings) for b in some]

    def _changed_shares(self, blocks: _Blocks) -> list[float]:
        """Return, for each block that has changed, the share of it that is in changed chunks."""
        sizes = {extent.array: extent.size for extent in blocks.extents}
        changed: Counter[tuple[int, int]] = Counter()
        for array in filter(self._changes.__contains__, sizes):
            for chunk in self._changes[array].changed_chunks:
                changed[array, chunk.start // sizes[array]] += chunk.size
        return [size / sizes[array] for (array, _), size in changed.items()]

    def _finer(self, blocks: _Blocks) -> list[Extent]:
        """Divide blocks that form one ring, so that a change side by side will show."""
        if len(blocks.extents) > _MOST_BLOCKS:
            return blocks.extents
        return [part for block in blocks.extents for part in self._quarters(block)]

    def _quarters(self, block: Extent) -> list[Extent]:
        if block.size < _SMALLEST_DIVIDED_BLOCK:
            return [block]
        unit = self._own.row_size(block.array, block.size // CHUNKS_PER_BLOCK)
        return _divided(block, CHUNKS_PER_BLOCK, unit)

    def _field(self, rings: list[list[Extent]], rows: int) -> Field:
        arrays = {extent.array for ring in rings for extent in ring}
        change = Change.total(self._changes[a] for a in arrays if a in self._changes)
        size = sum(map(self._own.sizes.__getitem__, arrays))
        return Field(arrays, rings, rows, size, change, self._allocations(arrays))


def _divided(extent: Extent, count: int, unit: int) -> list[Extent]:
    """Divide an extent into `count` nearly equal parts, at multiples of `unit` bytes."""
    cuts = (extent.start + extent.size // unit * n // count * unit for n in range(count + 1))
    return [Extent(extent.array, a, b) for a, b in pairwise(cuts) if a < b]
