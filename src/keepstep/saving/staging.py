"""The copy phase of a save: staging the arrays, so that training is free to change them."""

from collections.abc import Sequence
from itertools import accumulate, compress
from typing import NamedTuple

from keepstep.formats import chunking
from keepstep.formats.write_plan import ArrayData, WritePlan
from keepstep.manifest.device_transfer import DeviceTransfer, OnDevice
from keepstep.manifest.payload import Payload
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.saving.capturing import Captured
from keepstep.storage import buffers, thread_pool
from keepstep.storage.buffers import Scratch
from keepstep.storage.chunk_data import SMALL, Contents, Part, begin_all


class Copy:
    """The interface of the copy phase. This base class copies nothing.

    A blocking save uses this class, because its caller cannot change the arrays during the save.

    Attributes:
        stall_after_return: The seconds for which the copy has stalled training after `save`
            returned.
    """

    def __init__(self) -> None:
        self._payloads: list[Payload] = []
        self.stall_after_return = 0.0

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        """Copy the arrays that must be copied before `save` returns.

        When this returns or raises, no helper thread is still reading the live arrays.
        """
        self._payloads = plan.select(captured.payloads)

    def finish(self) -> None:
        """Copy the remaining arrays. This runs on the thread that writes the files."""

    def data(self) -> ArrayData:
        """The bytes to write. They are available after `finish`."""
        return ArrayData(self._payloads)

    def changed(self, rendezvous: Rendezvous) -> list[str]:
        """Return the keys of the arrays that changed during the copy, which spoils the save.

        All ranks call this before the commit.
        """
        return []

    def close(self) -> None:
        """Release the live arrays. The writing thread calls this, even if the save has failed."""


class Staging:
    """The host memory that background saves copy into and reuse, with one buffer for each file.

    Pinned memory is allocated in powers of two, so a single buffer could waste as much as it holds.
    """

    def __init__(self) -> None:
        self._buffers: list[memoryview] = []
        self._allocator: DeviceTransfer | None = None

    def take(self, sizes: Sequence[int], transfer: DeviceTransfer | None) -> list[memoryview]:
        """Return buffers of the given sizes. A reused buffer still has its old contents.

        With a `transfer`, new buffers come from that device's allocator for pinned host memory.
        """
        kept = self._buffers if transfer is self._allocator else []
        reusable = {at: old for at, old in enumerate(kept[: len(sizes)]) if len(old) >= sizes[at]}
        del kept
        if len(reusable) < len(self._buffers):
            self.free()  # The other buffers go before new ones are allocated.
        self._allocator = transfer
        allocate = buffers.allocate if transfer is None else transfer.allocate
        self._buffers = [
            reusable[at] if at in reusable else allocate(buffers.round_up(max(size, 1)))
            for at, size in enumerate(sizes)
        ]
        return [memory[:size] for memory, size in zip(self._buffers, sizes, strict=True)]

    def free(self) -> None:
        """Drop the buffers. A device's allocator would otherwise keep their memory pinned."""
        self._buffers = []
        if self._allocator is not None:
            self._allocator.release_unused()


class ChunkBatch(NamedTuple):
    """Chunks that one thread copies together.

    Attributes:
        arrays: For each chunk, the index of its array.
        parts: The chunks.
        offsets: For each chunk, its offset in `image`.
        image: The staging buffer of the file that the chunks belong to.
    """

    arrays: Sequence[int]
    parts: Sequence[Part]
    offsets: Sequence[int]
    image: memoryview

    def only(self, arrays: set[int]) -> "ChunkBatch":
        """A batch with only the chunks of the given arrays."""
        wanted = [array in arrays for array in self.arrays]
        return self._replace(
            arrays=list(compress(self.arrays, wanted)),
            parts=list(compress(self.parts, wanted)),
            offsets=list(compress(self.offsets, wanted)),
        )


class StagedCopy(Copy):
    """Copies all arrays into staging buffers, each laid out like the file that it is written to."""

    def __init__(self, staging: Staging) -> None:
        super().__init__()
        self._staging = staging
        self._plan: WritePlan | None = None
        self._images: list[memoryview] = []
        self._transfers: list[DeviceTransfer] = []

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        self._copy(self._allocate(plan, plan.select(captured.payloads)), thread_pool.cores())

    def data(self) -> ArrayData:
        assert self._plan is not None
        sizes = self._plan.sizes
        found: dict[int, Payload] = {}
        for members, image in zip(self._plan.files, self._images, strict=True):
            offsets = list(accumulate(map(sizes.__getitem__, members), initial=0))
            views = map(image.__getitem__, map(slice, offsets, offsets[1:]))
            found.update(zip(members, views, strict=True))
        return ArrayData(list(map(found.__getitem__, range(len(sizes)))), self._images)

    def _allocate(self, plan: WritePlan, payloads: list[Payload]) -> list[ChunkBatch]:
        """Reserve staging memory for all arrays, and return the batches that fill it."""
        self._plan, self._transfers = plan, _transfers_of(payloads)
        cut = [chunking.cut(members, plan.arrays, payloads) for members in plan.files]
        files = [Contents(pieces.parts) for pieces in cut]
        transfer = self._transfers[0] if self._transfers else None
        self._images = self._staging.take([file.size for file in files], transfer)
        return [
            ChunkBatch(pieces.arrays[span], file.parts[span], file.offsets[span], image)
            for pieces, file, image in zip(cut, files, self._images, strict=True)
            for span in (slice(run.start, run.stop) for run in file.runs())
        ]

    def _copy(self, batches: list[ChunkBatch], threads: int) -> None:
        # Small chunks are copied while holding the GIL, so more threads would only contend for it.
        has_large = any(max(map(len, batch.parts), default=0) >= SMALL for batch in batches)
        try:
            thread_pool.run(_begin_batch, batches, threads if has_large else 1)
        finally:
            for transfer in self._transfers:
                transfer.wait()


def _begin_batch(batch: ChunkBatch, _: Scratch) -> None:
    begin_all(batch.parts, batch.offsets, batch.image)


def _transfers_of(payloads: list[Payload]) -> list[DeviceTransfer]:
    """Return the distinct `DeviceTransfer` objects of the payloads that are on accelerators."""
    if OnDevice not in set(map(type, payloads)):
        return []
    return list(dict.fromkeys(p.transfer for p in payloads if isinstance(p, OnDevice)))
