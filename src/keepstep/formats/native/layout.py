"""Decides which bytes of an incremental save go into which file."""

from dataclasses import dataclass, field, replace

from keepstep.formats.native import changes
from keepstep.formats.native.buffers import find_buffers
from keepstep.formats.native.changes import Changes, SameFile
from keepstep.formats.native.data_files import FileChunks, Region
from keepstep.formats.native.extents import Extent, OwnArrays
from keepstep.formats.native.regrouping import Regrouping
from keepstep.formats.native.stripes import Stripes
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest.schema import Body

# A layout is settled while less than this share of the bytes that it writes is unchanged.
_UNCHANGED_SHARE = 0.001
# A save then compares only one in this many of the chunks to write, and the next save takes others.
_SAMPLE_EVERY = 8


@dataclass(frozen=True)
class Layout:
    """The files of one incremental save. It refers to no live memory, so the next save can use it.

    Attributes:
        places: The arrays that it was made for.
        kept: The unchanged files of the previous checkpoint, which are the first of `files`.
        files: The files, without their `contents`.
        chunks: The chunks of each file.
        replaced: The keys of the arrays that had changed throughout, or `None` at a first save.
        is_settled: Whether all that was written had changed, and no array is in stripes. That is
            so in dense training and with frozen weights, where the next save needs no planning.
        repeats: How often a settled layout has been used again.
    """

    places: list[Region] = field(default_factory=list)
    kept: list[SameFile] = field(default_factory=list)
    files: list[FileChunks] = field(default_factory=list)
    chunks: list[list[Extent]] = field(default_factory=list)
    replaced: frozenset[str] | None = None
    is_settled: bool = False
    repeats: int = 0

    def following(
        self, own: OwnArrays, body: Body, previous: OpenCheckpoint | None, world_size: int
    ) -> "Layout":
        """Return the layout for the next save. `previous` is the checkpoint to compare with."""
        found = Changes({}, []) if previous is None else changes.compare(own, previous)
        buffers = find_buffers(own, body, found.arrays, self.replaced, world_size)
        kept, new = Regrouping(own, found, Stripes(own, buffers, is_alone=world_size == 1)).files()
        chunks = [file.chunks for file in kept] + new
        changed = sum(change.changed for change in found.arrays.values())
        written = sum(own.sizes) - sum(file.size for file in kept)
        is_all_new = changed >= (1 - _UNCHANGED_SHARE) * written
        is_settled = is_all_new and not any(buffer.striped for buffer in buffers)
        keys = frozenset(own.infos[a].key for a, c in found.arrays.items() if c.is_throughout)
        files, replaced = list(map(own.file, chunks)), keys if found.arrays else None
        return Layout(own.places, kept, files, chunks, replaced, is_settled)

    def repeated(
        self, own: OwnArrays, previous: OpenCheckpoint, numbers: list[int]
    ) -> "Layout | None":
        """Return this layout for the next save too, or `None` if the arrays change in another way.

        `previous` must have been written with this layout. `numbers` has the index there of each of
        the layout's files.
        """
        if not self.is_settled or own.places != self.places or not self._is_all_new(own, previous):
            return None
        now = own.contents(chunk for file in self.kept for chunk in file.chunks).checksums()
        if now != [checksum for file in self.kept for checksum in file.checksums]:
            return None
        kept = [file._replace(number=numbers[at]) for at, file in enumerate(self.kept)]
        return replace(self, kept=kept, repeats=self.repeats + 1)

    def filled(self, own: OwnArrays) -> list[FileChunks]:
        """Return the files with the arrays' present bytes as their contents."""
        return [
            replace(file, contents=own.contents(chunks))
            for file, chunks in zip(self.files, self.chunks, strict=True)
        ]

    def _is_all_new(self, own: OwnArrays, previous: OpenCheckpoint) -> bool:
        """Return whether the files that were written have changed throughout again.

        One changed chunk shows that a file cannot be linked, so a sample loses no link.
        """
        earlier = {chunk.checksum for chunks in previous.chunks for chunk in chunks}
        same = 0
        for chunks in self.chunks[len(self.kept) :]:
            first = self.repeats % min(len(chunks), _SAMPLE_EVERY)
            sample = own.contents(chunks[first::_SAMPLE_EVERY])
            parts = zip(sample.parts, sample.checksums(), strict=True)
            same_here = sum(len(part) for part, checksum in parts if checksum in earlier)
            if sample.size and same_here == sample.size:
                return False
            same += same_here
        return same <= _UNCHANGED_SHARE * (sum(own.sizes) - sum(file.size for file in self.kept))
