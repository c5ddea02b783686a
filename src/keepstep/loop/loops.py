"""`Loops`: a script's *outermost* loops, which run inside no other loop of the `Run`, and its
epochs.

They skip what the saved run had finished, and save when they end. `counting.py` has the rest.
"""

import time
from collections.abc import Container, Iterable

from keepstep.loop import gradients
from keepstep.loop.callers import Statement
from keepstep.loop.counting import LEFT_BEHIND, Counting, HasWork, Items
from keepstep.loop.iterators import Resumed
from keepstep.loop.position import Position
from keepstep.loop.replaying import Replay
from keepstep.loop.saving import Saving
from keepstep.loop.syntax import Exit
from keepstep.run.manager import CheckpointManager, parts_of
from keepstep.runtime import background, log

# A mark would be a large part of an epoch that has no loop inside and is shorter than this.
_SHORT_EPOCH_SECONDS = 0.01
_BATCHES = "batches"
_AFTER_OUTER = "after outer loop "


class Loops:
    """Runs the loops of one `Run`."""

    def __init__(
        self, manager: CheckpointManager, position: Position, replay: Replay, saving: Saving
    ) -> None:
        self._manager, self._run = manager, parts_of(manager)[0]
        self._position, self._replay, self._saving = position, replay, saving
        self._counting = Counting(manager, position, replay, saving)
        # As in `Counters`, but for this process, which may still be on its way there.
        self._outer = self._saves = 0
        # The outermost loop that is running, and what its conditions read when it began.
        self._running: Statement | None = None
        self._first_values: dict[str, str] = {}
        self._has_failed = False

    @property
    def is_running(self) -> bool:
        """Whether the script is inside a loop."""
        return self._running is not None and not self._running.is_left()

    @property
    def step_in_progress(self) -> int:
        """The number that `run.step` will have at the next save."""
        counting = self._counting
        is_a_step = counting.running is not None or (counting.is_in_epoch and not counting.inner)
        return self._position.counters.step + is_a_step

    def passed(self) -> list[object]:
        """Return what the header of the innermost running loop passes to the `Run`."""
        running = self._counting.running or self._running
        return [] if running is None else running.passed()

    def steps_left(self, n: int) -> int:
        """How many steps `steps(n)` would yield."""
        at = self._position.counters
        return max(n - (at.done if self._counting.is_in_epoch else at.step), 0)

    def epochs(self, n: int) -> Items:
        """Yield the epochs from the current one to `n`."""
        yield from self._run_outermost(f"epochs({n})", lambda at: at.epoch < n, self._epochs(n))

    def steps(self, n: int) -> Items:
        """Yield step numbers: `n` in each epoch, or else up to `n`."""
        counting = self._counting
        if counting.is_in_epoch:
            counting.leave()
            yield from counting.in_epoch(None, lambda at: at.done < n)
        else:
            items = counting.count(None, lambda at: at.step < n)
            yield from self._run_outermost(f"steps({n})", lambda at: at.step < n, items)

    def batches(self, iterable: Iterable[object]) -> Items:
        """Yield the batches of one pass over a loader."""
        counting = self._counting
        self._notice_left_loops()
        if counting.running is not None:
            yield from counting.follow(iterable)
        elif counting.is_in_epoch:
            yield from counting.in_epoch(iterable, None)
        else:
            yield from self._run_outermost(_BATCHES, None, counting.count(iterable, None))

    def save(self) -> None:
        """Save at the next point between two steps, or now if no loop is running."""
        replay = self._replay
        self._notice_left_loops()
        if self._running is not None:
            self._saving.is_requested |= not replay.is_on
            return
        self._adopt_any_restore()
        at = self._position.counters
        self._saves += 1
        if not replay.is_on:
            replay.record_setup()
            at.saves, self._has_failed = self._saves, False
            self._saving.save()
            self._manager.close()
        elif self._saves == at.saves and self._outer >= at.outer + bool(at.call):
            replay.arrive()  # This call has made the checkpoint.

    def _run_outermost(self, call: str, has_work: HasWork | None, items: Items) -> Items:
        """Run an outermost loop, unless the saved run had finished it. Then save and wait."""
        self._prepare(call)
        position, replay, statement = self._position, self._replay, Statement()
        self._first_values, self._saves = statement.values(), 0
        if replay.is_on and self._was_finished(call, has_work, statement):
            self._skip(call)
            return
        if replay.is_on and _kind(position.counters.call) != _kind(call):
            self._counting.give_up_position()
        elif replay.is_on and self._outer == position.counters.outer:
            self._return_to_break(statement)
        at = position.counters
        if not replay.is_on or self._outer > at.outer:
            at.first_epoch = at.epoch
        self._outer = max(self._outer, at.outer)
        at.outer, at.call, at.saves, position.before_break = self._outer, call, 0, None
        at.stopped.pop(str(at.outer), None)
        has_trained = has_work is None or has_work(at)
        self._begin(statement)
        try:
            for item in items:
                yield item
                if self._running is not statement:
                    raise RuntimeError(LEFT_BEHIND)
                position.counters.outer = (
                    self._outer
                )  # A rollback may have gone back to an earlier loop.
            replay.arrive()
            self._end(saves=has_trained)
        except GeneratorExit:
            if self._running is statement:
                self._leave(statement, statement.how_left())
            raise
        except BaseException:
            if self._running is statement:
                self._leave(statement, Exit.ERROR)
            raise

    def _epochs(self, n: int) -> Items:
        position, replay, counting, needs_mark = self._position, self._replay, self._counting, True
        first, current = position.counters.first_epoch, position.counters.epoch
        if first < current < n:
            yield Resumed(current - first, self._run.warnings)
        while position.counters.epoch < n:
            replay.begin_epoch(needs_mark=needs_mark)
            counting.begin_epoch()
            began = time.monotonic()
            yield position.counters.epoch
            counting.leave()
            counting.is_in_epoch = False
            if self._saving.has_raised:  # The script has caught that, and has left the inner loop.
                self._saving.has_raised = False
                counting.reset()
            if position.was_restored:
                counting.roll_back()
            if counting.is_rolling_back:
                continue
            if replay.is_on:
                counting.give_up_position()
                replay.arrive()
            self._count_epoch()
            needs_mark = bool(counting.inner) or time.monotonic() - began > _SHORT_EPOCH_SECONDS
            replay.end_epoch()
            if position.counters.epoch < n:
                self._saving.save_if_due(ends_epoch=True)

    def _count_epoch(self) -> None:
        at = self._position.counters
        at.epoch, at.inner, at.has_inner = at.epoch + 1, 0, bool(self._counting.inner)
        at.step += not at.has_inner

    def _prepare(self, call: str) -> None:
        """Before an outermost loop, decide from which state it starts."""
        replay, position = self._replay, self._position
        if self._running is not None:  # The script has left that loop, and kept its iterator.
            self._leave(self._running, None)
        if call != _BATCHES or not self._outer:
            position.sources.record_variables(is_replay=replay.is_on)
        if self._has_failed and not position.was_restored:
            self._go_back_after_failure()
        self._adopt_any_restore()
        replay.begin_loop()
        if replay.end_setup() or (position.counters.is_inside and not replay.is_on):
            # The objects may have been edited since the last save, and a replay must keep that.
            self._saving.save()
            replay.begin()
        self._has_failed = self._saving.has_raised = False

    def _adopt_any_restore(self) -> None:
        if self._position.was_restored:
            self._saving.metrics.forget()
            self._replay.abandon()

    def _go_back_after_failure(self) -> None:
        """Drop the step that an exception has left half finished."""
        self._saving.metrics.forget()
        self._manager.wait()
        if self._run.attempt.last is None:
            gradients.clear(self._manager.checkpoint)
            return
        self._replay.resume()
        step = self._position.counters.step
        log.notice(f"The last loop ended in the middle of a step. Going back to step {step}.")

    def _was_finished(self, call: str, has_work: HasWork | None, statement: Statement) -> bool:
        at = self._position.counters
        if at.stopped.get(str(self._outer)) == call:
            limits = self._position.facts.limits
            return self._outer < at.outer or not self._has_other_limits(statement, limits)
        if has_work is not None:
            return not has_work(at)
        is_saved_loop = self._outer == at.outer and at.call == call
        return self._outer < at.outer or (is_saved_loop and not at.is_inside)

    def _has_other_limits(self, statement: Statement, conditions: Container[str]) -> bool:
        """Whether the script has changed one of some conditions that ended the saved loop."""
        now = self._first_values
        return bool(statement.syntax.lines) and any(
            condition not in statement.syntax.conditions
            or any(now.get(name, then) != then for name, then in values.items())
            for condition, values in self._position.facts.limits.items()
            if condition in conditions
        )

    def _return_to_break(self, statement: Statement) -> None:
        """Go back into the pass that a `break` has ended, if its condition has changed."""
        place = self._position.before_break
        if place is not None and self._has_other_limits(statement, place["conditions"]):
            self._position.go_to(place)

    def _skip(self, call: str) -> None:
        """Go past a finished loop. If the checkpoint is from its end, the replay ends here."""
        at = self._position.counters
        is_last = self._outer >= at.outer or (call == at.call != _BATCHES)
        if is_last:
            self._outer = max(self._outer, at.outer)
            if at.stopped.get(str(at.outer)) == call != _BATCHES:
                log.notice(
                    f"This run has already left run.{call} by break, after step {at.step}. To "
                    "train further, change the limit in the break's condition, or raise that "
                    "number."
                )
        if is_last and not at.is_inside and not at.saves:
            self._replay.arrive()
            self._replay.record_after(_AFTER_OUTER, self._outer)
        else:
            self._replay.hand_over(f"{_AFTER_OUTER}{self._outer}")
        self._outer += 1

    def _begin(self, statement: Statement) -> None:
        self._running, self._counting.left = statement, None
        self._replay.warn_of_unclaimed(True)
        self._counting.warn_of_counters(statement)
        self._saving.listen()
        background.do_at_the_end(self._disown)

    def _disown(self) -> None:
        """Make the running loops do nothing when they are closed, as they are at Python's exit."""
        background.forget(self._disown)
        self._running = self._counting.running = None
        self._counting.is_in_epoch = False

    def _end(self, *, saves: bool) -> None:
        if saves:
            self._saving.save()
        self._replay.record_after(_AFTER_OUTER, self._outer)
        self._disown()
        self._outer += 1
        self._manager.close()

    def _notice_left_loops(self) -> None:
        """End any loop that the script has left while it keeps the iterator in a variable."""
        if self._running is not None and self._running.is_left():
            self._leave(self._running, None)
        elif self._counting.running is not None and self._counting.running.is_left():
            self._counting.leave()

    def _leave(self, statement: Statement, how: Exit | None) -> None:
        """Clean up after `break` or an exception. With `how=None`, later code has run since."""
        counting, is_late = self._counting, how is None
        how, was_in_epoch = how or statement.how_left_earlier(), counting.is_in_epoch
        with self._saving.finalizing(is_error=how is Exit.ERROR):
            counting.leave(how if how is Exit.ERROR or not was_in_epoch else None)
            self._disown()
            if how is Exit.ERROR or self._saving.has_raised:
                self._has_failed = not (self._saving.has_raised or self._replay.is_on)
            elif self._replay.is_on:
                self._replay.undo()
            else:
                is_between_steps = self._record_break(statement, how, was_in_epoch)
                if is_late or not is_between_steps:
                    self._saving.note_unsaved_steps()
                self._end(saves=is_between_steps and not is_late)

    def _record_break(self, statement: Statement, how: Exit, was_in_epoch: bool) -> bool:
        """Record an outermost loop as finished. Return whether no step can be half finished."""
        position, left, inner = self._position, self._counting.left, self._counting.inner
        at = position.counters
        at.stopped[str(at.outer)] = at.call
        conditions = {*statement.syntax.own_conditions}
        conditions.update(left.statement.syntax.own_conditions if left else ())
        limits = dict(self._first_values.items() & statement.values().items())
        position.facts.limits = {
            condition: {name: limits[name] for name in names if name in limits}
            for condition, names in statement.syntax.conditions.items()
            if condition in conditions
        }
        position.before_break = left and left.place
        if was_in_epoch and (inner or (how is Exit.AFTER_STEP and not at.has_inner)):
            self._count_epoch()
        if left is not None:
            return left.how not in (Exit.ERROR, Exit.MID_STEP)
        return bool(inner or at.has_inner) or how is not Exit.MID_STEP


def _kind(call: str) -> str:
    return call.partition("(")[0]
