"""Chooses the writers of marked shards, whose layout no framework guarantees.

The ranks send their boxes to rank 0, which checks that they cover each array. Where boxes overlap,
it cuts them into *cells* that the same ranks hold. One of those ranks writes the cell, after they
have all shown by a hash that they have the same values for it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

from keepstep.manifest import boxes, ranks
from keepstep.manifest.schema import ArrayInfo, Box, Shape
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.runtime.errors import UnsupportedError

# Hashes boxes of arrays. With the flag it does so on the host, where all ranks hash alike.
Hasher = Callable[[list[tuple[int, Box]], bool], list[str]]
# The boxes of one array that each of some ranks holds.
_Layout = tuple[tuple[int, tuple[Box, ...]], ...]
_Cells = list[tuple[Box, list[int]]]


def choose(
    held: dict[int, list[Box]],
    arrays: list[ArrayInfo],
    hasher: Hasher,
    rendezvous: Rendezvous,
    label: str,
) -> dict[int, list[Box]]:
    """On all ranks: return the boxes that this rank writes, of those that it holds.

    Both map the index of an array, among the arrays of all ranks, to boxes. Only rank 0 needs
    `arrays`, which lists those.
    """
    # Most arrays of a model are cut alike, so each list of boxes is sent once.
    alike: dict[tuple[Box, ...], list[int]] = defaultdict(list)
    for array, own in held.items():
        alike[tuple(own)].append(array)
    survey = _Survey(arrays)
    message = [([(b.start, b.shape) for b in own], indices) for own, indices in alike.items()]
    has_overlaps, cells = rendezvous.round(label, message, survey.divide)
    written: dict[int, list[Box]] = held | {array: [] for array, *_ in cells}
    shared = []
    for array, start, shape, writes, is_shared in cells:
        box = Box(tuple(start), tuple(shape))
        written[array] += [box] if writes else []
        shared += [(array, box)] if is_shared else []
    # A rank whose device is full hashes on the host, which gives other hashes for equal values.
    if has_overlaps and rendezvous.round(label, hasher(shared, False), survey.compare)[0]:
        rendezvous.round(label, hasher(shared, True), survey.require_equal)
    return written


class _Survey:
    """Rank 0's side of `choose`."""

    def __init__(self, arrays: list[ArrayInfo]) -> None:
        self._arrays = arrays
        # For each rank, the cells that it shares with others, in the order of its hashes.
        self._shared: list[list[tuple[int, Box]]] = []

    def divide(self, messages: list[Any]) -> Answer:
        """Check that each array is covered, and tell the ranks of the cells of any overlaps."""
        holders: dict[int, list[int]] = defaultdict(list)
        sent: list[tuple[int, tuple[Box, ...]]] = []
        for rank, message in enumerate(messages):
            for own, indices in message:
                for array in indices:
                    holders[array].append(len(sent))
                sent.append((rank, tuple(Box(tuple(at), tuple(shape)) for at, shape in own)))
        each: list[list[object]] = [[] for _ in messages]
        self._shared = [[] for _ in messages]
        known: dict[tuple[Shape, tuple[int, ...]], _Cells] = {}
        for array, positions in holders.items():
            if (key := (self._arrays[array].shape, tuple(positions))) not in known:
                known[key] = self._cells(array, tuple(sent[at] for at in positions))
            for turn, (box, sharing) in enumerate(known[key], array):
                for rank in sharing:
                    writes = rank == sharing[turn % len(sharing)]
                    each[rank].append((array, box.start, box.shape, writes, len(sharing) > 1))
                    self._shared[rank] += [(array, box)] if len(sharing) > 1 else []
        return Answer(any(self._shared), each)

    def compare(self, hashes: list[Any]) -> Answer:
        """Answer whether any ranks have different hashes for a cell."""
        return Answer(bool(self._disagreement(hashes)))

    def require_equal(self, hashes: list[Any]) -> Answer:
        """Raise if any ranks have different hashes for a cell."""
        if found := self._disagreement(hashes):
            raise UnsupportedError(
                f"{found} Correct the offsets that are given to mark_shard. If the ranks should "
                "be replicas, give them the same initial values and average their gradients."
            )
        return Answer()

    def _disagreement(self, hashes: list[list[str]]) -> str:
        first: dict[tuple[int, Box], tuple[int, str]] = {}
        for rank, (cells, own) in enumerate(zip(self._shared, hashes, strict=True)):
            for (array, box), content in zip(cells, own, strict=True):
                other, expected = first.setdefault((array, box), (rank, content))
                if content != expected:
                    part = f"{self._arrays[array].key!r}{boxes.describe(box)}"
                    return f"Ranks {other} and {rank} both hold {part}, with different values."
        return ""

    def _cells(self, array: int, layout: _Layout) -> _Cells:
        """Return each cell with the ranks that hold it, or nothing if no boxes overlap."""
        shape, cells = self._arrays[array].shape, defaultdict[Box, list[int]](list)
        for rank, own in layout:
            for box in own:
                cells[box].append(rank)
        if 0 in shape or (cells and boxes.tile(list(cells), shape)):
            return list(cells.items()) if any(len(one) > 1 for one in cells.values()) else []
        edges = [
            sorted(
                {0, full, *(b.start[axis] + far * b.shape[axis] for b in cells for far in (0, 1))}
            )
            for axis, full in enumerate(shape)
        ]
        cut = defaultdict[Box, list[int]](list)
        for box, sharing in cells.items():
            for cell in _grid(box, edges):
                cut[cell] += sharing
        if sum(prod(cell.shape) for cell in cut) < prod(shape):
            raise self._gap(
                array, next(c for c in _grid(boxes.whole(shape), edges) if c not in cut)
            )
        return list(cut.items())

    def _gap(self, array: int, gap: Box) -> UnsupportedError:
        key = ranks.base_key(self._arrays[array].key)
        versions = [info for info in self._arrays if ranks.base_key(info.key) == key]
        specs = list(dict.fromkeys(f"{info.dtype}{list(info.shape)}" for info in versions))
        if len(specs) > 1:
            return UnsupportedError(
                f"The ranks disagree on what {key!r} is: {specs[0]} or {specs[1]}. Mark it on "
                "every rank that holds a part of it, with the same shape."
            )
        return UnsupportedError(
            f"No rank holds {key!r}{boxes.describe(gap)}, a part of {specs[0]}. Correct the shape "
            "and the offsets that are given to mark_shard, and track all parts under one path."
        )


def _grid(box: Box, edges: list[list[int]]) -> "itertools.starmap[Box]":
    """Cut a box at the given positions along each axis."""
    spans = [
        list(itertools.pairwise(edge for edge in along if at <= edge <= at + length))
        for along, at, length in zip(edges, box.start, box.shape, strict=True)
    ]
    corners = (
        (tuple(start for start, _ in cell), tuple(stop - start for start, stop in cell))
        for cell in itertools.product(*spans)
    )
    return itertools.starmap(Box, corners)
