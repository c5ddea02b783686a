"""Opens a TensorFlow checkpoint: its index, and those of its data files that exist."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import Extent, ForeignIndex, Origin
from keepstep.formats.foreign.tensorflow import (
    bundle_names,
    coding,
    element_types,
    index_table,
    messages,
    object_graph,
)
from keepstep.formats.foreign.tensorflow.embedded_manifest import EmbeddedManifest
from keepstep.formats.open_checkpoint import OpenFile, Ragged
from keepstep.manifest import boxes, dtypes, validate
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Box, Shape
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import Store, read_range

_VERSION = 1
_MOST_SHARDS = 99_999


class _StoredSlice(NamedTuple):
    """The location, size in bytes and shape of a stored tensor, or of one slice of it."""

    extent: Extent
    size: int
    shape: Shape


def read_header(store: Store, prefix: str) -> tuple[int, EmbeddedManifest | None]:
    """Return the number of data files, and keepstep's own data if it wrote the checkpoint."""
    path = prefix + bundle_names.INDEX
    with diagnose.reading(path), contextlib.closing(store.open(path)) as file:
        header = _header(index_table.read(file))
        return header.shards, EmbeddedManifest.of(header.notes)


def _header(records: Iterator[tuple[bytes, bytes]]) -> Any:
    key, value = next(records, (None, b""))
    if key != b"":
        raise MalformedError("it has no header")
    header = messages.parse(messages.Header, value)
    if header.version.min_consumer > _VERSION or _VERSION in header.version.bad_consumers:
        raise UnsupportedError("it is in a newer version of TensorFlow's format. Upgrade keepstep")
    if not 0 <= header.shards <= _MOST_SHARDS:
        raise MalformedError(f"it claims to have {header.shards:,} data files")
    return header


