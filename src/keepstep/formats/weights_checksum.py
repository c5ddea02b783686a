"""A checksum of a save's weights, which shows whether a metric was measured on those weights.

The weights are all floating-point arrays, plus any other arrays that are parameters or buffers of a
model. That excludes RNG state and the data position, which an evaluation changes. If a state has no
weights, the whole state is hashed.
"""

from collections.abc import Callable, Iterable

import msgspec

from keepstep.formats import chunking
from keepstep.manifest import columns
from keepstep.manifest.codec import checksum
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Body
from keepstep.storage.chunk_data import Contents


def checksum_of_chunks(body: Body, chunks: Iterable[tuple[ArrayInfo, str]]) -> str:
    """Compute the checksum from pairs of an array and the checksum of one of its chunks.

    The chunks of each array must be in order.
    """
    in_order = sorted(chunks, key=lambda chunk: chunk[0].key)
    if any(map(_is_weight, body.arrays)):
        return checksum("".join(text for info, text in in_order if _is_weight(info)).encode())
    return checksum(msgspec.json.encode([in_order, [node.values for node in body.nodes]]))


def checksum_of_payloads(body: Body, payloads: list[Payload]) -> str:
    """Compute the checksum from the arrays' bytes, for formats that do not hash their chunks."""
    pieces = chunking.cut(list(range(len(payloads))), body.arrays, payloads)
    infos, sums = map(body.arrays.__getitem__, pieces.arrays), Contents(pieces.parts).checksums()
    return checksum_of_chunks(body, zip(infos, sums, strict=True))


def coverage(body: Body) -> Callable[[ArrayInfo], bool]:
    """Return a function that tells whether the checksum depends on an array."""
    return _is_weight if any(map(_is_weight, body.arrays)) else lambda _: True


def _is_weight(info: ArrayInfo) -> bool:
    is_floating = "float" in info.dtype or "complex" in info.dtype
    return bool(info.role) or (is_floating and not columns.holds_values(info))
