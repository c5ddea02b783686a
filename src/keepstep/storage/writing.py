"""The write pipeline: pack chunks into blocks, hash them, and write the blocks in parallel."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import MAX_CHUNK_BYTES
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import PAGE, Scratch
from keepstep.storage.progress import Progress
from keepstep.storage.store import Store, WriteFile

_BLOCK = 4 << 20
# A block closes with the chunk that takes it past `_BLOCK`, and may start within a page.
_LARGEST_BLOCK = _BLOCK + MAX_CHUNK_BYTES + PAGE


@dataclass(slots=True)
class Produced:
    """A chunk whose bytes have to be made: gathered, converted or fetched from a device."""

    size: int
    fill: Callable[[memoryview], None]

    def __len__(self) -> int:
        return self.size


Part = memoryview | Produced


@dataclass
class Contents:
    """The chunks of one file, end to end. `image` is all of them at once, if they are staged."""

    parts: list[Part]
    image: memoryview | None = None
    offsets: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.offsets = list(accumulate(map(len, self.parts), initial=0))

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self.offsets[-1]

    def blocks(self) -> Iterator[range]:
        """Runs of chunks that are each worth one system call."""
        first = 0
        for end, offset in enumerate(self.offsets):
            if offset - self.offsets[first] >= _BLOCK:
                yield range(first, end)
                first = end
        if first < len(self.parts):
            yield range(first, len(self.parts))

    def pack(self, block: range, into: memoryview) -> None:
        """Copy a run of chunks to the start of a buffer."""
        at = 0
        for part in self.parts[block.start : block.stop]:
            end = at + len(part)
            if isinstance(part, Produced):
                part.fill(into[at:end])
            else:
                buffers.copy(into[at:end], part)
            at = end

    def staged_parts(self) -> list[Part]:
        """The chunks as they are in the image."""
        assert self.image is not None
        return [self.image[a:b] for a, b in pairwise(self.offsets)]


def stage(files: Sequence[Contents], staging: Scratch) -> None:
    """Copy all chunks into the staging buffer, so that their sources are free to change."""
    starts = list(accumulate((buffers.round_up(file.size) for file in files), initial=0))
    memory = staging.take(starts[-1])
    images = [memory[at : at + file.size] for at, file in zip(starts, files, strict=False)]

    def copy(task: tuple[Contents, memoryview, range], _: Scratch) -> None:
        file, image, block = task
        file.pack(block, image[file.offsets[block.start] :])

    pairs = list(zip(files, images, strict=True))
    workers.run(copy, [(f, image, b) for f, image in pairs for b in f.blocks()], workers.cores())
    for file, image in pairs:
        file.image = image
        file.parts = file.staged_parts()


def hash_parts(contents: Contents) -> list[str]:
    """The checksum of each chunk, without writing anything."""
    sums = [""] * len(contents.parts)

    def work(block: range, scratch: Scratch) -> None:
        for index in block:
            part = contents.parts[index]
            if isinstance(part, Produced):
                data = scratch.take(MAX_CHUNK_BYTES)[: part.size]
                part.fill(data)
                part = data
            sums[index] = checksum(part)

    workers.run(work, list(contents.blocks()), workers.cores())
    return sums


class FileJob:
    """One file to write. It is open only from its first block to its last."""

    def __init__(self, path: str, header: bytes, contents: Contents) -> None:
        self.path, self.header, self.contents = path, header, contents
        self.checksums = [""] * len(contents.parts)
        self.blocks: list[range | None] = [None, *contents.blocks()]  # `None` is the header.
        self._left = len(self.blocks)
        self._file: WriteFile | None = None
        self._lock = threading.Lock()

    def write(self, store: Store, block: range | None, scratch: Scratch) -> int:
        """Write one block and return its size. The last one makes the file durable."""
        with self._lock:
            if self._file is None:
                self._file = store.create(self.path, len(self.header) + self.contents.size)
            file = self._file
        if block is None:
            offset, data = 0, memoryview(self.header)
        else:
            offset, data = self._prepare(block, scratch)
        file.write(offset, data)
        with self._lock:
            self._left -= 1
            last = self._left == 0
        if last:
            file.finish()
            file.close()
        return len(data)

    def close(self) -> None:
        """Let go of the file, after a failure too."""
        if self._file is not None:
            self._file.close()

    def _prepare(self, block: range, scratch: Scratch) -> tuple[int, memoryview]:
        contents = self.contents
        bounds = contents.offsets[block.start : block.stop + 1]
        start, offset = bounds[0], len(self.header) + bounds[0]
        if contents.image is not None:
            data = contents.image[start : bounds[-1]]
        else:
            room = scratch.take(min(_LARGEST_BLOCK, contents.size + PAGE))
            data = room[offset % PAGE :][: bounds[-1] - start]
            contents.pack(block, data)
        # Hashing the copy, not the source, keeps a file true to its checksums even if
        # another thread changes the source.
        self.checksums[block.start : block.stop] = [
            checksum(data[a - start : b - start]) for a, b in pairwise(bounds)
        ]
        return offset, data


def write_files(store: Store, jobs: Sequence[FileJob], progress: Progress) -> None:
    """Write the files, make their contents durable, and fill in their checksums."""

    def work(task: tuple[FileJob, range | None], scratch: Scratch) -> None:
        progress.advance(task[0].write(store, task[1], scratch))

    try:
        workers.run(work, [(job, b) for job in jobs for b in job.blocks], workers.io_threads())
    finally:
        for job in jobs:
            job.close()
