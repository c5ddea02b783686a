"""Copies a committed checkpoint byte for byte, without decoding it.

The copy keeps the save's id and manifest, and is committed in the same way as a save. Every byte is
verified as it is read, and only a few blocks are in memory at a time. The files are divided among
the ranks.
"""

import contextlib
import errno
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from keepstep.formats.diagnose import damaged
from keepstep.formats.native import names, reader
from keepstep.formats.native.commit import Commit, sees_marker
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.formats.native.linking import Link, link_intact, verification_now
from keepstep.formats.open_checkpoint import OpenCheckpoint, OpenFile
from keepstep.formats.write_plan import Verification
from keepstep.manifest.schema import Body, Chunk, Head
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import Disk
from keepstep.runtime.errors import CorruptError, KeepstepError, NotFoundError, listed
from keepstep.storage import thread_pool
from keepstep.storage.buffers import Scratch
from keepstep.storage.local_files import LocalReadFile
from keepstep.storage.locate import Located
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import Store

_BLOCK = 4 << 20
# Each upload in progress buffers up to 90 MiB.
_FILES_AT_ONCE = 2


class _Span(NamedTuple):
    """A byte range of a file that has one checksum. It starts where the previous range ends."""

    end: int
    checksum: str


# A file's fingerprint, which is equal for two files only if their bytes are equal.
_Contents = tuple[_Span, ...]


@dataclass
class KnownFiles:
    """Records when each file of the previous copy was last verified in the target.

    `verified` maps a file's fingerprint to that record.
    """

    verified: dict[_Contents, Verification] = field(default_factory=dict)


@dataclass(frozen=True)
class CopyJob:
    """A request to copy one checkpoint.

    Attributes:
        save_id: The id of the save that the source is expected to hold.
        disk: The disk on which this rank finds the source, or `None` if the rank must not access
            storage.
        beside: The name of a checkpoint next to the target. Its identical files are linked instead
            of copied.
        known: The recently verified files, which can be linked without being read again.
        before_commit: Called on rank 0. It raises if the copy must not replace what is now at the
            target.
        kept: The permissions for the copy. The default is those of the checkpoint that it replaces.
    """

    source: Located
    target: Located
    save_id: str
    rendezvous: Rendezvous
    progress: ProgressListener
    disk: Disk | None
    beside: str | None
    known: KnownFiles
    before_commit: Callable[[], None] = lambda: None
    kept: KeptPermissions | None = None


def copy_checkpoint(job: CopyJob) -> int:
    """Copy a checkpoint. All ranks call this. Returns the number of bytes copied, not linked.

    Raises:
        NotFoundError: The source has been pruned or replaced.
        CorruptError: The source is damaged.
    """
    copy = _Copy(job)
    with contextlib.closing(copy), job.rendezvous.sharing_errors():
        kept, mine = job.rendezvous.round("beginning a copy", copy.offer(), copy.begin)
        if mine is None:
            return 0
        copy.kept = KeptPermissions.received(kept)
        copied = copy.write(set(mine))
        written: int = job.rendezvous.round("committing a copy", copied, copy.publish)[0]
    return written


