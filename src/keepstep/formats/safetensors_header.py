"""The safetensors header, which keepstep's native data files also use."""

from collections.abc import Mapping

import msgspec

from keepstep.manifest.schema import Shape


class Span(msgspec.Struct, array_like=True, forbid_unknown_fields=True, order=True, gc=False):
    """A tensor's byte range. Unlike tuples, many of these do not trigger garbage collection."""

    start: int
    end: int


class TensorEntry(msgspec.Struct, gc=False):
    """A tensor's entry in the header. Its offsets are relative to the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: Span


def encode_header(entries: Mapping[str, object], alignment: int) -> bytes:
    """Encode the header's size and its JSON, padded with spaces to a multiple of `alignment`."""
    text = msgspec.json.encode(entries)
    size = len(text) + -(8 + len(text)) % alignment
    return size.to_bytes(8, "little") + text.ljust(size)
