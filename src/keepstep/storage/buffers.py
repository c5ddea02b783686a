"""Page-aligned memory, and copies that let other threads run."""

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
    """The size in whole pages, in bytes."""
    return -(-size // PAGE) * PAGE


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned memory that goes back to the system with its last view."""
    size = max(size, PAGE)
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages fill several times faster. And a forked data loader worker must not
        # share these pages, or each would be copied on its next write.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


class Scratch:
    """A buffer that is kept between uses, and grows when one needs more."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """The first `size` bytes, with whatever the last use left in them."""
        if len(self._memory) < size:
            self.free()
            self._memory = allocate(size)
        return self._memory[:size]

    def free(self) -> None:
        """Give the memory back."""
        self._memory = memoryview(b"")


def address(data: memoryview) -> int:
    """Where the bytes are in memory."""
    return int(np.frombuffer(data, np.uint8).__array_interface__["data"][0])


def prepare_new(memory: memoryview) -> None:
    """Make it cheaper to fill memory that has not been touched yet."""
    if len(memory) >= _LARGE:
        syscalls.prefer_huge_pages(address(memory), len(memory))


def copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes, without holding the interpreter's lock."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def cache_budget() -> int:
    """How much just-read data the page cache can be trusted to hold. Zero if unknown."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0
    for limit in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(limit.read_text("ascii")))
    return memory // 4


def _memory_limit_files() -> list[Path]:
    """Where the limits are of this process's control groups, and of all groups above them."""
    groups = [Path("/")]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups += [Path(group), *Path(group).parents]
    below = {group.relative_to("/") for group in groups}
    version_2 = [_GROUPS / group / "memory.max" for group in below]
    return version_2 + [_GROUPS / "memory" / group / "memory.limit_in_bytes" for group in below]
