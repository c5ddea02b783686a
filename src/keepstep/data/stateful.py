"""Resuming an iterable that has a state of its own.

A state that is known to be complete is loaded. Any other may have left something out, such as a
shuffle buffer, so the epoch is replayed from the state with which it began, unless the user says
otherwise. Both are saved, so that the choice can still be made at the restart.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from keepstep.data import parts, seeding
from keepstep.data.keepers import IteratorKeeper, Keeper
from keepstep.data.replay import END, Batches, Feed, Marked
from keepstep.data.witness import fingerprint
from keepstep.graph.copies import independent_copy

_STATE_KEYS: tuple[str, ...] = ("iterable", "generators", "next")
_REMEDY = 'Pass resume="replay", which is exact from the next epoch on.'
# The fingerprint that stands for the end of an epoch.
_NO_BATCH = -1


class _Ahead(NamedTuple):
    """The next batch or its error, fetched by a save, and the state from before that."""

    state: dict[str, Any]
    batch: Any
    error: Exception | None = None


class StatefulFeed(Feed):
    """For an iterable with a `Keeper`.

    Attributes:
        replays_only: Whether something fetches ahead, so that the state is never that of the mark.
        may_fetch_ahead: Whether a save may fetch the next batch, to check the state against.
    """

    def __init__(self, iterable: Any, keeper: Keeper) -> None:
        super().__init__(iterable, own=[])
        self.keeper, self.replays_only, self.may_fetch_ahead = keeper, False, True
        self.method = "replay" if isinstance(keeper, IteratorKeeper) else "state_dict"
        # They are saved, and not seeded for each batch, since the iterable's order may need them.
        self._generators = seeding.own_generators(iterable)
        self._at_start: dict[str, Any] | None = None
        self._at_mark: dict[str, Any] | None = None  # From a restore, until the next pass.
        self._has_only_state = False
        self._cut_short = False  # Whether the epoch before this one was left before its end.
        self._running: Batches | None = None  # While it waits to be asked for a batch.
        self._ahead: _Ahead | None = None
        self._dropped_ahead = False

    def has_state(self) -> bool:
        return not self.replays_only

    def get_state(self) -> dict[str, Any]:
        state = super().get_state() | (self._at_mark or self._state_now())
        return state if self._has_only_state else state | {"at_start": self._start_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        at_mark = {key: state[key] for key in _STATE_KEYS if key in state}
        self._at_start, self._at_mark = state.get("at_start"), at_mark or None
        # The saved run had fetched that batch, and loses it too if it leaves this epoch at once.
        self._dropped_ahead = self._goes_by_state() and state.get("next") not in (None, _NO_BATCH)
        self._has_only_state = "at_start" not in state and "iterable" in state
        # Also now, so that a state which does not fit fails the restore.
        if self._at_mark is not None and self._goes_by_state():
            self._put(self._at_mark)
        elif self._at_start is not None:
            self._put(self._at_start)

    def turn_to(self, epoch: int) -> None:
        self._cut_short = self.mark.batches > self.ended_at
        if self._dropped_ahead and self.keeper.carries_over:
            self.tell("A batch that a save had fetched early was not used", _REMEDY)
        self._dropped_ahead = False
        super().turn_to(epoch)
        self._at_start, self._at_mark, self._has_only_state = None, None, False

    def catch_up(self) -> bool:
        if self.keeper.carries_over:
            # By state, that is the one batch which the save had fetched ahead.
            with closing(self.load(self.mark.batches - (not self._goes_by_state()))) as loaded:
                next(loaded, None)
        return self.keeper.carries_over

    def load(self, start: int) -> Marked:
        saved, self._at_mark, self._dropped_ahead = self._at_mark, None, False
        if saved is None or start < self.mark.batches or not self._goes_by_state():
            return super().load(start)
        batches = self.witnessed(self._from_state(saved), self.mark)
        return self.dropping(batches, start - self.mark.batches)

    def from_start(self) -> Batches:
        if (saved := self._at_start) is None:
            self._at_start = self._start_state()
        if not self.keeper.carries_over:
            self.keeper.forget()
        if saved is None:
            return self._watched(self.run(0))
        self._put(saved)
        return self._watched(self._past_old_epoch(saved, self.mark.first))

    def is_repeatable(self) -> bool:
        if (self._at_start or {}).get("cut_short"):
            what = "Its state is from an epoch that was cut short, and cannot be checked"
            self.tell(what, "Save before set_epoch, or after the first batch.")
        is_loaded = self._at_mark is not None and self._goes_by_state()
        if is_loaded or self.keeper.starts_alike(self.epoch) or isinstance(self.iterable, Iterator):
            return True
        return super().is_repeatable()

    def start_iterator(self) -> Iterator[Any]:
        return self.keeper.iterate(self.iterable, self.epoch)

    def faster_choice(self) -> str:
        when = "" if self.keeper.is_small and self.has_state() else " after the next save"
        loses = self.keeper.loses or "whatever the iterable's own state leaves out"
        return f'resume="state" would go there at once{when}, and lose {loses}'

    def _goes_by_state(self) -> bool:
        trusts = self.resume == "state" or (self.resume == "auto" and self.keeper.complete)
        return self._has_only_state or (trusts and self.has_state())

    def _state_now(self) -> dict[str, Any]:
        if self._ahead is not None:
            return self._ahead.state
        if self.mark.batches:
            is_wanted = self._goes_by_state() or (self.keeper.is_small and self.has_state())
        else:
            is_wanted = self._goes_by_state() and self.keeper.carries_over
        if not is_wanted or (self.mark.batches and self._running is None):
            return {}  # With no pass under way, the state may be that of another batch.
        state = self._capture()
        is_unproven = self.resume == "state" and not (self.keeper.complete or self.keeper.loses)
        if is_unproven and self.may_fetch_ahead and self._running is not None:
            return self._fetch_ahead(self._running, independent_copy(state))
        return state

    def _start_state(self) -> dict[str, Any]:
        if self._at_start is not None:
            return self._at_start
        if self.keeper.carries_over:
            return independent_copy(self._capture()) | {"cut_short": self._cut_short}
        return {"generators": seeding.states_of(self._generators)}

    def _capture(self) -> dict[str, Any]:
        # Some start their iterator when asked for their state.
        with self.seeded(-1), parts.starting_workers(self.iterable):
            state = self.keeper.get_state()
        return {"iterable": state, "generators": seeding.states_of(self._generators)}

    def _put(self, state: dict[str, Any]) -> None:
        seeding.set_states(self._generators, state.get("generators", []))
        if "iterable" in state:
            self.keeper.set_state(independent_copy(state["iterable"]))

    def _fetch_ahead(self, running: Batches, state: dict[str, Any]) -> dict[str, Any]:
        self._running = None
        try:
            batch = next(running, END)
        except Exception as error:  # It is the loop's to meet, and must not cost the save.
            self._ahead = _Ahead(state, None, error)
        else:
            self._ahead = _Ahead(state | {"next": _fingerprint(batch)}, batch)
        return self._ahead.state

    def _watched(self, batches: Batches) -> Batches:
        """The same batches, of which a save may fetch one early."""
        try:
            while True:
                ahead, self._ahead, self._running = self._ahead, None, None
                if ahead is not None and ahead.error is not None:
                    raise ahead.error
                if (batch := next(batches, END) if ahead is None else ahead.batch) is END:
                    return
                self._running = batches
                yield batch
        finally:
            self._dropped_ahead = self._ahead is not None and self._ahead.batch is not END
            self._ahead = self._running = None
            batches.close()

    def _from_state(self, saved: dict[str, Any]) -> Batches:
        self._put(saved)
        if not self.mark.batches:
            if self.keeper.loses and self.keeper.carries_over:
                self._check_state(None, None)
            self._has_only_state, self._at_start = False, self._at_start or saved
            yield from self._watched(self._past_old_epoch(saved, None))
            return
        with closing(self._watched(self.run(self.mark.batches))) as batches:
            first = list(islice(batches, 1))
            self._check_state(saved.get("next"), _fingerprint(first[0] if first else END))
            yield from first
            yield from batches

    def _check_state(self, expected: int | None, found: int | None) -> None:
        if self.keeper.loses:
            self.tell(f"Its own state leaves out {self.keeper.loses}", _REMEDY)
        elif expected not in (None, found):
            self.tell("Its own state does not lead to the batch that was next", _REMEDY)
        elif expected is None and not (self.keeper.complete or self._has_only_state):
            self.tell("Its own state is not known to be complete, and cannot be checked", _REMEDY)

    def _past_old_epoch(self, saved: dict[str, Any], expected: int | None) -> Batches:
        """The epoch from its start. A state from between two may mean "finish the last one"."""
        with closing(self.run(0)) as batches:
            first = next(batches, END)
            is_stale = first is END or expected not in (None, fingerprint(first))
            if not (is_stale and self.keeper.carries_over):
                yield from () if first is END else (first,)
                yield from batches
                return
        seeding.set_states(self._generators, saved.get("generators", []))
        yield from self.run(0)


def _fingerprint(batch: object) -> int | None:
    return _NO_BATCH if batch is END else fingerprint(batch)
