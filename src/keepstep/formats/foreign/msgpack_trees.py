"""Parses msgpack as Flax and Orbax write it: nested maps and lists, with arrays as extensions.

The `msgpack` library would read every array just to list them. This parser skips their bytes.
"""

import struct
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import IO, Any, TypeGuard

import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import file_streams
from keepstep.formats.foreign.origins import Extent, ForeignIndex
from keepstep.graph import values
from keepstep.manifest import dtypes, paths, validate
from keepstep.manifest.schema import MAX_DEPTH, ArrayInfo, Entry, Node, NodeRef, Shape
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import ReadFile

# The extension codes. Only Orbax uses the last one.
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
# This key marks an array of over 1 GiB, which Flax flattens and stores in pieces.
_IN_PIECES = "__msgpack_chunked_array__"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# For type bytes that are followed by a length: the kind of value, and the length's struct code.
_WITH_LENGTH = {
    **{0xC4 + at: ("bytes", code) for at, code in enumerate("BHI")},
    **{0xC7 + at: ("extension", code) for at, code in enumerate("BHI")},
    **{0xD9 + at: ("text", code) for at, code in enumerate("BHI")},
    **{0xDC + at: ("list", code) for at, code in enumerate("HI")},
    **{0xDE + at: ("map", code) for at, code in enumerate("HI")},
}
# For type bytes that contain the length: the kind of value, and the length.
_SHORT = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
}


@dataclass
class _ArrayLocation:
    """An array's dtype and shape, and the location of its bytes in the file."""

    dtype: str
    shape: Shape
    offset: int
    size: int


class _Parser:
    def __init__(self, file: ReadFile) -> None:
        self._file = file
        self.stream: IO[bytes] = file_streams.as_stream(file)

    def value(self, depth: int = 0) -> object:
        if depth > MAX_DEPTH // 2:
            raise UnsupportedError(f"it is nested more than {MAX_DEPTH // 2} deep")
        kind, held = self._head()
        if kind == "map":
            return {self._key(depth): self.value(depth + 1) for _ in range(held)}
        if kind == "list":
            return [self.value(depth + 1) for _ in range(held)]
        if kind == "extension":
            return self._extension(held, depth + 1)
        if kind == "text":
            return self._take(held).decode(errors="surrogateescape")
        return self._take(held) if kind == "bytes" else held

    def _head(self) -> tuple[str, Any]:
        """Read the next value's kind, and either its length or, for a scalar, the value itself."""
        first = self._take(1)[0]
        if first in _SHORT:
            return _SHORT[first]
        if first in _WITH_LENGTH:
            return _WITH_LENGTH[first][0], self._number(_WITH_LENGTH[first][1])
        if first in _NUMBERS:
            return "value", self._number(_NUMBERS[first])
        if first == 0xC1:
            raise MalformedError("it has a byte that msgpack never uses")
        return "value", _CONSTANTS.get(first, first if first < 0x80 else first - 256)

    def _key(self, depth: int) -> str | int:
        if not isinstance(key := self.value(depth + 1), str | int):
            raise MalformedError("it has a key that is neither a string nor a number")
        return key

    def _extension(self, size: int, depth: int) -> object:
        code, end = self._take(1)[0], self.stream.tell() + size
        if code == _TUPLE:
            if type(items := self.value(depth)) is not list or self.stream.tell() != end:
                raise MalformedError("one of its tuples is malformed")
            return tuple(items)
        if code not in (_ARRAY, _COMPLEX, _SCALAR):
            raise UnsupportedError(f"it has a value of the extension {code}, which is not Flax's")
        if self._head() != ("list", 2 if code == _COMPLEX else 3):
            raise MalformedError("one of its arrays is malformed")
        first, second = self.value(depth), self.value(depth)
        if code == _COMPLEX and type(first) is type(second) is float:
            return complex(first, second)
        (kind, length), start = self._head(), self.stream.tell()
        fills_extension = kind == "bytes" and start + length == end
        if not _is_shape(first) or type(second) is not str or not fills_extension:
            raise MalformedError("one of its arrays is malformed")
        if end > self._file.size:
            raise EOFError
        if dtypes.find(second) is None:
            raise UnsupportedError(f"it has an array of {second[:50]}, which keepstep lacks")
        if validate.checked_size(ArrayInfo("an array", second, tuple(first), "")) != length:
            raise MalformedError("one of its arrays does not have the size of its shape")
        if code == _SCALAR and not first:
            return np.frombuffer(self._take(length), dtypes.to_numpy(second))[0]
        self.stream.seek(end)
        return _ArrayLocation(second, tuple(first), start, length)

    def _number(self, code: str) -> float:
        number: float = struct.unpack(f">{code}", self._take(struct.calcsize(f">{code}")))[0]
        return number

    def _take(self, size: int) -> bytes:
        if len(data := self.stream.read(min(size, self._file.size))) < size:
            raise EOFError
        return data


