"""The header of a safetensors file, which keepstep's own data files have too."""

from collections.abc import Mapping

import msgspec

from keepstep.manifest.schema import Shape


class Span(msgspec.Struct, array_like=True, forbid_unknown_fields=True, order=True, gc=False):
    """Where a tensor's bytes are. As tuples, ten thousand of these would set off the collector."""

    start: int
    end: int


class TensorEntry(msgspec.Struct, gc=False):
    """One tensor of a header. Its offsets count from the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: Span


def encode_header(entries: Mapping[str, object], alignment: int) -> bytes:
    """The header's size and then its text, padded with spaces to a multiple of `alignment`."""
    text = msgspec.json.encode(entries)
    size = len(text) + -(8 + len(text)) % alignment
    return size.to_bytes(8, "little") + text.ljust(size)
