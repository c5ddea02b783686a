"""Page-aligned memory buffers, and memory copies that release the GIL."""

import contextlib
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from keepstep.storage import syscalls

PAGE = 4096

_LARGE = 2 << 20
_MADV_WIPEONFORK = 18
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def round_up(size: int) -> int:
    """Round a size in bytes up to a multiple of the page size."""
    return -(-size // PAGE) * PAGE


def allocate(size: int) -> memoryview:
    """Allocate zeroed, page-aligned memory, which is freed when its last view is dropped."""
    size = max(size, PAGE)
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages are several times faster to fill. A forked data loader worker must not share
        # these pages, because each page would then be copied on its next write.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


class Scratch:
    """A reusable buffer that grows on demand."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """Return the first `size` bytes of the buffer. They still hold the previous contents."""
        if len(self._memory) < size:
            self.free()
            self._memory = allocate(size)
        return self._memory[:size]

    def free(self) -> None:
        """Release the buffer's memory."""
        self._memory = memoryview(b"")


def address(data: memoryview) -> int:
    """Return the memory address of the first byte."""
    return int(np.frombuffer(data, np.uint8).__array_interface__["data"][0])


def prepare_new(memory: memoryview) -> None:
    """Request huge pages for large, untouched memory, which makes it faster to fill."""
    if len(memory) >= _LARGE:
        syscalls.prefer_huge_pages(address(memory), len(memory))


def copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes without holding the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def cache_budget() -> int:
    """Estimate how many recently read bytes will stay in the page cache. Returns 0 if unknown."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0
    for limit in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(limit.read_text("ascii")))
    return memory // 4


def _memory_limit_files() -> list[Path]:
    """Return the memory limit files of this process's cgroups and their ancestors."""
    groups = [Path("/")]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups += [Path(group), *Path(group).parents]
    below = {group.relative_to("/") for group in groups}
    version_2 = [_GROUPS / group / "memory.max" for group in below]
    return version_2 + [_GROUPS / "memory" / group / "memory.limit_in_bytes" for group in below]
