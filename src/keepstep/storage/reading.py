"""The read pipeline: verify chunks, or deliver them, in parallel runs of neighbours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import xxhash

from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import MAX_CHUNK_BYTES, Chunk
from keepstep.storage import workers
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import ReadFile

# Where a chunk goes: straight into memory, or to a function that is lent its bytes.
Sink = memoryview | Callable[[memoryview], None] | None
Read = tuple[Chunk, Sink]

_RUN = 8 << 20
# Small enough that the bytes are still in the processor's cache when they are hashed.
_WINDOW = 2 << 20


@dataclass
class DamagedChunkError(Exception):
    """A chunk does not match its checksum, or its file ends before it does."""

    file: ReadFile
    chunk: Chunk


def verify(reads: dict[ReadFile, list[Read]], progress: ProgressListener) -> None:
    """Check every chunk against its checksum, and deliver nothing."""
    _each_run(_verify_run, reads, progress, workers.read_threads())


def deliver(reads: dict[ReadFile, list[Read]], progress: ProgressListener, *, check: bool) -> None:
    """Send each chunk to its sink. A sink that is memory holds even a damaged chunk."""

    def deliver_run(file: ReadFile, run: list[Read], scratch: Scratch) -> None:
        targets = _targets(run, scratch)
        file.read_into(run[0][0].offset, targets)
        for (chunk, sink), data in zip(run, targets, strict=True):
            if check and checksum(data) != chunk.checksum:
                raise DamagedChunkError(file, chunk)
            if callable(sink):
                sink(data)

    # What needs no check has just been verified, so it is in the cache, and no thread will wait.
    _each_run(deliver_run, reads, progress, workers.read_threads() if check else workers.cores())


def _targets(run: list[Read], scratch: Scratch) -> list[memoryview]:
    # Lent bytes keep their place within 16 bytes, so that they stay aligned for their type.
    base = run[0][0].offset // 16 * 16
    return [
        sink
        if isinstance(sink, memoryview)
        else scratch.take(_RUN + MAX_CHUNK_BYTES + 16)[chunk.offset - base :][: chunk.size]
        for chunk, sink in run
    ]


def _verify_run(file: ReadFile, run: list[Read], scratch: Scratch) -> None:
    low, end = run[0][0].offset, run[-1][0].offset + run[-1][0].size
    window = file.lend(low, end - low) if end - low >= _WINDOW else None
    high = low if window is None else end  # The window holds the file from `low` to `high`.
    if window is None:
        window = scratch.take(_WINDOW)
    for chunk, _ in run:
        start, stop = chunk.offset, chunk.offset + chunk.size
        if stop <= high:
            found = checksum(window[start - low : stop - low])
        else:
            hasher = xxhash.xxh3_128()
            while start < stop:
                if start >= high:
                    low, high = start, min(start + _WINDOW, end)
                    file.read_into(low, [window[: high - low]])
                hasher.update(window[start - low : min(stop, high) - low])
                start = min(stop, high)
            found = hasher.hexdigest()
        if found != chunk.checksum:
            raise DamagedChunkError(file, chunk)


def _each_run(
    act: Callable[[ReadFile, list[Read], Scratch], None],
    reads: dict[ReadFile, list[Read]],
    progress: ProgressListener,
    threads: int,
) -> None:
    def work(task: tuple[ReadFile, list[Read]], scratch: Scratch) -> None:
        file, run = task
        last = run[-1][0]
        try:
            act(file, run, scratch)
        except EOFError:
            raise DamagedChunkError(file, last) from None
        progress.advance(last.offset + last.size - run[0][0].offset)

    tasks = [(file, run) for file, some in reads.items() for run in _runs(some)]
    workers.run(work, tasks, threads)


def _runs(reads: list[Read]) -> Iterator[list[Read]]:
    reads.sort(key=lambda read: read[0].offset)
    first, start, end = 0, 0, -1
    for index, (chunk, _) in enumerate(reads):
        if chunk.offset != end or end - start >= _RUN:
            if index:
                yield reads[first:index]
            first, start = index, chunk.offset
        end = chunk.offset + chunk.size
    if reads:
        yield reads[first:]
