"""The read pipeline: verify chunks, or deliver them, in parallel runs of neighbours."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import xxhash

from keepstep.manifest.bus import LENT_BYTES, Bus
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import Chunk
from keepstep.storage import workers
from keepstep.storage.buffers import PAGE, Scratch
from keepstep.storage.contents import put
from keepstep.storage.local_files import LocalReadFile
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import ReadFile

# Where a chunk goes: straight into memory, or to a function that is lent its bytes.
Sink = memoryview | Callable[[memoryview], None] | None
Read = tuple[Chunk, Sink]

_RUN = 8 << 20
# Small enough that the bytes are still in the processor's cache when they are hashed.
_WINDOW = 2 << 20
_DIRECT_WINDOW = 4 << 20


@dataclass(slots=True)
class Upload:
    """A sink on a device. Calling it only begins the copy, which its bus has to be asked about."""

    bus: Bus
    begin: Callable[[memoryview], None]

    def __call__(self, data: memoryview) -> None:
        self.begin(data)


@dataclass
class DamagedChunkError(Exception):
    """A chunk does not match its checksum, or its file ends before it does."""

    file: ReadFile
    chunk: Chunk


def verify(reads: dict[ReadFile, list[Read]], progress: ProgressListener) -> None:
    """Check every chunk against its checksum, and deliver nothing."""
    _each_run(_verify_run, reads, progress, workers.read_threads())


def deliver(
    reads: dict[ReadFile, list[Read]],
    progress: ProgressListener,
    *,
    check: bool,
    once: bool = False,
) -> None:
    """Send each chunk to its sink. A sink that is memory may hold even a damaged chunk.

    If they are read only `once`, those that are not in the page cache do not go through it.
    """

    def deliver_run(file: ReadFile, run: list[Read], scratch: Scratch) -> None:
        if once and check and _stream_directly(file, run, scratch):
            return
        with _room(run, scratch) as room:
            direct = _read_directly(file, run, room) if once else None
            for (chunk, sink), data in zip(run, direct or _read(file, run, room), strict=True):
                if check and checksum(data) != chunk.checksum:
                    raise DamagedChunkError(file, chunk)
                if callable(sink):
                    sink(data)
                elif direct and sink is not None:
                    put(data, sink)

    # What needs no check has just been verified, so it is in the cache, and no thread will wait.
    _each_run(deliver_run, reads, progress, workers.read_threads() if check else workers.cores())


@contextmanager
def _room(run: list[Read], scratch: Scratch) -> Iterator[memoryview]:
    """Memory to read a run into. While one thread waits for its device, the others read."""
    buses = list(dict.fromkeys(sink.bus for _, sink in run if type(sink) is Upload))
    with ExitStack() as stack:
        room = stack.enter_context(buses[0].lend()) if buses else scratch.take(LENT_BYTES)
        for bus in buses[1:]:
            stack.callback(bus.wait)
        yield room


def _read(file: ReadFile, run: list[Read], room: memoryview) -> list[memoryview]:
    # Lent bytes keep their place within 16 bytes, so that they stay aligned for their type.
    base = run[0][0].offset // 16 * 16
    targets = [
        sink if isinstance(sink, memoryview) else room[chunk.offset - base :][: chunk.size]
        for chunk, sink in run
    ]
    file.read_into(run[0][0].offset, targets)
    return targets


class _Window:
    """A small buffer that moves along a file, so that no thread needs room for whole chunks.

    It holds the file from `low` to `high`, and moves on with `read`, up to `end`.
    """

    def __init__(
        self, memory: memoryview, low: int, high: int, end: int, read: Callable[[int, int], None]
    ) -> None:
        self._memory, self._low, self._high, self._end, self._read = memory, low, high, end, read

    def checksum(self, chunk: Chunk, sink: memoryview | None = None) -> str:
        """The checksum of the next chunk, which is copied to `sink` on the way."""
        start, stop = chunk.offset, chunk.offset + chunk.size
        if stop <= self._high and sink is None:
            return checksum(self._memory[start - self._low : stop - self._low])
        hasher = xxhash.xxh3_128()
        while start < stop:
            if start >= self._high:
                self._low, self._high = start, min(start + len(self._memory), self._end)
                self._read(start, self._high - start)
            data = self._memory[start - self._low : min(stop, self._high) - self._low]
            hasher.update(data)
            if sink is not None:
                put(data, sink[start - chunk.offset :][: len(data)])
            start += len(data)
        return hasher.hexdigest()


def _stream_directly(file: ReadFile, run: list[Read], scratch: Scratch) -> bool:
    """Check a run and copy it into memory, past the page cache.

    Returns whether it has. It leaves alone a run that begins in the page cache.
    """
    sinks = [sink for _, sink in run if isinstance(sink, memoryview)]
    if not isinstance(file, LocalReadFile) or len(sinks) < len(run):
        return False
    memory, low, end = scratch.take(_DIRECT_WINDOW), run[0][0].offset // PAGE * PAGE, _end(run)
    high = min(low + _DIRECT_WINDOW, end)
    if not file.read_uncached(low, high - low, memory):
        return False

    def read(offset: int, size: int) -> None:
        if not file.read_uncached(offset, size, memory):
            file.read_into(offset, [memory[:size]])

    window = _Window(memory, low, high, end, read)
    for (chunk, _), sink in zip(run, sinks, strict=True):
        if window.checksum(chunk, sink) != chunk.checksum:
            raise DamagedChunkError(file, chunk)
    return True


def _read_directly(file: ReadFile, run: list[Read], room: memoryview) -> list[memoryview] | None:
    """A run's chunks, read whole and past the page cache, for sinks that are lent their bytes."""
    base, end = run[0][0].offset // PAGE * PAGE, _end(run)
    if not isinstance(file, LocalReadFile) or not file.read_uncached(base, end - base, room):
        return None
    return [room[chunk.offset - base :][: chunk.size] for chunk, _ in run]


def _verify_run(file: ReadFile, run: list[Read], scratch: Scratch) -> None:
    low, end = run[0][0].offset, _end(run)
    lent = file.lend(low, end - low) if end - low >= _WINDOW else None
    memory, high = (scratch.take(_WINDOW), low) if lent is None else (lent, end)
    window = _Window(memory, low, high, end, lambda at, size: file.read_into(at, [memory[:size]]))
    for chunk, _ in run:
        if window.checksum(chunk) != chunk.checksum:
            raise DamagedChunkError(file, chunk)


def _end(run: list[Read]) -> int:
    return run[-1][0].offset + run[-1][0].size


def _each_run(
    act: Callable[[ReadFile, list[Read], Scratch], None],
    reads: dict[ReadFile, list[Read]],
    progress: ProgressListener,
    threads: int,
) -> None:
    def work(task: tuple[ReadFile, list[Read]], scratch: Scratch) -> None:
        file, run = task
        try:
            act(file, run, scratch)
        except EOFError:
            raise DamagedChunkError(file, run[-1][0]) from None
        progress.advance(_end(run) - run[0][0].offset)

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
