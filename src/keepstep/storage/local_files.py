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

# Direct I/O is used only for files and reads of at least this many bytes.
_DIRECT_FROM = 1 << 20
_LONGEST_HOST = 1024


class _Descriptor:
    """A file descriptor that is closed exactly once, at the latest when it is garbage collected."""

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
    """A `ReadFile` on a local or mounted file system."""

    def __init__(self, path: str, *, direct: bool = False) -> None:
        # Without O_NONBLOCK, opening a named pipe would block forever.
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
        with syscalls.naming(self.path), self._detecting_deletion():
            while left:
                with self._position:
                    count = syscalls.read_some(self._fd, offset, left)
                if count == 0:
                    raise EOFError(self.path)
                offset += count
                left = _after(left, count)

    def read_uncached(self, offset: int, size: int, pages: memoryview) -> bool:
        """Read a page-aligned range with direct I/O, unless it is already in the page cache.

        Returns whether the range was read. If it was not, the caller should use `read_into`, which
        either succeeds or raises a useful error.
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
    def _detecting_deletion(self) -> Iterator[None]:
        """Turn a stale NFS handle into `DeletedFileError` if another host has deleted the file."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.ESTALE:
                # This raises if the file is gone, as opposed to the mount.
                self._open_again().close()
            raise

    def _open_again(self) -> "LocalReadFile":
        """Reopen the path. Raise `DeletedFileError` if it is no longer the same file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            file = LocalReadFile(self.path)
            # Do not compare st_ctime, which also changes when a hard link to the file is created.
            if _same(self._opened, file._opened, "st_ino", "st_size", "st_mtime_ns"):
                return file
            file.close()
        raise DeletedFileError(f"{self.path} has been deleted or replaced since it was opened.")


def _same(then: os.stat_result, now: os.stat_result, *fields: str) -> bool:
    return all(getattr(then, field) == getattr(now, field) for field in fields)


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    """Return the parts of the buffers that remain after skipping `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


class LocalWriteFile(_Descriptor):
    """A `WriteFile` on a local or mounted file system.

    Direct I/O writes only whole pages, so the last page is padded and the file is truncated
    afterwards.
    """

    def __init__(
        self, path: str, size: int, direct: bool, permissions: Permissions | None = None
    ) -> None:
        # Create the file with a restrictive mode, because a process that opens it early can keep
        # reading after a later `chmod`.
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
                    raise OSError(errno.EIO, "The file system accepted no bytes")
                offset, data = offset + count, data[count:]


class LocalMarker(_Descriptor):
    """A marker file that is locked with `flock`, to show that its writer is still alive.

    The kernel releases the lock when the process dies, however that happens. On some file systems a
    lock is only visible on one host. The file therefore contains the name of the host that created
    it, and acquiring the lock on any other host proves nothing.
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
                    # A truncated host name means that the creator crashed.
                    self.locked &= maker == host or not maker.endswith(b"\n")
            # This raises if the previous holder removed the file before we locked it.
            os.stat(path)
        except BaseException:
            self.close()
            raise
        if not self.locked:
            self.close()  # There is no lock to hold, and Windows cannot delete an open file.

    def release(self) -> None:
        self.close()
        # Otherwise the set's weakref callback runs later, and would swallow a Ctrl-C that hits it.
        _markers.discard(self)


def _create_marker(path: str, host: bytes, permissions: Permissions | None) -> None:
    if permissions is not None:  # NFS locks only a file that is open for writing.
        permissions = permissions._replace(mode=permissions.mode | stat.S_IRUSR | stat.S_IWUSR)
    # Close the file before locking it, because gcsfuse shows a file to other hosts only once it is
    # closed.
    file = LocalWriteFile(path, len(host), direct=False, permissions=permissions)
    # On a full disk the marker stays empty. That must not be an error, because deleting a
    # checkpoint to free space also needs a marker.
    with contextlib.suppress(OSError), contextlib.closing(file):
        file.write(0, memoryview(host))


_markers: "weakref.WeakSet[LocalMarker]" = weakref.WeakSet()


def _release_inherited_markers() -> None:
    # Otherwise a data loader worker would keep holding the lock after the writer has died.
    for marker in list(_markers):
        marker.release()


at_fork(after_in_child=_release_inherited_markers)
