"""`Counting`: the loops over steps and batches.

A *counting* loop is one that is outermost or directly inside an epoch. Only it counts steps and
saves. Any further loader, in a `zip` or inside a step, only has its position saved.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from keepstep.data.replay import END
from keepstep.graph import sample
from keepstep.graph.copies import independent_copy
from keepstep.loop import callers, marks
from keepstep.loop.callers import Statement
from keepstep.loop.iterators import Resumed
from keepstep.loop.position import NAME, Counters, Position
from keepstep.loop.replaying import Replay
from keepstep.loop.saving import Saving
from keepstep.loop.sources import Source
from keepstep.loop.syntax import Exit
from keepstep.run.manager import CheckpointManager, parts_of

Items = Generator[Any, None, None]
HasWork = Callable[[Counters], bool]

LEFT_BEHIND = (
    "This loop of the Run has been left behind: its epoch has ended, or another loop has begun. To "
    "take batches with next(), do that inside `for step in run.steps(n)`."
)
_AFTER_INNER = "after inner loop "


class Left(NamedTuple):
    """A counting loop that the script has left before its end.

    Attributes:
        place: The `Position.place` from which the loop would have gone on, if that is known. It
            also has the loop's `conditions`.
    """

    how: Exit
    statement: Statement
    place: dict[str, Any] | None


class Counting:
    """Runs the loops of one `Run` that are not loops over epochs.

    Attributes:
        running: The statement of the counting loop that is running.
        is_in_epoch: Whether the script is inside an epoch.
        inner: How many counting loops have begun in this epoch.
        left: The last loop that was left early in this epoch or outermost loop.
        is_rolling_back: Whether the rest of this epoch is being skipped, after a rollback.
    """

    def __init__(
        self, manager: CheckpointManager, position: Position, replay: Replay, saving: Saving
    ) -> None:
        self._root, self._warnings = manager.checkpoint, parts_of(manager)[0].warnings
        self._position, self._replay, self._saving = position, replay, saving
        self._sources = position.sources
        self.running: Statement | None = None
        self.is_in_epoch = self.is_rolling_back = False
        self.inner = 0
        self.left: Left | None = None

    def begin_epoch(self) -> None:
        """Start from scratch, since the script is about to enter an epoch."""
        self.is_in_epoch, self.is_rolling_back, self.inner, self.left = True, False, 0, None

    def in_epoch(self, iterable: Iterable[object] | None, has_work: HasWork | None) -> Items:
        """Run a counting loop inside an epoch, unless the saved run had finished it."""
        if self._position.was_restored:
            self.roll_back()
        number, replay = self.inner, self._replay
        self.inner += 1
        if self.is_rolling_back or (replay.is_on and number < self._position.counters.inner):
            yield from self._skip(iterable)
            replay.hand_over(f"{_AFTER_INNER}{number}")
        else:
            self._position.counters.inner = number
            yield from self.count(iterable, has_work)

    def count(self, iterable: Iterable[object] | None, has_work: HasWork | None) -> Items:
        """Run a counting loop, over a loader's batches or else over step numbers."""
        position, how = self._position, None
        statement = self.running = Statement()
        self.warn_of_counters(statement)
        try:
            was_replayed = self._replay.is_on and position.counters.is_inside
            source = self._arrive_at(iterable)
            if self.is_in_epoch:
                changed = self._replay.watch_inputs(statement.inputs)
                self._warn_of_inputs(changed if was_replayed else [])
            if position.counters.done:
                yield Resumed(position.counters.done, self._warnings)
            # The sums of a validation loop are in no checkpoint, so it is repeated as a whole.
            may_only_evaluate = self.is_in_epoch and self.inner > 1 and not position.counters.done
            untrained = self._sample() if may_only_evaluate else None
            while (item := self._next_item(source, has_work)) is not END:
                yield item
                if self.running is not statement:
                    raise RuntimeError(LEFT_BEHIND)
                if position.was_restored:
                    self.roll_back()
                    if self.is_in_epoch:
                        return
                    continue
                at = position.counters
                at.step, at.done = at.step + 1, at.done + 1
                if untrained is not None and at.done.bit_count() == 1:
                    untrained = untrained if self._sample() == untrained else None
                # A resume after the last step would not set the variables that later code reads.
                if untrained is None and (has_work(at) if has_work else self._has_batches_left()):
                    self._saving.save_if_due(
                        has_more=None if source is None else source.look_ahead,
                        # A count that starts again after a resume still fits whole updates.
                        needs_update=statement.syntax.hides_count,
                    )
        except GeneratorExit:
            if self.running is statement:
                how = statement.how_left() or statement.how_left_earlier()
            raise
        except BaseException:
            how = Exit.ERROR
            raise
        finally:
            if self.running is statement:
                self._end(statement, how)

    def follow(self, iterable: Iterable[object]) -> Items:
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
            if not self._saving.has_raised:
                self._sources.close(name)

    def leave(self, how: Exit | None = None) -> None:
        """End the counting loop, if the script has left it and still holds its iterator."""
        if self.running is not None:
            self._end(self.running, how or self.running.how_left_earlier())

    def reset(self) -> None:
        """Put the position between two counting loops."""
        at = self._position.counters
        self._sources.close(at.loader)
        at.is_inside, at.done, at.loader = False, 0, ""

    def give_up_position(self) -> None:
        """Forget where the saved loop was, since the script does not have that loop any more."""
        at = self._position.counters
        if at.done and (at.loader or at.call.startswith("epochs")):
            self._warnings.warn(
                "loop-restarts",
                f"The checkpoint was saved after {at.done:,} steps of a loop that the script has "
                "not reached this time. The run continues without the rest of that loop. For an "
                "exact resume, make the same calls to epochs, batches and steps as before.",
            )
        self.reset()

    def roll_back(self) -> None:
        """Continue from a restore that the script has made inside a loop."""
        self._saving.metrics.forget()
        self._replay.abandon()
        self._saving.save()  # This keeps what the script has changed since, such as a setting.
        if self._position.counters.call.startswith("epochs"):
            self._replay.begin()
            self._replay.hand_over()
            self.is_rolling_back = True

    def warn_of_counters(self, statement: Statement) -> None:
        """Warn if a count in a variable of the script's decides when a loop ends."""
        if statement.syntax.counters:
            self._warnings.warn(
                "untracked-object",
                lambda names: (
                    f"The loop ends by a count in {', '.join(names)}, which is in no checkpoint, "
                    f"so a resumed run would stop at another step. Add {names[0]}=0 to the Run and "
                    f"use run.{names[0]}, and do the same with any value that it depends on, such "
                    "as the best loss. The first restart after adding something needs partial=True."
                ),
                paths=statement.syntax.counters,
                once=True,
            )

    def _warn_of_inputs(self, changed: list[str]) -> None:
        self._warnings.warn(
            "untracked-object",
            lambda names: (
                f"The top of the epoch has computed other values for {', '.join(names)} than "
                "before the restart, so the rest of this epoch differs. That happens if they "
                "depend on the weights, or on an RNG with no seed. For an exact resume, assign to "
                f"run.{names[0]} and use that in place of {names[0]}. If the run does not depend "
                f"on it, pass harmless={names!r} to the manager."
            ),
            paths=changed,
        )

    def _skip(self, iterable: Iterable[object] | None) -> Items:
        """Skip a finished loop. If later code needs its variables, replay one step to set them."""
        if callers.hands_on_variables() and not isinstance(iterable, Iterator):
            first = self._position.counters.step if iterable is None else next(iter(iterable), END)
            statement = self.running = Statement()
            try:
                yield from [] if first is END else [first]
            finally:
                self.running = None if self.running is statement else self.running

    def _arrive_at(self, iterable: Iterable[object] | None) -> Source | None:
        """Begin a counting loop, which ends any replay. Return the source of its batches."""
        at, replay = self._position.counters, self._replay
        if at.is_inside and bool(at.loader) != (iterable is not None):
            self.give_up_position()
        if iterable is None or not at.is_inside:
            replay.arrive()
        at.is_inside = True
        if iterable is None:
            return None
        at.loader = at.loader or self._sources.name_of(iterable, counts_steps=True)
        source = self._begin_pass(iterable, at.loader, is_an_epoch=self.is_in_epoch)
        if replay.is_on:
            # A generator that loads its earlier batches again needs the RNG states of the mark.
            source.look_ahead()
            replay.arrive()
        return source

    def _begin_pass(self, iterable: Iterable[object], name: str, *, is_an_epoch: bool) -> Source:
        at = self._position.counters
        source = self._sources.take(name, iterable, lambda: marks.tracked_rngs(self._root))
        is_new = not source.is_open and not is_an_epoch
        source.begin(at.epoch if is_an_epoch else at.passes if name.startswith("#") else 0)
        at.passes += is_new
        return source

    def _next_item(self, source: Source | None, has_work: HasWork | None) -> object:
        at = self._position.counters
        if source is not None:
            return source.next()
        return at.step if has_work and has_work(at) else END

    def _has_batches_left(self) -> bool:
        return not any(s.is_in_use and s.is_used_up() for s in self._sources.live.values())

    def _end(self, statement: Statement, how: Exit | None) -> None:
        """End the counting loop. `how` is `None` if it has run to its end."""
        at, self.running = self._position.counters, None
        if source := self._sources.live.get(at.loader):
            source.is_in_use = False
        if self._saving.has_raised or self._replay.is_on or self._position.was_restored:
            return  # The position is that of a checkpoint, from which the loop can continue.
        if how is Exit.AFTER_STEP:
            at.step, at.done = at.step + 1, at.done + 1
        if how is not None:
            self.left = Left(how, statement, self._place_to_go_on(statement, how))
        self.reset()
        if self.is_in_epoch:
            self._replay.record_after(_AFTER_INNER, self.inner - 1)

    def _place_to_go_on(self, statement: Statement, how: Exit) -> dict[str, Any] | None:
        """Return the place of a `break`, if the objects stay as they are until the run ends."""
        at, live = self._position.counters, self._sources.live
        if self.is_in_epoch and not statement.syntax.ends_outer_loop:
            return None
        has_others = any(source.is_open for name, source in live.items() if name != at.loader)
        if how is not Exit.AFTER_STEP and (how is not Exit.BEFORE_STEP or has_others):
            return None
        place = independent_copy(self._position.place())
        if how is Exit.BEFORE_STEP and at.loader:
            place["loaders"][at.loader]["index"] -= 1  # That batch has not been used.
        return place | {"conditions": list(statement.syntax.own_conditions)}

    def _sample(self) -> dict[str, object]:
        tracked = {name: obj for name, obj in vars(self._root).items() if name != NAME}
        return sample.take(tracked).leaves()
