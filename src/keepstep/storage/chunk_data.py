"""The chunks of data that are about to be written to a file, and their checksums."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

from keepstep.manifest.codec import checksum
from keepstep.manifest.device_transfer import DeviceBox, DeviceTransfer, OnDevice
from keepstep.manifest.schema import MAX_CHUNK_BYTES, Box
from keepstep.storage import buffers, thread_pool
from keepstep.storage.buffers import Scratch

# A thread takes about this many bytes of chunks as one task.
_RUN = 8 << 20
# A chunk below this size in bytes is copied without releasing the GIL.
SMALL = 64 << 10


@dataclass(slots=True)
class Produced:
    """A chunk whose bytes are computed on demand: gathered, converted or copied from a device."""

    size: int
    payload: Callable[[Box, memoryview], None]
    box: Box

    def __len__(self) -> int:
        return self.size

    def fill(self, into: memoryview) -> None:
        """Write the chunk's bytes into a buffer of the same size."""
        self.payload(self.box, into)


Part = memoryview | Produced


def put(part: Part, into: memoryview) -> None:
    """Copy a chunk into a buffer of the same size."""
    if isinstance(part, Produced):
        part.fill(into)
    elif len(part) < SMALL:
        into[:] = part  # For a small chunk, releasing the GIL costs more than it saves.
    else:
        buffers.copy(into, part)


def begin_all(parts: Sequence[Part], offsets: Sequence[int], into: memoryview) -> None:
    """Start copying each chunk to its offset in `into`.

    Chunks on the host are copied before this returns. For a chunk on a device, the caller must then
    call `wait` on that chunk's `DeviceTransfer`.
    """
    sizes = list(map(len, parts))
    if Produced not in set(map(type, parts)) and max(sizes, default=0) < SMALL:
        places = map(slice, offsets, map(add, offsets, sizes))
        deque(map(into.__setitem__, places, parts), maxlen=0)  # type: ignore[arg-type]
        return
    first = 0
    for at, part in enumerate(parts):
        transfer, end = transfer_of(part), offsets[at] + sizes[at]
        if transfer is None:
            put(part, into[offsets[at] : end])
        elif (
            at + 1 < len(parts)
            and offsets[at + 1] == end
            and transfer_of(parts[at + 1]) is transfer
        ):
            continue  # Adjacent chunks on the same device are copied in one call.
        else:
            transfer.download(
                list(map(device_box_of, parts[first : at + 1])), into[offsets[first] : end]
            )
        first = at + 1


def transfer_of(part: Part) -> DeviceTransfer | None:
    """Return the object that copies a chunk from its device, or `None` if it needs none."""
    is_on_device = isinstance(part, Produced) and isinstance(part.payload, OnDevice)
    return part.payload.transfer if is_on_device else None  # type: ignore[union-attr]


def device_box_of(part: Part) -> DeviceBox:
    """Return the device array that a chunk comes from, and the slice of it that the chunk is."""
    assert isinstance(part, Produced)
    assert isinstance(part.payload, OnDevice)
    return DeviceBox(part.payload.array, part.box)


@contextmanager
def fetched(run: Sequence[Part]) -> Iterator[Sequence[Part]]:
    """Yield the chunks, after copying those that are on a device to the host in one batch."""
    remote = (
        [at for at, p in enumerate(run) if transfer_of(p)] if Produced in map(type, run) else []
    )
    transfers = [
        transfer
        for transfer in dict.fromkeys(transfer_of(run[at]) for at in remote)
        if transfer is not None
    ]
    if not transfers:
        yield run
        return
    offsets = list(accumulate((len(run[at]) for at in remote), initial=0))
    with transfers[0].lend() as memory:
        try:
            begin_all([run[at] for at in remote], offsets[:-1], memory)
        finally:
            for transfer in transfers:
                transfer.wait()
        on_host = dict(zip(remote, map(slice, offsets, offsets[1:]), strict=True))
        yield [memory[on_host[at]] if at in on_host else part for at, part in enumerate(run)]


def checksums_of(parts: Sequence[Part], scratch: Scratch) -> list[str]:
    """Return the checksum of each chunk."""
    if Produced not in map(type, parts):
        return list(map(checksum, parts))  # type: ignore[arg-type]
    return [checksum(bytes_of(part, scratch)) for part in parts]


def bytes_of(part: Part, scratch: Scratch) -> memoryview:
    """Return a chunk's bytes. A chunk that is computed on demand is put into `scratch`."""
    if isinstance(part, memoryview):
        return part
    data = scratch.take(MAX_CHUNK_BYTES)[: part.size]
    part.fill(data)
    return data


@dataclass
class Contents:
    """The chunks of one file, in file order.

    If the chunks have been copied into the staging buffer, `image` is the contiguous memory that
    holds all of them.
    """

    parts: list[Part]
    image: memoryview | None = None
    offsets: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.offsets = list(accumulate(map(len, self.parts), initial=0))

    @property
    def size(self) -> int:
        """The total size of the chunks in bytes."""
        return self.offsets[-1]

    def runs(self) -> Iterator[range]:
        """Split the chunks into consecutive ranges, each large enough to be a task for a thread."""
        first, count = 0, len(self.parts)
        while first < count:
            end = min(bisect_left(self.offsets, self.offsets[first] + _RUN), count)
            yield range(first, end)
            first = end

    def checksums(self) -> list[str]:
        """Compute the checksum of each chunk without writing anything."""
        sums = [""] * len(self.parts)

        def work(run: range, scratch: Scratch) -> None:
            with fetched(self.parts[run.start : run.stop]) as parts:
                sums[run.start : run.stop] = checksums_of(parts, scratch)

        thread_pool.run(work, list(self.runs()), thread_pool.cores())
        return sums
