"""Finds what has changed since an earlier checkpoint, by hashing the boxes of its chunks again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from keepstep.formats.native.extents import Extent, OwnArrays
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import ranks
from keepstep.manifest.schema import Chunk, Shape


@dataclass(slots=True)
class Change:
    """How one or more arrays compare with their earlier versions.

    Attributes:
        same: The number of bytes in chunks that are unchanged.
        changed: The number of bytes in chunks that have changed.
        changed_chunks: Those chunks.
        chunks: The number of chunks that were compared.
        files: The indices of the earlier files that held those chunks.
    """

    same: int = 0
    changed: int = 0
    changed_chunks: list[Extent] = field(default_factory=list)
    chunks: int = 0
    files: set[int] = field(default_factory=set)

    @property
    def is_throughout(self) -> bool:
        """Whether nearly all chunks have changed."""
        return self.changed > 9 * self.same

    @classmethod
    def total(cls, changes: Iterable["Change"]) -> "Change":
        """Add up the changes of several arrays."""
        total = cls()
        for change in changes:
            total.same += change.same
            total.changed += change.changed
            total.changed_chunks += change.changed_chunks
            total.chunks += change.chunks
            total.files |= change.files
        return total


class SameFile(NamedTuple):
    """An earlier data file in which no chunk has changed. Its chunks are in file order."""

    number: int
    size: int
    chunks: list[Extent]
    checksums: list[str]


class Changes(NamedTuple):
    """The result of a comparison.

    Attributes:
        arrays: The change of each array whose key the earlier checkpoint has too.
        files: The unchanged files. No two of them hold the same bytes of an array.
    """

    arrays: dict[int, Change]
    files: list[SameFile]


def compare(own: OwnArrays, previous: OpenCheckpoint) -> Changes:
    """Compare the arrays with those chunks of `previous` that are contiguous ranges of them."""
    pairs = _paired_chunks(own, previous)
    extents = list(dict.fromkeys(extent for _, extent in pairs))
    now = dict(zip(extents, own.contents(extents).checksums(), strict=True))
    # An array that differed between ranks has several earlier versions. Only the closest is used.
    versions: dict[tuple[int, int], Change] = defaultdict(Change)
    for chunk, extent in pairs:
        change = versions[extent.array, chunk.array]
        change.chunks += 1
        change.files.add(chunk.file)
        if now[extent] == chunk.checksum:
            change.same += chunk.size
        else:
            change.changed += chunk.size
            change.changed_chunks.append(extent)
    closest = dict(sorted(versions, key=lambda version: versions[version].same))
    same: dict[int, list[tuple[int, Extent]]] = defaultdict(list)
    for chunk, extent in pairs:
        if now[extent] == chunk.checksum and closest[extent.array] == chunk.array:
            same[chunk.file].append((chunk.offset, extent))
    files = []
    for number, held in sorted(same.items()):
        chunks = [extent for _, extent in sorted(held)]
        if (size := sum(map(attrgetter("size"), chunks))) == previous.sources[number].data_size:
            files.append(SameFile(number, size, chunks, [now[chunk] for chunk in chunks]))
    keys = {ranks.base_key(info.key) for info in previous.graph.arrays}
    arrays = {
        array: versions[array, closest[array]] if array in closest else Change()
        for array, place in enumerate(own.places)
        if place.info.key in keys
    }
    return Changes(arrays, files)


def _paired_chunks(own: OwnArrays, previous: OpenCheckpoint) -> list[tuple[Chunk, Extent]]:
    """Pair earlier chunks with the extents that have the same key, dtype and box.

    The length of an array's first axis may differ, so that a buffer can grow.
    """
    alike: dict[tuple[str, str, Shape], list[int]] = defaultdict(list)
    for array, place in enumerate(own.places):
        alike[place.info.key, place.info.dtype, place.info.shape[1:]].append(array)
    pairs = []
    for info, chunks in zip(previous.graph.arrays, previous.chunks, strict=True):
        arrays = alike.get((ranks.base_key(info.key), info.dtype, info.shape[1:]), ())
        for chunk in chunks:
            for array in arrays:
                if (extent := own.extent_of(array, chunk.box, info.shape)) is not None:
                    pairs.append((chunk, extent))
                    break
    return pairs
