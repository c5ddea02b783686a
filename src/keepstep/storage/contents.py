"""The chunks of a file that is yet to be written, and their checksums."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import MAX_CHUNK_BYTES
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import Scratch

_RUN = 8 << 20
SMALL = 64 << 10


@dataclass(slots=True)
class Produced:
    """A chunk whose bytes have to be made: gathered, converted or fetched from a device."""

    size: int
    fill: Callable[[memoryview], None]

    def __len__(self) -> int:
        return self.size


Part = memoryview | Produced


def put(part: Part, into: memoryview) -> None:
    """Copy a chunk into memory of its size."""
    if isinstance(part, Produced):
        part.fill(into)
    elif len(part) < SMALL:
        into[:] = part  # Quicker than letting other threads run meanwhile.
    else:
        buffers.copy(into, part)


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
            sums[run.start : run.stop] = [checksum(bytes_of(self.parts[i], scratch)) for i in run]

        workers.run(work, list(self.runs()), workers.cores())
        return sums
