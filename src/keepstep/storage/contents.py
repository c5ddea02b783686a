"""The chunks of a file that is yet to be written: staging them, and hashing them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import MAX_CHUNK_BYTES
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import Scratch

_RUN = 8 << 20
_SMALL = 64 << 10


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
    elif len(part) < _SMALL:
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


def stage(files: Sequence[Contents], staging: Scratch) -> None:
    """Copy all chunks into the staging buffer, so that their sources are free to change."""
    starts = list(accumulate((buffers.round_up(file.size) for file in files), initial=0))
    memory = staging.take(starts[-1])
    tasks: list[tuple[list[Part], list[memoryview]]] = []
    for file, start in zip(files, starts, strict=False):
        image = file.image = memory[start : start + file.size]
        places = [image[a:b] for a, b in pairwise(file.offsets)]
        tasks += [(file.parts[r.start : r.stop], places[r.start : r.stop]) for r in file.runs()]
        file.parts = list(places)

    def work(task: tuple[list[Part], list[memoryview]], _: Scratch) -> None:
        for part, place in zip(*task, strict=True):
            put(part, place)

    workers.run(work, tasks, workers.cores())
