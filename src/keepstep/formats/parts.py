"""Cutting arrays into the chunks that the write pipeline takes."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple, cast

from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import MAX_CHUNK_BYTES, ArrayInfo, Box
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.storage.buffers import Scratch
from keepstep.storage.contents import Part, Produced, put


class Pieces(NamedTuple):
    """Chunks that are yet to be written, as three lists of one length."""

    arrays: list[int]
    boxes: list[Box | None]
    parts: list[Part]


def cut(members: list[int], arrays: list[ArrayInfo], payloads: list[Payload]) -> Pieces:
    """The chunks of some arrays, in order. An empty array has none."""
    whole = list(map(payloads.__getitem__, members))
    if set(map(type, whole)) == {memoryview}:
        # The usual case for many small arrays, where a loop in Python would cost the most.
        views = cast("list[Part]", whole)
        sizes = set(map(len, views))
        if min(sizes) > 0 and max(sizes) <= MAX_CHUNK_BYTES:
            return Pieces(list(members), [None] * len(members), views)
    pieces = Pieces([], [], [])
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
    """Each array's size in bytes. Where its memory is at hand, that is quicker to ask."""
    if set(map(type, payloads)) == {memoryview}:
        return list(map(len, cast("list[memoryview]", payloads)))
    return [
        len(payload) if type(payload) is memoryview else size_of(info)
        for info, payload in zip(arrays, payloads, strict=True)
    ]


def refuse_partly_held(arrays: list[ArrayInfo], payloads: list[Payload]) -> None:
    """Raise if a process that saves alone has only some shards of an array."""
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


class InOrder:
    """The chunks of arrays one after another, for a format that is written from front to back."""

    def __init__(self, arrays: list[ArrayInfo], payloads: list[Payload]) -> None:
        self._arrays, self._payloads, self._scratch = arrays, payloads, Scratch()

    def chunks(self, index: int) -> Iterator[memoryview]:
        """Copies of an array's chunks, so that what is hashed is what is written."""
        for part in cut([index], self._arrays, self._payloads).parts:
            put(part, data := self._scratch.take(MAX_CHUNK_BYTES)[: len(part)])
            yield data
