"""The base of all feeds, which resumes any iterable by running its epoch again."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import Context
from itertools import islice
from typing import Any

from keepstep.data import samplers, seeding, worker_signals
from keepstep.data.position import DataPosition, fingerprint
from keepstep.graph.digest import digest
from keepstep.runtime import log
from keepstep.runtime.warnings import current_scope
from keepstep.storage.progress import ProgressBar

_FIRST_LINE_SECONDS, _LATER_LINE_SECONDS = 1.0, 60.0
# The scope that is current when no manager or callback is at work.
_PROCESS_SCOPE = Context().run(current_scope)

END = object()
Batches = Generator[Any, None, None]
PositionedBatches = Generator[tuple[Any, DataPosition], None, None]

UNREPEATABLE = (
    "Either the data has changed, or the pipeline has state that it hides: a shuffle with no "
    "seed, a count of its own epochs, persistent workers, or a generator that runs only once. "
    "Give it a seed and a set_epoch method, or a state_dict."
)


def _unwrapped(strategy: "ResumeStrategy", batches: Batches, start: int) -> Batches:
    return batches


class ResumeStrategy:
    """Gives the batches of an iterable's epoch from any index on, and checks its way back.

    Attributes:
        seeds: The base seeds, as `seeding.Seeded` takes them.
        own: The generator objects that the iterable holds.
        resume: The loader's `resume`.
        epoch: The epoch that `position` is in.
        mark: How far that epoch has come.
        ended_at: How many batches the last epoch to run out had.
        position: The epoch and the index of the batch that is being made.
        deliver: Takes the batches, and the index of the first, through a library's wrapper.
        starting: Gives a block in which a pass over the iterable begins.
        progress: Gives a block for a replay of so many batches, with a function to count each.
        knows_ranks: Whether the iterable is known to give each rank the share that is meant.
    """

    # The name by which a checkpoint says which feed it needs.
    method = "replay"
    # Whether it can go on from any rank's state, on any number of ranks.
    is_portable = False
    # Whether starting again at a later batch is cheaper than drawing those in between.
    can_seek = False

    def __init__(self, iterable: Any, rngs: list[Any] | None = None) -> None:
        self.iterable = iterable
        self.rngs = seeding.held_rngs(iterable) if rngs is None else rngs
        self.seeds: dict[str, int] = {}
        self.resume, self.is_sharded = "auto", samplers.rank_of(iterable) is not None
        self.epoch, self.position, self.ended_at, self.seed_position = 0, DataPosition(), 0, (0, -1)
        self.wrap_batches: Callable[[ResumeStrategy, Batches, int], Batches] = _unwrapped
        self.pass_context: Callable[[ResumeStrategy], AbstractContextManager[object]] = nullcontext
        self.warnings = current_scope().fresh()
        self._restored = False  # Whether it has drawn nothing since a restore.
        self._saved_layout: dict[str, int] = {}

    def draw_base_seeds(self) -> dict[str, int]:
        """Take a seed from each generator, so that seeding that one fixes its stream here."""
        seeds = {name: g.draw() for name, g in seeding.global_rngs().items()}
        return seeds | {"": seeding.mix(digest(self.rngs)) if self.rngs else seeds["python"]}

    def has_state(self) -> bool:
        """Whether it can resume through the iterable's own state."""
        return False

    def length(self) -> int | None:
        """How many batches this epoch has, if that is certain."""
        return len(self.iterable) if isinstance(self.iterable, list | tuple | range) else None

    def get_state(self) -> dict[str, Any]:
        """What it takes, beside the epoch and the index, to go on from there."""
        if not self.warnings.has_warned("data-position"):
            self._renew_warnings()
        layout = self._saved_layout if self._restored else samplers.layout_of(self.iterable)
        return {"seeds": dict(self.seeds), "layout": dict(layout), **self.position._asdict()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Put back what `get_state` gave, with the loader's epoch and index."""
        self.seeds, self.epoch = dict(state["seeds"]), state["epoch"]
        count = state.get("batches", state["index"])
        order = state.get("order", None if count else 0)
        self.position = DataPosition(count, order, state.get("first"), state.get("last"))
        self._saved_layout, self._restored = dict(state.get("layout", {})), True
        self._renew_warnings()

    def start_epoch(self, epoch: int) -> None:
        """Leave the current epoch, at its end or before, for the start of another."""
        if self._restored and self.position.batches and epoch > self.epoch:
            self._restored = not self.catch_up()
        self.epoch, self.position, self.ended_at = epoch, DataPosition(), 0

    def catch_up(self) -> bool:
        """Go through the saved part of this epoch, if the next depends on it. Returns whether."""
        return False

    def batches(self, start: int) -> Batches:
        """The batches of the epoch, from index `start` on."""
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
        """Those batches as the iterable gives them, each with the mark that it reaches."""
        return self.skip_batches(self.with_positions(self.from_start(), DataPosition()), start)

    def from_start(self) -> Batches:
        """All batches of the epoch."""
        return self.iterate(0)

    def is_repeatable(self) -> bool:
        """Whether starting the epoch twice gives the same, as it would not with hidden state."""
        if isinstance(self.iterable, Iterator):
            return False  # It can be started only once, and the saved run had done so.
        found = []
        for _ in range(2):
            with closing(self.from_start()) as batches:
                found.append(fingerprint(next(batches, None)))
        return found[0] == found[1]

    def speedup_hint(self) -> str:
        """What would spare a user a long replay."""
        return 'With state_dict and load_state_dict methods, resume="state" would go there at once'

    def changes_batches(self, setting: str) -> bool:
        """Whether a change of this part of the layout moves the rest of an epoch."""
        return True

    def warn_inexact(self, what: str, cause: str) -> None:
        """Warn that the resumed epoch is not the saved one, unless that has been said."""
        self.warnings.warn(
            "data-position",
            f"{what}, so this {type(self.iterable).__name__} may repeat or miss samples in epoch "
            f"{self.epoch}. {cause}",
            once=True,
        )

    def warn_of_different_batches(self, count: int, cause: str = UNREPEATABLE) -> None:
        """Warn that the way back has not led through the saved batches."""
        self.warn_inexact(f"The first {count} batches are not those seen before the save", cause)

    def seeded(self, index: int) -> AbstractContextManager[None]:
        """The random streams for one batch. Index -1 is for starting the epoch."""
        self.seed_position = self.epoch, index
        return seeding.Seeded(self.seeds, self.seed_position, self.rngs)

    def start_iterator(self) -> Iterator[Any]:
        """Begin a pass over the iterable."""
        iterator: Iterator[Any] = iter(self.iterable)
        return iterator

    def iterate(self, index: int) -> Batches:
        """A pass over the iterable, whose first batch has this index."""
        # A generator starts its workers only when it is asked for a batch.
        with ExitStack() as starting:
            starting.enter_context(self.pass_context(self))
            starting.enter_context(worker_signals.starting_workers(self.iterable, self.warnings))
            with self.seeded(-1):
                samplers.set_epoch_on_all(self.epoch, self.iterable)
                iterator = self.start_iterator()
            with self.seeded(index):
                batch = next(iterator, END)
        while batch is not END:
            yield batch
            index += 1
            with self.seeded(index), worker_signals.forking_workers(self.warnings):
                batch = next(iterator, END)

    def with_positions(self, batches: Batches, position: DataPosition) -> PositionedBatches:
        """Mark the batches that follow a mark, and compare them with the saved one on the way."""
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
        """Note that the epoch has run out, which may be before the saved batch."""
        self.ended_at = count
        if count < saved:
            what = f"The loader stopped after batch {saved}, but the epoch now has only {count}"
            self.warn_inexact(what, UNREPEATABLE)

    def skip_batches(self, positioned: PositionedBatches, count: int) -> PositionedBatches:
        """Draw and drop so many batches, and give the rest."""
        with closing(positioned):
            if count:
                with replay_progress(count, self.speedup_hint()) as advance:
                    for _ in islice(positioned, count):
                        advance()
            yield from positioned

    def _renew_warnings(self) -> None:
        """Follow the `harmless=` of the manager that is saving or restoring, if there is one.

        Most of the warnings come later, in the training loop, when no manager is at work.
        """
        scope = current_scope()
        self.warnings = (self.warnings if scope is _PROCESS_SCOPE else scope).fresh()

    def _check_after_restore(self) -> None:
        self._restored, now = False, samplers.layout_of(self.iterable)
        for name, then in self._saved_layout.items():
            change = f"{name} was {then} at the save and is {now.get(name)} now"
            if now.get(name) != then and self.position.batches and self.changes_batches(name):
                self.warn_inexact(f"The loader's {change}", "Change it only between two epochs.")
            elif now.get(name) != then:
                log.info(f"The loader's {change}, which loses no samples")
        # At an epoch's start there is no saved batch to compare with.
        if self.epoch and not self.position.batches and not self.is_repeatable():
            self.warn_inexact("It does not begin an epoch in the same way each time", UNREPEATABLE)


@contextmanager
def replay_progress(total: int, speedup_hint: str) -> Iterator[Callable[[], None]]:
    """A block with a function to call for each batch. A job's log gets lines, a terminal a bar."""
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
