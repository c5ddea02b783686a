"""What a manager does at each call to `save`: decide, save, and leave after a signal."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from keepstep import job
from keepstep.audit.audit import Audit
from keepstep.checkpoint.checkpoint import Checkpoint, save_counted, saves_of
from keepstep.errors import warn
from keepstep.formats.plan import VerifiedLinks
from keepstep.options import CheckpointOptions
from keepstep.policies import When
from keepstep.run.arguments import metric_values
from keepstep.run.folder import RunFolder
from keepstep.run.places import Places
from keepstep.run.preemption import Preemption
from keepstep.run.timing import Timing
from keepstep.saving.overlapping import Overlap
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest
from keepstep.storage import background
from keepstep.tf_spellings import StepInterval


class SaveCalls:
    """All that a manager remembers from one call to `save` to the next.

    Attributes:
        last_report: Of the last save that has finished.
        last_metrics: Those of the step that was last saved or restored, under that step.
        has_left: Whether the last save was the one before an exit, which has seen to the mirror.
    """

    def __init__(
        self,
        run: RunFolder,
        places: Places,
        when: When | None,
        preemption: Preemption,
        audit: Audit,
        *,
        blocking: bool,
        overlap: bool,
        incremental: bool,
        on_save: Callable[[SaveReport], object] | None,
        options: CheckpointOptions | None,
    ) -> None:
        self._run, self._places, self._options = run, places, options
        self.preemption, self.audit = preemption, audit
        self.timing = Timing(when, preemption, options)
        self.blocking, self.overlap = blocking and not overlap, Overlap(is_on=bool(overlap))
        self._links = VerifiedLinks() if incremental else None
        self._on_save = on_save
        self._count, self.has_left = 0, False
        self.last_report: SaveReport | None = None
        self.last_metrics: dict[int, dict[str, float]] = {}

    @property
    def is_alone(self) -> bool:
        """Whether there are no other ranks."""
        return job.world_of(self._options).size == 1

    def queue_of(self, checkpoint: Checkpoint) -> SaveQueue:
        """The queue of a checkpoint's saves to this run."""
        return saves_of(checkpoint).of_run(self._run.path)

    def is_preempted(self) -> bool:
        """Whether all ranks know of a signal."""
        has_own = self.preemption.received is not None
        return self.timing.signal is not None or (has_own and self.is_alone)

    def is_due(self, checkpoint: Checkpoint, step: int | None, force: bool = False) -> bool:
        """Whether a call would save now. Without a step, the calls are counted."""
        count = self._count + 1 if step is None else step
        return self.timing.is_due(count, busy=self.queue_of(checkpoint).busy, force=force)

    def save_if_due(
        self,
        checkpoint: Checkpoint,
        step: int | None,
        force: bool,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        options: CheckpointOptions | None,
    ) -> str | None:
        """See `CheckpointManager.save`."""
        queue = self.queue_of(checkpoint)
        try:
            due = self.is_due(checkpoint, step, force)
            self._count += 1
            if not due:
                if not queue.busy and self.is_alone:  # Ranks must all raise at one step.
                    self._collect(queue)
                return None
            request = self._save_now(checkpoint, step, metrics, metadata, options)
            if self.timing.signal is not None:
                queue.wait()
                if request.overlap is not None and not request.overlap.is_on:
                    # The overlapped save was dropped, and there will be no next save.
                    request = self._save_now(checkpoint, step, metrics, metadata, options)
                    queue.wait()
        except Exception as error:
            if self.timing.signal is not None or self.preemption.received is not None:
                self.preemption.fail(error)
            raise
        if self.timing.signal is not None:
            self._leave()
        if background.has_ended():
            self._places.finish()
        return request.path

    def _leave(self) -> None:
        """After the save that a signal has asked for."""
        self.has_left = True
        try:
            self._places.finish(urgent=True)
        except Exception as error:
            self.preemption.fail(error, "the save after a signal did not reach the mirror.")
        self.preemption.received = self.timing.signal
        self.preemption.exit()

    def _save_now(
        self,
        checkpoint: Checkpoint,
        step: int | None,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        options: CheckpointOptions | None,
    ) -> SaveRequest:
        called_at, began = time.perf_counter(), time.monotonic()
        self._collect(self.queue_of(checkpoint))
        self.has_left = False
        self._places.prepare_save()
        destination = self._run.destination(step, saves_of(checkpoint).restored_ids)
        # A run often ends by saving its last step once more, which must not unseat the best.
        numbers = self.last_metrics.get(destination.step, {}) | metric_values(metrics or {})
        request = SaveRequest(
            destination,
            options,
            metadata,
            step=destination.step,
            metrics=numbers,
            links=self._links,
            overlap=self.overlap if self.overlap.is_on else None,
            inspectors=(self.audit, self.audit.streams),
            listeners=(self._on_report,),
            called_at=called_at,
        )
        save_counted(checkpoint, request, blocking=self.blocking)
        self.last_metrics = {destination.step: numbers}
        self.timing.note_save(began)
        if isinstance(self.timing.when, StepInterval):
            self.timing.when.start_again()
        return request

    def _collect(self, queue: SaveQueue) -> None:
        """Raise the last background save's error, unless that would cost a final save."""
        try:
            queue.wait()
        except Exception as error:
            if not self.is_preempted():
                raise
            warn(f"The last background save failed ({error}). Saving once more before exiting.")

    def _on_report(self, report: SaveReport) -> None:
        self.last_report = report
        self.audit.note_stall(report.held_seconds)
        self.timing.note_cost(report.held_seconds + report.waited_seconds)
        try:
            if self._on_save is not None:
                self._on_save(report)
        except Exception as error:  # A run is worth more than a report of it.
            warn(f"on_save raised {error!r} for {report.path}. The checkpoint itself is saved.")
