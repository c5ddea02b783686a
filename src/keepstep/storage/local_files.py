"""Open files on a local or mounted file system."""

import contextlib
import errno
import os
import socket
import stat
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from keepstep.runtime.process import at_fork
from keepstep.storage import buffers, syscalls
from keepstep.storage.buffers import PAGE
from keepstep.storage.permissions import apply, mode_in_any_group
from keepstep.storage.store import DeletedFileError, Permissions

_DIRECT_FROM = 1 << 20
_LONGEST_HOST = 1024


class _Descriptor:
    """A descriptor that is closed once, at the latest when it is collected."""

    def __init__(self, path: str, flags: int, mode: int = 0o666) -> None:
        self.path = path
        self._fd = os.open(path, flags | syscalls.BINARY, mode)
        self._close = weakref.finalize(self, os.close, self._fd)
        self._close.atexit = False  # A save from a user's exit handler may still need it.
        self._position: AbstractContextManager[object] = (
            contextlib.nullcontext() if syscalls.positional() else threading.Lock()
        )

    def close(self) -> None:
        self._fd = -1
        with syscalls.naming(self.path):
            self._close()


class LocalReadFile(_Descriptor):
    """See `ReadFile`."""

    def __init__(self, path: str, *, direct: bool = False) -> None:
        # Opening a named pipe would otherwise wait for ever.
        super().__init__(path, os.O_RDONLY | syscalls.NO_WAIT)
        self._opened = os.fstat(self._fd)
        self.size, self._released = self._opened.st_size, False
        self._may_bypass_cache = direct
        if not stat.S_ISREG(self._opened.st_mode):
            self.close()
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", path)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._released:
            with contextlib.closing(self._open_again()) as file:
                file.read_into(offset, buffers)
            return
        left = [buffer for buffer in buffers if len(buffer)]
        with syscalls.naming(self.path), self._telling_deletion():
            while left:
                with self._position:
                    count = syscalls.read_some(self._fd, offset, left)
                if count == 0:
                    raise EOFError(self.path)
                offset += count
                left = _after(left, count)

    def read_uncached(self, offset: int, size: int, pages: memoryview) -> bool:
        """Read a range that starts on a page straight from the disk, unless it is in the cache.

        Returns whether it has been read. If not, `read_into` will do, or say what is wrong.
        """
        if not self._may_bypass_cache or self._released or size < _DIRECT_FROM:
            return False
        whole = pages[: buffers.round_up(size)]
        if syscalls.is_cached(self._fd, offset, size):
            return False
        return syscalls.read_directly(self._fd, offset, whole) >= size

    def lend(self, offset: int, size: int) -> memoryview | None:
        return None if self._released else syscalls.map_range(self._fd, offset, size)

    def unchanged(self) -> bool:
        if self._released:
            return False
        return _same(self._opened, os.fstat(self._fd), "st_size", "st_mtime_ns", "st_ctime_ns")

    def release(self) -> None:
        self._released = True
        self.close()

    @contextlib.contextmanager
    def _telling_deletion(self) -> Iterator[None]:
        """On NFS, an open file does not outlive its deletion by another host."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.ESTALE:
                self._open_again().close()  # It raises if the file is gone, and not the mount.
            raise

    def _open_again(self) -> "LocalReadFile":
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            file = LocalReadFile(self.path)
            # Not the time of the last change, which a new link to the file moves too.
            if _same(self._opened, file._opened, "st_ino", "st_size", "st_mtime_ns"):
                return file
            file.close()
        raise DeletedFileError(f"{self.path} has been deleted or replaced since it was opened.")


def _same(then: os.stat_result, now: os.stat_result, *fields: str) -> bool:
    return all(getattr(then, field) == getattr(now, field) for field in fields)


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


class LocalWriteFile(_Descriptor):
    """See `WriteFile`. Direct I/O takes only whole pages, so the last is padded and cut back."""

    def __init__(
        self, path: str, size: int, direct: bool, permissions: Permissions | None = None
    ) -> None:
        # Whoever opens a file while it allows too much can go on reading it after a `chmod`.
        mode = 0o666 if permissions is None else mode_in_any_group(permissions)
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if permissions is not None:
            apply(self._fd, permissions)
        self._size = size
        self._paged = direct and size >= _DIRECT_FROM and syscalls.set_direct(self._fd, True)
        if self._paged:
            syscalls.preallocate(self._fd, buffers.round_up(size))

    def write(self, offset: int, data: memoryview) -> None:
        if not self._paged:
            self._write_all(offset, data)
            return
        if len(data) % PAGE or buffers.address(data) % PAGE:
            pages = buffers.allocate(buffers.round_up(len(data)))
            buffers.copy(pages[: len(data)], data)
            data = pages
        try:
            self._write_all(offset, data)
        except OSError as error:
            # Some file systems accept the flag and then refuse the write.
            if error.errno not in syscalls.REFUSED:
                raise
            syscalls.set_direct(self._fd, False)
            self._write_all(offset, data)

    def finish(self) -> None:
        with syscalls.naming(self.path):
            if self._paged:
                os.ftruncate(self._fd, self._size)
            syscalls.sync(self._fd)

    def _write_all(self, offset: int, data: memoryview) -> None:
        with syscalls.naming(self.path):
            while len(data):
                with self._position:
                    count = syscalls.write_some(self._fd, offset, data)
                if count == 0:
                    raise OSError(errno.EIO, "The file system took no bytes")
                offset, data = offset + count, data[count:]


class LocalMarker(_Descriptor):
    """See `Marker`. The kernel drops the lock when its holder dies, however that happens.

    On some file systems a lock holds on one host only. So the file has its maker's host name in it,
    and getting the lock on another host proves nothing.
    """

    def __init__(self, path: str, *, create: bool, permissions: Permissions | None = None) -> None:
        host = os.fsencode(socket.gethostname()) + b"\n"
        if create:
            _create_marker(path, host, permissions)
        super().__init__(path, os.O_RDWR)
        _markers.add(self)
        try:
            with syscalls.naming(path):
                self.locked = syscalls.lock(self._fd, wait=create)
                if create:
                    syscalls.sync(self._fd)
                else:
                    maker = os.read(self._fd, _LONGEST_HOST)
                    # One that is cut short was left by a crash.
                    self.locked &= maker == host or not maker.endswith(b"\n")
            os.stat(path)  # Raises if its last holder removed it before we had the lock.
        except BaseException:
            self.close()
            raise
        if not self.locked:
            self.close()  # Nothing to hold, and Windows cannot delete an open file.

    def release(self) -> None:
        self.close()


def _create_marker(path: str, host: bytes, permissions: Permissions | None) -> None:
    if permissions is not None:  # NFS locks only a file that is open for writing.
        permissions = permissions._replace(mode=permissions.mode | stat.S_IRUSR | stat.S_IWUSR)
    # It is closed before it is locked, since gcsfuse shows a file to others only from then on.
    file = LocalWriteFile(path, len(host), direct=False, permissions=permissions)
    # On a full disk it stays empty, since deleting a checkpoint takes a marker too.
    with contextlib.suppress(OSError), contextlib.closing(file):
        file.write(0, memoryview(host))


_markers: "weakref.WeakSet[LocalMarker]" = weakref.WeakSet()


def _release_inherited_markers() -> None:
    # A data loader's worker would otherwise keep a dead writer's lock alive.
    for marker in list(_markers):
        marker.release()


at_fork(after_in_child=_release_inherited_markers)