class Bundle(ForeignCheckpoint):
    """An open TensorFlow checkpoint, whose arrays are listed under TensorFlow's keys.

    The data files are required only once `complete` is called.
    """

    def __init__(self, store: Store, prefix: str, found: ForeignIndex) -> None:
        self._completed = False
        self._needed: dict[int, int] = {}
        ragged: dict[str, Ragged] = {}
        self._entries: dict[str, ArrayRef | Ragged] = {}
        path = prefix + bundle_names.INDEX
        with diagnose.reading(path), contextlib.closing(store.open(path)) as file:
            records = index_table.read(file)
            self._header = _header(records)
            embedded, index = EmbeddedManifest.of(self._header.notes), dict(records)
            for name, value in index.items():
                if name[0] != 0:  # Keys that start with a null byte are slices.
                    self._add(name, messages.parse(messages.Entry, value), index, found, ragged)
            if embedded is not None:
                embedded.put_graph(self._entries, found.body)
        for shard in range(self._header.shards):
            found.sources.append(self._open(store, prefix, shard))
        super().__init__(prefix, "tensorflow", found, checksummed=True)
        self.ragged = ragged
        if embedded is not None:
            self.head, self._completed = embedded.head, True
            return
        with contextlib.suppress(CorruptError):  # Listing must work even if the data is damaged.
            self._read_counter()

    def _read_counter(self) -> None:
        counter = self._entries.get(bundle_names.key(bundle_names.COUNTER, bundle_names.VALUE))
        if object_graph.is_counter(counter, self.graph.arrays) and isinstance(counter, ArrayRef):
            self.head.save_counter = int(self.read_array(counter.index))

    def extend_crc(self, crc: int, data: memoryview) -> int:
        return coding.crc(data, crc)

    def complete(self) -> None:
        if not self._completed:
            self._read_counter()
            with diagnose.reading(self.path + bundle_names.INDEX):
                object_graph.build(self._entries, self.body)
                validate.check_graph(self.body)
            self.graph, self._completed = SavedGraph(self.body), True

    def _add(
        self,
        name: bytes,
        entry: Any,
        index: dict[bytes, bytes],
        found: ForeignIndex,
        ragged: dict[str, Ragged],
    ) -> None:
        key, dtype, shape = (
            messages.text(name),
            element_types.NAMES.get(entry.dtype),
            messages.shape_of(entry),
        )
        if dtype is None:
            raise UnsupportedError(f"{key!r} has dtype number {entry.dtype}, which keepstep lacks")
        varying = dtype in (element_types.STRING, element_types.VARIANT)
        info = ArrayInfo(key, "uint64" if varying else dtype, shape, "numpy", "frozen")
        validate.checked_size(info)
        pieces = list(self._pieces(name, entry, shape, index))
        if varying:
            read = partial(self._read_ragged, key, dtype, shape, pieces)
            self._entries[key] = ragged[key] = Ragged(
                dtype, shape, sum(piece.size for piece in pieces), read
            )
            return
        if any(piece.size != prod(piece.shape) * dtypes.get(dtype).size for piece in pieces):
            raise MalformedError(f"{key!r} does not have the size of its shape")
        origin: Origin = [piece.extent for piece in pieces]
        if self._header.big_endian:
            origin = partial(self._read_swapped, info, pieces)
        self._entries[key] = found.add(info, origin)

    def _pieces(
        self, name: bytes, entry: Any, shape: Shape, index: dict[bytes, bytes]
    ) -> Iterator[_StoredSlice]:
        """Yield a tensor's stored slices, which must cover it. An unsliced tensor has just one."""
        if not entry.slices:
            yield self._piece(entry, None)
            return
        parts, bad_slices = (
            [],
            MalformedError(f"the slices of {messages.text(name)!r} do not make it up"),
        )
        for one in entry.slices:
            ranges = [(r.start, r.length if r.HasField("length") else -1) for r in one.ranges]
            if len(ranges) != len(shape) or (key := coding.slice_key(name, ranges)) not in index:
                raise bad_slices
            lengths = tuple(
                n if n != -1 else full for (_, n), full in zip(ranges, shape, strict=True)
            )
            box = Box(tuple(start for start, _ in ranges), lengths)
            part = messages.parse(messages.Entry, index[key])
            if (part.dtype, messages.shape_of(part)) != (entry.dtype, lengths):
                raise bad_slices
            if 0 not in lengths:
                parts.append(box)
                yield self._piece(part, None if lengths == shape else box)
        if not (all(boxes.inside(box, shape) for box in parts) and boxes.tile(parts, shape)):
            raise bad_slices

    def _piece(self, entry: Any, box: Box | None) -> _StoredSlice:
        if not 0 <= entry.shard < self._header.shards or min(entry.offset, entry.size) < 0:
            raise MalformedError("it places a tensor outside its data files")
        end = entry.offset + entry.size
        self._needed[entry.shard] = max(end, self._needed.get(entry.shard, 0))
        extent = Extent(entry.shard, entry.offset, box, coding.unmask(entry.crc))
        return _StoredSlice(extent, entry.size, messages.shape_of(entry))

    def _open(self, store: Store, prefix: str, shard: int) -> OpenFile:
        path, needed = (
            bundle_names.data(prefix, shard, self._header.shards),
            self._needed.get(shard),
        )
        if needed is None:  # TensorFlow never opens an empty shard.
            return OpenFile(path, _NOTHING)
        try:
            file = store.open(path)
        except (FileNotFoundError, IsADirectoryError):
            return OpenFile(path, None, diagnose.absence(store, path))
        if file.size >= needed:
            return OpenFile(path, file)
        with contextlib.closing(file):
            return OpenFile(path, None, diagnose.wrong_size(file, needed))

    def _bytes(self, piece: _StoredSlice) -> bytes:
        return read_range(self._file(piece.extent.file), piece.extent.offset, piece.size)

    def _read_ragged(
        self, key: str, dtype: str, shape: Shape, pieces: list[_StoredSlice]
    ) -> dtypes.Array:
        decoded = []
        for piece in pieces:
            with diagnose.reading(self.sources[piece.extent.file].path):
                data, checksum = self._bytes(piece), piece.extent.crc or 0
                try:
                    decoded.append(element_types.decode(dtype, data, prod(piece.shape), checksum))
                except MalformedError:
                    raise _mismatch(key, piece) from None
        values = np.empty(shape, object)
        for piece, items in zip(pieces, decoded, strict=True):
            values[_place(piece)] = np.array(items, object).reshape(piece.shape)
        return values

    def _read_swapped(self, info: ArrayInfo, pieces: list[_StoredSlice]) -> dtypes.Array:
        """Read and verify a big-endian tensor, and convert it to little-endian."""
        for piece in pieces:
            # A file of the right size shows that the shape is safe to allocate.
            self._file(piece.extent.file)
        values = dtypes.empty(info.dtype, info.shape)
        width = values.itemsize // (2 if values.dtype.kind == "c" else 1)
        for piece in pieces:
            with diagnose.reading(self.sources[piece.extent.file].path):
                if coding.crc(data := self._bytes(piece)) != piece.extent.crc:
                    raise _mismatch(info.key, piece)
            swapped = np.frombuffer(data, f">u{width}").astype(f"<u{width}")
            values[_place(piece)] = swapped.view(values.dtype).reshape(piece.shape)
        return values


class _Nothing:
    """An empty `ReadFile`, which is used in place of a shard that holds no tensors."""

    path, size = "", 0

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if any(map(len, buffers)):
            raise EOFError

    def lend(self, offset: int, size: int) -> None:
        return None

    def unchanged(self) -> bool:
        return True

    def release(self) -> None:
        pass

    def close(self) -> None:
        pass


_NOTHING = _Nothing()


def _place(piece: _StoredSlice) -> tuple[slice, ...] | EllipsisType:
    return boxes.slices(piece.extent.box) if piece.extent.box else ...


def _mismatch(key: str, piece: _StoredSlice) -> MalformedError:
    at = piece.extent.offset
    return MalformedError(f"the array {key!r}, at byte {at:,}, does not match its checksum")
