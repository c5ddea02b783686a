"""Files that are read through requests, and that may be deleted at any time."""

import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext

from keepstep.storage import buffers, syscalls
from keepstep.storage.spool import Spool
from keepstep.storage.store import ReadFile

# This limits the memory that one request uses.
_MOST = 32 << 20


class RemoteFile(ABC):
    """A `ReadFile` that can cache what it fetches, so that a second pass needs no requests.

    Attributes:
        spool: While this temporary file is set, every fetched range is cached in it.
    """

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self.spool: Spool | None = None
        # Each item is a range's start and end, its offset in the spool, and the spool.
        self._cached: list[tuple[int, int, int, Spool]] = []
        self._lock = threading.Lock()

    @abstractmethod
    def fetch(self, offset: int, size: int) -> memoryview:
        """Fetch a byte range that lies within the file."""

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))
        if end > self.size:
            raise EOFError(self.path)
        left = [buffer for buffer in reversed(buffers) if len(buffer)]
        while offset < end:
            data = self._next(offset, end)
            offset += len(data)
            _scatter(data, left)

    def keep(self, offset: int, data: memoryview, spool: Spool) -> None:
        """Cache a range that has just been read, so that it is not fetched again."""
        if self.unchanged() and self._around(offset)[0] is None:
            cached = offset, offset + len(data), spool.append(data), spool
            with self._lock:
                insort(self._cached, cached, key=lambda cached: cached[0])

    def lend(self, offset: int, size: int) -> memoryview | None:
        if offset + size > self.size or size > _MOST or self._around(offset)[0] is not None:
            return None
        # This takes one request, while reading in windows would take many.
        return self._fetch(offset, size)

    def unchanged(self) -> bool:
        return True  # If the file has changed, the request for it fails instead.

    def release(self) -> None:  # noqa: B027
        """Do nothing, since nothing prevents the file from being deleted."""

    def close(self) -> None:
        self._cached, self.spool = [], None

    def _next(self, offset: int, end: int) -> memoryview:
        """Return bytes from `offset` on, either all from the cache or all from one request."""
        cached, following = self._around(offset)
        size = min(end, following if cached is None else cached[1], offset + _MOST) - offset
        if cached is None:
            return self._fetch(offset, size)
        data = memoryview(bytearray(size))
        cached[3].read_into(cached[2] + offset - cached[0], [data])
        return data

    def _around(self, offset: int) -> tuple[tuple[int, int, int, Spool] | None, int]:
        """Return the cached range that contains `offset`, if any, and the start of the next one."""
        with self._lock:
            index = bisect_right(self._cached, offset, key=lambda cached: cached[0])
            following = self._cached[index][0] if index < len(self._cached) else self.size
            inside = index and offset < self._cached[index - 1][1]
            return self._cached[index - 1] if inside else None, following

    def _fetch(self, offset: int, size: int) -> memoryview:
        data = self.fetch(offset, size)
        if len(data) != size:
            raise EOFError(self.path)
        if (spool := self.spool) is not None:
            self.keep(offset, data, spool)
        return data


class LazyFile(RemoteFile):
    """A file that is opened only when it is first read, for checkpoints with very many files.

    The file then stays open, so that it remains readable if it is deleted. If that would use more
    than half of the process's file descriptors, the file is reopened for each read instead.
    """

    def __init__(self, path: str, size: int, open_now: Callable[[], ReadFile]) -> None:
        super().__init__(path, size)
        self._open_now = open_now
        self._file: ReadFile | None = None
        self._may_hold = True

    def hold(self) -> bool:
        """Open the file now and keep it open, if enough file descriptors are free.

        Return whether it is held open, and so stays readable if it is deleted. An object in a
        bucket never is.
        """
        with self._lock:
            if self._file is None and self._may_hold and len(_held) < syscalls.open_limit() // 2:
                self._file = self._open_now()
                if not isinstance(self._file, RemoteFile):
                    _held.add(self)
            return self in _held

    @property
    def is_held(self) -> bool:
        """Whether the file is being held open."""
        return self in _held

    def unchanged(self) -> bool:
        # A local file is read and verified a second time rather than cached.
        return isinstance(self._file, RemoteFile)

    def fetch(self, offset: int, size: int) -> memoryview:
        self.hold()
        file = self._file or self._open_now()
        if isinstance(file, RemoteFile):
            self._file = file  # A remote file uses no file descriptor.
            return file.fetch(offset, size)
        data = memoryview(bytearray(size))
        with nullcontext() if file is self._file else closing(file):
            file.read_into(offset, [data])
        return data

    def release(self) -> None:
        with self._lock:
            self._may_hold = False
            if self._file is not None and self in _held:
                _held.discard(self)
                self._file.close()
                self._file = None

    def close(self) -> None:
        self.release()
        super().close()


_held: "weakref.WeakSet[LazyFile]" = weakref.WeakSet()


def _scatter(data: memoryview, left: list[memoryview]) -> None:
    """Copy `data` into the buffers in `left`, which is in reverse order, and remove full ones."""
    while len(data):
        buffer = left.pop()
        count = min(len(buffer), len(data))
        buffers.copy(buffer[:count], data[:count])
        data = data[count:]
        if count < len(buffer):
            left.append(buffer[count:])
