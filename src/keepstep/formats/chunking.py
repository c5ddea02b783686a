"""Splits arrays into the chunks that the write pipeline takes."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple, cast

from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import MAX_CHUNK_BYTES, ArrayInfo, Box
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.storage.buffers import Scratch
from keepstep.storage.chunk_data import Part, Produced, put


class ChunkLists(NamedTuple):
    """Chunks to be written, as parallel lists of their array indices, boxes and data."""

    arrays: list[int]
    boxes: list[Box | None]
    parts: list[Part]


def cut(members: list[int], arrays: list[ArrayInfo], payloads: list[Payload]) -> ChunkLists:
    """Split the arrays with the indices `members` into chunks. An empty array has no chunks.

    In the result, a chunk's box is `None` if the chunk is its whole array.
    """
    whole = list(map(payloads.__getitem__, members))
    if set(map(type, whole)) == {memoryview}:
        # This fast path is for many small arrays, where a Python loop would dominate the time.
        views = cast("list[Part]", whole)
        sizes = set(map(len, views))
        if min(sizes) > 0 and max(sizes) <= MAX_CHUNK_BYTES:
            return ChunkLists(list(members), [None] * len(members), views)
    pieces = ChunkLists([], [], [])
    add_array, add_box, add_part = pieces.arrays.append, pieces.boxes.append, pieces.parts.append
    for index in members:
        payload = payloads[index]
        if type(payload) is memoryview and 0 < len(payload) <= MAX_CHUNK_BYTES:
            add_array(index)
            add_box(None)
            add_part(payload)
            continue
        info, at = arrays[index], 0
        item_size = dtypes.get(info.dtype).size
        for box in boxes.cut(info.shape, item_size):
            if size := prod(box.shape) * item_size:
                add_array(index)
                add_box(None if box.shape == info.shape else box)
                if isinstance(payload, memoryview):
                    add_part(payload[at : at + size])
                else:
                    add_part(Produced(size, payload, box))
                at += size
    return pieces


def sizes_of(arrays: list[ArrayInfo], payloads: list[Payload]) -> list[int]:
    """Return each array's size in bytes. A buffer's length is used where possible, for speed."""
    if set(map(type, payloads)) == {memoryview}:
        return list(map(len, cast("list[memoryview]", payloads)))
    return [
        len(payload) if type(payload) is memoryview else size_of(info)
        for info, payload in zip(arrays, payloads, strict=True)
    ]


def refuse_partly_held(arrays: list[ArrayInfo], payloads: list[Payload]) -> None:
    """Raise an error if a process that saves alone holds only some shards of an array."""
    if Sharded not in set(map(type, payloads)):
        return
    partly_held = [
        info.key
        for info, payload in zip(arrays, payloads, strict=True)
        if type(payload) is Sharded and not payload.covers(boxes.whole(info.shape))
    ]
    if partly_held:
        raise UnsupportedError(
            f"This process holds only shards of {listed(partly_held)}. Save on all ranks together."
        )


class SequentialChunkReader:
    """Yields the bytes of arrays in order, one chunk at a time, through one reused buffer.

    Formats that write a file from start to end use it, so that they never copy a whole array.
    """

    def __init__(self, arrays: list[ArrayInfo], payloads: list[Payload]) -> None:
        self._arrays, self._payloads, self._scratch = arrays, payloads, Scratch()

    def chunks(self, index: int) -> Iterator[memoryview]:
        """Yield a copy of each chunk of an array, so that the bytes hashed are the bytes written.

        Each copy is valid only until the next one is requested.
        """
        for part in cut([index], self._arrays, self._payloads).parts:
            put(part, data := self._scratch.take(MAX_CHUNK_BYTES)[: len(part)])
            yield data
