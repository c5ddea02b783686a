"""The format's low-level encodings: varints, masked checksums, and the keys of tensor slices."""

from collections.abc import Iterable

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.dependencies import google_crc32c

_DELTA, _BITS = 0xA282EAD8, 0xFFFFFFFF


def crc(data: bytes | memoryview, start: int = 0) -> int:
    """Compute a CRC-32C, continuing from `start`."""
    try:
        value: int = google_crc32c.extend(start, data)
    except TypeError:  # Older releases accept only bytes.
        value = google_crc32c.extend(start, bytes(data))
    return value


def mask(value: int) -> int:
    """Apply the mask with which TensorFlow stores checksums."""
    return ((value >> 15 | value << 17) + _DELTA) & _BITS


def unmask(stored: int) -> int:
    """Recover a checksum from its masked form."""
    rotated = (stored - _DELTA) & _BITS
    return (rotated << 15 | rotated >> 17) & _BITS


def seal(value: int) -> bytes:
    """Encode a checksum as the four bytes that are stored."""
    return mask(value).to_bytes(4, "little")


def varint(number: int) -> bytes:
    """Encode a number as a varint, with seven bits per byte."""
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Decode the varint at a position. Returns the number and the position after it."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise MalformedError("a number in it has no end")


def slice_key(name: bytes, ranges: Iterable[tuple[int, int]]) -> bytes:
    """Build the key of one slice of a tensor, from its start and length in each dimension."""
    numbers = [_signed(number) for pair in ranges for number in pair]
    rank = len(numbers) // 2
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    count = (rank.bit_length() + 7) // 8
    return b"".join((b"\0", escaped, b"\0\1", bytes([count]), rank.to_bytes(count), *numbers))


def _signed(number: int) -> bytes:
    # One leading bit is flipped for each byte of the number, so that encodings sort in numeric
    # order.
    size = (number if number >= 0 else ~number).bit_length() // 7 + 1
    bits = 8 * size
    return ((number % (1 << bits)) ^ (((1 << size) - 1) << (bits - size))).to_bytes(size)
