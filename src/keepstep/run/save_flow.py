"""What happens in one call to a manager's `save`: deciding, saving, and exiting after a signal."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from keepstep import job
from keepstep.checkpoint import global_rngs
from keepstep.checkpoint.checkpoint import Checkpoint, save_counted, saves_of
from keepstep.checkpoint.saves import wait_for_all
from keepstep.checks import create_checks
from keepstep.checks.unchanged_weights import UnchangedWeightsCheck
from keepstep.checks.untracked_gradients import UntrackedGradientsCheck
from keepstep.graph import registry
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions
from keepstep.policies import EverySteps, When
from keepstep.run.arguments import metric_values
from keepstep.run.destination import RunDestination
from keepstep.run.state import RunState
from keepstep.run.timing import Timing
from keepstep.runtime import background
from keepstep.runtime.signals import Preemption
from keepstep.runtime.warnings import warn, warnings_raised_last
from keepstep.saving.overlapping import Overlap
from keepstep.saving.queue import SaveQueue
from keepstep.saving.report import SaveReport
from keepstep.saving.request import SaveRequest
from keepstep.tf_spellings import StepInterval


class SaveFlow:
    """Runs the saves of one manager, whose arguments have already been validated.

    Args:
        checkpoint: The objects to save.
        run: The run that they are saved to.
        when: The policies that decide whether a call saves.
        preemption: Receives the manager's `signals`.
        blocking: As for the manager, and likewise `overlap`, `incremental` and `on_save`.

    Attributes:
        timing: Decides whether a call saves.
        interval: The policy for TensorFlow's `checkpoint_interval`, if that was given.
        untracked_state: The manager's check for attributes that change and are not saved.
        last_report: The report of the last finished save.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        run: RunState,
        when: Sequence[When],
        preemption: Preemption,
        *,
        blocking: bool,
        overlap: bool,
        incremental: bool,
        on_save: Callable[[SaveReport], object] | None,
    ) -> None:
        self._checkpoint, self._run, self._on_save = checkpoint, run, on_save
        self._options = run.tiers.local.options
        self.preemption = preemption
        self.timing = Timing(when, preemption, self._options, run.warnings)
        self.interval = next((policy for policy in when if isinstance(policy, StepInterval)), None)
        self.blocking, self.overlap = blocking and not overlap, Overlap(is_on=bool(overlap))
        self._links = run.tiers.local.links if incremental else None
        self._monitor, self._weights = run.monitor, UnchangedWeightsCheck()
        if when and not preemption.catches and all(isinstance(p, EverySteps) for p in when):
            self._monitor.save_interval = math.gcd(*(getattr(p, "n", 1) for p in when))
        self.untracked_state = run.monitor.observer.attributes
        for check in saves_of(checkpoint).checks:
            if isinstance(check, UntrackedGradientsCheck):
                run.monitor.observer.gradients = check
        self._checks = [
            *create_checks(per_manager=True),
            self.untracked_state,
            run.monitor.observer.variables,
            self._weights,
        ]
        self.last_report: SaveReport | None = None
        self._calls, self._has_exited = 0, False
        self.timing.watch_ranks()

    @property
    def queue(self) -> SaveQueue:
        """The queue for saves to the run folder."""
        return saves_of(self._checkpoint).of_run(self._run.tiers.local.path)

    @property
    def is_single_rank(self) -> bool:
        """Whether this process saves alone."""
        return job.world_of(self._options).size == 1

    @property
    def is_preempted(self) -> bool:
        """Whether a signal has arrived that all ranks know about."""
        has_own_signal = self.preemption.received is not None
        return self.timing.signal is not None or (has_own_signal and self.is_single_rank)

    def should_save(self, step: int | None) -> bool:
        """Handle one call to the manager's `should_save`."""
        registry.end_step()
        due, monitor = self.is_due(step), self._monitor
        if monitor.counts_calls:
            monitor.asks_first = True
            if step is not None and not due:  # The script may not call `save` in this step.
                monitor.step(step, saves=False)
        return due

    def is_due(self, step: int | None, force: bool = False) -> bool:
        """Whether a call would save now. Without a step, the policies count calls instead."""
        force = force or (self._monitor.counts_calls and self._monitor.wants_save(step))
        if step is None:
            step, previous = self._calls + 1, self._calls
        else:  # If the step has gone back, the later multiples of `EverySteps` are due again.
            previous = self._run.previous_step = min(self._run.previous_step, step)
        return self.timing.is_due(step, previous, busy=self.queue.busy, force=force)

    def save_if_due(
        self,
        step: int | None,
        force: bool,
        metrics: Mapping[str, object] | None,
        metadata: Mapping[Any, object] | None,
        options: CheckpointOptions | None,
        prepare: Callable[[], bool] | None = None,
    ) -> str | None:
        """Handle one call to the manager's `save`. Returns the path if the call has saved.

        `prepare` is called just before a save. If it returns false, which it must do on all ranks
        or none, the save stays due until a later call.
        """
        registry.end_step()
        try:
            due = self.is_due(step, force)
            self._calls += 1
            if not due:
                # Several ranks must all raise at the same step, so they wait for the next save.
                if not self.queue.busy and self.is_single_rank:
                    self._raise_background_error()
                if self._monitor.counts_calls:
                    self._monitor.step(step, saves=False)
                return None
        except Exception as error:
            self._fail_if_preempted(error)
            raise
        # The scope is activated only here, so that a call which does not save stays cheap.
        with self._run.warnings.active(), warnings_raised_last():
            if self._monitor.counts_calls:
                self._monitor.step(step, saves=True)
            if prepare is not None and not prepare():
                return None
            return self._save_and_exit_if_preempted(
                lambda: self._save(step, metrics, metadata, options)
            )

    def wait(self) -> None:
        """Wait for this manager's background saves and the `Checkpoint`'s own, and raise errors."""
        wait_for_all([self.queue, saves_of(self._checkpoint).direct])

    def release(self) -> None:
        """After `wait`: free staging, finish the mirror, and restore the signal handlers."""
        self.queue.free()
        saves_of(self._checkpoint).direct.free()
        with closing(self.preemption), closing(self._run.timeline):
            self._monitor.flush()
            if not self._has_exited:
                self._run.tiers.finish()

    def _save_and_exit_if_preempted(self, save: Callable[[], SaveRequest]) -> str:
        """Call `save` and return the path. After a signal, wait for the save and exit instead."""
        timing, queue = self.timing, self.queue
        try:
            request = save()
            if timing.signal is not None:
                queue.wait()
                if request.overlap is not None and not request.overlap.is_on:
                    # The overlapped save was dropped, and there will be no next save.
                    request = save()
                    queue.wait()
        except Exception as error:
            self._fail_if_preempted(error)
            raise
        if timing.signal is not None:
            self._exit(timing.signal)
        if background.has_ended():  # No exit handler is left to wait for the mirror.
            self._run.tiers.finish()
        return request.path

    def _save(
        self,
        step: int | None,
        metrics: Mapping[str, object] | None,
        metadata: Mapping[Any, object] | None,
        options: CheckpointOptions | None,
    ) -> SaveRequest:
        self._monitor.begin_save(step)
        called_at, began, run = time.perf_counter(), time.monotonic(), self._run
        self._raise_background_error()
        self._has_exited, numbers = False, metric_values(metrics or {})
        watches_weights = self._weights.is_watching and (step is not None or bool(self.timing.when))
        destination = RunDestination(run, step, needs_checksum=bool(numbers) or watches_weights)
        destination.on_durable.append(self._monitor.on_durable())
        run.timeline.begin_save(destination.step, numbers)
        if watches_weights:
            destination.on_durable.append(partial(self._record_weights, self._monitor.steps))
        request = SaveRequest(
            destination,
            options,
            metadata,
            step=destination.step,
            metrics=numbers,
            linked_runs=run.linked_runs(saves_of(self._checkpoint)),
            links=self._links,
            overlap=self.overlap if self.overlap.is_on else None,
            divergence=run.attempt.divergence,
            harmless=run.harmless,
            checks=self._checks,
            annotators=[partial(global_rngs.store, saves_of(self._checkpoint), self._options)],
            listeners=(self._on_report,),
            called_at=called_at,
        )
        save_counted(self._checkpoint, request, blocking=self.blocking)
        self._monitor.end_save(is_durable=self.blocking)
        if destination.may_move:  # The returned path has to be the final one.
            self.queue.wait(collect=False)
        run.previous_step = destination.step
        self.timing.record_save(began)
        if self.interval is not None:
            self.interval.start_again()
        return request

    def _record_weights(self, steps_seen: int, head: Head, _: bool) -> None:
        self._weights.record_save(head.weights_checksum, head.step or 0, steps_seen)

    def _raise_background_error(self) -> None:
        """Raise the last background save's error, unless that would prevent a final save."""
        try:
            self.queue.wait()
        except Exception as error:
            if not self.is_preempted:
                raise
            self._run.warnings.warn(
                "background-save-failed",
                f"The last background save failed ({error}). Saving once more before exiting.",
            )

    def _on_report(self, report: SaveReport) -> None:
        self.last_report = report
        self.untracked_state.record_stall(report.held_seconds)
        self.timing.record_cost(report.held_seconds + report.waited_seconds)
        try:
            if self._on_save is not None:
                self._on_save(report)
        except Exception as error:  # A failed callback must not end the run.
            warn(
                "on-save-failed",
                f"on_save raised {error!r} for {report.path}. The checkpoint itself is saved.",
            )

    def _fail_if_preempted(self, error: Exception) -> None:
        """If a signal has arrived, report `error` and exit, since the final save has failed."""
        if self.timing.signal is not None or self.preemption.received is not None:
            self.preemption.fail(error)

    def _exit(self, signal: int) -> None:
        """After the final save that a signal has requested, finish the mirror and exit."""
        self._has_exited = True
        try:
            self._run.tiers.finish(urgent=True)
        except Exception as error:
            self.preemption.fail(error, "the save after a signal did not reach the mirror.")
        self.preemption.record_last_save()
        self._run.timeline.close(signal)
        self.preemption.exit(signal)
