"""Telling whether writing to an array would change a part of a file."""

import bisect
import contextlib
import functools
import os
from typing import NamedTuple

import numpy as np

from keepstep.graph.adapter import Placement

# Shared memory is mapped from files there, and from deleted ones.
_SHARED_MEMORY, _DELETED = "/dev/", " (deleted)"


class _Mapping(NamedTuple):
    start: int
    end: int
    file_offset: int
    file: str


class MappedFiles:
    """The files that the process has mapped, as they are when it is first asked."""

    def __init__(self) -> None:
        self._extents: dict[str, tuple[int, int]] = {}

    def is_part(self, placement: Placement) -> bool:
        """Whether an array lies in a file that is mapped for writing, and is not all its data."""
        file, start = placement.file, placement.file_offset + placement.offset
        if not file:  # NumPy says which file it has mapped. For the rest, Linux does.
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
    """Where a file's data begins and ends. That of a `.npy` file follows its header."""
    try:
        with open(file, "rb") as stream:
            size, first = os.fstat(stream.fileno()).st_size, 0
            with contextlib.suppress(ValueError):
                version, _ = np.lib.format.read_magic(stream)
                header_size = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
                first = stream.tell() + header_size
            return first, size
    except OSError:  # It has no name any more, so only this mapping shows what it holds.
        return 1 << 62, 0
