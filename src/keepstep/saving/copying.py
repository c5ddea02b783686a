"""The third phase of a save: copying the arrays, so that training is free to change them."""

from collections.abc import Sequence
from itertools import accumulate, compress
from typing import NamedTuple

from keepstep.formats import parts
from keepstep.formats.plan import ArrayData, WritePlan
from keepstep.manifest.bus import Bus, OnDevice
from keepstep.manifest.payload import Payload
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.saving.capturing import Captured
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import Scratch
from keepstep.storage.contents import SMALL, Contents, Part, begin_all


class Copy:
    """Copies nothing. That serves a blocking save, whose caller leaves the arrays as they are.

    Attributes:
        held_later: For how long it has held training up since the call to save returned.
    """

    def __init__(self) -> None:
        self._payloads: list[Payload] = []
        self.held_later = 0.0

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        """Copy what cannot wait. No thread is reading the arrays once this returns or raises."""
        self._payloads = plan.select(captured.payloads)

    def finish(self) -> None:
        """On the thread that writes: copy the rest."""

    def data(self) -> ArrayData:
        """The bytes to write, after `finish`."""
        return ArrayData(self._payloads)

    def changed(self, rendezvous: Rendezvous) -> list[str]:
        """On all ranks, before the commit: the keys of the arrays that changed too soon."""
        return []

    def close(self) -> None:
        """On the thread that writes: let go of the live arrays, however the save has ended."""


class Staging:
    """The memory that one background save after another copies into, with a buffer for each file.

    Pinned memory comes in powers of two, so one buffer for all could waste as much as it holds.
    """

    def __init__(self) -> None:
        self._buffers: list[memoryview] = []
        self._bus: Bus | None = None

    def take(self, sizes: Sequence[int], bus: Bus | None) -> list[memoryview]:
        """Buffers of some sizes, with whatever the last use left in them."""
        kept = self._buffers if bus is self._bus else []
        fitting = {at: old for at, old in enumerate(kept[: len(sizes)]) if len(old) >= sizes[at]}
        del kept
        self._buffers, self._bus = [], bus  # The others go before new ones are made.
        allocate = buffers.allocate if bus is None else bus.allocate
        self._buffers = [
            fitting[at] if at in fitting else allocate(buffers.round_up(max(size, 1)))
            for at, size in enumerate(sizes)
        ]
        return [memory[:size] for memory, size in zip(self._buffers, sizes, strict=True)]


class Run(NamedTuple):
    """Some chunks to copy, each with its array and with its offset in the image of their file."""

    arrays: Sequence[int]
    parts: Sequence[Part]
    offsets: Sequence[int]
    image: memoryview

    def only(self, arrays: set[int]) -> "Run":
        """Just the chunks of some arrays."""
        wanted = [array in arrays for array in self.arrays]
        return self._replace(
            arrays=list(compress(self.arrays, wanted)),
            parts=list(compress(self.parts, wanted)),
            offsets=list(compress(self.offsets, wanted)),
        )


class StagedCopy(Copy):
    """A copy in staging, laid out as the files are, so that it is written as it stands."""

    def __init__(self, staging: Staging) -> None:
        super().__init__()
        self._staging = staging
        self._plan: WritePlan | None = None
        self._images: list[memoryview] = []
        self._buses: list[Bus] = []

    def begin(self, plan: WritePlan, captured: Captured) -> None:
        self._copy(self._lay_out(plan, plan.select(captured.payloads)), workers.cores())

    def data(self) -> ArrayData:
        assert self._plan is not None
        sizes = self._plan.sizes
        found: dict[int, Payload] = {}
        for members, image in zip(self._plan.files, self._images, strict=True):
            offsets = list(accumulate(map(sizes.__getitem__, members), initial=0))
            views = map(image.__getitem__, map(slice, offsets, offsets[1:]))
            found.update(zip(members, views, strict=True))
        return ArrayData(list(map(found.__getitem__, range(len(sizes)))), self._images)

    def _lay_out(self, plan: WritePlan, payloads: list[Payload]) -> list[Run]:
        """Find room for all arrays."""
        self._plan, self._buses = plan, _buses_of(payloads)
        cut = [parts.cut(members, plan.arrays, payloads) for members in plan.files]
        files = [Contents(pieces.parts) for pieces in cut]
        bus = self._buses[0] if self._buses else None
        self._images = self._staging.take([file.size for file in files], bus)
        return [
            Run(pieces.arrays[span], file.parts[span], file.offsets[span], image)
            for pieces, file, image in zip(cut, files, self._images, strict=True)
            for span in (slice(run.start, run.stop) for run in file.runs())
        ]

    def _copy(self, runs: list[Run], threads: int) -> None:
        # Small chunks are copied under the interpreter's lock, for which helpers would only fight.
        has_large = any(max(map(len, run.parts), default=0) >= SMALL for run in runs)
        try:
            workers.run(_begin_run, runs, threads if has_large else 1)
        finally:
            for bus in self._buses:
                bus.wait()


def _begin_run(run: Run, _: Scratch) -> None:
    begin_all(run.parts, run.offsets, run.image)


def _buses_of(payloads: list[Payload]) -> list[Bus]:
    if OnDevice not in set(map(type, payloads)):
        return []
    return list(dict.fromkeys(p.bus for p in payloads if isinstance(p, OnDevice)))
