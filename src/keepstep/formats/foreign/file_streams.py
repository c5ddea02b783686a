"""Stream interfaces over a store's files, for formats that are read or written sequentially."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from keepstep.storage import buffers
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import ReadFile, WriteFile
from keepstep.storage.write_pipeline import BLOCK

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class _Input(io.RawIOBase):
    def __init__(self, file: ReadFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._file.size)[whence]
        if not 0 <= at < 1 << 63:
            raise EOFError(self._file.path)
        self._at = at
        return at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")[: max(self._file.size - self._at, 0)]
        if len(view):
            self._file.read_into(self._at, [view])
        self._at += len(view)
        return len(view)


class FileSlice:
    """A `ReadFile` for a byte range of another file. Closing it leaves that file open."""

    def __init__(self, file: ReadFile, offset: int, size: int) -> None:
        self._file, self.offset, self.size, self.path = file, offset, size, file.path

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset + sum(map(len, buffers)) > self.size:
            raise EOFError(self.path)
        self._file.read_into(self.offset + offset, buffers)

    def lend(self, offset: int, size: int) -> None:
        return None

    def unchanged(self) -> bool:
        return self._file.unchanged()

    def release(self) -> None:
        """Do nothing, since the underlying file is released by its owner."""

    close = release


def as_stream(file: ReadFile) -> io.BufferedReader:
    """Wrap an open file in a Python file object. Closing the wrapper leaves the file open."""
    return io.BufferedReader(_Input(file))


class Output:
    """Writes a file sequentially, one block at a time. Without a file, it only counts bytes."""

    def __init__(
        self, file: WriteFile | None = None, progress: ProgressListener | None = None
    ) -> None:
        self._file, self._progress, self._size = file, progress or ProgressListener(), 0
        self._block = buffers.allocate(BLOCK)

    def write(self, data: "ReadableBuffer") -> int:
        """Append bytes, and return their number."""
        rest = memoryview(data).cast("B")
        count = len(rest)
        while len(rest) and self._file is not None:
            place = self._block[self._size % BLOCK :][: len(rest)]
            place[:], rest = rest[: len(place)], rest[len(place) :]
            self._size += len(place)
            if self._size % BLOCK == 0:
                self._put(BLOCK)
        self._size += len(rest)
        return count

    def tell(self) -> int:
        """Return the number of bytes written so far."""
        return self._size

    def flush(self) -> None:
        """Do nothing, since only whole blocks can be written before the end."""

    def finish(self) -> None:
        """Write the last block, and make the contents durable."""
        if self._file is not None:
            self._put(self._size % BLOCK)
            self._file.finish()

    def _put(self, count: int) -> None:
        if self._file is not None and (count or not self._size):
            self._file.write(self._size - count, self._block[:count])
            self._progress.advance(count)
