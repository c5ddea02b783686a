"""Detects arrays that are a part of a memory-mapped file, which a restore must not write to."""

import bisect
import contextlib
import functools
import os
from typing import NamedTuple

import numpy as np

from keepstep.graph.adapter import Placement

# Shared memory shows up as files under /dev/ and as deleted files.
_SHARED_MEMORY, _DELETED = "/dev/", " (deleted)"


class _Mapping(NamedTuple):
    start: int
    end: int
    file_offset: int
    file: str


class MappedFiles:
    """The files that this process has mapped. They are listed once, at the first use."""

    def __init__(self) -> None:
        self._extents: dict[str, tuple[int, int]] = {}

    def is_part(self, placement: Placement) -> bool:
        """Whether an array lies in a writable mapping of a file, and is only part of its data."""
        file, start = placement.file, placement.file_offset + placement.offset
        if not file:  # NumPy records which file it has mapped. For other arrays, ask Linux.
            at = bisect.bisect_right(self._mappings, placement.address, key=lambda m: m.start) - 1
            if at < 0 or placement.address >= (mapping := self._mappings[at]).end:
                return False
            file, start = mapping.file, mapping.file_offset + placement.address - mapping.start
        if file not in self._extents:
            self._extents[file] = _data_extent(file)
        first, end = self._extents[file]
        return not (placement.covers_base and start <= first and start + placement.size >= end)

    @functools.cached_property
    def _mappings(self) -> list[_Mapping]:
        found = []
        with (
            contextlib.suppress(OSError),
            open("/proc/self/maps", errors="surrogateescape") as maps,
        ):
            for line in maps:
                span, access, offset, _, _, *name = line.rstrip("\n").split(maxsplit=5)
                file = name[0] if name else ""
                is_file = not (file.startswith(_SHARED_MEMORY) or file.endswith(_DELETED))
                if access.endswith("s") and file.startswith("/") and is_file:
                    start, end = (int(address, 16) for address in span.split("-"))
                    found.append(_Mapping(start, end, int(offset, 16), file))
        return found


def _data_extent(file: str) -> tuple[int, int]:
    """Return the offsets at which a file's data begins and ends, skipping a `.npy` header."""
    try:
        with open(file, "rb") as stream:
            size, first = os.fstat(stream.fileno()).st_size, 0
            with contextlib.suppress(ValueError):
                version, _ = np.lib.format.read_magic(stream)
                header_size = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
                first = stream.tell() + header_size
            return first, size
    except OSError:  # The file was deleted, so treat the mapping as all of its data.
        return 1 << 62, 0
