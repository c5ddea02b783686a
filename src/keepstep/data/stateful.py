"""Resuming an iterable that has its own state.

If the state is known to be complete, the resume loads it. Any other state may omit something, such
as a shuffle buffer. The epoch is then replayed from the state that it started with, unless the user
passes `resume="state"`. Both states are saved, so that the user can still choose at the restart.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from keepstep.data import seeding, worker_signals
from keepstep.data.accessors import IteratorAccessor, StateAccessor
from keepstep.data.position import fingerprint
from keepstep.data.replay import END, Batches, PositionedBatches, ResumeStrategy
from keepstep.graph.copies import independent_copy
from keepstep.graph.sample import is_comparing

_STATE_KEYS: tuple[str, ...] = ("iterable", "generators", "next")
_REMEDY = 'Pass resume="replay", which is exact from the next epoch on.'
# The fingerprint that means "the epoch has ended".
_NO_BATCH = -1


class _FetchedAhead(NamedTuple):
    """The next batch, which a save has fetched early, and the iterable's state before that fetch.

    If the fetch raised an exception, `error` has it.
    """

    state: dict[str, Any]
    batch: object
    error: Exception | None = None


class StateStrategy(ResumeStrategy):
    """Resumes an iterable through its `StateAccessor`, by loading a state or by replaying.

    Attributes:
        replays_only: Whether a wrapper prefetches, so that the iterable's state is always ahead of
            `position` and cannot be used.
        may_fetch_ahead: Whether a save may fetch the next batch early. The resume then uses that
            batch's fingerprint to check the state.
    """

    def __init__(self, iterable: object, accessor: StateAccessor) -> None:
        super().__init__(iterable, rngs=[])
        self.accessor, self.replays_only, self.may_fetch_ahead = accessor, False, True
        self.method = "replay" if isinstance(accessor, IteratorAccessor) else "state_dict"
        # These RNGs are saved instead of reseeded for each batch, because the iterable's order may
        # depend on their state.
        self._state_rngs = seeding.held_rngs(iterable)
        self._at_start: dict[str, Any] | None = None
        self._at_position: dict[str, Any] | None = None  # Set from a restore until the next pass.
        self._has_only_state = False
        self._cut_short = False  # Whether the previous epoch was left before its end.
        self._running: Batches | None = None  # The current pass, while it is between two batches.
        self._ahead: _FetchedAhead | None = None
        self._dropped_ahead = False

    def has_state(self) -> bool:
        return not self.replays_only

    def get_state(self) -> dict[str, Any]:
        if is_comparing.get():
            return super().get_state()
        state = super().get_state() | (self._at_position or self._state_now())
        return state if self._has_only_state else state | {"at_start": self._start_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        at_position = {key: state[key] for key in _STATE_KEYS if key in state}
        self._at_start, self._at_position = state.get("at_start"), at_position or None
        # If the save fetched a batch early, leaving this epoch before using that batch loses it.
        self._dropped_ahead = self._resumes_by_state() and state.get("next") not in (
            None,
            _NO_BATCH,
        )
        self._has_only_state = "at_start" not in state and "iterable" in state
        # Load the state right away too, so that a state that does not fit fails the restore.
        if self._at_position is not None and self._resumes_by_state():
            self._load_state(self._at_position)
        elif self._at_start is not None:
            self._load_state(self._at_start)

    def start_epoch(self, epoch: int) -> None:
        self._cut_short = self.position.batches > self.ended_at
        if self._dropped_ahead and self.accessor.carries_over:
            self.warn_inexact("A batch that a save had fetched early was not used", _REMEDY)
        self._dropped_ahead = False
        super().start_epoch(epoch)
        self._at_start, self._at_position, self._has_only_state = None, None, False

    def catch_up(self) -> bool:
        if self.accessor.carries_over:
            # When resuming by state, this loads only the batch that the save had fetched early.
            with closing(
                self.load(self.position.batches - (not self._resumes_by_state()))
            ) as loaded:
                next(loaded, None)
        return self.accessor.carries_over

    def load(self, start: int) -> PositionedBatches:
        saved, self._at_position, self._dropped_ahead = self._at_position, None, False
        if saved is None or start < self.position.batches or not self._resumes_by_state():
            return super().load(start)
        batches = self.with_positions(self._from_state(saved), self.position)
        return self.skip_batches(batches, start - self.position.batches)

    def from_start(self) -> Batches:
        if (saved := self._at_start) is None:
            self._at_start = self._start_state()
        if not self.accessor.carries_over:
            self.accessor.rewind()
        if saved is None:
            return self._allowing_fetch_ahead(self.iterate(0))
        self._load_state(saved)
        return self._allowing_fetch_ahead(self._from_epoch_boundary(saved, self.position.first))

    def is_repeatable(self) -> bool:
        if (self._at_start or {}).get("cut_short"):
            what = "Its state is from an epoch that was cut short, and cannot be checked"
            self.warn_inexact(what, "Save before set_epoch, or after the first batch.")
        is_loaded = self._at_position is not None and self._resumes_by_state()
        if (
            is_loaded
            or self.accessor.starts_reproducibly(self.epoch)
            or isinstance(self.iterable, Iterator)
        ):
            return True
        return super().is_repeatable()

    def data_state(self) -> None:
        """Return nothing, because an iterable with state cannot go back to an earlier epoch."""

    def start_iterator(self) -> Iterator[object]:
        return self.accessor.iterate(self.iterable, self.epoch)

    def speedup_hint(self) -> str:
        when = "" if self.accessor.is_small and self.has_state() else " after the next save"
        omits = self.accessor.omits or "whatever the iterable's own state leaves out"
        return f'resume="state" would go there at once{when}, and lose {omits}'

    def _resumes_by_state(self) -> bool:
        trusts = self.resume == "state" or (self.resume == "auto" and self.accessor.is_complete)
        return self._has_only_state or (trusts and self.has_state())

    def _state_now(self) -> dict[str, Any]:
        """Return the iterable's state at this batch, or `{}` if it is not needed or known."""
        if self._ahead is not None:
            return self._ahead.state
        if self.position.batches:
            is_wanted = self._resumes_by_state() or (self.accessor.is_small and self.has_state())
        else:
            is_wanted = self._resumes_by_state() and self.accessor.carries_over
        if not is_wanted or (self.position.batches and self._running is None):
            return {}  # Without a running pass, the state may belong to another batch.
        state = self._capture()
        is_unproven = self.resume == "state" and not (
            self.accessor.is_complete or self.accessor.omits
        )
        if is_unproven and self.may_fetch_ahead and self._running is not None:
            return self._fetch_ahead(self._running, independent_copy(state))
        return state

    def _start_state(self) -> dict[str, Any]:
        """Return the state at the start of this epoch, from which a replay begins."""
        if self._at_start is not None:
            return self._at_start
        if self.accessor.carries_over:
            return independent_copy(self._capture()) | {"cut_short": self._cut_short}
        return {"generators": seeding.states_of(self._state_rngs)}

    def _capture(self) -> dict[str, Any]:
        # Some iterables start their iterator, and its workers, when asked for their state.
        with self.seeded(-1), worker_signals.protect_workers(self.iterable, self.warnings):
            state = self.accessor.get_state()
        return {"iterable": state, "generators": seeding.states_of(self._state_rngs)}

    def _load_state(self, state: dict[str, Any]) -> None:
        seeding.set_states(self._state_rngs, state.get("generators", []))
        if "iterable" in state:
            self.accessor.set_state(independent_copy(state["iterable"]))

    def _fetch_ahead(self, running: Batches, state: dict[str, Any]) -> dict[str, Any]:
        """Fetch the next batch and keep it for the loop. Return `state` with its fingerprint."""
        self._running = None
        try:
            batch = next(running, END)
        except Exception as error:
            # The training loop gets this error later. The save must succeed.
            self._ahead = _FetchedAhead(state, None, error)
        else:
            self._ahead = _FetchedAhead(state | {"next": _fingerprint(batch)}, batch)
        return self._ahead.state

    def _allowing_fetch_ahead(self, batches: Batches) -> Batches:
        """Yield `batches`, and let a save fetch the next one early to record its fingerprint.

        A batch that was fetched early is yielded next, or the error from fetching it is raised.
        """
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
        """Load the iterable's saved state, and yield the rest of the epoch."""
        self._load_state(saved)
        if not self.position.batches:
            if self.accessor.omits and self.accessor.carries_over:
                self._check_state(None, None)
            self._has_only_state, self._at_start = False, self._at_start or saved
            yield from self._allowing_fetch_ahead(self._from_epoch_boundary(saved, None))
            return
        with closing(self._allowing_fetch_ahead(self.iterate(self.position.batches))) as batches:
            first = list(islice(batches, 1))
            self._check_state(saved.get("next"), _fingerprint(first[0] if first else END))
            yield from first
            yield from batches

    def _check_state(self, expected: int | None, found: int | None) -> None:
        """Warn if resuming from the iterable's own state is inexact, or cannot be checked.

        `expected` and `found` are the fingerprints of the next batch at the save and now.
        """
        if self.accessor.omits:
            self.warn_inexact(f"Its own state leaves out {self.accessor.omits}", _REMEDY)
        elif expected not in (None, found):
            self.warn_inexact("Its own state does not lead to the batch that was next", _REMEDY)
        elif expected is None and not (self.accessor.is_complete or self._has_only_state):
            self.warn_inexact(
                "Its own state is not known to be complete, and cannot be checked", _REMEDY
            )

    def _from_epoch_boundary(self, saved: dict[str, Any], expected: int | None) -> Batches:
        """Yield the epoch from its start, after a state from between two epochs has been loaded.

        Some iterables take such a state to mean "finish the previous epoch". If the first pass is
        empty, or its first batch is not the `expected` one, a second pass is started.
        """
        with closing(self.iterate(0)) as batches:
            first = next(batches, END)
            is_stale = first is END or expected not in (None, fingerprint(first))
            if not (is_stale and self.accessor.carries_over):
                yield from () if first is END else (first,)
                yield from batches
                return
        seeding.set_states(self._state_rngs, saved.get("generators", []))
        yield from self.iterate(0)


def _fingerprint(batch: object) -> int | None:
    return _NO_BATCH if batch is END else fingerprint(batch)
