"""Ways to start an epoch of some iterable at a given batch."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from keepstep.adapters import seeding, shielding
from keepstep.adapters.python.objects import has_state_dict
from keepstep.errors import warn
from keepstep.graph import registry
from keepstep.graph.digest import digest

_END = object()


class Feed:
    """Replays any iterable: it runs the epoch again, and drops the batches already seen.

    Attributes:
        seeds: The base seeds, as `seeding.seeded` takes them.
        own: The generator objects that the iterable holds.
    """

    method = "replay"
    # Whether it can go on from any rank's state, on any number of ranks.
    portable = False

    def __init__(self, iterable: Any, own: list[Any] | None = None) -> None:
        self.iterable = iterable
        self.own = seeding.own_generators(iterable) if own is None else own
        self.seeds = self.first_seeds()

    def first_seeds(self) -> dict[str, int]:
        """Take a seed from each generator, so that seeding that one fixes its stream here."""
        seeds = {name: g.draw() for name, g in seeding.global_generators().items()}
        return seeds | {"": seeding.mix(digest(self.own)) if self.own else seeds["python"]}

    def get_state(self, epoch: int, index: int) -> dict[str, Any]:
        """What it takes, beside the epoch and the index, to go on from there."""
        return {"seeds": dict(self.seeds)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Put back what `get_state` gave."""
        self.seeds = dict(state["seeds"])

    def seeded(self, epoch: int, index: int) -> AbstractContextManager[None]:
        """The random streams for one batch. Index -1 is for starting the epoch."""
        return seeding.seeded(self.seeds, (epoch, index), self.own)

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """The batches of an epoch, from index `start` on."""
        count = 0
        for count, batch in enumerate(self._run(epoch, 0), 1):
            if count > start:
                yield batch
        if count < start:
            warn(f"The loader stopped after batch {start}, but epoch {epoch} now has only {count}.")

    def _run(self, epoch: int, index: int) -> Iterator[Any]:
        with self.seeded(epoch, -1), starting_workers(self.iterable):
            announce_epoch(epoch, self.iterable)
            iterator = iter(self.iterable)
        while True:
            # A generator starts its workers only when it is asked for a batch.
            with self.seeded(epoch, index), shielding.forks_shielded():
                batch = next(iterator, _END)
            if batch is _END:
                return
            yield batch
            index += 1


class StatefulFeed(Feed):
    """For an iterable that finds its own way back, by the `state_dict` of some holder."""

    method = "state_dict"

    def __init__(self, iterable: Any, holder: Any) -> None:
        super().__init__(iterable, own=[])
        self._holder, self._loaded = holder, False

    def get_state(self, epoch: int, index: int) -> dict[str, Any]:
        # Some start their iterator when asked for their state.
        with self.seeded(epoch, -1), starting_workers(self.iterable):
            return super().get_state(epoch, index) | {"iterable": self._holder.state_dict()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._holder.load_state_dict(state["iterable"])
        super().set_state(state)
        self._loaded = True

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        # A state from between two epochs may mean "at the end of the last one".
        again, self._loaded = self._loaded and start == 0 and epoch > 0, False
        for batch in self._run(epoch, start):
            again = False
            yield batch
        if again:
            yield from self._run(epoch, start)


@contextmanager
def starting_workers(iterable: object) -> Iterator[None]:
    """A block in which an iterable may start workers, which are then to outlast a preemption."""
    with shielding.forks_shielded(), ExitStack() as stack:
        for capabilities in list(registry.capabilities.values()):
            if capabilities.shield_workers is not None:
                stack.enter_context(capabilities.shield_workers(iterable))
        yield


def announce_epoch(epoch: int, iterable: Any) -> None:
    """Call `set_epoch` on an iterable, and on its samplers and its dataset, where they have it."""
    parts = {id(part): part for part in (iterable, *samplers_of(iterable))}
    dataset = getattr(iterable, "dataset", None)
    for part in (parts | {id(dataset): dataset}).values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def samplers_of(loader: Any) -> list[Any]:
    """A loader's batch sampler and sampler, and those that they wrap."""
    found: dict[int, Any] = {}
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        while sampler is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            sampler = getattr(sampler, "sampler", None)
    return list(found.values())


def feed_for(iterable: Any) -> Feed:
    """The cheapest exact way to resume this iterable."""
    registry.load_imported_frameworks()
    if has_state_dict(iterable):
        return StatefulFeed(iterable, iterable)
    for capabilities in registry.capabilities.values():
        if capabilities.feed is not None and isinstance(feed := capabilities.feed(iterable), Feed):
            return feed
    return Feed(iterable)
