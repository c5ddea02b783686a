"""The small encodings of the format: varints, masked checksums, and the keys of slices."""

from collections.abc import Iterable

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.libraries import google_crc32c

_DELTA, _BITS = 0xA282EAD8, 0xFFFFFFFF


def crc(data: bytes | memoryview, start: int = 0) -> int:
    """CRC-32C, continued from `start`."""
    try:
        value: int = google_crc32c.extend(start, data)
    except TypeError:  # Older releases take nothing but bytes.
        value = google_crc32c.extend(start, bytes(data))
    return value


def mask(value: int) -> int:
    """A checksum as it is stored."""
    return ((value >> 15 | value << 17) + _DELTA) & _BITS


def unmask(stored: int) -> int:
    """The checksum that a stored one stands for."""
    rotated = (stored - _DELTA) & _BITS
    return (rotated << 15 | rotated >> 17) & _BITS


def seal(value: int) -> bytes:
    """The four bytes that store a checksum."""
    return mask(value).to_bytes(4, "little")


def varint(number: int) -> bytes:
    """A number in groups of seven bits."""
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise MalformedError("a number in it has no end")


def slice_key(name: bytes, ranges: Iterable[tuple[int, int]]) -> bytes:
    """The key of one slice of a tensor, from the start and the length in each dimension."""
    numbers = [_signed(number) for pair in ranges for number in pair]
    rank = len(numbers) // 2
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    count = (rank.bit_length() + 7) // 8
    return b"".join((b"\0", escaped, b"\0\1", bytes([count]), rank.to_bytes(count), *numbers))


def _signed(number: int) -> bytes:
    # The top bits, one for each byte, are flipped so that longer numbers sort further out.
    size = (number if number >= 0 else ~number).bit_length() // 7 + 1
    bits = 8 * size
    return ((number % (1 << bits)) ^ (((1 << size) - 1) << (bits - size))).to_bytes(size)
