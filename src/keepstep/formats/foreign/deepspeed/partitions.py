"""Assembles arrays from byte ranges of the ranks' flat partitions, without copying them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.foreign.origins import Extent, LazyOrigin, part_of
from keepstep.formats.foreign.torch_save.archive_file import Storage
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.schema import ArrayInfo, Box, Shape
from keepstep.storage.store import ReadFile, read_range


class Span(NamedTuple):
    """Consecutive elements in one file.

    Attributes:
        source: The file's position in the index's `sources`.
        storage: The storage that has the elements, and whose checksum covers them.
        offset: The position of the first element in the file, in bytes.
        length: The number of elements.
    """

    file: ReadFile
    source: int
    storage: Storage
    dtype: str
    offset: int
    length: int

    def part(self, start: int, length: int) -> "Span":
        """Return the elements from `start` on, at most `length` of them."""
        offset = self.offset + start * dtypes.get(self.dtype).size
        return self._replace(offset=offset, length=max(0, min(length, self.length - start)))

    def peek(self) -> bytes:
        """Read the elements without verifying them."""
        return read_range(self.file, self.offset, self.length * dtypes.get(self.dtype).size)

    def check(self) -> None:
        """Verify the whole storage, unless that has already been done."""
        with diagnose.reading(self.file.path):
            self.storage.check()


@dataclass(frozen=True)
class Pieces:
    """A flattened array. Its spans are listed on demand, since it may have one for each rank."""

    dtype: str
    spans: Callable[[], list[Span]]

    def origin(self, info: ArrayInfo) -> LazyOrigin:
        """Return where the bytes are of the array that `info` describes."""
        extents = partial(self._extents, info.shape)
        return LazyOrigin(
            partial(extents, boxes.whole(info.shape)), lambda box: part_of(extents(box), info, box)
        )

    def _extents(self, shape: Shape, wanted: Box) -> list[Extent]:
        """Return the extents that overlap a box. Only their partitions are verified."""
        extents, start, item_size = [], 0, dtypes.get(self.dtype).size
        for span in self.spans():
            offset = span.offset
            for box in boxes.of_range(shape, start, span.length):
                if boxes.overlap(box, wanted):
                    span.check()  # Its checksum covers other arrays too.
                    extents.append(Extent(span.source, offset, None if box.shape == shape else box))
                offset += prod(box.shape) * item_size
            start += span.length
        return extents


def from_joined(partitions: Sequence[Span], start: int, length: int) -> Pieces:
    """Return a range of the partitions joined end to end, which is the layout of stages 1 and 2."""

    def spans() -> list[Span]:
        found, at = [], 0
        for partition in partitions:
            first, end = max(start, at), min(start + length, at + partition.length)
            if first < end:
                found.append(partition.part(first - at, end - first))
            at += partition.length
        return found

    return Pieces(partitions[0].dtype, spans)


def from_each(partitions: Sequence[Span], start: int, length: int) -> Pieces:
    """Return an array of which each partition has an equal share at `start`, as in stage 3."""
    each = share(length, len(partitions))

    def spans() -> list[Span]:
        firsts = zip(partitions, range(0, length, each or 1), strict=False)
        return [partition.part(start, min(each, length - first)) for partition, first in firsts]

    return Pieces(partitions[0].dtype, spans)


def share(length: int, ranks: int) -> int:
    """Return how many elements of a parameter each rank stores in stage 3, with the padding."""
    return -(-length // ranks)


def rounded(data: bytes, dtype: str, to: str) -> bytes | None:
    """Round a master copy's elements as PyTorch does. Returns `None` for unexpected dtypes."""
    if dtype == to:
        return data
    if dtype != "float32" or to not in ("float16", "bfloat16"):
        return None
    with np.errstate(all="ignore"):
        return np.frombuffer(data, "<f4").astype(dtypes.to_numpy(to)).tobytes()
