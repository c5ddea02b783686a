"""An open checkpoint in another tool's format.

Other formats have a checksum for each whole tensor, or none at all. The first pass over an array
therefore verifies whatever the format provides, and records ordinary chunks with keepstep's own
checksums. After that, the array is read in the same way as a native one.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod

import numpy as np
import xxhash
from msgspec import structs
from zlib_ng import zlib_ng

from keepstep.formats.diagnose import damaged
from keepstep.formats.entries import blank_head
from keepstep.formats.foreign.origins import (
    Decoder,
    Extent,
    ForeignIndex,
    LazyOrigin,
    Origin,
    part_of,
)
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import (
    ArrayInfo,
    Box,
    Chunk,
)
from keepstep.runtime.errors import CorruptError
from keepstep.storage import thread_pool
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.remote import RemoteFile
from keepstep.storage.spool import Spool

# This is small enough that the bytes are still in the CPU cache when they are hashed.
WINDOW = 2 << 20
# The limit is low because decoding holds a whole array in memory.
_DECODED_AT_ONCE = 2


@dataclass
class _Filling:
    """An extent that several threads read directly into its target, one window at a time.

    `crc` is the checksum of the first `checked` bytes, and `arrived` has the offsets of the windows
    that have been read.
    """

    array: int
    extent: Extent
    target: memoryview
    crc: int
    checked: int = 0
    arrived: set[int] = field(default_factory=set)


class ForeignCheckpoint(OpenCheckpoint):
    """An `OpenCheckpoint` for a foreign format.

    Attributes:
        index: The graph, files and array locations that the format's reader has found.
    """

    def __init__(self, path: str, format: str, found: ForeignIndex, *, checksummed: bool) -> None:
        # Until the first pass over an array, its chunks have empty checksums, which never match.
        arrays = found.body.arrays
        chunks = [_outline(i, arrays[i], origin) for i, origin in enumerate(found.origins)]
        super().__init__(path, blank_head(), found.body, found.sources, chunks)
        self.format, self.checksummed, self.index = format, checksummed, found
        self._checking = threading.Lock()
        self.head.data_size = sum(chunk.size for some in chunks for chunk in some)
        self._origins = {i: origin for i, origin in enumerate(found.origins) if chunks[i]}
        self._locks = {array: threading.Lock() for array in self._origins}
        self._decoding = threading.Lock()  # Decode one array at a time, to limit memory use.

    @cached_property
    def _downloaded(self) -> Spool:
        return Spool()

    def extend_crc(self, crc: int, data: memoryview) -> int:
        """Update the format's running checksum with more bytes."""
        return zlib_ng.crc32(data, crc)  # This is four times as fast as zlib's.

    def complete(self) -> None:
        with self._checking:
            while self.index.checks:
                self.index.checks[0]()
                del self.index.checks[0]

    def check_rest(self) -> None:
        for check in self.index.other_checks:
            check()

    def chunks_of(self, array: int) -> list[Chunk]:
        if array in self._origins:
            self._index(array, Scratch())
        return super().chunks_of(array)

    def window(self, array: int, box: Box) -> int:
        """Add an array that is one box of `array`. If possible, it gets a first pass of its own."""
        origin, info = self._origins.get(array), self.graph.arrays[array]
        is_new = (array, box) not in self._windows and 0 < prod(box.shape) < prod(info.shape)
        if origin is None or not is_new or (part := part_of(origin, info, box)) is None:
            return super().window(array, box)
        index, info = len(self.chunks), structs.replace(info, shape=box.shape)
        self.chunks.append(_outline(index, info, part))
        self.graph.arrays.append(info)
        self._origins[index], self._locks[index] = part, threading.Lock()
        self._windows[array, box] = index
        return index

    def verify(self, arrays: Iterable[int], progress: ProgressListener) -> None:
        arrays = list(arrays)
        known = [array for array in arrays if array not in self._origins]
        # A restore does its own caching of downloads.
        self._index_all(arrays, progress, keep=False)
        super().verify(known, progress)

    def load(
        self,
        targets: Iterable[tuple[int, Payload]],
        progress: ProgressListener,
        *,
        check: bool = True,
        once: bool = False,
    ) -> None:
        pieces: list[tuple[_Filling, int]] = []
        others: list[tuple[int, Payload]] = []
        decoded: list[tuple[int, Callable[[], dtypes.Array], memoryview]] = []
        for array, target in targets:
            origin, info = self._origin(array), self.graph.arrays[array]
            if origin is None or not isinstance(target, memoryview):
                others.append((array, target))
            elif callable(origin):
                decoded.append((array, origin, target))
            elif places := _places_in(target, info, origin):
                for extent, place in zip(origin, places, strict=True):
                    filling = _Filling(array, extent, place, extent.seed)
                    pieces += [(filling, at) for at in range(0, len(place), WINDOW)]
            else:
                others.append((array, target))

        def decode(task: tuple[int, Callable[[], dtypes.Array], memoryview], _: Scratch) -> None:
            array, origin, target = task
            if isinstance(origin, Decoder):
                origin.read_into(target)
            else:
                _copy_box(origin(), boxes.whole(self.graph.arrays[array].shape), target)
            progress.advance(len(target))

        def read(piece: tuple[_Filling, int], _: Scratch) -> None:
            self._fill(*piece)
            progress.advance(min(WINDOW, len(piece[0].target) - piece[1]))

        # Touching new memory is slow, so even a single array is split across the threads.
        thread_pool.run(read, pieces, thread_pool.cores())
        thread_pool.run(decode, decoded, _DECODED_AT_ONCE)
        self._index_all([array for array, _ in others], ProgressListener())
        super().load(others, progress, check=check, once=once)

    def read_array(self, array: int) -> dtypes.Array:
        if callable(origin := self._origin(array)):
            return np.array(origin(), dtypes.to_numpy(self.graph.arrays[array].dtype), order="C")
        return super().read_array(array)

    def repoint(self, other: OpenCheckpoint, moved: dict[int, int]) -> None:
        super().repoint(other, moved)
        self._origins.clear()

    def _origin(self, array: int) -> Origin | None:
        """Return an array's origin, or `None` if its first pass is already done."""
        origin = self._origins.get(array)
        if origin is not None and self.index.checks:
            ForeignCheckpoint.complete(self)
        return origin.find() if isinstance(origin, LazyOrigin) else origin

    def _fill(self, one: _Filling, at: int) -> None:
        """Read the window at offset `at` into its target. Verify the extent once it is whole."""
        self._read(one.array, one.extent, at, one.target[at : at + WINDOW])
        if one.extent.crc is None:
            return
        with self._locks[one.array]:
            one.arrived.add(at)
            while one.checked in one.arrived:
                one.crc = self.extend_crc(one.crc, one.target[one.checked : one.checked + WINDOW])
                one.checked += WINDOW
            if one.checked >= len(one.target):
                self._compare(one.array, one.extent, one.crc)

    def _index_all(self, arrays: list[int], progress: ProgressListener, keep: bool = True) -> None:
        """Make the first pass over each of the arrays, on several threads. See `_index`."""

        def work(array: int, scratch: Scratch) -> None:
            self._index(array, scratch, keep)
            progress.advance(size_of(self.graph.arrays[array]))

        thread_pool.run(work, [a for a in arrays if a in self._origins], thread_pool.read_threads())

    def _index(self, array: int, scratch: Scratch, keep: bool = True) -> None:
        """Verify an array and record its chunks, unless this first pass is already done.

        With `keep`, any downloaded bytes are cached, so that a later read does not fetch them
        again.
        """
        if array not in self._origins:
            return
        with self._locks[array]:
            origin = self._origin(array)
            if isinstance(origin, list):
                passes = (self._in_place(array, extent, scratch, keep) for extent in origin)
                whole = boxes.whole(self.graph.arrays[array].shape)
                # The extents of a window may have chunks that lie outside it.
                self.chunks[array] = [
                    chunk
                    for chunks in passes
                    for chunk in chunks
                    if chunk.box is None or boxes.overlap(chunk.box, whole)
                ]
            elif origin is not None:
                with self._decoding:
                    info = self.graph.arrays[array]
                    self.chunks[array] = self._spool_array(
                        array, info, partial(_copy_box, origin())
                    )
            self._origins.pop(array, None)

    def _in_place(self, array: int, extent: Extent, scratch: Scratch, keep: bool) -> list[Chunk]:
        """Verify an extent, and return chunks that point at its bytes in the original file."""
        info, at = self.graph.arrays[array], extent.offset
        outer, item_size = extent.box or boxes.whole(info.shape), dtypes.get(info.dtype).size
        chunks = []
        for box in boxes.cut(outer.shape, item_size):
            start = tuple(a + b for a, b in zip(outer.start, box.start, strict=True))
            place = None if box.shape == info.shape and not any(start) else Box(start, box.shape)
            chunks.append(Chunk(array, extent.file, at, prod(box.shape) * item_size, "", place))
            at += chunks[-1].size

        crc = extent.seed
        for chunk in chunks:
            hasher = xxhash.xxh3_128()
            for done in range(0, chunk.size, WINDOW):
                window = scratch.take(WINDOW)[: chunk.size - done]
                self._read(array, extent, chunk.offset - extent.offset + done, window)
                if keep and isinstance(file := self._file(extent.file), RemoteFile):
                    file.keep(chunk.offset + done, window, self._downloaded)
                hasher.update(window)
                crc = crc if extent.crc is None else self.extend_crc(crc, window)
            chunk.checksum = hasher.hexdigest()
        self._compare(array, extent, crc)
        return chunks

    def _read(self, array: int, extent: Extent, at: int, into: memoryview) -> None:
        try:
            self._file(extent.file).read_into(extent.offset + at, [into])
        except EOFError:
            raise self._array_error(array, extent, "ends early") from None

    def _compare(self, array: int, extent: Extent, crc: int) -> None:
        """Raise `CorruptError` if the extent has a stored checksum that differs from `crc`."""
        if extent.crc not in (None, crc):
            raise self._array_error(array, extent, "does not match its checksum")

    def _array_error(self, array: int, extent: Extent, cause: str) -> CorruptError:
        key, path = self.graph.arrays[array].key, self.sources[extent.file].path
        return damaged(path, f"the array {key!r}, at byte {extent.offset:,}, {cause}")


def _copy_box(values: dtypes.Array, box: Box, out: memoryview) -> None:
    target = np.frombuffer(out, values.dtype.newbyteorder("<")).reshape(box.shape)
    target[...] = values[boxes.slices(box)]


def _places_in(target: memoryview, info: ArrayInfo, extents: list[Extent]) -> list[memoryview]:
    """Return each extent's slice of `target`, or an empty list if any is not contiguous there."""
    places, item_size = [], dtypes.get(info.dtype).size
    for extent in extents:
        box = extent.box or boxes.whole(info.shape)
        first = boxes.flat_start(box, info.shape) if boxes.inside(box, info.shape) else None
        if first is None:
            return []
        places.append(target[first * item_size :][: prod(box.shape) * item_size])
    return places


def _outline(array: int, info: ArrayInfo, origin: Origin | LazyOrigin) -> list[Chunk]:
    """Return placeholder chunks without checksums, for use until an array's first pass."""
    if 0 in info.shape:
        return []
    item_size = dtypes.get(info.dtype).size
    return [
        Chunk(array, e.file, e.offset, prod(e.box.shape if e.box else info.shape) * item_size, "")
        for e in (origin if isinstance(origin, list) else [Extent(0, 0)])
    ]
