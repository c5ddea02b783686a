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


def _stream_directly(file: ReadFile, run: list[Read], scratch: Scratch) -> bool:
    """Read into memory through a small window, so that no thread needs room for whole chunks.

    Returns whether it has. It leaves alone a run that begins in the page cache.
    """
    sinks = [sink for _, sink in run if isinstance(sink, memoryview)]
    if not isinstance(file, LocalReadFile) or len(sinks) < len(run):
        return False
    window, end = scratch.take(_DIRECT_WINDOW), run[-1][0].offset + run[-1][0].size
    first = run[0][0].offset // PAGE * PAGE
    low = high = first  # The window holds the file from `low` to `high`.
    for (chunk, _), sink in zip(run, sinks, strict=True):
        hasher, done = xxhash.xxh3_128(), 0
        while done < chunk.size:
            if chunk.offset + done >= high:
                low, high = high, min(high + _DIRECT_WINDOW, end)
                if not file.read_uncached(low, high - low, window):
                    if low == first:
                        return False
                    file.read_into(low, [window[: high - low]])
            data = window[chunk.offset + done - low : high - low][: chunk.size - done]
            hasher.update(data)
            put(data, sink[done : done + len(data)])
            done += len(data)
        if hasher.hexdigest() != chunk.checksum:
            raise DamagedChunkError(file, chunk)
    return True


def _read_directly(file: ReadFile, run: list[Read], room: memoryview) -> list[memoryview] | None:
    base, end = run[0][0].offset // PAGE * PAGE, run[-1][0].offset + run[-1][0].size
    if not isinstance(file, LocalReadFile) or not file.read_uncached(base, end - base, room):
        return None
    return [room[chunk.offset - base :][: chunk.size] for chunk, _ in run]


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
