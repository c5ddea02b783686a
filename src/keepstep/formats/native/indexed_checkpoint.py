"""An open checkpoint of several ranks, whose chunk tables are read only when they are needed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy

from keepstep.formats.diagnose import damaged
from keepstep.formats.native.index_lookup import IndexLookup
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import boxes, codec, validate
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Body, Box, Chunk, ChunkTable, Head, TableFile
from keepstep.runtime.errors import CorruptError, KeepstepError
from keepstep.storage import thread_pool
from keepstep.storage.remote import LazyFile


class IndexedCheckpoint(OpenCheckpoint):
    """An `OpenCheckpoint` whose manifest has a `ChunkIndex`.

    A sharded array has no entries in `chunks` until all of it is needed.

    Args:
        path: The checkpoint's folder.
        head: The manifest's header.
        body: The manifest's body.
        manifest: The manifest's path, for error messages.
        read_table: Returns the bytes of a chunk table, after verifying their checksum.
    """

    def __init__(
        self,
        path: str,
        head: Head,
        body: Body,
        manifest: str,
        read_table: Callable[[TableFile], bytes],
    ) -> None:
        self.lookup = IndexLookup(body)
        # A repair changes chunks, and the tables must still agree with the index after that.
        chunks = [list(map(copy, some)) for some in self.lookup.whole]
        super().__init__(path, head, body, [], chunks)
        self._manifest, self._read_table, self._tables = manifest, read_table, body.more_tables
        self._unread = set(self.lookup.sharded)
        # A table is first kept as bytes, and then replaced by its chunks of each sharded array.
        self._read: dict[int, bytes | dict[int, list[Chunk]]] = {}
        # A signal handler that saves may need a table while this thread is reading one.
        self._lock = threading.RLock()

    def chunks_of(self, array: int) -> list[Chunk]:
        if array in self._unread:
            self.chunks[array] = self.chunks_in(array, boxes.whole(self.graph.arrays[array].shape))
            self._unread.discard(array)
        return super().chunks_of(array)

    def chunks_in(self, array: int, box: Box) -> list[Chunk]:
        if array not in self._unread:
            return super().chunks_in(array, box)
        with self._lock, self._naming_manifest():
            tables = self.lookup.tables_with(array, box)
            self._fetch(tables)
            held = [self._parsed(number).get(array) for number in tables]
            if None in held:
                raise validate.not_covered(self.graph.arrays[array])
        chunks = [chunk for some in held for chunk in some or ()]
        if box.shape == self.graph.arrays[array].shape:
            return chunks
        return [c for c in chunks if c.box == box or (c.box and boxes.overlap(c.box, box))]

    def stored_size(self, arrays: Iterable[int]) -> int:
        arrays = list(arrays)
        unread = (self.graph.arrays[array] for array in arrays if array in self._unread)
        return super().stored_size(arrays) + sum(map(size_of, unread))

    def readable(self, array: int) -> bool:
        return array in self._unread or super().readable(array)

    def check_files(self, rank: int = 0, size: int = 1) -> None:
        """Verify this rank's share of the data files, and the checksums of its share of tables."""
        super().check_files(rank, size)
        share = [n for n in range(rank, len(self._tables), size) if n not in self._read]
        with self._naming_manifest():
            thread_pool.run(self._check_table, share, thread_pool.read_threads())

    def check_rest(self) -> None:
        with self._lock, self._naming_manifest():
            self._fetch(range(len(self._tables)))
            for number in range(len(self._tables)):
                self._parsed(number)

    def hold_tables(self, wanted: Callable[[], object] = lambda: True) -> None:
        are_held = all(not isinstance(s.file, LazyFile) or s.file.is_held for s in self.sources)
        if are_held and len(self._read) < len(self._tables) and wanted():
            with self._lock, self._naming_manifest():
                self._fetch(range(len(self._tables)))

    def hold_files(self) -> None:
        super().hold_files()
        with suppress(KeepstepError):  # The error is raised again when the table is needed.
            self.hold_tables()

    def repoint(self, other: OpenCheckpoint, moved: dict[int, int]) -> None:
        super().repoint(other, moved)
        self._unread, self._tables, self._read = set(), [], {}

    def _known_arrays_in(self, file: int) -> list[int]:
        held = set(super()._known_arrays_in(file))
        for shards in list(self._read.values()):
            if isinstance(shards, dict):
                held.update(c.array for some in shards.values() for c in some if c.file == file)
        return sorted(held)

    def _check_table(self, number: int, _: object) -> None:
        self._read_table(self._tables[number])

    def _fetch(self, tables: Iterable[int]) -> None:
        def fetch(number: int, _: object) -> None:
            self._read[number] = self._read_table(self._tables[number])

        if missing := [number for number in tables if number not in self._read]:
            thread_pool.run(fetch, missing, thread_pool.read_threads())

    def _parsed(self, number: int) -> dict[int, list[Chunk]]:
        table = self._read[number]
        if isinstance(table, bytes):
            table = self._read[number] = self.lookup.shards_in(
                number, codec.decode(table, ChunkTable)
            )
        return table

    @contextmanager
    def _naming_manifest(self) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            raise damaged(self._manifest, error) from None