def _is_shape(value: object) -> TypeGuard[list[int]]:
    return type(value) is list and all(type(count) is int for count in value)


def parse(file: ReadFile) -> object:
    """Parse a file into nested dicts, lists and tuples, without reading its arrays.

    Each array is represented by its location in the file, which `add` turns into a graph entry.
    """
    parser = _Parser(file)
    tree = parser.value()
    if parser.stream.tell() != file.size:
        raise MalformedError("it has extra bytes after its end")
    return tree


def is_container(value: object) -> bool:
    """Return whether a parsed value is a container, and not an array that is stored in pieces."""
    return isinstance(value, list | tuple) or (type(value) is dict and _IN_PIECES not in value)


def add(found: ForeignIndex, source: int, value: Any, path: str, origin: str = "numpy") -> Entry:
    """Add a result of `parse`, or a part of one, to the graph in `found`, and return its entry.

    `source` is the file's index in `found.sources`. `origin` names the framework to record if the
    value is itself an array.
    """
    if type(value) is _ArrayLocation:
        info = ArrayInfo(path, value.dtype, value.shape, origin)
        return found.add(info, [Extent(source, value.offset)])
    if type(value) is dict and _IN_PIECES in value:
        (info, pieces), file = _pieces(value, path, origin), found.sources[source].file
        assert file is not None
        return found.add(info, partial(_join, file, info, pieces))
    if not is_container(value):
        return values.encode(value, path)
    kind = type(value).__name__
    keys, segments, items = values.split(value, kind, path)
    below = [
        add(found, source, v, paths.join(path, s)) for s, v in zip(segments, items, strict=True)
    ]
    found.body.nodes.append(
        Node(kind, below, keys, None if keys is None else {paths.TEXT_KEYS: True})
    )
    return NodeRef(len(found.body.nodes) - 1)


def _pieces(
    stored: dict[str, Any], path: str, origin: str
) -> tuple[ArrayInfo, list[_ArrayLocation]]:
    """Return the info and the pieces' locations of a large array that Flax has split up."""
    try:
        shape, pieces = (
            [stored[k][str(at)] for at in range(len(stored[k]))] for k in ("shape", "chunks")
        )
        [dtype] = {piece.dtype for piece in pieces}
        is_shape = _is_shape(shape)
        if is_shape and prod(shape) * dtypes.get(dtype).size == sum(piece.size for piece in pieces):
            return ArrayInfo(path, dtype, tuple(shape), origin), pieces
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise MalformedError(f"the pieces of {path!r} do not make up its shape")


def _join(file: ReadFile, info: ArrayInfo, pieces: list[_ArrayLocation]) -> dtypes.Array:
    whole = dtypes.empty(info.dtype, info.shape)
    rest = dtypes.bytes_of(whole)
    with diagnose.reading(file.path):
        for piece in pieces:
            file.read_into(piece.offset, [rest[: piece.size]])
            rest = rest[piece.size :]
    return whole
