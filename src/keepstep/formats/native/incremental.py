"""Incremental saves, which group unchanged arrays into their own files and link those files."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from keepstep.formats.native import data_files, names, reader
from keepstep.formats.native.data_files import FileChunks, Region
from keepstep.formats.native.index_lookup import IndexLookup
from keepstep.formats.open_checkpoint import OpenCheckpoint, OpenFile
from keepstep.formats.write_plan import LinkCheck, VerifiedLinks
from keepstep.manifest import boxes, ranks
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import ArrayInfo, Body, Box, Shape
from keepstep.runtime.errors import CorruptError, KeepstepError
from keepstep.runtime.warnings import warn
from keepstep.storage.chunk_data import Contents, Part
from keepstep.storage.store import Store

# Only a few small files are linked. The others are merged, or they would accumulate over a run.
_SMALL_FILE = 1 << 20
_MOST_SMALL_FILES = 4
# A linked file is verified again after this many saves or seconds, in case it has been damaged.
_VERIFY_AFTER_SAVES, VERIFY_AFTER_SECONDS = 100, 3600
# An array's key, dtype and shape, and the box and the checksum of one of its chunks.
_ChunkIdentity = tuple[str, str, Shape, Box | None, str]


class _HashedChunk(NamedTuple):
    box: Box | None
    checksum: str
    part: Part


@dataclass
class Unchanged:
    """A data file of the previous checkpoint in which no chunk has changed."""

    source: OpenFile
    checksums: list[str]

    def link(self, store: Store, header: bytes, path: str) -> bool:
        """Link the file to `path`, if its header matches too. Returns whether it was linked."""
        if checksum(header) != self.source.header_checksum:
            return False
        try:
            return store.link(self.source.path, path)
        except FileNotFoundError:  # Another process has pruned it.
            return False


class Baseline:
    """The previous checkpoint that an incremental save compares itself with, if there is one."""

    def __init__(self, store: Store, path: str | None, verified: VerifiedLinks, rank: int) -> None:
        self._rank = rank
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
        """Reassign the arrays to files, so that unchanged files can be reused.

        `planned` has the files that a full save would write. With several ranks, `places` gives
        each array's position within the arrays of all ranks.

        Returns the new files, and a dict from positions in that list to the previous checkpoint's
        files that can be linked there.
        """
        pieces = _hashed_pieces(planned)
        kept: list[tuple[list[int], OpenFile]] = []
        is_unchanged: dict[int, bool] = {}
        places = places or [Region(i, a, boxes.whole(a.shape)) for i, a in enumerate(arrays)]
        if (previous := self._open(places)) is not None:
            with closing(previous):
                kept, is_unchanged = self._compare(previous, places, sizes, pieces)
        linked = {index for members, _ in kept for index in members}
        groups: dict[tuple[bool, bool], list[int]] = defaultdict(list)
        for index, info in enumerate(arrays):
            if index not in linked:
                frozen = info.role == "frozen"
                groups[frozen, is_unchanged.get(index, frozen)].append(index)
        files = [members for members, _ in kept]
        files += [
            some for group in groups.values() for some in data_files.split(group, arrays, sizes)
        ]
        unchanged = {
            position: Unchanged(source, [p.checksum for i in members for p in pieces[i]])
            for position, (members, source) in enumerate(kept)
        }
        return [_file_of(members, pieces) for members in files or [[]]], unchanged

    def record_link(self, old: Unchanged, scan: Callable[[], dict[int, int]]) -> dict[int, int]:
        """Record that a file was linked, and return which of its arrays are not finite.

        The result of a recent verification is reused. Otherwise `scan` is called.
        """
        check = self._still_valid.get(old.source.header_checksum)
        if check is None:
            check = LinkCheck(time.time(), 0, scan())
        self._checks[old.source.header_checksum] = replace(check, saves_since=check.saves_since + 1)
        return check.not_finite

    def trust(self, save_id: str) -> None:
        """Record that the save has committed, so that the next one can reuse its verifications."""
        self._verified.by_save = {save_id: self._checks}

    def _open(self, places: Sequence[Region]) -> OpenCheckpoint | None:
        """Open the files on this disk that may hold earlier versions of `places`.

        If the hosts share no file system, the folder has only the files that its own ranks wrote.
        """
        if not self.path:
            return None
        try:
            _, head, body = reader.read_manifest(self.store, self.path)
            chosen = set(self.store.names(self.path))
            if body.index is not None:
                chosen &= {names.table(head.save_id, self._rank), *_tables_with(body, places)}
            return reader.open_part(self.store, self.path, head, body, chosen)
        except (KeepstepError, FileNotFoundError):
            return None  # Everything is then written, which is always correct.

    def _compare(
        self,
        previous: OpenCheckpoint,
        places: Sequence[Region],
        sizes: list[int],
        pieces: dict[int, list[_HashedChunk]],
    ) -> tuple[list[tuple[list[int], OpenFile]], dict[int, bool]]:
        """Return the linkable files with their arrays, and which arrays are unchanged.

        The second result has an item only for arrays that the previous checkpoint also has.
        """
        now = [
            [_identity(place.info, place.of(piece.box), piece.checksum) for piece in pieces[index]]
            for index, place in enumerate(places)
        ]
        held = _chunks_by_file(previous)
        keys = {ranks.base_key(info.key) for info in previous.graph.arrays}
        then = {chunk for contents in held.values() for chunk in contents}
        is_unchanged = {
            index: bool(chunks) and then.issuperset(chunks)
            for index, chunks in enumerate(now)
            if places[index].info.key in keys
        }
        return self._linkable_files(previous, held, now, sizes), is_unchanged

    def _linkable_files(
        self,
        previous: OpenCheckpoint,
        held: dict[int, list[_ChunkIdentity]],
        now: list[list[_ChunkIdentity]],
        sizes: list[int],
    ) -> list[tuple[list[int], OpenFile]]:
        """Return the intact files of `previous` that hold only whole, unchanged arrays.

        `held` has the chunks of each previous file, and `now` has those of each new array.
        """
        free = {chunk: index for index, chunks in enumerate(now) for chunk in chunks}
        kept, small = [], 0
        for file, in_order in sorted(held.items()):
            members = list(dict.fromkeys(free[chunk] for chunk in in_order if chunk in free))
            if [chunk for index in members for chunk in now[index]] != in_order:
                continue
            if sum(sizes[index] for index in members) < _SMALL_FILE:
                small += 1
                if small > _MOST_SMALL_FILES:
                    continue
            if self._is_intact(previous, file):
                kept.append((members, previous.sources[file]))
                for taken in in_order:
                    free.pop(taken, None)
        return kept

    def _is_intact(self, previous: OpenCheckpoint, file: int) -> bool:
        source = previous.sources[file]
        check = self._verified.by_save.get(previous.head.save_id, {}).get(source.header_checksum)
        recent = check if check is not None and _is_recent(check) else None
        remedy = "This save writes the file's arrays again instead of linking it."
        if not can_be_linked(previous, file, recent is not None, remedy):
            return False
        if recent is not None:
            self._still_valid[source.header_checksum] = recent
        return True


def can_be_linked(stored: OpenCheckpoint, file: int, is_recent: bool, remedy: str) -> bool:
    """Return whether the data file with index `file` is intact, and warn if it is not.

    With `is_recent`, which means that the file was verified recently, only its size and header are
    checked. `remedy` is the sentence that ends the warning.
    """
    try:
        if is_recent:
            stored.check_file(file)
        else:
            stored.verify_file(file)
    except CorruptError as error:
        warn("damaged-shared-file", f"{error} {remedy}")
        return False
    return True


def _tables_with(body: Body, places: Sequence[Region]) -> set[str]:
    """Return the names of the chunk tables that hold any part of `places` in an earlier save.

    An array that differed between ranks is left out, since only this rank's version is of use.
    """
    lookup, by_key = IndexLookup(body), defaultdict(list)
    for array, info in enumerate(body.arrays):
        by_key[ranks.base_key(info.key), info.shape].append(array)
    tables: set[int] = set()
    for place in places:
        if len(found := by_key[place.info.key, place.info.shape]) == 1:
            tables.update(lookup.tables_with(found[0], place.box))
    return {body.more_tables[table].name for table in tables}


def _is_recent(check: LinkCheck) -> bool:
    age = time.time() - check.at
    return check.saves_since < _VERIFY_AFTER_SAVES and 0 <= age < VERIFY_AFTER_SECONDS


def _identity(info: ArrayInfo, box: Box | None, digest: str) -> _ChunkIdentity:
    """Return a value that is equal for chunks of two saves if they are interchangeable."""
    return ranks.base_key(info.key), info.dtype, info.shape, box, digest


def _chunks_by_file(stored: OpenCheckpoint) -> dict[int, list[_ChunkIdentity]]:
    """Return the identities of the chunks in each data file, in file order."""
    held: dict[int, list[tuple[int, _ChunkIdentity]]] = defaultdict(list)
    for info, chunks in zip(stored.graph.arrays, stored.chunks, strict=True):
        for chunk in chunks:
            held[chunk.file].append((chunk.offset, _identity(info, chunk.box, chunk.checksum)))
    return {
        file: [chunk for _, chunk in sorted(contents, key=lambda pair: pair[0])]
        for file, contents in held.items()
    }


def _hashed_pieces(files: list[FileChunks]) -> dict[int, list[_HashedChunk]]:
    pieces: dict[int, list[_HashedChunk]] = defaultdict(list)
    for file in files:
        sums = file.contents.checksums()
        for array, *piece in zip(file.arrays, file.boxes, sums, file.contents.parts, strict=True):
            pieces[array].append(_HashedChunk._make(piece))
    return pieces


def _file_of(members: list[int], pieces: dict[int, list[_HashedChunk]]) -> FileChunks:
    chunks = [(index, piece) for index in members for piece in pieces[index]]
    return FileChunks(
        members,
        [index for index, _ in chunks],
        [piece.box for _, piece in chunks],
        Contents([piece.part for _, piece in chunks]),
    )
