"""Assigns arrays to data files, and builds the chunks and the safetensors header of each file."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from keepstep.formats import chunking
from keepstep.formats.safetensors_header import Span, TensorEntry, encode_header
from keepstep.formats.write_plan import ArrayData, WritePlan
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.storage.buffers import PAGE
from keepstep.storage.chunk_data import Contents

FILE_BYTES = 2 << 30
# safetensors rejects a header over 100 MB. Both of these figures are conservative.
_HEADER_BYTES = 90_000_000
_ENTRY_BYTES = 128
_LONGEST_NAME = 4096


class Region(NamedTuple):
    """A box of an array that is written as if it were a separate array."""

    array: int
    info: ArrayInfo
    box: Box

    def of(self, chunk: Box | None) -> Box | None:
        """Convert a chunk's box within the region to its box within the whole array."""
        box = self.box if chunk is None else boxes.shifted(chunk, self.box.start)
        return None if box.shape == self.info.shape else box

    def as_array(self) -> ArrayInfo:
        """Describe the region as a tensor of a data file. A part has its box added to its key."""
        info, box = self.info, self.box
        if box.shape == info.shape:
            return info
        return structs.replace(info, key=info.key + boxes.describe(box), shape=box.shape)


def split(group: Iterable[int], arrays: list[ArrayInfo], sizes: list[int]) -> list[list[int]]:
    """Divide the arrays with the indices in `group` among files, and return each file's indices.

    Files are filled in order, up to the limits on data and header size. An array is never split
    across files, so one that exceeds the limit gets a file of its own.
    """
    members = list(group)
    infos = [arrays[index] for index in members]
    entries = [_ENTRY_BYTES + 6 * len(info.key) + 20 * len(info.shape) for info in infos]
    data_ends = list(accumulate(map(sizes.__getitem__, members), initial=0))
    header_ends = list(accumulate(entries, initial=0))
    files: list[list[int]] = []
    start = 0
    while start < len(members):
        data_fits = bisect_right(data_ends, data_ends[start] + FILE_BYTES) - 1
        header_fits = bisect_right(header_ends, header_ends[start] + _HEADER_BYTES) - 1
        end = max(min(data_fits, header_fits), start + 1)
        files.append(members[start:end])
        start = end
    # safetensors allows no padding, so wider dtypes go first to keep every array aligned.
    order = {name: -_alignment(name) for name in {info.dtype for info in infos}}
    if len(set(order.values())) > 1:
        for file in files:
            file.sort(key=lambda index: order[arrays[index].dtype])
    return files


def _alignment(dtype: str) -> int:
    size = dtypes.get(dtype).size
    return min(size & -size, 16)


def header(infos: list[ArrayInfo], sizes: list[int]) -> bytes:
    """Build a file's safetensors header, padded so that the data starts on a page boundary."""
    codes = {dtype: dtypes.get(dtype).code for dtype in {info.dtype for info in infos}}
    offsets = list(accumulate(sizes, initial=0))
    entries = [
        TensorEntry(code, info.shape, span)
        if (code := codes[info.dtype])
        else TensorEntry("U8", (span.end - span.start,), span)
        for info, span in zip(infos, map(Span, offsets, offsets[1:]), strict=True)
    ]
    tensors = dict(zip(_usable([info.key for info in infos]), entries, strict=True))
    return encode_header(tensors, PAGE)


def _usable(keys: list[str]) -> Iterable[str]:
    """Turn keys into valid, unique safetensors names, by adding a suffix where necessary."""
    names = dict.fromkeys(keys)
    longest = max(map(len, keys), default=0)
    if len(names) == len(keys) and "__metadata__" not in names and longest <= _LONGEST_NAME:
        return keys
    names = {}
    for name in keys:
        if name in names or name == "__metadata__" or len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME]}%{len(names)}"
            while name in names:
                name += "%"
        names[name] = None
    return names


@dataclass(frozen=True)
class FileChunks:
    """The chunks of one data file that is about to be written.

    Attributes:
        members: For each of the file's tensors in order, the index of its array.
        tensors: The description of each tensor, which is an array or a box of one.
        sizes: The size of each tensor in bytes.
        arrays: For each chunk, the index of its array.
        boxes: For each chunk, its box within that array, or `None` if it is the whole array.
        contents: The chunks' bytes.
    """

    members: list[int]
    tensors: list[ArrayInfo]
    sizes: list[int]
    arrays: list[int]
    boxes: list[Box | None]
    contents: Contents


def cut_files(plan: WritePlan, data: ArrayData) -> list[FileChunks]:
    """Split the arrays of each of a plan's files into chunks."""
    files = []
    for position, members in enumerate(plan.files):
        pieces = chunking.cut(members, plan.arrays, data.payloads)
        image = None if data.images is None else data.images[position]
        tensors = list(map(plan.arrays.__getitem__, members))
        sizes, contents = list(map(plan.sizes.__getitem__, members)), Contents(pieces.parts, image)
        files.append(FileChunks(members, tensors, sizes, pieces.arrays, pieces.boxes, contents))
    return files
