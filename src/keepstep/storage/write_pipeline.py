"""The write pipeline, which packs chunks into blocks, hashes them and writes in parallel.

Block boundaries are independent of chunk boundaries. Blocks have a fixed size and start at
multiples of that size, which is fastest for disks. Several threads may fill one block, and the
thread that finishes last writes it.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import xxhash

from keepstep.manifest.codec import checksum
from keepstep.storage import buffers, thread_pool
from keepstep.storage.buffers import Scratch
from keepstep.storage.chunk_data import SMALL, Contents, Part, bytes_of, checksums_of, fetched, put
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import WriteFile

BLOCK = 4 << 20
_SMALL_CHUNK = 16 << 10

_Task = Callable[[Scratch], None]
# A function that creates a file, given its path and its size.
Create = Callable[[str, int], WriteFile]


@dataclass
class FileJob:
    """One file to write. Writing the file fills in `checksums`, with one checksum per chunk.

    Attributes:
        inspect: A callback that receives each piece of `contents` as it is written, with the
            piece's offset in `contents`.
    """

    path: str
    header: bytes
    contents: Contents
    inspect: Callable[[int, memoryview], None] | None = None

    def __post_init__(self) -> None:
        self.checksums = [""] * len(self.contents.parts)
        self.size = len(self.header) + self.contents.size


def write_files(create: Create, jobs: Sequence[FileJob], progress: ProgressListener) -> None:
    """Write the files, and make their contents durable."""
    free_blocks: list[memoryview] = []
    writers = [_Writer(create, job, progress, free_blocks) for job in jobs]
    try:
        tasks = [task for writer in writers for task in writer.tasks()]
        # Small chunks are limited by the GIL, so two threads suffice: one packs while the other
        # writes.
        small = sum(job.size - _SMALL_CHUNK * len(job.checksums) for job in jobs) < 0
        thread_pool.run(
            lambda task, scratch: task(scratch), tasks, 2 if small else thread_pool.MOST_THREADS
        )
    finally:
        for writer in writers:
            writer.close()


class _Writer:
    """Writes one file, and keeps it open only from its first block to its last."""

    def __init__(
        self,
        create: Create,
        job: FileJob,
        progress: ProgressListener,
        free_blocks: list[memoryview],
    ) -> None:
        self._create, self._job, self._progress, self._free_blocks = (
            create,
            job,
            progress,
            free_blocks,
        )
        self._file: WriteFile | None = None
        self._unwritten = job.size
        self._blocks: dict[int, memoryview] = {}
        self._unfilled: dict[int, int] = {}
        self._lock = threading.Lock()

    def tasks(self) -> list[_Task]:
        """Return the tasks that together hash and write the file. They may run in parallel."""
        job, start = self._job, len(self._job.header)
        contents, header = job.contents, memoryview(job.header)
        if contents.image is None:
            return [self._pack_header, *(partial(self._pack_run, run) for run in contents.runs())]
        # Staged data cannot change, so it is hashed and written in place, without a copy.
        cuts = [0, *range(-start % BLOCK or BLOCK, contents.size, BLOCK), contents.size]
        writes = [
            (0, header),
            *((start + a, contents.image[a:b]) for a, b in pairwise(cuts) if a < b),
        ]
        timeline: list[tuple[int, _Task]] = [
            (at, partial(self._write, at, data)) for at, data in writes
        ]
        timeline += [
            (start + contents.offsets[r.start], partial(self._hash, r)) for r in contents.runs()
        ]
        return [task for _, task in sorted(timeline, key=lambda entry: entry[0])]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _hash(self, run: range, scratch: Scratch) -> None:
        parts = self._job.contents.parts[run.start : run.stop]
        self._job.checksums[run.start : run.stop] = checksums_of(parts, scratch)

    def _pack_header(self, scratch: Scratch) -> None:
        self._pack(0, [memoryview(self._job.header)], scratch)

    def _pack_run(self, run: range, scratch: Scratch) -> None:
        job = self._job
        offset, parts = len(job.header) + job.contents.offsets[run.start], job.contents.parts
        with fetched(parts[run.start : run.stop]) as on_host:
            job.checksums[run.start : run.stop] = self._pack(offset, on_host, scratch)

    def _pack(self, offset: int, parts: Sequence[Part], scratch: Scratch) -> list[str]:
        """Copy chunks into their blocks, and return their checksums.

        The copy is hashed rather than the source, so the file matches its checksums even if another
        thread changes the source.
        """
        sums = []
        index, first = divmod(offset, BLOCK)
        block, at = self._block(index), first
        for part in parts:
            if (end := at + len(part)) <= len(block):
                place = block[at:end]
                if type(part) is memoryview and end - at < SMALL:
                    place[:] = part  # This inlines `put` to avoid the cost of a call.
                else:
                    put(part, place)
                sums.append(checksum(place))
                at = end
                continue
            hasher, rest = xxhash.xxh3_128(), bytes_of(part, scratch)
            while len(rest):
                if at == BLOCK:
                    self._filled(index, at - first)
                    index, first, at = index + 1, 0, 0
                    block = self._block(index)
                place = block[at : at + len(rest)]
                buffers.copy(place, rest[: len(place)])
                hasher.update(place)
                at, rest = at + len(place), rest[len(place) :]
            sums.append(hasher.hexdigest())
        self._filled(index, at - first)
        return sums

    def _block(self, index: int) -> memoryview:
        """Return the buffer for the file's block number `index`, and allocate it on first use."""
        size = min(BLOCK, self._job.size - index * BLOCK)
        with self._lock:
            if index not in self._blocks:
                try:
                    self._blocks[index] = self._free_blocks.pop()
                except IndexError:
                    self._blocks[index] = buffers.allocate(BLOCK)
                self._unfilled[index] = size
            return self._blocks[index][:size]

    def _filled(self, index: int, count: int) -> None:
        """Record that `count` more bytes of a block are filled, and write it once it is full."""
        with self._lock:
            self._unfilled[index] -= count
            if self._unfilled[index]:
                return
            block = self._blocks.pop(index)
        self._write(index * BLOCK, block[: self._job.size - index * BLOCK])
        self._free_blocks.append(block)

    def _write(self, offset: int, data: memoryview, _: Scratch | None = None) -> None:
        """Write one range. Create the file before the first, and finish it after the last."""
        with self._lock:
            if self._file is None:
                self._file = self._create(self._job.path, self._job.size)
            file = self._file
        header_left = len(self._job.header) - offset
        if self._job.inspect is not None and header_left < len(data):
            self._job.inspect(max(-header_left, 0), data[max(header_left, 0) :])
        file.write(offset, data)
        self._progress.advance(len(data))
        with self._lock:
            self._unwritten -= len(data)
            last = self._unwritten == 0
        if last:
            file.finish()
            file.close()
