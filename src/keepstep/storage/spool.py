"""An anonymous temporary file, for data that must be read in full before any of it is used."""

import tempfile
import threading
import weakref
from collections.abc import Sequence


class Spool:
    """A temporary `ReadFile` that supports appending. It is created in the `TMPDIR` folder."""

    path = "a temporary file"

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close).atexit = False

    def append(self, data: memoryview) -> int:
        """Append bytes to the file, and return the offset at which they start."""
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
        """Keep the file open, since it has no name by which it could be reopened."""

    def close(self) -> None:
        self._file.close()
