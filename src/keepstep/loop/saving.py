"""`Saving`: the saves that a `Run` makes between iterations, through its manager."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from functools import partial

from keepstep import job
from keepstep.loop import gradients
from keepstep.loop.gradients import Accumulated
from keepstep.loop.metrics import Metrics
from keepstep.loop.position import Position
from keepstep.loop.replaying import Replay
from keepstep.run.checkpointing import Checkpointing
from keepstep.run.manager import CheckpointManager, parts_of
from keepstep.runtime import background, log, process
from keepstep.runtime.signals import REQUESTED


class Saving:
    """Saves a run at points where no step is half finished.

    Attributes:
        is_requested: Whether the script has asked for a save at the next such point.
        has_raised: Whether the last save has raised, as it does after a signal. Unlike any other
            exception in a loop, that leaves no step half finished.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        position: Position,
        replay: Replay,
        keywords: Checkpointing,
    ) -> None:
        self._manager, self._position, self._keywords = manager, position, keywords
        self._replay = replay
        self._run, self._flow = parts_of(manager)
        self.metrics, self.is_requested = Metrics(self._run), False
        self.has_raised = False
        self._options = self._run.tiers.options

    def save_if_due(
        self,
        *,
        ends_epoch: bool = False,
        has_more: Callable[[], bool] | None = None,
        needs_update: bool = False,
    ) -> None:
        """Save if a policy, a signal or a new best metric calls for it.

        Args:
            has_more: If it returns false, the loop is about to end, and the save waits for that.
            needs_update: Whether the save waits until no gradients are accumulated.
        """

        def must_wait(accumulated: Accumulated) -> bool:
            if accumulated.are_hidden or (needs_update and accumulated.exist):
                return True
            return has_more is not None and not has_more()

        self.metrics.go_to(self._position.counters.step)
        is_best = self.metrics.has_new_best(ends_epoch=ends_epoch)
        self._save(is_best or self.is_requested, must_wait)

    def save(self) -> None:
        """Save now."""
        self.metrics.go_to(self._position.counters.step)
        self._save(True, lambda _: False)

    def listen(self) -> None:
        """Catch signals from now on, since a loop will act on them."""
        self._keywords.listen(self._manager)

    @contextlib.contextmanager
    def finalizing(self, *, is_error: bool) -> Iterator[None]:
        """Run a block in a generator's finalizer, and then give the signals back.

        Python ignores an exception there. So a failure sets the exit status instead, and a signal
        is raised again, unless that would hide the error that has ended the loop, or the failure.
        """
        preemption = self._flow.preemption
        received, has_failed = None if is_error else preemption.received, False
        try:
            yield
        except (SystemExit, KeyboardInterrupt) as leaving:
            has_failed = leaving.args == (process.FAILED,)
        except Exception as error:
            process.print_failure("the save at the end of the loop failed.", error)
            received, has_failed = received or preemption.received, True
        if has_failed:
            background.do_at_the_end(process.fail_at_the_end)
        preemption.close(has_failed=has_failed)
        if received and received != REQUESTED and signal.getsignal(received) == signal.SIG_DFL:
            if has_failed:  # The signal's own status would say that the run is saved.
                process.fail_now("exiting after a signal, and this step is not saved.")
            signal.raise_signal(received)

    def note_unsaved_steps(self) -> None:
        """Tell the user at exit if the steps up to now are in no checkpoint by then."""
        directory, step = self._manager.directory, self._position.counters.step
        attempt = self._run.attempt

        def report() -> None:
            saved = (attempt.last and attempt.last.step) or 0
            if saved < step:
                log.notice(
                    f"The loop was left in the middle of step {step + 1}, so {directory} has the "
                    f"run only up to step {saved}. To keep the rest, call run.save() after the "
                    "loop."
                )

        background.do_at_the_end(report)

    def _save(self, force: bool, must_wait: Callable[[Accumulated], bool]) -> None:
        step, prepare = self._position.counters.step, partial(self._prepare, must_wait)
        self.has_raised = True
        try:
            path = self._flow.save_if_due(
                step, force, self.metrics.current, None, self._options, prepare
            )
        finally:
            gradients.untrack(self._manager.checkpoint)
        self.has_raised = False
        if path is not None:
            self.metrics.record_save()

    def _prepare(self, must_wait: Callable[[Accumulated], bool]) -> bool:
        """Add any accumulated gradients to the save. Return false if it has to wait."""
        checkpoint, options = self._manager.checkpoint, self._options
        accumulated = gradients.inspect(checkpoint)
        waits = must_wait(accumulated)
        self.is_requested = job.on_any_rank(options, "putting off a save", waits)
        if self.is_requested:
            return False
        exist = job.on_any_rank(options, "looking for gradients", accumulated.exist)
        self._position.facts.has_gradients = exist
        if exist:
            gradients.track(checkpoint)
        self._replay.before_save()
        return True
