"""The saves of one `Checkpoint`: a queue for each destination, and what it last saved."""

import os
from dataclasses import replace

from keepstep.checkpoint.start import Start
from keepstep.formats.opened import OpenCheckpoint
from keepstep.saving.divergence import DivergenceWatch
from keepstep.saving.inspecting import GradientCheck, Inspector
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest


class Saves:
    """Each manager's folder has its own queue, so a slow or failing one holds up no other.

    Attributes:
        direct: The queue for `write` and `save` to any other folder.
        last: The report of the save that finished last.
        restored_order: The highest order of the checkpoints that have been restored.
        restored_ids: The save ids of those.
        divergence: Knows which arrays held NaN when they were last saved or restored.
        start: What the script started with, once a manager has recorded that.
        inspectors: Look at the live objects in each save.
    """

    def __init__(self) -> None:
        self.direct = SaveQueue()
        self.last: SaveReport | None = None
        self.restored_order = 0
        self.restored_ids: set[str] = set()
        self.divergence = DivergenceWatch(warns=True)
        self.start = Start()
        self.inspectors: list[Inspector] = [self.start, GradientCheck()]
        self._by_folder: dict[str, SaveQueue] = {}

    def of_run(self, folder: str) -> SaveQueue:
        """The queue for a manager's folder."""
        if folder not in self._by_folder:
            self._by_folder[folder] = SaveQueue()
        return self._by_folder[folder]

    def save(self, root: object, request: SaveRequest, *, blocking: bool) -> None:
        """Run a save in the queue of its folder."""
        queue = self._by_folder.get(os.path.dirname(request.path), self.direct)
        listeners = (self._record, *request.listeners)
        request = replace(
            request,
            restored_order=self.restored_order,
            divergence=self.divergence,
            inspectors=(*self.inspectors, *request.inspectors),
            listeners=listeners,
        )
        is_async = request.options is not None and request.options.enable_async
        queue.save(root, request, blocking=blocking and not is_async)

    def note_restore(self, stored: OpenCheckpoint) -> None:
        """Note the checkpoint that later saves descend from."""
        self.restored_order = max(self.restored_order, stored.head.order)
        self.restored_ids.add(stored.head.save_id)
        self.divergence.note(stored.head, stored.graph.arrays)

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
