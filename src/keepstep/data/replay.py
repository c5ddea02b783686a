"""`ResumeStrategy`: the base of all strategies, which resumes by replaying the epoch.

To *replay* is to load the epoch's earlier batches again and discard them. A *pass* is one iteration
over the user's iterable, from a call to `iter` on.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import Context
from itertools import islice
from typing import Any

from keepstep.data import changes, samplers, seeding, worker_signals
from keepstep.data.position import DataPosition, fingerprint
from keepstep.graph.digest import digest
from keepstep.graph.sample import is_comparing
from keepstep.runtime import log
from keepstep.runtime.warnings import current_scope
from keepstep.storage.progress_bar import ProgressBar

_FIRST_LINE_SECONDS, _LATER_LINE_SECONDS = 1.0, 60.0
# The scope that is current when no manager or callback is at work.
_PROCESS_SCOPE = Context().run(current_scope)

# What `next` returns in place of a batch when an iterator is exhausted.
END = object()
Batches = Generator[Any, None, None]
PositionedBatches = Generator[tuple[object, DataPosition], None, None]

UNREPEATABLE = (
    "Either the data has changed, or the pipeline has hidden state: a shuffle with no "
    "seed, a count of its own epochs, persistent workers, or a generator that runs only once. "
    "Give it a seed and a set_epoch method, or a state_dict. " + changes.DRAWN_ANEW
)


def _unwrapped(strategy: "ResumeStrategy", batches: Batches, start: int) -> Batches:
    return batches


class ResumeStrategy:
    """Yields an epoch's batches from any index on, and checks that they match the saved run's.

    This base class works for any iterable. It reaches an index by loading and discarding the
    earlier batches. Subclasses override `load` to get there faster.

    Attributes:
        seeds: The base seeds, in the form that `seeding.Seeded` takes.
        rngs: The RNG objects that the iterable holds, which are reseeded for each batch.
        resume: The loader's `resume` argument.
        epoch: The epoch that `position` refers to.
        position: How far that epoch has progressed.
        ended_at: How many batches the epoch had, once the iterable is exhausted, and otherwise 0.
        seed_position: The epoch and the index of the batch that is being loaded.
        wrap_batches: Passes the batches through a library's wrapper, such as accelerate's. Its
            arguments are the strategy, the batches and the index of the first batch.
        pass_context: Returns the context manager in which each pass over the iterable starts.
        is_sharded: Whether the iterable is known to give each rank its intended shard of the data.
        warnings: The scope for the loader's warnings.
        restored_rngs: The RNG objects that were restored together with the loader.
    """

    # The name under which a checkpoint records the strategy that it needs.
    method = "replay"
    # Whether the strategy can resume from any rank's state, with any world size.
    is_portable = False
    # Whether restarting at a later batch is cheaper than loading the batches in between.
    can_seek = False

    def __init__(self, iterable: Any, rngs: list[object] | None = None) -> None:
        self.iterable = iterable
        self.rngs = seeding.held_rngs(iterable) if rngs is None else rngs
        self.seeds: dict[str, int] = {}
        self.resume, self.is_sharded = "auto", samplers.rank_of(iterable) is not None
        self.epoch, self.position, self.ended_at, self.seed_position = 0, DataPosition(), 0, (0, -1)
        self.wrap_batches: Callable[[ResumeStrategy, Batches, int], Batches] = _unwrapped
        self.pass_context: Callable[[ResumeStrategy], AbstractContextManager[object]] = nullcontext
        self.warnings = current_scope().fresh()
        self._restored = False  # True from a restore until the first batch is loaded.
        self._saved_layout: dict[str, int] = {}
        self.restored_rngs: list[object] = []
        # The number of the last epoch that was left, and the fingerprint of its first batch.
        self._earlier_epoch: dict[str, int] | None = None
        self._saved_data: dict[str, int] | None = None
        self._at_restore: object = None

    def draw_base_seeds(self) -> dict[str, int]:
        """Draw one base seed from each RNG, so that the user's own seeds determine the data."""
        seeds = {name: g.draw() for name, g in seeding.global_rngs().items()}
        return seeds | {"": seeding.mix(digest(self.rngs)) if self.rngs else seeds["python"]}

    def has_state(self) -> bool:
        """Return whether the strategy can resume by loading the iterable's own state."""
        return False

    def length(self) -> int | None:
        """Return the number of batches in this epoch, or `None` if that is not certain."""
        return len(self.iterable) if isinstance(self.iterable, list | tuple | range) else None

    def get_state(self) -> dict[str, Any]:
        """Return what a resume needs in addition to the loader's epoch and index."""
        state = {"seeds": dict(self.seeds), **self.position._asdict(), "data": self.data_state()}
        if is_comparing.get():
            return state
        if not self.warnings.has_warned("data-position"):
            self._renew_warnings()
        layout = self._saved_layout if self._restored else samplers.layout_of(self.iterable)
        return state | {"layout": dict(layout)}

    def data_state(self) -> dict[str, Any] | None:
        """Return what shows, beside `position`, whether a resumed run has the same data."""
        if self.position.batches or not self.epoch:
            return None
        if self._restored and self._saved_data:
            return dict(self._saved_data)
        is_in_memory = isinstance(self.iterable, list | tuple) or hasattr(self.iterable, "shape")
        if is_in_memory and (values := fingerprint(self.iterable)) is not None:
            return {"values": values}
        return self._earlier_epoch and dict(self._earlier_epoch)

    def set_data_state(self, state: dict[str, Any] | None) -> None:
        """Load a result of `data_state`. The states of earlier releases have none."""
        self._saved_data, self._at_restore = state and dict(state), self._summary()
        self._earlier_epoch = None

    def set_state(self, state: dict[str, Any]) -> None:
        """Load a result of `get_state`, to which the loader has added its epoch and index."""
        self.seeds, self.epoch = dict(state["seeds"]), state["epoch"]
        count = state.get("batches", state["index"])
        order = state.get("order", None if count else 0)
        self.position = DataPosition(count, order, state.get("first"), state.get("last"))
        self._saved_layout, self._restored = dict(state.get("layout", {})), True
        self.set_data_state(state.get("data"))
        self._renew_warnings()

    def start_epoch(self, epoch: int) -> None:
        """Leave the current epoch, whether or not it has ended, and go to the start of `epoch`."""
        if self._restored and self.position.batches and epoch > self.epoch:
            self._restored = not self.catch_up()
        if self.position.first is not None:
            self._earlier_epoch = {"epoch": self.epoch, "first": self.position.first}
        self.epoch, self.position, self.ended_at = epoch, DataPosition(), 0

    def catch_up(self) -> bool:
        """Replay the saved part of a restored epoch that is being left, if the next needs it.

        A stateful sampler, for example, must advance as far as it had in the saved run.

        Returns:
            Whether anything had to be replayed.
        """
        return False

    def batches(self, start: int) -> Batches:
        """Yield the epoch's batches from index `start` on, and keep `position` up to date."""
        positions: deque[DataPosition] = deque()  # A library's wrapper may fetch ahead.

        def without_positions() -> Batches:
            with closing(self.load(start)) as loaded:
                for batch, position in loaded:
                    positions.append(position)
                    yield batch

        if self._restored:
            self._check_after_restore()
        with closing(self.wrap_batches(self, without_positions(), start)) as delivered:
            for batch in delivered:
                self.position = positions.popleft()
                yield batch

    def load(self, start: int) -> PositionedBatches:
        """Yield the raw batches from index `start` on, each with the position after it."""
        return self.skip_batches(self.with_positions(self.from_start(), DataPosition()), start)

    def from_start(self) -> Batches:
        """Yield all batches of the epoch."""
        return self.iterate(0)

    def is_repeatable(self) -> bool:
        """Start the epoch twice, and return whether the first batch is the same both times.

        A difference means that the pipeline has hidden state.
        """
        if isinstance(self.iterable, Iterator):
            return False  # An iterator can be started only once, and the saved run had done so.
        found = []
        for _ in range(2):
            with closing(self.from_start()) as batches:
                found.append(fingerprint(next(batches, None)))
        return found[0] == found[1]

    def speedup_hint(self) -> str:
        """Return advice, for the progress log, on how to avoid a long replay."""
        return 'With state_dict and load_state_dict methods, resume="state" would go there at once'

    def changes_batches(self, setting: str) -> bool:
        """Return whether changing a setting, such as `batch_size`, alters the rest of an epoch."""
        return True

    def warn_inexact(self, what: str, cause: str) -> None:
        """Warn, at most once per restore, that the resumed epoch differs from the saved one."""
        self.warnings.warn(
            "data-position",
            f"{what}, so this {type(self.iterable).__name__} may repeat or miss samples in epoch "
            f"{self.epoch}. {cause}",
            once=True,
        )

    def warn_of_changed_data(self, how: str) -> None:
        """Warn that the data is not that of the saved run. `how` says what differs."""
        self.warnings.warn(
            "data-changed",
            f"The data of this {type(self.iterable).__name__} {how} than at the save, so the "
            f"resumed run trains on other data. {changes.DRAWN_ANEW} If you have changed it on "
            'purpose, pass harmless="data-changed" to the manager.',
        )

    def warn_of_different_batches(self, count: int, cause: str = UNREPEATABLE) -> None:
        """Warn that the first `count` batches differ from those that the saved run had loaded."""
        self.warn_inexact(f"The first {count} batches are not those seen before the save", cause)

    def seeded(self, index: int) -> AbstractContextManager[None]:
        """Return a context manager that seeds all RNGs for batch `index`, or -1 for `iter`."""
        self.seed_position = self.epoch, index
        return seeding.Seeded(self.seeds, self.seed_position, self.rngs)

    def start_iterator(self) -> Iterator[object]:
        """Return an iterator for a new pass over the iterable."""
        iterator: Iterator[object] = iter(self.iterable)
        return iterator

    def iterate(self, index: int) -> Batches:
        """Make one pass over the iterable, seeding its batches as numbers `index` and up."""
        if type(self.iterable) in (list, tuple, range):  # Nothing can draw, and seeding is slow.
            yield from self.iterable
            return
        # A generator function starts its workers only when it is asked for its first batch.
        with ExitStack() as starting:
            starting.enter_context(self.pass_context(self))
            starting.enter_context(worker_signals.protect_workers(self.iterable, self.warnings))
            with self.seeded(-1):
                samplers.set_epoch_on_all(self.epoch, self.iterable)
                iterator = self.start_iterator()
            with self.seeded(index):
                batch = next(iterator, END)
        while batch is not END:
            yield batch
            index += 1
            with self.seeded(index), worker_signals.protect_forked_workers(self.warnings):
                batch = next(iterator, END)

    def with_positions(self, batches: Batches, position: DataPosition) -> PositionedBatches:
        """Pair each batch with the position after it, counting on from `position`.

        When the count reaches the saved position, this warns if the hashes differ.
        """
        saved = self.position
        with closing(batches):
            for batch in batches:
                found = fingerprint(batch)
                order = None if position.order is None else seeding.mix(position.order, found)
                position = DataPosition(
                    position.batches + 1, order, position.first if position.batches else found
                )
                if position.batches == saved.batches and saved.order not in (None, order):
                    self.warn_of_different_batches(saved.batches)
                yield batch, position
        self.record_end(position.batches, saved.batches)

    def record_end(self, count: int, saved: int) -> None:
        """Record that the epoch ended after `count` batches. Warn if the saved run had loaded more.

        `saved` is the number of batches that had been loaded at the save.
        """
        self.ended_at = count
        if count < saved:
            what = f"The loader stopped after batch {saved}, but the epoch now has only {count}"
            self.warn_inexact(what, UNREPEATABLE)

    def skip_batches(self, positioned: PositionedBatches, count: int) -> PositionedBatches:
        """Load and discard `count` batches while showing progress, and yield the rest."""
        with closing(positioned):
            if count:
                with replay_progress(count, self.speedup_hint()) as advance:
                    for _ in islice(positioned, count):
                        advance()
            yield from positioned

    def _summary(self) -> object:
        """Return a value that changes when the script replaces or edits the iterable's data."""
        source = getattr(self.iterable, "dataset", self.iterable)
        return changes.attributes(source), fingerprint(source)

    def _renew_warnings(self) -> None:
        """Adopt the `harmless=` of the manager that is saving or restoring, if there is one.

        The loader keeps its own scope, because most of its warnings come later, in the training
        loop, outside any call to the manager.
        """
        scope = current_scope()
        self.warnings = (self.warnings if scope is _PROCESS_SCOPE else scope).fresh()

    def _check_after_restore(self) -> None:
        """Warn if the loader's settings changed mid-epoch, or its epochs are not repeatable."""
        self._restored, now = False, samplers.layout_of(self.iterable)
        for name, then in self._saved_layout.items():
            change = f"{name} was {then} at the save and is {now.get(name)} now"
            if now.get(name) != then and self.position.batches and self.changes_batches(name):
                self.warn_inexact(f"The loader's {change}", "Change it only between two epochs.")
            elif now.get(name) != then:
                log.info(f"The loader's {change}, which loses no samples")
        # At an epoch's start there is no saved batch to compare with.
        if not self.epoch or self.position.batches:
            return
        # The script itself may have changed the data for this epoch.
        is_untouched = self._at_restore == self._summary()
        if not self.is_repeatable():
            self.warn_inexact("It does not begin an epoch in the same way each time", UNREPEATABLE)
        elif is_untouched and self._saved_data and self._differs_from(self._saved_data):
            self.warn_of_changed_data("has other batches")

    def _differs_from(self, saved: dict[str, int]) -> bool:
        """Return whether the iterable does not fit a result of `data_state`."""
        if "values" in saved:
            return fingerprint(self.iterable) not in (None, saved["values"])
        return changes.always_differs(saved["first"], self._first_batches(saved["epoch"]))

    def _first_batches(self, epoch: int) -> Iterator[int | None]:
        """Start an earlier epoch again and again, and yield its first batch's fingerprint."""
        current = self.epoch
        while True:
            self.epoch = epoch
            try:
                with seeding.preserved(self.restored_rngs), closing(self.iterate(0)) as batches:
                    found = fingerprint(next(batches, None))
            finally:
                self.epoch = current
            yield found


@contextmanager
def replay_progress(total: int, speedup_hint: str) -> Iterator[Callable[[], None]]:
    """Show the progress of a replay, as log lines and, on a terminal, as a bar.

    The context manager yields a function to call after each batch.
    """
    done, next_line = 0, time.monotonic() + _FIRST_LINE_SECONDS

    def advance() -> None:
        nonlocal done, next_line
        done += 1
        if time.monotonic() >= next_line:
            next_line = time.monotonic() + _LATER_LINE_SECONDS
            log.notice(f"Replaying the data: batch {done:,} of {total:,}. {speedup_hint}.")
        bar.advance(1)

    with ProgressBar("Replaying the data", total, None) as bar:
        yield advance
