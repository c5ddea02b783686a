"""The index that a foreign format's reader builds: the graph, and the origin of each array.

An array's *origin* says where its bytes come from: a list of byte ranges (*extents*) that can be
read directly, or a function that decodes the array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from msgspec import structs

from keepstep.formats.open_checkpoint import OpenFile
from keepstep.manifest import boxes, codec, dtypes, paths, validate
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, ChunkTable, Entry, NodeRef


class Extent(NamedTuple):
    """A box of an array that is stored in a file contiguously, in C order and little-endian.

    Attributes:
        file: The file's index in `ForeignIndex.sources`.
        box: The part of the array that is stored here, or `None` for the whole array.
        crc: The checksum that the format has stored for these bytes, if any. Its computation starts
            from the value `seed`.
    """

    file: int
    offset: int
    box: Box | None = None
    crc: int | None = None
    seed: int = 0


# Where an array's bytes come from: ranges of files, or a function that decodes and verifies the
# whole array.
Origin = list[Extent] | Callable[[], dtypes.Array]


@dataclass(frozen=True)
class Decoder:
    """An origin that can also decode its array directly into a buffer, which saves a copy.

    `part` returns a decoder for just one box of the array.
    """

    read: Callable[[], dtypes.Array]
    read_into: Callable[[memoryview], None]
    part: "Callable[[Box], Decoder]"

    def __call__(self) -> dtypes.Array:
        return self.read()


@dataclass(frozen=True)
class LazyOrigin:
    """An origin that is looked up only when its array is read, so that listing arrays is fast.

    `find_part` looks up only one box. It returns that box's origin, as `part_of` does.
    """

    find: Callable[[], Origin]
    find_part: Callable[[Box], Origin | None]


class ForeignIndex:
    """The graph, files and array origins that a format's reader has found so far.

    Attributes:
        checks: Functions that each verify a checksum covering many arrays. They run before any
            array is read.
        other_checks: Functions that each verify data that is never read. Only `verify` runs them.
    """

    def __init__(self) -> None:
        self.body = Body(None, [], [], ChunkTable([], []))
        self.sources: list[OpenFile] = []
        self.origins: list[Origin | LazyOrigin] = []
        self.checks: list[Callable[[], None]] = []
        self.other_checks: list[Callable[[], None]] = []

    def add(self, info: ArrayInfo, origin: Origin | LazyOrigin) -> ArrayRef:
        """Add an array. Raises `CorruptError` if its dtype and shape are not valid."""
        validate.checked_size(info)
        codec.check_limits(arrays=len(self.origins) + 1)
        self.body.arrays.append(info)
        self.origins.append(origin)
        return ArrayRef(len(self.origins) - 1)

    def absorb(self, other: "ForeignIndex", root: Entry, path: str) -> Entry:
        """Merge another index into this one, and return the new entry for its `root`.

        The keys of the other index's arrays are prefixed with `path`.
        """
        first_file, first_node = len(self.sources), len(self.body.nodes)
        first_array = len(self.origins)
        self.sources += other.sources
        self.checks += other.checks
        self.other_checks += other.other_checks
        for info, origin in zip(other.body.arrays, other.origins, strict=True):
            self.add(
                structs.replace(info, key=paths.join(path, info.key)), _moved(origin, first_file)
            )

        def moved(entry: Entry) -> Entry:
            if type(entry) is ArrayRef:
                return ArrayRef(entry.index + first_array)
            return NodeRef(entry.index + first_node) if type(entry) is NodeRef else entry

        self.body.nodes += [
            structs.replace(n, values=list(map(moved, n.values))) for n in other.body.nodes
        ]
        return moved(root)

    def close(self) -> None:
        """Close the files, after a failure."""
        for source in self.sources:
            if source.file is not None:
                source.file.close()


def _moved(origin: Origin | LazyOrigin, files: int) -> Origin | LazyOrigin:
    if isinstance(origin, LazyOrigin):
        return LazyOrigin(
            lambda: shifted(origin.find(), files=files),
            lambda box: (part := origin.find_part(box)) and shifted(part, files=files),
        )
    return shifted(origin, files=files)


def part_of(origin: Origin | LazyOrigin, info: ArrayInfo, box: Box) -> Origin | None:
    """Return an origin for one box of an array, as if that box were an array of its own.

    Its extents may reach beyond the box, since a checksum covers a whole extent. Returns `None` if
    the whole array has to be read to get the box.
    """
    if isinstance(origin, LazyOrigin):
        return origin.find_part(box)
    if callable(origin):
        return origin.part(box) if isinstance(origin, Decoder) else None
    extents, elements = [], 0
    for extent in origin:
        held, offset = extent.box or boxes.whole(info.shape), extent.offset
        if (shared := boxes.overlap(held, box)) is None:
            continue
        if extent.crc is None and held.shape:  # The rows outside the box need not be read.
            row = prod(held.shape[1:]) * dtypes.get(info.dtype).size
            offset += (shared.start[0] - held.start[0]) * row
            held = Box(shared.start[:1] + held.start[1:], shared.shape[:1] + held.shape[1:])
        place = None if held == box else boxes.within(held, box)
        extents.append(extent._replace(offset=offset, box=place))
        elements += prod(held.shape)
    return extents if elements < prod(info.shape) else None


def shifted(origin: Origin, *, files: int = 0, offset: int = 0) -> Origin:
    """Return an origin with `files` added to its file indices and `offset` to its offsets."""
    if callable(origin):
        return origin
    return [e._replace(file=e.file + files, offset=e.offset + offset) for e in origin]
