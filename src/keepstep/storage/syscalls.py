"""Wrappers for system calls whose form or availability depends on the platform or file system."""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import sys
from collections.abc import Iterator, Sequence

if sys.platform != "win32":
    import fcntl
    import resource

BINARY = getattr(os, "O_BINARY", 0)
NO_WAIT = getattr(os, "O_NONBLOCK", 0)

# The error codes with which a file system reports an unsupported operation.
REFUSED = frozenset(
    {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EPERM}
)
_MAX_BUFFERS = 1024
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Add `path` to any `OSError` without a file name, as raised by calls on a file descriptor."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = path
        raise


def hint_for(error: OSError) -> str | None:
    """Return advice for an error that a limitation of the file system may have caused, if any."""
    if error.errno in (*REFUSED, errno.ESPIPE):
        return (
            "This file system may not allow writes out of order, or renames. If it is a mounted "
            "bucket, as with mountpoint-s3, save to the bucket's own URL: s3://bucket/folder."
        )
    if sys.platform == "win32" and isinstance(error, PermissionError):
        return (
            "Windows cannot delete or replace a file that is open. Close any Reader of this "
            "checkpoint, and call close() on the status of a restore from it."
        )
    return None


def open_limit() -> int:
    """Return how many files the process may have open at once."""
    if sys.platform == "win32":
        return 512
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def positional() -> bool:
    """Return whether `pread` and `pwrite` exist, so threads can share a file without a lock."""
    return hasattr(os, "preadv")


def read_some(fd: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Read into one or more of the buffers, and return the number of bytes read."""
    if sys.platform != "win32" and positional():
        return os.preadv(fd, buffers[:_MAX_BUFFERS], offset)
    os.lseek(fd, offset, os.SEEK_SET)
    with io.FileIO(fd, closefd=False) as file:
        return file.readinto(buffers[0]) or 0


def is_cached(fd: int, offset: int, size: int) -> bool:
    """Return whether most of a page-aligned range is in the page cache, or `True` if unknown."""
    if sys.platform != "linux":
        return True
    try:
        mapped = mmap.mmap(fd, size, access=mmap.ACCESS_COPY, offset=offset)
    except (OSError, ValueError):
        return True
    flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    start = ctypes.byref(ctypes.c_char.from_buffer(mapped))
    failed = _libc().mincore(start, ctypes.c_size_t(size), flags)
    return bool(failed) or flags.raw.count(0) <= len(flags) // 2


def read_directly(fd: int, offset: int, pages: memoryview) -> int:
    """Read whole pages with direct I/O. Returns the number of bytes read, or 0 on failure."""
    if sys.platform != "linux":
        return 0
    try:
        # Reopen the file, because setting O_DIRECT on `fd` would affect the other threads that are
        # reading from it.
        direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
        try:
            return os.preadv(direct, [pages], offset)
        finally:
            os.close(direct)
    except OSError:
        return 0


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask the kernel to back new memory with huge pages, which are several times faster to fill."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, address + size
    if sys.platform == "linux" and end - start >= _HUGE_PAGE:
        length = (end - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def write_some(fd: int, offset: int, data: memoryview) -> int:
    """Write some or all of `data`, and return the number of bytes written."""
    if sys.platform != "win32" and positional():
        return os.pwrite(fd, data, offset)
    os.lseek(fd, offset, os.SEEK_SET)
    return os.write(fd, data)


def map_range(fd: int, offset: int, size: int) -> memoryview | None:
    """Memory-map part of a file and read in all its pages. Returns `None` on failure.

    The pages are populated by a system call rather than on first access. A bad sector or a
    truncated file is therefore an error here, and not a SIGBUS later. The mapping is closed when
    its last view is dropped.
    """
    if sys.platform != "linux":
        return None
    start = offset - offset % _HUGE_PAGE
    try:
        mapped = mmap.mmap(fd, offset + size - start, prot=mmap.PROT_READ, offset=start)
        with contextlib.suppress(OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)  # This also makes uncached reads larger.
        mapped.madvise(_MADV_POPULATE_READ)
    except (OSError, ValueError):
        return None
    return memoryview(mapped)[offset - start :]


def sync(fd: int) -> None:
    """Flush a file or a folder all the way to the storage device."""
    if sys.platform == "darwin":
        # On macOS, plain fsync does not flush the drive's own cache.
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*REFUSED, errno.ENOTTY):
                raise
    os.fsync(fd)


def set_direct(fd: int, direct: bool) -> bool:
    """Turn direct I/O on or off, and return whether it is now on."""
    if sys.platform != "linux":
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags & ~os.O_DIRECT)
    except OSError as error:
        if error.errno not in REFUSED:
            raise
        return False
    return direct


def preallocate(fd: int, size: int) -> None:
    """Preallocate the file's blocks where that is cheap, so that writes can run in parallel."""
    # `os.posix_fallocate` is avoided because it falls back to writing every block. Errors are
    # ignored, since the writes that follow will raise the same error.
    if sys.platform == "linux":
        libc = _libc()
        fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
        fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def lock(fd: int, *, wait: bool) -> bool:
    """Lock a file exclusively.

    Returns `False` if the file system does not support locks. Without `wait`, raises
    `BlockingIOError` if the file is already locked.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in REFUSED:
            raise
        return False
    return True
