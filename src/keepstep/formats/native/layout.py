"""Which array goes into which data file, and the safetensors header that describes it."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from keepstep.formats.safetensors_header import Span, TensorEntry, encode_header
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.storage.buffers import PAGE

FILE_BYTES = 2 << 30
# safetensors refuses a header over 100 MB. Both figures err on the safe side.
_HEADER_BYTES = 90_000_000
_ENTRY_BYTES = 128
_LONGEST_NAME = 4096


class Region(NamedTuple):
    """A box of an array, which is written as if it were an array of its own."""

    array: int
    info: ArrayInfo
    box: Box

    def of(self, chunk: Box | None) -> Box | None:
        """Where one of its chunks is in the whole array."""
        box = self.box if chunk is None else boxes.shifted(chunk, self.box.start)
        return None if box.shape == self.info.shape else box


def split(group: Iterable[int], arrays: list[ArrayInfo], sizes: list[int]) -> list[list[int]]:
    """Share arrays out over as few files as the limits allow. An array stays in one file."""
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
    # safetensors allows no padding, so wide elements go first to keep all of them aligned.
    order = {name: -_alignment(name) for name in {info.dtype for info in infos}}
    if len(set(order.values())) > 1:
        for file in files:
            file.sort(key=lambda index: order[arrays[index].dtype])
    return files


def _alignment(dtype: str) -> int:
    size = dtypes.get(dtype).size
    return min(size & -size, 16)


def header(members: list[int], arrays: list[ArrayInfo], sizes: list[int]) -> bytes:
    """A safetensors header, padded with spaces so that the data starts on a page."""
    infos = [arrays[index] for index in members]
    codes = {dtype: dtypes.get(dtype).code for dtype in {info.dtype for info in infos}}
    offsets = list(accumulate(map(sizes.__getitem__, members), initial=0))
    entries = [
        TensorEntry(code, info.shape, span)
        if (code := codes[info.dtype])
        else TensorEntry("U8", (span.end - span.start,), span)
        for info, span in zip(infos, map(Span, offsets, offsets[1:]), strict=True)
    ]
    tensors = dict(zip(_usable([info.key for info in infos]), entries, strict=True))
    return encode_header(tensors, PAGE)


def _usable(keys: list[str]) -> Iterable[str]:
    """The keys, with a suffix on each that safetensors could not take as a tensor's name."""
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
