"""The chunks of a file that is yet to be written, and their checksums."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

from keepstep.manifest.bus import Bus, OnDevice, Piece
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import MAX_CHUNK_BYTES, Box
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import Scratch

_RUN = 8 << 20
SMALL = 64 << 10


@dataclass(slots=True)
class Produced:
    """A chunk whose bytes have to be made: gathered, converted or fetched from a device."""

    size: int
    payload: Callable[[Box, memoryview], None]
    box: Box

    def __len__(self) -> int:
        return self.size

    def fill(self, into: memoryview) -> None:
        """Make the bytes in memory of their size."""
        self.payload(self.box, into)


Part = memoryview | Produced


def put(part: Part, into: memoryview) -> None:
    """Copy a chunk into memory of its size."""
    if isinstance(part, Produced):
        part.fill(into)
    elif len(part) < SMALL:
        into[:] = part  # Quicker than letting other threads run meanwhile.
    else:
        buffers.copy(into, part)


def begin_all(parts: Sequence[Part], offsets: Sequence[int], into: memoryview) -> None:
    """Copy chunks to their offsets. Those on a device are there once its bus is waited for."""
    sizes = list(map(len, parts))
    if Produced not in set(map(type, parts)) and max(sizes, default=0) < SMALL:
        places = map(slice, offsets, map(add, offsets, sizes))
        deque(map(into.__setitem__, places, parts), maxlen=0)  # type: ignore[arg-type]
        return
    first = 0
    for at, part in enumerate(parts):
        bus, end = bus_of(part), offsets[at] + sizes[at]
        if bus is None:
            put(part, into[offsets[at] : end])
        elif at + 1 < len(parts) and offsets[at + 1] == end and bus_of(parts[at + 1]) is bus:
            continue  # Neighbours on one device go together.
        else:
            bus.download(list(map(piece_of, parts[first : at + 1])), into[offsets[first] : end])
        first = at + 1


def bus_of(part: Part) -> Bus | None:
    """The bus of a chunk that is on a device."""
    is_on_device = isinstance(part, Produced) and isinstance(part.payload, OnDevice)
    return part.payload.bus if is_on_device else None  # type: ignore[union-attr]


def piece_of(part: Part) -> Piece:
    """Where a chunk is that has a bus."""
    assert isinstance(part, Produced)
    assert isinstance(part.payload, OnDevice)
    return Piece(part.payload.array, part.box)


@contextmanager
def fetched(run: Sequence[Part]) -> Iterator[Sequence[Part]]:
    """A run of chunks, in which those on a device have been brought to the host together."""
    remote = [at for at, p in enumerate(run) if bus_of(p)] if Produced in map(type, run) else []
    buses = [bus for bus in dict.fromkeys(bus_of(run[at]) for at in remote) if bus is not None]
    if not buses:
        yield run
        return
    offsets = list(accumulate((len(run[at]) for at in remote), initial=0))
    with buses[0].lend() as memory:
        try:
            begin_all([run[at] for at in remote], offsets[:-1], memory)
        finally:
            for bus in buses:
                bus.wait()
        on_host = dict(zip(remote, map(slice, offsets, offsets[1:]), strict=True))
        yield [memory[on_host[at]] if at in on_host else part for at, part in enumerate(run)]


def checksums_of(parts: Sequence[Part], scratch: Scratch) -> list[str]:
    """The checksum of each of some chunks."""
    if Produced not in map(type, parts):
        return list(map(checksum, parts))  # type: ignore[arg-type]
    return [checksum(bytes_of(part, scratch)) for part in parts]


def bytes_of(part: Part, scratch: Scratch) -> memoryview:
    """A chunk's bytes, made in the scratch buffer if they are not in memory already."""
    if isinstance(part, memoryview):
        return part
    data = scratch.take(MAX_CHUNK_BYTES)[: part.size]
    part.fill(data)
    return data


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

    def runs(self) -> Iterator[range]:
        """Runs of chunks that are each worth handing to a thread."""
        first, count = 0, len(self.parts)
        while first < count:
            end = min(bisect_left(self.offsets, self.offsets[first] + _RUN), count)
            yield range(first, end)
            first = end

    def checksums(self) -> list[str]:
        """The checksum of each chunk, without writing anything."""
        sums = [""] * len(self.parts)

        def work(run: range, scratch: Scratch) -> None:
            with fetched(self.parts[run.start : run.stop]) as parts:
                sums[run.start : run.stop] = checksums_of(parts, scratch)

        workers.run(work, list(self.runs()), workers.cores())
        return sums
