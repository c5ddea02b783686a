"""Incremental saves: keep what does not change in files of its own, and link those files."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from keepstep.errors import CorruptError, KeepstepError, warn
from keepstep.formats.native import layout, reader
from keepstep.formats.native.layout import FilePlan
from keepstep.formats.stored import Source, Stored
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.storage.contents import Contents, Part
from keepstep.storage.progress import Progress
from keepstep.storage.store import Store

# Only a few small files are linked. The rest are merged, or they would pile up over a run.
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 4


class _Piece(NamedTuple):
    box: Box | None
    checksum: str
    part: Part


@dataclass
class Unchanged:
    """A data file of the previous checkpoint whose chunks are all still right."""

    source: Source
    checksums: list[str]

    def link(self, store: Store, header: bytes, path: str) -> bool:
        """Link the file, if it is what would be written and the store allows that."""
        if checksum(header) != self.source.header_checksum:
            return False
        try:
            return store.link(self.source.path, path)
        except FileNotFoundError:  # Another process has pruned it.
            return False


@dataclass
class Baseline:
    """The checkpoint that the next save builds on, and what is known of its files."""

    store: Store
    path: str | None = None
    _verified: dict[str, set[str]] = field(default_factory=dict)
    _links: set[str] = field(default_factory=set)

    def regroup(
        self, arrays: list[ArrayInfo], sizes: list[int], plans: list[FilePlan]
    ) -> tuple[list[FilePlan], dict[int, Unchanged]]:
        """Plan the files again, and say by position which of them can be links."""
        pieces = _hashed_pieces(plans)
        kept: list[tuple[list[int], Source]] = []
        steady: dict[int, bool] = {}
        if (previous := self._open()) is not None:
            with closing(previous):
                kept, steady = self._compare(previous, arrays, sizes, pieces)
        self._links = {source.header_checksum for _, source in kept}
        linked = {index for members, _ in kept for index in members}
        groups: dict[tuple[bool, bool], list[int]] = defaultdict(list)
        for index, info in enumerate(arrays):
            if index not in linked:
                frozen = info.role == "frozen"
                groups[frozen, steady.get(index, frozen)].append(index)
        files = [members for members, _ in kept]
        files += [some for group in groups.values() for some in layout.split(group, arrays, sizes)]
        unchanged = {
            position: Unchanged(source, [p.checksum for i in members for p in pieces[i]])
            for position, (members, source) in enumerate(kept)
        }
        return [_plan(members, pieces) for members in files or [[]]], unchanged

    def trust(self, save_id: str) -> None:
        """Note a finished save. Its linked files are the ones that were verified for it."""
        self._verified = {save_id: self._links}

    def _open(self) -> Stored | None:
        try:
            return reader.open_checkpoint(self.store, self.path) if self.path else None
        except KeepstepError:
            return None  # Then everything is written, which is always right.

    def _compare(
        self,
        previous: Stored,
        arrays: list[ArrayInfo],
        sizes: list[int],
        pieces: dict[int, list[_Piece]],
    ) -> tuple[list[tuple[list[int], Source]], dict[int, bool]]:
        """Find the files that can be linked, and for each known array whether it is unchanged."""
        by_key = {info.key: index for index, info in enumerate(arrays)}
        steady: dict[int, bool] = {}
        held: dict[int, list[tuple[int, int, int | None]]] = defaultdict(list)
        for old, (info, chunks) in enumerate(
            zip(previous.graph.arrays, previous.chunks, strict=True)
        ):
            new = by_key.get(info.key)
            if new is not None:
                now = arrays[new].dtype, arrays[new].shape, [p[:2] for p in pieces[new]]
                steady[new] = bool(chunks) and previous.fingerprint(old) == now
            if chunks:
                held[chunks[0].file].append((chunks[0].offset, old, new))
        kept, small = [], 0
        for file, contents in sorted(held.items()):
            members = [new for _, _, new in sorted(contents) if new is not None and steady[new]]
            if len(set(members)) < len(contents):
                continue
            if sum(sizes[index] for index in members) < _SMALL_FILE:
                small += 1
                if small > _MOST_SMALL_FILES:
                    continue
            if self._sound(previous, file, [old for _, old, _ in contents]):
                kept.append((members, previous.sources[file]))
        return kept, steady

    def _sound(self, previous: Stored, file: int, arrays: list[int]) -> bool:
        source = previous.sources[file]
        known = self._verified.get(previous.head.save_id, ())
        if source.file is not None and source.header_checksum in known:
            return True
        try:
            previous.check_file(file)
            previous.verify(arrays, Progress())
        except CorruptError as error:
            warn(f"{error} This save writes its arrays afresh.")
            return False
        return True


def _hashed_pieces(plans: list[FilePlan]) -> dict[int, list[_Piece]]:
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for plan in plans:
        sums = plan.contents.checksums()
        for array, *piece in zip(plan.arrays, plan.boxes, sums, plan.contents.parts, strict=True):
            pieces[array].append(_Piece._make(piece))
    return pieces


def _plan(members: list[int], pieces: dict[int, list[_Piece]]) -> FilePlan:
    chunks = [(index, piece) for index in members for piece in pieces[index]]
    return FilePlan(
        members,
        [index for index, _ in chunks],
        [piece.box for _, piece in chunks],
        Contents([piece.part for _, piece in chunks]),
    )
