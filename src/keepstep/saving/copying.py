"""The third phase of a save: copying the arrays, so that training is free to change them."""

from itertools import accumulate, pairwise

from keepstep.formats import parts
from keepstep.formats.plan import ArrayData, WritePlan
from keepstep.manifest.payload import Payload
from keepstep.storage import buffers, workers
from keepstep.storage.buffers import Scratch
from keepstep.storage.contents import SMALL, Contents, Part, put

# Some chunks, their offsets and the end of the last, and the image of their file.
_Task = tuple[list[Part], list[int], memoryview]


class Copy:
    """Copies nothing. That serves a blocking save, whose caller leaves the arrays as they are."""

    def __init__(self) -> None:
        self._payloads: list[Payload] = []

    def start(self, plan: WritePlan, payloads: list[Payload]) -> None:
        """Begin to copy the arrays of a plan."""
        self._payloads = payloads

    def wait(self) -> None:
        """Wait until the copy is complete, and raise its error."""

    def cancel(self) -> None:
        """Give the copy up. No thread is reading the arrays once this returns."""

    def data(self) -> ArrayData:
        """The bytes to write, after `wait`."""
        return ArrayData(self._payloads)


class StagedCopy(Copy):
    """A copy in a staging buffer, laid out as the files are, so that it is written as it stands."""

    def __init__(self, staging: Scratch) -> None:
        super().__init__()
        self._staging = staging
        self._plan: WritePlan | None = None
        self._images: list[memoryview] = []
        self._workers = workers.Workers[_Task](_copy_run, [])

    def start(self, plan: WritePlan, payloads: list[Payload]) -> None:
        files = [
            Contents(parts.cut(members, plan.arrays, payloads).parts) for members in plan.files
        ]
        starts = list(accumulate((buffers.round_up(file.size) for file in files), initial=0))
        memory = self._staging.take(starts[-1])
        self._plan = plan
        self._images = [
            memory[at : at + file.size] for file, at in zip(files, starts, strict=False)
        ]
        tasks = [
            (file.parts[run.start : run.stop], file.offsets[run.start : run.stop + 1], image)
            for file, image in zip(files, self._images, strict=True)
            for run in file.runs()
        ]
        self._workers = workers.Workers(_copy_run, tasks)
        # Small chunks are copied under the interpreter's lock, for which helpers would only fight.
        has_large = any(max(map(len, file.parts), default=0) >= SMALL for file in files)
        self._workers.start(workers.cores() if has_large else 1)

    def wait(self) -> None:
        self._workers.wait()
        self._workers = workers.Workers(_copy_run, [])  # Its tasks keep the live arrays alive.

    def cancel(self) -> None:
        self._workers.cancel()

    def data(self) -> ArrayData:
        assert self._plan is not None
        sizes = self._plan.sizes
        payloads: list[Payload] = [memoryview(b"")] * len(sizes)
        for members, image in zip(self._plan.files, self._images, strict=True):
            spans = pairwise(accumulate(map(sizes.__getitem__, members), initial=0))
            for index, (start, end) in zip(members, spans, strict=True):
                payloads[index] = image[start:end]
        return ArrayData(payloads, self._images)


def _copy_run(task: _Task, _: Scratch) -> None:
    """Copy some chunks to their offsets in a file's image."""
    chunks, offsets, image = task
    for chunk, (start, end) in zip(chunks, pairwise(offsets), strict=True):
        put(chunk, image[start:end])
