"""The base of all feeds, which resumes any iterable by running its epoch again."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from itertools import islice
from typing import Any

from keepstep.data import parts, seeding
from keepstep.data.witness import Mark, fingerprint
from keepstep.graph.digest import digest
from keepstep.runtime import log
from keepstep.runtime.warnings import warn

END = object()
Batches = Generator[Any, None, None]
Marked = Generator[tuple[Any, Mark], None, None]

UNREPEATABLE = (
    "Either the data has changed, or the pipeline has state that it hides: a shuffle with no "
    "seed, a count of its own epochs, persistent workers, or a generator that runs only once. "
    "Give it a seed and a set_epoch method, or a state_dict."
)


def _as_they_are(feed: "Feed", batches: Batches, start: int) -> Batches:
    return batches


def _no_progress(total: int, faster_choice: str) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


class Feed:
    """Gives the batches of an iterable's epoch from any index on, and checks its way back.

    Attributes:
        seeds: The base seeds, as `seeding.Seeded` takes them.
        own: The generator objects that the iterable holds.
        resume: The loader's `resume`.
        epoch: The epoch that `mark` is in.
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
    portable = False
    # Whether starting again at a later batch is cheaper than drawing those in between.
    jumps = False

    def __init__(self, iterable: Any, own: list[Any] | None = None) -> None:
        self.iterable = iterable
        self.own = seeding.own_generators(iterable) if own is None else own
        self.seeds: dict[str, int] = {}
        self.resume, self.knows_ranks = "auto", parts.rank_of(iterable) is not None
        self.epoch, self.mark, self.ended_at, self.position = 0, Mark(), 0, (0, -1)
        self.deliver: Callable[[Feed, Batches, int], Batches] = _as_they_are
        self.starting: Callable[[Feed], AbstractContextManager[object]] = nullcontext
        self.progress = _no_progress
        self._restored = False  # Whether it has drawn nothing since a restore.
        self._saved_layout: dict[str, int] = {}
        self._told = False

    def first_seeds(self) -> dict[str, int]:
        """Take a seed from each generator, so that seeding that one fixes its stream here."""
        seeds = {name: g.draw() for name, g in seeding.global_generators().items()}
        return seeds | {"": seeding.mix(digest(self.own)) if self.own else seeds["python"]}

    def has_state(self) -> bool:
        """Whether it can resume through the iterable's own state."""
        return False

    def length(self) -> int | None:
        """How many batches this epoch has, if that is certain."""
        return len(self.iterable) if isinstance(self.iterable, list | tuple | range) else None

    def get_state(self) -> dict[str, Any]:
        """What it takes, beside the epoch and the index, to go on from there."""
        layout = self._saved_layout if self._restored else parts.layout_of(self.iterable)
        return {"seeds": dict(self.seeds), "layout": dict(layout), **self.mark._asdict()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Put back what `get_state` gave, with the loader's epoch and index."""
        self.seeds, self.epoch = dict(state["seeds"]), state["epoch"]
        count = state.get("batches", state["index"])
        order = state.get("order", None if count else 0)
        self.mark = Mark(count, order, state.get("first"), state.get("last"))
        self._saved_layout, self._restored, self._told = dict(state.get("layout", {})), True, False

    def turn_to(self, epoch: int) -> None:
        """Leave the current epoch, at its end or before, for the start of another."""
        if self._restored and self.mark.batches and epoch > self.epoch:
            self._restored = not self.catch_up()
        self.epoch, self.mark, self.ended_at = epoch, Mark(), 0

    def catch_up(self) -> bool:
        """Go through the saved part of this epoch, if the next depends on it. Returns whether."""
        return False

    def batches(self, start: int) -> Batches:
        """The batches of the epoch, from index `start` on."""
        marks: deque[Mark] = deque()  # A library's wrapper may fetch ahead.

        def unmarked() -> Batches:
            with closing(self.load(start)) as loaded:
                for batch, mark in loaded:
                    marks.append(mark)
                    yield batch

        if self._restored:
            self._check_on_return()
        with closing(self.deliver(self, unmarked(), start)) as delivered:
            for batch in delivered:
                self.mark = marks.popleft()
                yield batch

    def load(self, start: int) -> Marked:
        """Those batches as the iterable gives them, each with the mark that it reaches."""
        return self.dropping(self.witnessed(self.from_start(), Mark()), start)

    def from_start(self) -> Batches:
        """All batches of the epoch."""
        return self.run(0)

    def is_repeatable(self) -> bool:
        """Whether starting the epoch twice gives the same, as it would not with hidden state."""
        if isinstance(self.iterable, Iterator):
            return False  # It can be started only once, and the saved run had done so.
        found = []
        for _ in range(2):
            with closing(self.from_start()) as batches:
                found.append(fingerprint(next(batches, None)))
        return found[0] == found[1]

    def faster_choice(self) -> str:
        """What would spare a user a long replay."""
        return 'With state_dict and load_state_dict methods, resume="state" would go there at once'

    def matters(self, setting: str) -> bool:
        """Whether a change of this part of the layout moves the rest of an epoch."""
        return True

    def tell(self, what: str, cause: str) -> None:
        """Warn that the resumed epoch is not the saved one, unless that has been said."""
        if not self._told:
            self._told = True
            kind = type(self.iterable).__name__
            warn(
                "data-position",
                f"{what}, so this {kind} may repeat or miss samples in epoch {self.epoch}. {cause}",
            )

    def tell_of_other_batches(self, count: int, cause: str = UNREPEATABLE) -> None:
        """Warn that the way back has not led through the saved batches."""
        self.tell(f"The first {count} batches are not those seen before the save", cause)

    def seeded(self, index: int) -> AbstractContextManager[None]:
        """The random streams for one batch. Index -1 is for starting the epoch."""
        self.position = self.epoch, index
        return seeding.Seeded(self.seeds, self.position, self.own)

    def start_iterator(self) -> Iterator[Any]:
        """Begin a pass over the iterable."""
        iterator: Iterator[Any] = iter(self.iterable)
        return iterator

    def run(self, index: int) -> Batches:
        """A pass over the iterable, whose first batch has this index."""
        # A generator starts its workers only when it is asked for a batch.
        with ExitStack() as starting:
            starting.enter_context(self.starting(self))
            starting.enter_context(parts.starting_workers(self.iterable))
            with self.seeded(-1):
                parts.announce_epoch(self.epoch, self.iterable)
                iterator = self.start_iterator()
            with self.seeded(index):
                batch = next(iterator, END)
        while batch is not END:
            yield batch
            index += 1
            with self.seeded(index), parts.forking_workers():
                batch = next(iterator, END)

    def witnessed(self, batches: Batches, mark: Mark) -> Marked:
        """Mark the batches that follow a mark, and compare them with the saved one on the way."""
        saved = self.mark
        with closing(batches):
            for batch in batches:
                found = fingerprint(batch)
                order = None if mark.order is None else seeding.mix(mark.order, found)
                mark = Mark(mark.batches + 1, order, mark.first if mark.batches else found)
                if mark.batches == saved.batches and saved.order not in (None, order):
                    self.tell_of_other_batches(saved.batches)
                yield batch, mark
        self.note_end(mark.batches, saved.batches)

    def note_end(self, count: int, saved: int) -> None:
        """Note that the epoch has run out, which may be before the saved batch."""
        self.ended_at = count
        if count < saved:
            what = f"The loader stopped after batch {saved}, but the epoch now has only {count}"
            self.tell(what, UNREPEATABLE)

    def dropping(self, marked: Marked, count: int) -> Marked:
        """Draw and drop so many batches, and give the rest."""
        with closing(marked):
            if count:
                with self.progress(count, self.faster_choice()) as advance:
                    for _ in islice(marked, count):
                        advance()
            yield from marked

    def _check_on_return(self) -> None:
        self._restored, now = False, parts.layout_of(self.iterable)
        for name, then in self._saved_layout.items():
            change = f"{name} was {then} at the save and is {now.get(name)} now"
            if now.get(name) != then and self.mark.batches and self.matters(name):
                self.tell(f"The loader's {change}", "Change it only between two epochs.")
            elif now.get(name) != then:
                log.info(f"The loader's {change}, which loses no samples")
        # At an epoch's start there is no saved batch to compare with.
        if self.epoch and not self.mark.batches and not self.is_repeatable():
            self.tell("It does not begin an epoch in the same way each time", UNREPEATABLE)
