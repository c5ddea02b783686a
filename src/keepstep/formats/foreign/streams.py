"""Files of a store as streams, for formats that are read or written from front to back."""

import contextlib
import io
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from keepstep.formats.native import commit, names
from keepstep.storage import buffers
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import ReadFile, Store, WriteFile
from keepstep.storage.writing import BLOCK

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_DRAFT = re.compile(r"\.keepstep-([0-9a-f]{24})(-[0-9]+\.tmp|\.lock)")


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


def as_stream(file: ReadFile) -> io.BufferedReader:
    """A Python file object for an open file. Closing it leaves the file open."""
    return io.BufferedReader(_Input(file))


class Output:
    """Writes a file in order, a block at a time. Without a file it only counts."""

    def __init__(
        self, file: WriteFile | None = None, progress: ProgressListener | None = None
    ) -> None:
        self._file, self._progress, self._size = file, progress or ProgressListener(), 0
        self._block = buffers.allocate(BLOCK)

    def write(self, data: "ReadableBuffer") -> int:
        """Add bytes at the end."""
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
        """How many bytes have been written."""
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


class TempFiles:
    """Files of one folder that are written under hidden names, and then moved into place.

    Their writer holds a marker, by which a later one tells the drafts of the dead from others.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self.store, self._folder, self.save_id = store, folder, names.new_id()
        self._paths: dict[str, str] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A block in which to write. What has not been published at its end is removed."""
        store = self.store
        store.make_folder(self._folder)
        marker = store.mark(self._hidden(self.save_id, ".lock"))
        try:
            with commit.litter_warning(self._folder):
                self._sweep()
            yield
        finally:
            with commit.litter_warning(self._folder), contextlib.ExitStack() as stack:
                stack.callback(marker.release)
                for path in (*self._paths.values(), self._hidden(self.save_id, ".lock")):
                    store.delete(path)

    def name_for(self, path: str) -> str:
        """Where to write what is to be at a path."""
        return self._paths.setdefault(path, self._hidden(self.save_id, f"-{len(self._paths)}.tmp"))

    @contextlib.contextmanager
    def output(
        self, path: str, size: int, progress: ProgressListener | None = None
    ) -> Iterator[Output]:
        """Write the draft for a path, and make it durable."""
        with contextlib.closing(self.store.create(self.name_for(path), size)) as file:
            output = Output(file, progress)
            yield output
            assert output.tell() == size
            output.finish()

    def publish(self, *paths: str) -> None:
        """Move drafts into place, durably."""
        for path in paths:
            self.store.replace(self._paths[path], path)
        self.store.sync_folder(self._folder)

    def _hidden(self, save_id: str, ending: str) -> str:
        return self.store.join(self._folder, f".keepstep-{save_id}{ending}")

    def _sweep(self) -> None:
        found = [m for name in self.store.names(self._folder) if (m := _DRAFT.fullmatch(name))]
        for save_id in {match[1] for match in found} - {self.save_id}:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(FileNotFoundError):
                    marker = self.store.seize(self._hidden(save_id, ".lock"))
                    if marker is None:
                        continue
                    stack.callback(marker.release)
                    age = time.time() - names.started_at(save_id)
                    if not marker.locked and age < commit.LEASE_SECONDS:
                        continue
                for ending in sorted(match[2] for match in found if match[1] == save_id):
                    self.store.delete(self._hidden(save_id, ending))