class _Copy:
    """One rank's share of a copy. The unit of work is a chunk table with its data files."""

    def __init__(self, job: CopyJob) -> None:
        self._job = job
        self._manifest: tuple[bytes, Head, Body] | None = None
        self._commit: Commit | None = None  # Only rank 0 has one.
        self.kept = KeptPermissions()

    def offer(self) -> list[str]:
        """Return the names of the chunk tables and graphs on this disk that this rank can copy."""
        source, disk = self._job.source, self._job.disk
        if disk is None:
            return []
        try:
            manifest = reader.read_manifest(source.store, source)
            present = set(source.store.names(source))
        except FileNotFoundError:
            return []
        if manifest[1].save_id != self._job.save_id:
            return []
        self._manifest = manifest
        held = [name for name in _pieces(manifest[2]) if name in present]
        return held[disk.position :: disk.users]

    def begin(self, offers: list[list[str]]) -> Answer:
        """On rank 0, create the marker and assign each rank the names that it must copy.

        If the target already holds the save, every rank receives `None`.
        """
        job = self._job
        if self._manifest is None:
            raise self._gone()
        rank_of = {name: rank for rank, offered in enumerate(offers) for name in offered}
        if lacking := [name for name in _pieces(self._manifest[2]) if name not in rank_of]:
            raise self._unless_pruned(damaged(job.source, f"it lacks {listed(lacking)}"))
        self._commit = Commit(job.target.store, job.target, job.save_id, job.kept)
        if not self._commit.begin_copy():
            return Answer()
        each = [[n for n in offered if rank_of[n] == rank] for rank, offered in enumerate(offers)]
        return Answer(self._commit.kept, each)

    def write(self, mine: set[str]) -> tuple[list[str], int]:
        """Copy or link this rank's files. Returns their names and the number of bytes copied."""
        job, target = self._job, self._job.target
        if self._manifest is None or not mine:
            return [], 0
        timeout = job.rendezvous.timeout
        if self._commit is None and not sees_marker(target.store, target, job.save_id, timeout):
            cause = "This rank does not see what rank 0 has put there. All must share the mirror"
            raise OSError(errno.EXDEV, cause, str(target))
        with self._reading():
            stored = reader.open_part(job.source.store, job.source, *self._manifest[1:], mine)
        with contextlib.closing(stored):
            files = list(zip(stored.sources, self._checked_contents(stored), strict=True))
            linked = self._link(mine, files)
            rest = [(file, contents) for file, contents in files if self._new(file) not in linked]
            thread_pool.run(self._copy_file, rest, _FILES_AT_ONCE)
        target.store.sync_folder(target)
        job.known.verified = {
            contents: linked.get(self._new(file)) or verification_now(target.store, self._new(file))
            for file, contents in files
        }
        return [self._name(file) for file, _ in files], sum(c[-1].end for _, c in rest)

    def publish(self, copied: list[tuple[list[str], int]]) -> Answer:
        """On rank 0, publish the manifest. The answer is the total number of bytes copied."""
        assert self._commit is not None
        assert self._manifest is not None
        self._job.before_commit()
        self._commit.prepare(self._manifest[0], [name for files, _ in copied for name in files])
        self._commit.publish()
        return Answer(sum(count for _, count in copied))

    def close(self) -> None:
        """Remove the replaced checkpoint, or the copy if it was not published."""
        if self._commit is not None:
            self._commit.close(scattered=self._job.rendezvous.scattered)

    def _checked_contents(self, stored: OpenCheckpoint) -> list[_Contents]:
        with self._reading():
            for source in stored.sources:
                if source.file is None:
                    raise damaged(source.path, source.error)
        return _contents(stored)

    def _link(
        self, mine: set[str], files: list[tuple[OpenFile, _Contents]]
    ) -> dict[str, Verification]:
        """Link the files that the `beside` checkpoint already has. Returns them by new path."""
        job, store, verified = self._job, self._job.target.store, self._job.known.verified
        if job.beside is None:
            return {}
        path = store.join(store.split(job.target)[0], job.beside)
        try:
            _, head, body = reader.read_manifest(store, path)
            chosen = {name.replace(job.save_id, head.save_id) for name in mine}
            earlier = reader.open_part(store, path, head, body, chosen, to_link=True)
        except (KeepstepError, FileNotFoundError):
            return {}  # Everything is then copied, which is always correct.
        with contextlib.closing(earlier):
            there = {contents: index for index, contents in enumerate(_contents(earlier))}
            links = [
                Link(there[c], self._store_for(file), self._new(file), verified.get(c))
                for file, c in files
                if c in there
            ]
            made = link_intact(earlier, links, "The file is copied instead of linked.")
        job.progress.advance(sum(c[-1].end for file, c in files if self._new(file) in made))
        return made

    def _copy_file(self, task: tuple[OpenFile, _Contents], scratch: Scratch) -> None:
        source, contents = task
        store = self._store_for(source)
        path, size = self._new(source), contents[-1].end
        blocks = _checked_blocks(source, contents, scratch.take(_BLOCK))
        with contextlib.closing(store.create(path, size)) as file:
            for offset in range(0, size, _BLOCK):
                with self._reading():
                    block = next(blocks)
                file.write(offset, block)
                self._job.progress.advance(len(block))
            file.finish()

    def _store_for(self, file: OpenFile) -> Store:
        kept = self.kept.data if names.is_data(self._name(file)) else self.kept.manifest
        return self._job.target.store.with_permissions(kept)

    def _new(self, file: OpenFile) -> str:
        return self._job.target.store.join(self._job.target, self._name(file))

    def _name(self, file: OpenFile) -> str:
        return self._job.source.store.split(file.path)[1]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._gone() from None
        except CorruptError as error:
            raise self._unless_pruned(error) from None

    def _unless_pruned(self, error: CorruptError) -> KeepstepError:
        """Return `error`, or `NotFoundError` if the apparent damage is due to a pruned source."""
        source = self._job.source
        with contextlib.suppress(FileNotFoundError):
            if reader.read_head(source.store, source).save_id == self._job.save_id:
                return error
        return self._gone()

    def _gone(self) -> NotFoundError:
        return NotFoundError(f"{self._job.source} was pruned or replaced before it was copied.")


def _pieces(body: Body) -> list[str]:
    """Return the file names that are divided among the ranks: manifest, chunk tables and graphs."""
    return [names.MANIFEST, *reader.files_of_ranks(body)]


def _contents(stored: OpenCheckpoint) -> list[_Contents]:
    """Return the fingerprint of each file: the checksums of its header and its chunks."""
    by_file: dict[int, list[Chunk]] = defaultdict(list)
    for chunks in stored.chunks:
        for chunk in chunks:
            by_file[chunk.file].append(chunk)
    return [
        (
            _Span(source.header_size, source.header_checksum),
            *sorted(_Span(chunk.offset + chunk.size, chunk.checksum) for chunk in by_file[index]),
        )
        for index, source in enumerate(stored.sources)
    ]


def _checked_blocks(
    source: OpenFile, contents: _Contents, room: memoryview
) -> Iterator[memoryview]:
    """Yield a file's blocks, each read into the buffer `room`, and verify them.

    If the file is damaged, this raises before the last block is yielded.
    """
    file, size = source.file, contents[-1].end
    assert file is not None
    hasher, hashed, spans = xxhash.xxh3_128(), 0, list(reversed(contents))
    for offset in range(0, size, len(room)):
        block = room[: size - offset]
        try:
            if not (
                isinstance(file, LocalReadFile) and file.read_uncached(offset, len(block), room)
            ):
                file.read_into(offset, [block])
        except EOFError:
            raise damaged(source.path, "it ends early") from None
        while spans and spans[-1].end <= offset + len(block):
            end, checksum = spans.pop()
            hasher.update(block[hashed - offset : end - offset])
            if hasher.hexdigest() != checksum:
                raise damaged(source.path, f"the bytes before {end:,} do not match their checksum")
            hasher.reset()
            hashed = end
        hasher.update(block[hashed - offset :])
        hashed = offset + len(block)
        yield block
