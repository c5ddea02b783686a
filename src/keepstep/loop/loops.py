"""`Loops`: the generators behind a `Run`, which lead the script to its saved position.

An *outermost* loop runs inside no other loop of the run. A *counting* loop is a loop over steps or
batches that is outermost or directly inside an epoch. Only it counts steps and saves. Any further
loader, in a `zip` or inside a step, only has its position saved.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from keepstep.data.replay import END
from keepstep.graph import sample
from keepstep.loop import callers, gradients, marks
from keepstep.loop.iterators import Resumed
from keepstep.loop.position import NAME, Counters, Position
from keepstep.loop.replaying import Replay
from keepstep.loop.saving import Saving
from keepstep.loop.sources import Source
from keepstep.run.manager import CheckpointManager, parts_of
from keepstep.runtime import log

Items = Generator[Any, None, None]

# A mark would be a large part of an epoch that has no loop inside and is shorter than this.
_SHORT_EPOCH_SECONDS = 0.01
_BATCHES = "batches"
_TOP, _AFTER_INNER, _AFTER_OUTER = "top of the epoch", "after inner loop ", "after outer loop "
_LEFT_BEHIND = (
    "This loop of the Run has been left behind: its epoch has ended, or another loop has begun. To "
    "take batches with next(), do that inside `for step in run.steps(n)`."
)


class Loops:
    """Runs the loops of one `Run`."""

    def __init__(
        self, manager: CheckpointManager, position: Position, replay: Replay, saving: Saving
    ) -> None:
        self._manager, self._run = manager, parts_of(manager)[0]
        self._position, self._replay, self._saving = position, replay, saving
        self._sources = position.sources
        # How many outermost loops have ended in this process, and how many loops in this epoch.
        self._outer = self._inner = 0
        self._saves = 0  # As in `Counters`.
        # Tokens of the running loops, by which a generator knows that it has been left behind.
        self._outermost: object = None
        self._counting: object = None
        self._is_in_epoch = self._has_left_a_step = False
        # Whether an exception came from a save, at which no step is half finished.
        self._has_stopped_at_save = False
        self._has_failed = False
        # After a rollback: whether the rest of the epoch is being skipped.
        self._is_rolling_back = False

    @property
    def step_in_progress(self) -> int:
        """The number that `run.step` will have at the next save."""
        is_a_step = self._counting is not None or (self._is_in_epoch and not self._inner)
        return self._position.counters.step + is_a_step

    def steps_left(self, n: int) -> int:
        """How many steps `steps(n)` would yield."""
        at = self._position.counters
        return max(n - (at.done if self._is_in_epoch else at.step), 0)

    def save(self) -> None:
        """Save at the next point between two steps, or now if no loop is running."""
        replay = self._replay
        if self._outermost is not None:
            self._saving.is_requested |= not replay.is_on
            return
        if self._position.was_restored:
            self._adopt_restore()
        at = self._position.counters
        self._saves += 1
        if not replay.is_on:
            replay.record_setup()
            at.saves, self._has_failed = self._saves, False
            self._saving.save()
            self._manager.close()
        elif self._saves == at.saves and self._outer >= at.outer + bool(at.call):
            replay.arrive()  # This call has made the checkpoint.

    def epochs(self, n: int) -> Items:
        """Yield the epochs from the current one to `n`."""
        yield from self._run_outermost(f"epochs({n})", lambda at: at.epoch < n, self._epochs(n))

    def steps(self, n: int) -> Items:
        """Yield step numbers: `n` in each epoch, or else up to `n`."""
        if self._is_in_epoch:
            self._leave_counting()
            yield from self._run_inner(None, lambda at: at.done < n)
        else:
            items = self._count(None, lambda at: at.step < n)
            yield from self._run_outermost(f"steps({n})", lambda at: at.step < n, items)

    def batches(self, iterable: Iterable[object]) -> Items:
        """Yield the batches of one pass over a loader."""
        if self._counting is not None:
            yield from self._follow(iterable)
        elif self._is_in_epoch:
            yield from self._run_inner(iterable, None)
        else:
            yield from self._run_outermost(_BATCHES, None, self._count(iterable, None))

    def _run_outermost(
        self, call: str, has_work: Callable[[Counters], bool] | None, items: Items
    ) -> Items:
        """Run an outermost loop, unless the saved run had finished it. Then save and wait."""
        self._prepare_outermost(call)
        at, replay, self._saves = self._position.counters, self._replay, 0
        if replay.is_on and self._was_finished(call, has_work):
            self._pass_outermost(call)
            return
        if replay.is_on and at.call.partition("(")[0] != call.partition("(")[0]:
            self._give_up_position()
        self._outer = max(self._outer, at.outer)
        at.outer, at.call, at.saves = self._outer, call, 0
        at.stopped.pop(str(at.outer), None)
        token = self._outermost = object()
        fetching = callers.current_instruction()
        has_trained = has_work is None or has_work(at)
        self._saving.listen()
        try:
            for item in items:
                yield item
                if self._outermost is not token:
                    raise RuntimeError(_LEFT_BEHIND)
            replay.arrive()
            self._end_outermost(saves=has_trained)
        except GeneratorExit:
            if self._outermost is token:
                self._leave_outermost(is_a_break=callers.has_left_without_error(fetching))
            raise
        except BaseException:
            if self._outermost is token:
                self._leave_outermost(is_a_break=False)
            raise

    def _prepare_outermost(self, call: str) -> None:
        """Before an outermost loop, decide from which state it starts."""
        replay, position = self._replay, self._position
        if self._outermost is not None:  # The script has left that loop, and kept its iterator.
            self._leave_outermost(is_a_break=False)
        if call != _BATCHES or not self._outer:
            self._sources.record_variables()
        if self._has_failed and not position.was_restored:
            self._go_back_after_failure()
        elif position.was_restored:
            self._adopt_restore()
        if replay.end_setup() or (position.counters.done and not replay.is_on):
            # The objects may have been edited since the last save, and a replay must keep that.
            self._saving.save()
            replay.begin()
        self._has_failed = self._has_stopped_at_save = False

    def _go_back_after_failure(self) -> None:
        """Drop the step that an exception has left half finished."""
        self._saving.metrics.forget()
        self._manager.wait()
        if self._run.attempt.last is None:
            gradients.clear(self._manager.checkpoint)
            self._reset_counting()
            return
        self._replay.resume()
        step = self._position.counters.step
        log.notice(f"The last loop ended in the middle of a step. Going back to step {step}.")

    def _was_finished(self, call: str, has_work: Callable[[Counters], bool] | None) -> bool:
        at = self._position.counters
        if at.stopped.get(str(self._outer)) == call:
            return True
        if has_work is not None:
            return not has_work(at)
        return self._outer < at.outer or (
            self._outer == at.outer and at.call == call and not at.done
        )

    def _pass_outermost(self, call: str) -> None:
        """Go past a finished loop. If the checkpoint is from its end, the replay ends here."""
        at = self._position.counters
        is_last = self._outer >= at.outer or (call == at.call != _BATCHES)
        if is_last:
            self._outer = max(self._outer, at.outer)
            if at.stopped.get(str(at.outer)) == call != _BATCHES:
                log.notice(
                    f"This run has already left run.{call} by break, at step {at.step}. To train "
                    "further, raise that number."
                )
        if is_last and not at.done:  # No step may follow to create a lazy optimizer's state.
            self._manager.restore_status.expect_partial()
        if is_last and not at.done and not at.saves:
            self._replay.arrive()
        else:
            self._replay.hand_over(f"{_AFTER_OUTER}{self._outer}")
        self._outer += 1

    def _end_outermost(self, *, saves: bool) -> None:
        if saves:
            self._stopping_at_save(self._saving.save)
        self._record_mark(_AFTER_OUTER, self._outer)
        self._outermost, self._outer = None, self._outer + 1
        self._manager.close()

    def _leave_outermost(self, *, is_a_break: bool) -> None:
        """Clean up after `break` or an exception."""
        at, was_in_epoch = self._position.counters, self._is_in_epoch
        is_mid_step = self._counting is not None or self._has_left_a_step or not was_in_epoch
        self._leave_counting()
        self._outermost, self._is_in_epoch = None, False
        with self._saving.finalizing():
            if not is_a_break or self._has_stopped_at_save:
                self._has_failed = not (self._has_stopped_at_save or self._replay.is_on)
            elif self._replay.is_on:
                self._replay.undo()
            else:
                self._end_by_break(at, was_in_epoch, is_mid_step)

    def _end_by_break(self, at: Counters, was_in_epoch: bool, is_mid_step: bool) -> None:
        """Record the loop as finished, and save unless a step may be half finished."""
        is_mid_step |= not (self._inner or at.has_inner)
        at.stopped[str(at.outer)] = at.call
        if was_in_epoch and self._inner:
            at.epoch, at.inner = at.epoch + 1, 0
        if is_mid_step:
            self._saving.note_unsaved_steps()
        self._end_outermost(saves=not is_mid_step)

    def _epochs(self, n: int) -> Items:
        position, replay, needs_mark = self._position, self._replay, True
        while position.counters.epoch < n:
            if replay.is_on and position.counters.done:
                replay.hand_over(_TOP)
            else:
                replay.arrive()
                if needs_mark:
                    replay.record(_TOP)
            self._is_in_epoch, self._inner, began = True, 0, time.monotonic()
            self._has_left_a_step = self._is_rolling_back = False
            yield position.counters.epoch
            self._has_stopped_at_save = False
            self._leave_counting()
            self._is_in_epoch = False
            if position.was_restored:
                self._roll_back()
            if self._is_rolling_back:
                continue
            if replay.is_on:
                self._give_up_position()
                replay.arrive()
            at = position.counters
            at.epoch, at.inner, at.has_inner = at.epoch + 1, 0, bool(self._inner)
            at.step += not at.has_inner
            needs_mark = at.has_inner or time.monotonic() - began > _SHORT_EPOCH_SECONDS
            position.facts.marks.pop(_TOP, None)
            if at.epoch < n:
                self._stopping_at_save(self._saving.save_if_due, ends_epoch=True)

    def _run_inner(
        self, iterable: Iterable[object] | None, has_work: Callable[[Counters], bool] | None
    ) -> Items:
        """Run a loop inside an epoch, unless the saved run had finished it."""
        if self._position.was_restored:
            self._roll_back()
        number, replay = self._inner, self._replay
        self._inner += 1
        if self._is_rolling_back or (replay.is_on and number < self._position.counters.inner):
            yield from self._pass_inner(iterable)
            replay.hand_over(f"{_AFTER_INNER}{number}")
            return
        self._position.counters.inner = number
        try:
            yield from self._count(iterable, has_work, may_only_evaluate=number > 0)
        except BaseException:
            self._has_left_a_step = True
            raise
        finally:
            if not replay.is_on:
                self._record_mark(_AFTER_INNER, number)

    def _pass_inner(self, iterable: Iterable[object] | None) -> Items:
        """Skip a finished loop. If later code needs its variables, replay one step to set them."""
        if callers.hands_on_variables() and not isinstance(iterable, Iterator):
            first = self._position.counters.step if iterable is None else next(iter(iterable), END)
            self._counting = object()
            try:
                yield from [] if first is END else [first]
            finally:
                self._counting = None

    def _count(
        self,
        iterable: Iterable[object] | None,
        has_work: Callable[[Counters], bool] | None,
        *,
        may_only_evaluate: bool = False,
    ) -> Items:
        """Run a counting loop, over a loader's batches or else over step numbers."""
        position, saving = self._position, self._saving
        token = self._counting = object()
        source = self._arrive_at(iterable)
        if position.counters.done:
            yield Resumed(position.counters.done, self._run.warnings)
        # The sums of a validation loop are in no checkpoint, so it is repeated as a whole.
        untrained = self._sample() if may_only_evaluate and not position.counters.done else None
        has_more = None if source is None else source.look_ahead
        try:
            while (item := self._next_item(source, has_work)) is not END:
                yield item
                if self._counting is not token:
                    raise RuntimeError(_LEFT_BEHIND)
                if position.was_restored:
                    self._roll_back()
                    if self._is_in_epoch:
                        return
                    continue
                at = position.counters
                at.step, at.done = at.step + 1, at.done + 1
                if untrained is not None and not at.done & (at.done - 1):
                    untrained = untrained if self._sample() == untrained else None
                # A resume after the last step would not set the variables that later code reads.
                if untrained is None and (has_work(at) if has_work else self._has_batches_left()):
                    self._stopping_at_save(saving.save_if_due, has_more=has_more)
        finally:
            if self._counting is token:
                self._leave_counting()

    def _next_item(
        self, source: Source | None, has_work: Callable[[Counters], bool] | None
    ) -> object:
        at = self._position.counters
        if source is not None:
            return source.next()
        return at.step if has_work and has_work(at) else END

    def _has_batches_left(self) -> bool:
        return not any(s.is_in_use and s.is_used_up() for s in self._sources.live.values())

    def _arrive_at(self, iterable: Iterable[object] | None) -> Source | None:
        """Begin a counting loop, which ends any replay. Return the source of its batches."""
        at, replay = self._position.counters, self._replay
        if at.done and bool(at.loader) != (iterable is not None):
            self._give_up_position()
        if iterable is None or not at.done:
            replay.arrive()
        if iterable is None:
            return None
        at.loader = at.loader or self._sources.name_of(iterable, counts_steps=True)
        source = self._begin_pass(iterable, at.loader, is_an_epoch=self._is_in_epoch)
        if replay.is_on:
            # A generator that loads its earlier batches again needs the RNG states of the mark.
            source.look_ahead()
            replay.arrive()
        return source

    def _begin_pass(self, iterable: Iterable[object], name: str, *, is_an_epoch: bool) -> Source:
        at, root = self._position.counters, self._manager.checkpoint
        source = self._sources.take(name, iterable, lambda: marks.tracked_rngs(root))
        is_new = not source.is_open and not is_an_epoch
        source.begin(at.epoch if is_an_epoch else at.passes if name.startswith("#") else 0)
        at.passes += is_new
        return source

    def _follow(self, iterable: Iterable[object]) -> Items:
        """Yield the batches of a loader that does not count steps."""
        if self._replay.is_on:
            yield from iterable
            return
        name = self._sources.name_of(iterable)
        source = self._begin_pass(iterable, name, is_an_epoch=False)
        try:
            while (batch := source.next()) is not END:
                yield batch
        finally:
            source.is_in_use = False
            if not self._has_stopped_at_save:
                self._sources.close(name)

    def _leave_counting(self) -> None:
        """End the counting loop, if one is running. After a stop at a save, it can be continued."""
        if self._counting is None:
            return
        self._counting = None
        if source := self._sources.live.get(self._position.counters.loader):
            source.is_in_use = False
        if not (self._has_stopped_at_save or self._replay.is_on or self._position.was_restored):
            self._reset_counting()

    def _reset_counting(self) -> None:
        at = self._position.counters
        self._sources.close(at.loader)
        at.done, at.loader = 0, ""

    def _give_up_position(self) -> None:
        """Forget where the saved loop was, since the script does not have that loop any more."""
        at = self._position.counters
        if at.done and (at.loader or at.call.startswith("epochs")):
            self._run.warnings.warn(
                "loop-restarts",
                f"The checkpoint was saved after {at.done:,} steps of a loop that the script has "
                "not reached this time. The run continues without the rest of that loop. For an "
                "exact resume, make the same calls to epochs, batches and steps as before.",
            )
        self._reset_counting()

    def _adopt_restore(self) -> None:
        """Take over the state of a restore that the script has made by itself."""
        self._position.was_restored = False
        self._saving.metrics.forget()
        self._replay.abandon()

    def _roll_back(self) -> None:
        """Continue from a restore that the script has made inside a loop."""
        self._adopt_restore()
        self._position.counters.outer = self._outer
        # The save keeps what the script has changed since, such as the learning rate.
        self._stopping_at_save(self._saving.save)
        if self._position.counters.call.startswith("epochs"):
            self._replay.begin()
            self._replay.hand_over()
            self._is_rolling_back = True

    def _stopping_at_save(self, save: Callable[..., None], **keywords: object) -> None:
        """Call a function that may save, and remember if it raises."""
        self._has_stopped_at_save = True
        save(**keywords)
        self._has_stopped_at_save = False

    def _record_mark(self, prefix: str, number: int) -> None:
        """Take a mark after a loop, in place of the one after the previous loop."""
        facts = self._position.facts
        facts.marks = {at: mark for at, mark in facts.marks.items() if not at.startswith(prefix)}
        self._replay.record(f"{prefix}{number}")

    def _sample(self) -> dict[str, object]:
        tracked = vars(self._manager.checkpoint)
        return sample.take({name: obj for name, obj in tracked.items() if name != NAME}).leaves()
