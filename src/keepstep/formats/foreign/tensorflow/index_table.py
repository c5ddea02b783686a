"""The `.index` file, which is a sorted key-value table in LevelDB's checksummed block format."""

import os
import struct
from collections.abc import Iterable, Iterator

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.bundle_names import MAGIC
from keepstep.formats.foreign.tensorflow.coding import crc, read_varint, seal, varint
from keepstep.formats.foreign.tensorflow.dependencies import cramjam
from keepstep.manifest.schema import MAX_MANIFEST_BYTES
from keepstep.storage.store import ReadFile, read_range

_FOOTER, _TRAILER = 48, 5
_BLOCK_BYTES, _RESTART_EVERY = 256 << 10, 16
# An upper bound on Snappy's compression ratio.
_BEST_RATIO = 32


def read(file: ReadFile) -> Iterator[tuple[bytes, bytes]]:
    """Yield the records in order. Each block is read and verified when it is first needed."""
    footer = read_range(file, file.size - _FOOTER, _FOOTER) if file.size >= _FOOTER else b""
    if not footer.endswith(MAGIC):
        ending = f"it does not end as an index does, {diagnose.CUT_SHORT}"
        raise MalformedError(diagnose.describe_wrong_content(diagnose.start_of(file)) or ending)
    _, at = _block(file, footer, 0)
    index, _ = _block(file, footer, at)
    last, total = None, 0
    for _, handle in _records(index):
        for key, value in _records(_block(file, handle, 0)[0]):
            total += len(key) + len(value)
            if (last is not None and key <= last) or total > MAX_MANIFEST_BYTES:
                raise MalformedError("its keys are out of order, or too many")
            last = key
            yield key, value


def _block(file: ReadFile, handle: bytes, at: int) -> tuple[bytes, int]:
    """Read and verify the block whose offset and size are encoded at `handle[at:]`.

    Returns the block's decompressed contents, and the position in `handle` after those two numbers.
    """
    offset, at = read_varint(handle, at)
    size, at = read_varint(handle, at)
    if offset + size + _TRAILER > file.size - _FOOTER or size > MAX_MANIFEST_BYTES:
        raise MalformedError("one of its blocks lies outside it")
    stored = read_range(file, offset, size + _TRAILER)
    if seal(crc(stored[:-4])) != stored[-4:]:
        raise MalformedError(f"the block at byte {offset:,} does not match its checksum")
    data, packing = stored[:size], stored[size]
    if packing == 0:
        return data, at
    if packing == 1 and read_varint(data, 0)[0] <= _BEST_RATIO * size:
        try:
            return bytes(cramjam.snappy.decompress_raw(data)), at
        except cramjam.DecompressionError:
            pass
    raise MalformedError(f"the block at byte {offset:,} cannot be unpacked")


def _records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    at, key = 0, b""
    while at < end:
        shared, at = read_varint(block, at)
        new, at = read_varint(block, at)
        size, at = read_varint(block, at)
        if shared > len(key):
            break
        key, at = key[:shared] + block[at : at + new], at + new + size
        if at <= end:
            yield key, block[at - size : at]
    if at != end:
        raise MalformedError("the records of a block do not fill it")


class Block:
    """A block that is being written. Between restart points, keys are prefix-compressed."""

    def __init__(self, restart_every: int) -> None:
        self.last, self.count = b"", 0
        self._data, self._restarts, self._every = bytearray(), [0], restart_every

    def add(self, key: bytes, value: bytes) -> None:
        shared = 0
        if self.count % self._every:
            shared = len(os.path.commonprefix((self.last, key)))  # noqa: RUF071
        elif self.count:
            self._restarts.append(len(self._data))
        self._data += varint(shared) + varint(len(key) - shared) + varint(len(value))
        self._data += key[shared:] + value
        self.last, self.count = key, self.count + 1

    def __len__(self) -> int:
        return len(self._data) + 4 * len(self._restarts) + 4

    def append_to(self, out: bytearray) -> bytes:
        """Append the block to `out`, and return its handle, which encodes its offset and size."""
        handle, count = varint(len(out)) + varint(len(self)), len(self._restarts)
        stored = bytes(self._data) + struct.pack(f"<{count + 1}Ix", *self._restarts, count)
        out += stored + seal(crc(stored))
        return handle


def encode(records: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Encode records with distinct keys as a table."""
    out, index, block = bytearray(), Block(1), Block(_RESTART_EVERY)
    for key, value in sorted(records):
        block.add(key, value)
        if len(block) >= _BLOCK_BYTES:
            index.add(key, block.append_to(out))
            block = Block(_RESTART_EVERY)
    if block.count:
        index.add(block.last, block.append_to(out))
    handles = Block(1).append_to(out) + index.append_to(out)
    return bytes(out) + handles.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC
