"""Encoding and decoding `manifest.json`, which consists of an opening, a header and a body.

The opening has a fixed length and gives the header's size, so that the header can be read alone.
The header and the body each have a checksum.
"""

import re
from typing import TypeVar

import msgspec
import xxhash

from keepstep.manifest.schema import (
    COLUMNS_VERSION,
    MAX_ARRAYS,
    MAX_MANIFEST_BYTES,
    Body,
    Head,
)
from keepstep.runtime.errors import CorruptError, UnsupportedError

T = TypeVar("T")

checksum = xxhash.xxh3_128_hexdigest

MAGIC = b'{"format":"keepstep",'
_OPENING = MAGIC + b'"head_checksum":"%s","head_size":%10d,"head":'
_OPENING_PATTERN = re.compile(
    re.escape(MAGIC) + rb'"head_checksum":"([0-9a-f]{32})","head_size": *([1-9][0-9]*),"head":'
)
OPENING_SIZE = len(_OPENING % (b"0" * 32, 0))
_BETWEEN = b',"body":'
_CLOSING = b"}"


class _Version(msgspec.Struct):
    version: int


def encode(head: Head, body: Body) -> bytes:
    """Serialise a manifest. This also sets `head.body_size` and `head.body_checksum`."""
    body_bytes = msgspec.json.encode(body)
    head.body_size, head.body_checksum = len(body_bytes), checksum(body_bytes)
    head_bytes = msgspec.json.encode(head)
    opening = _OPENING % (checksum(head_bytes).encode(), len(head_bytes))
    parts = (opening, head_bytes, _BETWEEN, body_bytes, _CLOSING)
    check_limits(size=sum(map(len, parts)))
    return b"".join(parts)


def check_limits(*, size: int = 0, arrays: int = 0) -> None:
    """Raise `UnsupportedError` if a manifest is larger than the format allows."""
    if size > MAX_MANIFEST_BYTES:
        raise UnsupportedError(
            f"The manifest takes {size:,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            "Keep long lists of numbers, and large bytes values, in arrays."
        )
    if arrays > MAX_ARRAYS:
        raise UnsupportedError(
            f"There are {arrays:,} arrays, and the limit is {MAX_ARRAYS:,}. "
            "Stack small arrays into larger ones."
        )


def head_end(data: bytes, file_size: int) -> int:
    """Return the offset at which the header ends. `data` has at least `OPENING_SIZE` bytes."""
    end = OPENING_SIZE + int(_opening(data)[2])
    if end > file_size:
        raise CorruptError("it ends before its header does")
    return end


def decode_head(data: bytes, file_size: int) -> Head:
    """Verify and parse the header, given the file's bytes up to `head_end`."""
    raw = data[OPENING_SIZE : head_end(data, file_size)]
    if checksum(raw).encode() != _opening(data)[1]:
        raise CorruptError("its header does not match its checksum")
    version = decode(raw, _Version).version
    if version > COLUMNS_VERSION:
        raise UnsupportedError(
            f"it has format version {version}, and this release reads up to {COLUMNS_VERSION}. "
            "Upgrade keepstep"
        )
    head = decode(raw, Head)
    if any(type(v) is str and v not in ("nan", "inf", "-inf") for v in head.metrics.values()):
        raise CorruptError("one of its metrics is not a number")
    expected = OPENING_SIZE + len(raw) + len(_BETWEEN) + head.body_size + len(_CLOSING)
    if file_size != expected:
        raise CorruptError(f"it has {file_size:,} bytes and should have {expected:,}")
    return head


def decode_manifest(data: bytes) -> tuple[Head, Body]:
    """Verify the checksums of a whole manifest and parse it. `validate` checks its contents."""
    head = decode_head(data, len(data))
    end = head_end(data, len(data))
    raw = memoryview(data)[end + len(_BETWEEN) : -len(_CLOSING)]
    framed = data.startswith(_BETWEEN, end) and data.endswith(_CLOSING)
    if not framed or checksum(raw) != head.body_checksum:
        raise CorruptError("its body does not match its checksum")
    return head, decode(raw, Body)


def decode(raw: bytes | memoryview, record: type[T]) -> T:
    """Parse JSON into one of the schema's records."""
    try:
        return msgspec.json.decode(raw, type=record)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptError(f"it is not laid out as the format says ({error})") from None


def _opening(data: bytes) -> re.Match[bytes]:
    found = _OPENING_PATTERN.fullmatch(data[:OPENING_SIZE])
    if found is None:
        raise CorruptError("it does not begin as a manifest does" if data else "it is empty")
    return found
