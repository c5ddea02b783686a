"""Chooses the files of an incremental save: which unchanged ones to keep, and which to add."""

from collections import defaultdict
from itertools import groupby
from operator import attrgetter

from keepstep.formats.native import data_files
from keepstep.formats.native.changes import Changes, SameFile
from keepstep.formats.native.extents import Extent, OwnArrays, joined
from keepstep.formats.native.stripes import Cell, Stripes

# Above this many files, unchanged files are merged. A reader holds up to 128 files open.
MOST_FILES = 120
# Apart from stripes, only a few small files are kept. Others are cheaper to write than to link.
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 4
# Extents with the same group share a file. It is the number of a stripe, or else whether the arrays
# are frozen and whether they are expected to stay unchanged.
_Group = int | tuple[bool, bool]


class Regrouping:
    """Assigns every byte of the arrays to either a kept file or a new one."""

    def __init__(self, own: OwnArrays, changes: Changes, stripes: Stripes) -> None:
        self._own, self._changes, self._stripes = own, changes, stripes

    def files(self) -> tuple[list[SameFile], list[list[Extent]]]:
        """Return the unchanged files to keep, and the chunks of each new file."""
        kept = [file for file in self._changes.files if not self._crosses_stripes(file)]
        small = [
            file
            for file in kept
            if file.size < _SMALL_FILE and not isinstance(self._group_of_file(file), int)
        ]
        dropped = small[_MOST_SMALL_FILES:]
        while True:
            numbers = {file.number for file in dropped}
            kept = [file for file in kept if file.number not in numbers]
            groups: dict[_Group, list[Extent]] = defaultdict(list)
            for extent in self._own.without(chunk for file in kept for chunk in file.chunks):
                for cell in self._stripes.cells(extent):
                    groups[self._group(cell)] += self._own.chunks(cell.extent)
            new = [file for chunks in groups.values() for file in self._split(chunks)]
            excess = len(kept) + len(new) - MOST_FILES
            if excess <= 0 or not (dropped := self._to_merge(kept, set(groups), excess)):
                return kept, new

    def _crosses_stripes(self, file: SameFile) -> bool:
        """Return whether a file cuts across a buffer in use, so that small changes would spoil it.

        Stripes move as a buffer grows, so a file may well lie in two.
        """
        chunks = joined(chunk for chunk in file.chunks if chunk.array in self._stripes.in_use)
        return len({cell.stripe for chunk in chunks for cell in self._stripes.cells(chunk)}) > 2

    def _group(self, cell: Cell) -> _Group:
        if cell.stripe is not None:
            return cell.stripe
        array = cell.extent.array
        is_frozen = self._own.infos[array].role == "frozen"
        if (change := self._changes.arrays.get(array)) is None:
            return is_frozen, is_frozen
        return is_frozen, 0 < change.same == self._own.sizes[array]

    def _group_of_file(self, file: SameFile) -> _Group:
        return self._group(next(self._stripes.cells(file.chunks[0])))

    def _split(self, chunks: list[Extent]) -> list[list[Extent]]:
        """Divide one group's chunks among files that respect the size limit."""
        runs = [list(run) for _, run in groupby(chunks, attrgetter("array"))]
        infos = [self._own.infos[run[0].array] for run in runs]
        sizes = [sum(map(attrgetter("size"), run)) for run in runs]
        return [
            [chunk for position in positions for chunk in runs[position]]
            for positions in data_files.split(range(len(runs)), infos, sizes)
        ]

    def _to_merge(self, kept: list[SameFile], written: set[_Group], count: int) -> list[SameFile]:
        """Return the files to write again for the `count` cheapest merges within a group."""
        by_group: dict[_Group, list[SameFile]] = defaultdict(list)
        for file in sorted(kept, key=attrgetter("size")):
            if file.size < data_files.FILE_BYTES // 2:
                by_group[self._group_of_file(file)].append(file)
        merges = [
            files[: 1 if group in written else 2]
            for group, files in by_group.items()
            if group in written or len(files) > 1
        ]
        merges.sort(key=lambda files: sum(file.size for file in files))
        return [file for files in merges[:count] for file in files]
