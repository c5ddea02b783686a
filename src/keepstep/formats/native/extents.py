"""Builds data files from extents, which are ranges of an array's bytes in C order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from keepstep.formats.native.data_files import FileChunks, Region
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import MAX_CHUNK_BYTES, ArrayInfo, Box, Chunk, Shape
from keepstep.storage.chunk_data import Contents, Part, Produced

# An array is cut between two rows if each part has at least this many, and otherwise within a row.
_FEWEST_ROWS = 16


class Extent(NamedTuple):
    """The bytes from `start` to `stop` of the array with the index `array`."""

    array: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self.stop - self.start


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """Merge each extent into the one before it, if it continues that one."""
    merged: list[Extent] = []
    for extent in extents:
        if merged and (last := merged[-1]).array == extent.array and last.stop == extent.start:
            merged[-1] = Extent(last.array, last.start, extent.stop)
        else:
            merged.append(extent)
    return merged


@dataclass(frozen=True)
class OwnArrays:
    """The arrays that one process writes. With several ranks, each shard counts as one array.

    A *chunk* is here an extent that is a single box of at most `MAX_CHUNK_BYTES`.

    Attributes:
        places: The position of each array within the arrays of the whole checkpoint.
    """

    infos: list[ArrayInfo]
    sizes: list[int]
    payloads: list[Payload]
    places: list[Region]

    def extent_of(self, array: int, box: Box | None, shape: Shape) -> Extent | None:
        """Convert the box of an earlier chunk to an extent of `array`, which may be a shard.

        A `box` of `None` is the whole of the earlier array, which had the given `shape`. The result
        is `None` if the box is not a contiguous range of `array`.
        """
        place = self.places[array]
        if box is None:
            is_whole = place.box.shape == place.info.shape == shape
            return Extent(array, 0, self.sizes[array]) if is_whole else None
        inner, held = boxes.within(box, place.box), place.box.shape
        if not boxes.inside(inner, held) or (first := boxes.flat_start(inner, held)) is None:
            return None
        item_size = self.item_size(array)
        return Extent(array, first * item_size, (first + prod(box.shape)) * item_size)

    def item_size(self, array: int) -> int:
        """Return the size of one element of an array in bytes."""
        return dtypes.get(self.infos[array].dtype).size

    def row_size(self, array: int, part_size: int) -> int:
        """Return the unit in bytes in which to cut an array into parts of about `part_size`."""
        unit = self.item_size(array)
        for length in reversed(self.infos[array].shape[1:]):
            if unit * length * _FEWEST_ROWS > part_size:
                break
            unit *= length
        return unit

    def whole(self, array: int) -> Extent:
        """Return the extent of a whole array."""
        return Extent(array, 0, self.sizes[array])

    def without(self, taken: Iterable[Extent]) -> Iterator[Extent]:
        """Yield, in order, all of the arrays' extents that lie outside the disjoint `taken`."""
        left = sorted(taken, reverse=True)
        for array, size in enumerate(self.sizes):
            at = 0
            while left and left[-1].array == array:
                _, start, stop = left.pop()
                if at < start:
                    yield Extent(array, at, start)
                at = stop
            if at < size or size == 0:
                yield Extent(array, at, size)

    def chunks(self, extent: Extent) -> Iterator[Extent]:
        """Cut an extent into chunks. For a whole array, they are those of `chunking.cut`."""
        if extent.size == self.sizes[extent.array] <= MAX_CHUNK_BYTES:
            yield extent
            return
        item_size, at = self.item_size(extent.array), extent.start
        for box in self._boxes(extent):
            for piece in boxes.cut(box.shape, item_size):
                yield Extent(extent.array, at, at := at + prod(piece.shape) * item_size)

    def contents(self, chunks: Iterable[Extent]) -> Contents:
        """Return the bytes of some chunks. Those of empty arrays are left out."""
        parts: list[Part] = []
        for array, start, stop in chunks:
            if start == stop:
                continue
            if isinstance(payload := self.payloads[array], memoryview):
                parts.append(payload[start:stop])
            else:
                box = self._box(Extent(array, start, stop)) or boxes.whole(self.infos[array].shape)
                parts.append(Produced(stop - start, payload, box))
        return Contents(parts)

    def usual_checksums(
        self, written: Iterable[Chunk], is_wanted: Callable[[ArrayInfo], bool]
    ) -> list[tuple[ArrayInfo, str]]:
        """Return the array and the checksum of each wanted chunk that a full save would write.

        Only the chunks that are not among the `written` ones are hashed.
        """
        known = {(chunk.array, chunk.box): chunk.checksum for chunk in written}
        arrays = [a for a, info in enumerate(self.infos) if self.sizes[a] and is_wanted(info)]
        chunks = [chunk for array in arrays for chunk in self.chunks(self.whole(array))]
        places = [self.places[chunk.array] for chunk in chunks]
        keys = [(p.array, p.of(self._box(c))) for p, c in zip(places, chunks, strict=True)]
        lacking = {key: chunk for key, chunk in zip(keys, chunks, strict=True) if key not in known}
        known.update(zip(lacking, self.contents(lacking.values()).checksums(), strict=True))
        return [(place.info, known[key]) for place, key in zip(places, keys, strict=True)]

    def file(self, chunks: list[Extent]) -> FileChunks:
        """Describe the file that holds `chunks`, and leave its `contents` empty.

        Adjacent chunks of one array form one tensor.
        """
        members, tensors, sizes = [], [], []
        for extent in joined(chunks):
            for tensor, size in self._tensors(extent):
                members.append(extent.array)
                tensors.append(tensor)
                sizes.append(size)
        chunks = [chunk for chunk in chunks if chunk.size]
        arrays, places = [chunk.array for chunk in chunks], list(map(self._box, chunks))
        return FileChunks(members, tensors, sizes, arrays, places, Contents([]))

    def _tensors(self, extent: Extent) -> Iterator[tuple[ArrayInfo, int]]:
        """Yield the tensors that an extent is stored as, each with its size in bytes."""
        if extent.size == self.sizes[extent.array]:
            yield self.infos[extent.array], extent.size
            return
        place = self.places[extent.array]
        for box in self._boxes(extent):
            tensor = place._replace(box=boxes.shifted(box, place.box.start)).as_array()
            yield tensor, prod(box.shape) * self.item_size(extent.array)

    def _boxes(self, extent: Extent) -> list[Box]:
        item_size, shape = self.item_size(extent.array), self.infos[extent.array].shape
        return boxes.of_range(shape, extent.start // item_size, extent.size // item_size)

    def _box(self, chunk: Extent) -> Box | None:
        """Return the box of a chunk, or `None` if the chunk is its whole array."""
        return None if chunk.size == self.sizes[chunk.array] else self._boxes(chunk)[0]
