"""A checksum of a save's weights, which tells whether a metric was measured on them.

The weights are the floating-point arrays, and any others that are parameters or buffers of a model.
That leaves out RNG state and the position in the data, which an evaluation moves. A state without
such arrays counts as a whole.
"""

from collections.abc import Iterable

import msgspec

from keepstep.formats import parts
from keepstep.manifest.codec import checksum
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Body
from keepstep.storage.contents import Contents


def checksum_of_chunks(body: Body, chunks: Iterable[tuple[ArrayInfo, str]]) -> str:
    """The checksum, given each chunk's array and checksum. An array's chunks come in order."""
    in_order = sorted(chunks, key=lambda chunk: chunk[0].key)
    if any(map(_is_weight, body.arrays)):
        return checksum("".join(text for info, text in in_order if _is_weight(info)).encode())
    return checksum(msgspec.json.encode([in_order, [node.values for node in body.nodes]]))


def checksum_of_payloads(body: Body, payloads: list[Payload]) -> str:
    """The checksum, for a format that does not hash its chunks anyway."""
    pieces = parts.cut(list(range(len(payloads))), body.arrays, payloads)
    infos, sums = map(body.arrays.__getitem__, pieces.arrays), Contents(pieces.parts).checksums()
    return checksum_of_chunks(body, zip(infos, sums, strict=True))


def _is_weight(info: ArrayInfo) -> bool:
    return bool(info.role) or "float" in info.dtype or "complex" in info.dtype
