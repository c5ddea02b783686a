"""A nameless temporary file, for data that must be complete before any of it is applied."""

import tempfile
import threading
import weakref
from collections.abc import Sequence


class Spool:
    """A `ReadFile` that can also be appended to. It is in the folder that `TMPDIR` names."""

    path = "a temporary file"

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close).atexit = False

    def append(self, data: memoryview) -> int:
        """Add bytes at the end, and return their offset."""
        with self._lock:
            offset = self._file.seek(self.size)
            self.size += self._file.write(data)
        return offset

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            self._file.seek(offset)
            if any(self._file.readinto(buffer) < len(buffer) for buffer in buffers):
                raise EOFError(self.path)

    def lend(self, offset: int, size: int) -> None:
        return None

    def unchanged(self) -> bool:
        return True

    def release(self) -> None:
        """It has no name to be opened by again, so it stays open."""

    def close(self) -> None:
        self._file.close()
