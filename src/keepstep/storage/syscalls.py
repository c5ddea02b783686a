"""The system calls whose spelling, or very existence, differs by platform and file system."""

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

# The ways in which a file system says that it does not do something.
REFUSED = frozenset(
    {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EPERM}
)
_MAX_BUFFERS = 1024
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Add the path to errors from calls that know only a descriptor."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = path
        raise


def hint_for(error: OSError) -> str | None:
    """What to do about an error by which a file system says that it works in another way."""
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
    """How many files the process may have open at once."""
    if sys.platform == "win32":
        return 512
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def positional() -> bool:
    """Whether threads can read and write one descriptor without a lock around its position."""
    return hasattr(os, "preadv")


def read_some(fd: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Read into the first of the buffers, or more of them, and return the count of bytes."""
    if sys.platform != "win32" and positional():
        return os.preadv(fd, buffers[:_MAX_BUFFERS], offset)
    os.lseek(fd, offset, os.SEEK_SET)
    with io.FileIO(fd, closefd=False) as file:
        return file.readinto(buffers[0]) or 0


def is_cached(fd: int, offset: int, size: int) -> bool:
    """Whether most of a range that starts on a page is in the page cache, or that is unknown."""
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
    """Read whole pages past the page cache. Returns the count of bytes, or 0 if that fails."""
    if sys.platform != "linux":
        return 0
    try:
        # The flag belongs to an open file, which other threads are reading in the usual way.
        direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
        try:
            return os.preadv(direct, [pages], offset)
        finally:
            os.close(direct)
    except OSError:
        return 0


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask that new memory be given in huge pages, which fill several times faster."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, address + size
    if sys.platform == "linux" and end - start >= _HUGE_PAGE:
        length = (end - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def write_some(fd: int, offset: int, data: memoryview) -> int:
    """Write the data or its beginning, and return the count of bytes."""
    if sys.platform != "win32" and positional():
        return os.pwrite(fd, data, offset)
    os.lseek(fd, offset, os.SEEK_SET)
    return os.write(fd, data)


def map_range(fd: int, offset: int, size: int) -> memoryview | None:
    """Map part of a file with all its pages read in, or return `None` if that cannot be done.

    Reading the pages in by a call, not by touching them, turns a bad sector or a short file into
    an error here instead of a signal later. The mapping ends with its last view.
    """
    if sys.platform != "linux":
        return None
    start = offset - offset % _HUGE_PAGE
    try:
        mapped = mmap.mmap(fd, offset + size - start, prot=mmap.PROT_READ, offset=start)
        with contextlib.suppress(OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)  # Which also makes a cold read go in large steps.
        mapped.madvise(_MADV_POPULATE_READ)
    except (OSError, ValueError):
        return None
    return memoryview(mapped)[offset - start :]


def sync(fd: int) -> None:
    """Flush a file or a folder through to the medium."""
    if sys.platform == "darwin":
        # Plain fsync stops at the drive's cache there.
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
    """Reserve the file's blocks where that is cheap, so that writes can run side by side."""
    # Not `os.posix_fallocate`: without support, that writes to every block, one by one.
    # A failure is ignored here because the writes that follow meet the same one.
    if sys.platform == "linux":
        libc = _libc()
        fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
        fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def lock(fd: int, *, wait: bool) -> bool:
    """Lock a file. `False` means that locks do not work; `BlockingIOError`, that it is taken."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in REFUSED:
            raise
        return False
    return True
