"""The saves of one `Checkpoint`: a queue for each destination, and where its objects come from."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from keepstep.catalog.lineage import series_of
from keepstep.checkpoint.start import Start
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import ArrayInfo, Head, Lineage
from keepstep.saving.divergence import DivergenceWatch
from keepstep.saving.inspecting import GradientCheck, Inspector
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest


class Restored(NamedTuple):
    """The checkpoint that some objects were last restored from.

    Attributes:
        time: When the restore began, in seconds since the epoch.
        is_whole: Whether the restore was meant to leave no live value as it was.
        is_on_all_ranks: Whether every process of the job took part.
        was_repaired: Whether it is damaged, and live arrays stood in for that.
    """

    path: str
    head: Head
    arrays: Sequence[ArrayInfo]
    time: float
    is_whole: bool
    is_on_all_ranks: bool
    was_repaired: bool


class ManagedRun(Protocol):
    """What a `Checkpoint` knows of a run that a manager saves it to."""

    harmless: Patterns

    @property
    def lineage(self) -> Lineage:
        """The lineage of its next save."""

    def note_restore(self, restored: Restored, *, is_of_another_run: bool) -> None:
        """Follow a restore of the objects, whoever has asked for it."""


class Saves:
    """Each manager's folder has its own queue, so a slow or failing one holds up no other.

    Attributes:
        direct: The queue for `write` and `save` to any other folder.
        last: The report of the save that finished last.
        restored: What the objects were last restored from.
        runs: The runs of its managers, by their folder and their `checkpoint_name`.
        start: What the script started with, once a manager has recorded that.
        inspectors: Look at the live objects in each save.
    """

    def __init__(self) -> None:
        self.direct = SaveQueue()
        self.last: SaveReport | None = None
        self.restored: Restored | None = None
        self.runs: dict[tuple[str, str], ManagedRun] = {}
        self.start = Start()
        self.inspectors: list[Inspector] = [self.start, GradientCheck()]
        self._restored_order = 0
        self._divergence = DivergenceWatch(warns=True)  # Of `write` and `save`. A run has its own.
        self._by_folder: dict[str, SaveQueue] = {}

    @property
    def harmless(self) -> Patterns:
        """The paths that any of its managers was told are harmless."""
        return Patterns([text for run in self.runs.values() for text in run.harmless.texts])

    def of_run(self, folder: str) -> SaveQueue:
        """The queue for a manager's folder."""
        if folder not in self._by_folder:
            self._by_folder[folder] = SaveQueue()
        return self._by_folder[folder]

    def unmanaged(self, request: SaveRequest) -> SaveRequest:
        """Complete a request of `write` or `save`. One into a run's folder belongs to that run."""
        folder, name = os.path.split(request.path)
        beside = {series: run.lineage for (at, series), run in self.runs.items() if at == folder}
        return replace(
            request,
            lineage=beside.get(series_of(name)),
            linked_runs=[lineage.run for lineage in beside.values()],
            divergence=self._divergence,
            harmless=self.harmless,
        )

    def save(self, root: object, request: SaveRequest, *, blocking: bool) -> None:
        """Run a save in the queue of its folder."""
        queue = self._by_folder.get(os.path.dirname(request.path), self.direct)
        listeners = (self._record, *request.listeners)
        request = replace(
            request,
            restored_order=self._restored_order,
            inspectors=(*self.inspectors, *request.inspectors),
            listeners=listeners,
        )
        is_async = request.options is not None and request.options.enable_async
        queue.save(root, request, blocking=blocking and not is_async)

    def note_restore(self, restored: Restored) -> None:
        """Note the checkpoint that later saves descend from."""
        head, runs = restored.head, list(self.runs.values())
        self.restored, self._restored_order = restored, max(self._restored_order, head.order)
        self._divergence.note(head, restored.arrays)
        is_other = head.lineage is not None and all(head.lineage.run != r.lineage.run for r in runs)
        for run in runs:
            run.note_restore(restored, is_of_another_run=is_other)

    def wait(self, *, collect: bool = True) -> None:
        """Wait for all queues, also if one has failed. If `collect`, raise their errors."""
        wait_for_all([self.direct, *self._by_folder.values()], collect=collect)

    def _record(self, report: SaveReport) -> None:
        self.last = report


def wait_for_all(queues: list[SaveQueue], *, collect: bool = True) -> None:
    """Wait for some queues. If `collect`, then raise the first error; a later call has the next."""
    for queue in queues:
        queue.wait(collect=False)
    if collect:
        for queue in queues:
            queue.wait()
