"""Incremental saves: keep what does not change in files of its own, and link those files."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from keepstep.formats.native import layout, reader
from keepstep.formats.native.data_files import FileChunks
from keepstep.formats.native.layout import Region
from keepstep.formats.opened import OpenCheckpoint, OpenFile
from keepstep.formats.plan import LinkCheck, VerifiedLinks
from keepstep.manifest import boxes, ranks
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.runtime.errors import CorruptError, KeepstepError
from keepstep.runtime.warnings import warn
from keepstep.storage.contents import Contents, Part
from keepstep.storage.store import Store

# Only a few small files are linked. The rest are merged, or they would pile up over a run.
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 4
# A linked file is read again after this many saves, or seconds, in case it has been damaged.
_VERIFY_AFTER_SAVES, VERIFY_AFTER_SECONDS = 100, 3600


class _Piece(NamedTuple):
    box: Box | None
    checksum: str
    part: Part


@dataclass
class Unchanged:
    """A data file of the previous checkpoint whose chunks are all still right."""

    source: OpenFile
    checksums: list[str]

    def link(self, store: Store, header: bytes, path: str) -> bool:
        """Link the file, if it is what would be written and the store allows that."""
        if checksum(header) != self.source.header_checksum:
            return False
        try:
            return store.link(self.source.path, path)
        except FileNotFoundError:  # Another process has pruned it.
            return False


class Baseline:
    """The checkpoint that one incremental save builds on, if there is one."""

    def __init__(self, store: Store, path: str | None, verified: VerifiedLinks) -> None:
        self.store, self.path, self._verified = store, path, verified
        self._checks: dict[str, LinkCheck] = {}
        self._still_valid: dict[str, LinkCheck] = {}

    def regroup(
        self,
        arrays: list[ArrayInfo],
        sizes: list[int],
        planned: list[FileChunks],
        places: Sequence[Region],
    ) -> tuple[list[FileChunks], dict[int, Unchanged]]:
        """Share the arrays out over files anew, and say by position which of them can be links."""
        pieces = _hashed_pieces(planned)
        kept: list[tuple[list[int], OpenFile]] = []
        steady: dict[int, bool] = {}
        if (previous := self._open()) is not None:
            with closing(previous):
                places = places or [
                    Region(i, a, boxes.whole(a.shape)) for i, a in enumerate(arrays)
                ]
                kept, steady = self._compare(previous, places, sizes, pieces)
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
        return [_file_of(members, pieces) for members in files or [[]]], unchanged

    def note_link(self, old: Unchanged, scan: Callable[[], dict[int, int]]) -> dict[int, int]:
        """Note a linked file. Returns what `scan` finds in it, or found at its last check."""
        check = self._still_valid.get(old.source.header_checksum)
        if check is None:
            check = LinkCheck(time.time(), 0, scan())
        self._checks[old.source.header_checksum] = replace(check, saves_since=check.saves_since + 1)
        return check.not_finite

    def trust(self, save_id: str) -> None:
        """Note a finished save. Its linked files are the ones that were verified for it."""
        self._verified.by_save = {save_id: self._checks}

    def _open(self) -> OpenCheckpoint | None:
        try:
            return reader.open_on_disk(self.store, self.path) if self.path else None
        except (KeepstepError, FileNotFoundError):
            return None  # Then everything is written, which is always right.

    def _compare(
        self,
        previous: OpenCheckpoint,
        places: Sequence[Region],
        sizes: list[int],
        pieces: dict[int, list[_Piece]],
    ) -> tuple[list[tuple[list[int], OpenFile]], dict[int, bool]]:
        """Find the files that can be linked, and for each known array whether it is unchanged."""
        now = [
            [_identity(place.info, place.of(piece.box), piece.checksum) for piece in pieces[index]]
            for index, place in enumerate(places)
        ]
        held: dict[int, list[tuple[int, object]]] = defaultdict(list)
        for info, chunks in zip(previous.graph.arrays, previous.chunks, strict=True):
            for chunk in chunks:
                held[chunk.file].append((chunk.offset, _identity(info, chunk.box, chunk.checksum)))
        keys = {ranks.base_key(info.key) for info in previous.graph.arrays}
        then = {chunk for contents in held.values() for _, chunk in contents}
        steady = {
            index: bool(chunks) and then.issuperset(chunks)
            for index, chunks in enumerate(now)
            if places[index].info.key in keys
        }
        free = {chunk: index for index, chunks in enumerate(now) for chunk in chunks}
        kept, small = [], 0
        for file, contents in sorted(held.items()):
            in_order = [chunk for _, chunk in sorted(contents, key=lambda pair: pair[0])]
            members = list(dict.fromkeys(free[chunk] for chunk in in_order if chunk in free))
            if [chunk for index in members for chunk in now[index]] != in_order:
                continue
            if sum(sizes[index] for index in members) < _SMALL_FILE:
                small += 1
                if small > _MOST_SMALL_FILES:
                    continue
            if self._sound(previous, file):
                kept.append((members, previous.sources[file]))
                for taken in in_order:
                    free.pop(taken, None)
        return kept, steady

    def _sound(self, previous: OpenCheckpoint, file: int) -> bool:
        source = previous.sources[file]
        check = self._verified.by_save.get(previous.head.save_id, {}).get(source.header_checksum)
        recent = check if check is not None and _is_recent(check) else None
        remedy = "This save writes its arrays afresh."
        if not can_be_linked(previous, file, recent is not None, remedy):
            return False
        if recent is not None:
            self._still_valid[source.header_checksum] = recent
        return True


def can_be_linked(stored: OpenCheckpoint, file: int, is_recent: bool, remedy: str) -> bool:
    """Whether a file is sound, with a warning if not. After a recent check, its header will do."""
    try:
        if is_recent:
            stored.check_file(file)
        else:
            stored.verify_file(file)
    except CorruptError as error:
        warn("damaged-shared-file", f"{error} {remedy}")
        return False
    return True


def _is_recent(check: LinkCheck) -> bool:
    age = time.time() - check.at
    return check.saves_since < _VERIFY_AFTER_SAVES and 0 <= age < VERIFY_AFTER_SECONDS


def _identity(info: ArrayInfo, box: Box | None, digest: str) -> object:
    """Something that is equal for the chunks of two saves if one can stand for the other."""
    return ranks.base_key(info.key), info.dtype, info.shape, box, digest


def _hashed_pieces(files: list[FileChunks]) -> dict[int, list[_Piece]]:
    pieces: dict[int, list[_Piece]] = defaultdict(list)
    for file in files:
        sums = file.contents.checksums()
        for array, *piece in zip(file.arrays, file.boxes, sums, file.contents.parts, strict=True):
            pieces[array].append(_Piece._make(piece))
    return pieces


def _file_of(members: list[int], pieces: dict[int, list[_Piece]]) -> FileChunks:
    chunks = [(index, piece) for index in members for piece in pieces[index]]
    return FileChunks(
        members,
        [index for index, _ in chunks],
        [piece.box for _, piece in chunks],
        Contents([piece.part for _, piece in chunks]),
    )
