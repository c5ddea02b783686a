"""The read pipeline, which verifies chunks or copies them to their destinations.

A chunk's destination is called its *sink*. Adjacent chunks of a file are grouped into *runs* of
about 8 MiB, and runs are processed in parallel.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import xxhash

from keepstep.manifest.codec import checksum
from keepstep.manifest.device_transfer import LENT_BYTES, DeviceTransfer
from keepstep.manifest.schema import Chunk
from keepstep.storage import thread_pool
from keepstep.storage.buffers import PAGE, Scratch
from keepstep.storage.chunk_data import put
from keepstep.storage.local_files import LocalReadFile
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import ReadFile

# The destination of a chunk: a buffer to read into, or a function that is passed the chunk's bytes
# and must not keep them.
Sink = memoryview | Callable[[memoryview], None] | None
Read = tuple[Chunk, Sink]

_RUN = 8 << 20
# This is small enough that the bytes are still in the CPU cache when they are hashed.
_WINDOW = 2 << 20
_DIRECT_WINDOW = 4 << 20


@dataclass(slots=True)
class DeviceSink:
    """A sink that copies a chunk to a device.

    Calling the sink only starts the copy, so the caller must then wait for the device transfer.
    """

    transfer: DeviceTransfer
    begin: Callable[[memoryview], None]

    def __call__(self, data: memoryview) -> None:
        self.begin(data)


@dataclass
class DamagedChunkError(Exception):
    """A chunk does not match its checksum, or the file ends before the end of the chunk."""

    file: ReadFile
    chunk: Chunk


def verify(reads: dict[ReadFile, list[Read]], progress: ProgressListener) -> None:
    """Check every chunk against its checksum, without writing to the sinks."""
    _each_run(_verify_run, reads, progress, thread_pool.read_threads())


def deliver(
    reads: dict[ReadFile, list[Read]],
    progress: ProgressListener,
    *,
    check: bool,
    once: bool = False,
) -> None:
    """Read each chunk into its sink, and with `check` verify its checksum.

    A sink that is a buffer may be overwritten even if its chunk turns out to be damaged. With
    `once`, the chunks will not be read again, so those that are not already in the page cache are
    read with direct I/O.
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

    # Without `check`, the chunks have just been verified, so they are in the page cache and no
    # thread waits for the disk.
    _each_run(
        deliver_run, reads, progress, thread_pool.read_threads() if check else thread_pool.cores()
    )


@contextmanager
def _room(run: list[Read], scratch: Scratch) -> Iterator[memoryview]:
    """Yield a buffer to read a run into, and wait for its device transfers at the end.

    While one thread waits for its device, the other threads keep reading.
    """
    transfers = list(dict.fromkeys(sink.transfer for _, sink in run if type(sink) is DeviceSink))
    with ExitStack() as stack:
        room = stack.enter_context(transfers[0].lend()) if transfers else scratch.take(LENT_BYTES)
        for transfer in transfers[1:]:
            stack.callback(transfer.wait)
        yield room


def _read(file: ReadFile, run: list[Read], room: memoryview) -> list[memoryview]:
    """Read a run, and return each chunk's bytes: in its sink if that is a buffer, or in `room`."""
    # Keep each chunk's offset modulo 16, so that its bytes stay aligned for its dtype.
    base = run[0][0].offset // 16 * 16
    targets = [
        sink if isinstance(sink, memoryview) else room[chunk.offset - base :][: chunk.size]
        for chunk, sink in run
    ]
    file.read_into(run[0][0].offset, targets)
    return targets


class _Window:
    """A small sliding buffer over a file, so that a thread never has to hold a whole chunk.

    The buffer initially holds the file's bytes from `low` to `high`. It calls `read` to advance,
    and never reads past `end`.
    """

    def __init__(
        self, memory: memoryview, low: int, high: int, end: int, read: Callable[[int, int], None]
    ) -> None:
        self._memory, self._low, self._high, self._end, self._read = memory, low, high, end, read

    def checksum(self, chunk: Chunk, sink: memoryview | None = None) -> str:
        """Return the checksum of the next chunk, and copy the chunk to `sink` if one is given."""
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
    """Verify a run and copy it into its buffers, using direct I/O.

    Returns `False`, and does nothing, if that does not apply: the file is not local, a sink is not
    a buffer, or the start of the run is already in the page cache.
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
    """Read a whole run into `room` with direct I/O, and return a view of each chunk.

    Returns `None` if direct I/O does not apply.
    """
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
    """Split the reads into runs, and call `act` on each run in parallel."""

    def work(task: tuple[ReadFile, list[Read]], scratch: Scratch) -> None:
        file, run = task
        try:
            act(file, run, scratch)
        except EOFError:
            raise DamagedChunkError(file, run[-1][0]) from None
        progress.advance(_end(run) - run[0][0].offset)

    tasks = [(file, run) for file, some in reads.items() for run in _runs(some)]
    thread_pool.run(work, tasks, threads)


def _runs(reads: list[Read]) -> Iterator[list[Read]]:
    """Sort the reads by offset, and yield them in groups of adjacent chunks."""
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
