"""TensorFlow's dtype codes, and the encoding of its variable-length tensors."""

from collections.abc import Sequence

import numpy as np

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.coding import crc, read_varint, seal, varint

STRING, VARIANT = "string", "variant"

# The first code of each dtype is the one that is written. Quantized types are read as plain
# integers.
_CODES = {
    "float32": (1,),
    "float64": (2,),
    "int32": (3, 13),
    "uint8": (4, 12),
    "int16": (5, 15),
    "int8": (6, 11),
    STRING: (7,),
    "complex64": (8,),
    "int64": (9,),
    "bool": (10,),
    "bfloat16": (14,),
    "uint16": (17, 16),
    "complex128": (18,),
    "float16": (19,),
    VARIANT: (21,),
    "uint32": (22,),
    "uint64": (23,),
    "float8_e5m2": (24,),
    "float8_e4m3fn": (25,),
    "float8_e4m3fnuz": (26,),
    "float8_e4m3b11fnuz": (27,),
    "float8_e5m2fnuz": (28,),
    "int4": (29,),
    "uint4": (30,),
    "int2": (31,),
    "uint2": (32,),
    "float4_e2m1fn": (33,),
}
CODES = {name: codes[0] for name, codes in _CODES.items()}
NAMES = {code: name for name, codes in _CODES.items() for code in codes}


def encode(dtype: str, items: Sequence[bytes]) -> tuple[bytes, int]:
    """Encode a string or variant tensor. Returns its bytes and their checksum."""
    if dtype == STRING:
        total, contents = _crc_of_lengths(list(map(len, items))), b"".join(items)
        stored = b"".join((*(varint(len(item)) for item in items), seal(total), contents))
        return stored, crc(contents, crc(seal(total), total))
    pieces, total = [], 0
    for item in items:
        total = crc(item, crc(len(item).to_bytes(8, "little"), total))
        pieces += [varint(len(item)), item, seal(total)]
        total = crc(pieces[-1], total)
    return b"".join(pieces), total


def decode(dtype: str, data: bytes, count: int, checksum: int) -> list[bytes]:
    """Decode and verify the elements of a string or variant tensor."""
    if count > len(data):
        raise MalformedError("has more elements than bytes")
    items, at = [], 0
    if dtype == STRING:
        lengths = []
        for _ in range(count):
            length, at = read_varint(data, at)
            lengths.append(length)
        at += 4
        for length in lengths:
            items.append(data[at : at + length])
            at += length
    else:
        for _ in range(count):
            length, at = read_varint(data, at)
            items.append(data[at : at + length])
            at += length + 4
    # The checksums are interleaved with the data, so encoding it again is the simplest check.
    if encode(dtype, items) != (data, checksum):
        raise MalformedError("does not match its checksum")
    return items


def _crc_of_lengths(lengths: list[int]) -> int:
    if max(lengths, default=0) < 1 << 32:
        return crc(np.array(lengths, "<u4").tobytes())
    return crc(b"".join(n.to_bytes(4 if n < 1 << 32 else 8, "little") for n in lengths))
