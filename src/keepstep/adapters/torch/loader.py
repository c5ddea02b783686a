"""Resuming a map-style `DataLoader` at any batch, without loading those before it.

The loader's own samplers still choose the indices, and its dataset and `collate_fn` still make
the batches. But each does so under a seed made from the epoch and the batch's index, so a batch
is the same whichever worker makes it, and whatever that worker did before.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from keepstep.adapters import feeds, seeding
from keepstep.adapters.python.objects import has_state_dict
from keepstep.adapters.torch import resharding
from keepstep.errors import warn
from keepstep.graph.copies import independent_copy
from keepstep.graph.digest import digest

# How many batches of indices to draw under one seed. Seeding costs more than drawing does.
_DRAW = 64
_COPIED = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class _Batches:
    """The dataset that workers get. To a `worker_init_fn` it looks like the user's own."""

    __getitems__ = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        own = seeding.own_generators(loader.dataset, loader.collate_fn)
        parts = loader.dataset, loader.collate_fn, loader.batch_sampler is not None, own
        self.__dict__["_keepstep"] = parts

    def __getitem__(self, task: tuple[dict[str, int], object, Any]) -> Any:
        (dataset, collate, batched, own), (seeds, position, indices) = self._keepstep, task
        with seeding.seeded(seeds, position, own):
            if not batched:
                return collate(dataset[indices])
            many = getattr(dataset, "__getitems__", None)
            return collate(many(indices) if many else [dataset[index] for index in indices])

    def __len__(self) -> int:
        return len(self._keepstep[0])

    def __getattr__(self, name: str) -> Any:
        if "_keepstep" not in self.__dict__ or name.startswith("__"):  # As in unpickling.
            raise AttributeError(name)
        return getattr(self._keepstep[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._keepstep[0], name, value)


class _Tasks:
    """The sampler of the inner loader. It hands on whatever the feed has planned."""

    def __init__(self) -> None:
        self.planned: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.planned


def _as_it_is(batch: Any) -> Any:
    return batch


class MapFeed(feeds.Feed):
    """Skips batches by skipping their indices."""

    method = "index"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._samplers = feeds.samplers_of(loader)
        own = seeding.own_generators(loader.generator, *self._samplers, besides=loader.dataset)
        super().__init__(loader, own)
        self._tasks = _Tasks()
        self._inner: DataLoader[Any] | None = None
        # A hash of the indices of this epoch's batches so far, unless they were another rank's.
        self._order: int | None = 0
        self._samplers_at_start: list[Any] | None = None
        self._cut = resharding.cut_of(loader)
        self.portable = self._cut is not None

    def first_seeds(self) -> dict[str, int]:
        # As with the bare loader, everything follows from its generator, or else PyTorch's.
        drawn = None if self.own else seeding.global_generators()["torch"].draw()
        return {"": seeding.mix(drawn, digest(self.own))}

    def get_state(self, epoch: int, index: int) -> dict[str, Any]:
        started = self._samplers_at_start if index else None
        state = {
            "order": self._order if index else 0,
            "samplers": started or self._sampler_states(),
        }
        if self._cut is not None:
            state["cut"] = list(self._cut if index else self._cut[:2])
            state["rank"] = self._rank()
        return super().get_state(epoch, index) | state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._order, self._samplers_at_start = state["order"], state["samplers"]
        self._rewind_samplers()
        self._cut = now = resharding.cut_of(self.iterable)
        if now is not None and "cut" in state:
            saved = resharding.Cut(*state["cut"])
            self._cut = saved.continued(state["index"], now)
            if self._cut != saved or state["rank"] != self._rank():
                self._order = None

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        if start:
            self._rewind_samplers()
        else:
            self._order, self._samplers_at_start = 0, self._sampler_states()
            self._cut = resharding.cut_of(self.iterable)
        feeds.announce_epoch(epoch, self.iterable)
        orders: deque[int] = deque()
        self._tasks.planned = self._plan(epoch, start, orders)
        inner = self._inner_loader()
        assert inner.generator is not None
        inner.generator.manual_seed(seeding.mix(self.seeds[""], epoch))
        with feeds.starting_workers(inner):
            loaded = iter(inner)
        for batch in loaded:
            self._order = orders.popleft()
            yield batch

    def _stateful_samplers(self) -> list[Any]:
        return [sampler for sampler in self._samplers if has_state_dict(sampler)]

    def _sampler_states(self) -> list[Any]:
        return [independent_copy(sampler.state_dict()) for sampler in self._stateful_samplers()]

    def _rewind_samplers(self) -> None:
        for sampler, state in zip(
            self._stateful_samplers(), self._samplers_at_start or (), strict=False
        ):
            sampler.load_state_dict(independent_copy(state))

    def _rank(self) -> int:
        return next(
            (s.rank for s in self._samplers if isinstance(getattr(s, "rank", None), int)), 0
        )

    def _plan(self, epoch: int, start: int, orders: deque[int]) -> Iterator[Any]:
        # Ranks are often seeded alike, and should not then augment alike.
        rank, indices, order = self._rank(), self._indices(epoch), 0
        first = self._cut.first if self._cut else 0
        if self._cut and first:
            indices = resharding.rest_of_epoch(self.iterable, self._cut)
        for batch in itertools.islice(indices, start - first):
            order = _extend(order, batch)
        if self._order not in (order, None):
            warn(
                f"The first {start} batches of epoch {epoch} are not those seen before the save, "
                "so the rest of this epoch may repeat or miss samples. The dataset, the batch size "
                "or the sampler has changed, or the sampler has state that it hides."
            )
        for index, batch in enumerate(indices, start):
            order = _extend(order, batch)
            orders.append(order)
            yield self.seeds, (epoch, index, rank), batch

    def _indices(self, epoch: int) -> Iterator[Any]:
        loader = self.iterable
        with self.seeded(epoch, -1):
            source = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        for round_ in itertools.count():
            with self.seeded(epoch, round_):
                # Copied, since a sampler may fill one list again and again.
                drawn = [list(b) if type(b) is list else b for b in itertools.islice(source, _DRAW)]
            yield from drawn
            if len(drawn) < _DRAW:
                return

    def _inner_loader(self) -> DataLoader[Any]:
        if self._inner is None:
            settings = {name: getattr(self.iterable, name) for name in _COPIED}
            self._inner = DataLoader(
                _Batches(self.iterable),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_as_it_is,
                generator=torch.Generator(),
                **settings,
            )
        return self._inner


def _extend(order: int, batch: Any) -> int:
    """Add a batch to the hash of an epoch's order. Only whole numbers print alike everywhere."""
    indices = batch.tolist() if hasattr(batch, "tolist") else batch
    indices = indices if isinstance(indices, list) else [indices]
    return seeding.mix(order, [int(i) if isinstance(i, Integral) else 0 for i in indices])


def feed_for(iterable: Any) -> feeds.Feed | None:
    """A feed for a loader whose way of iterating is the stock one, unless it must be replayed."""
    if not (isinstance(iterable, DataLoader) and type(iterable).__iter__ is DataLoader.__iter__):
        return None
    if not isinstance(iterable.dataset, IterableDataset):
        return MapFeed(iterable)
    if has_state_dict(iterable.dataset) and iterable.num_workers == 0:  # Workers have copies.
        return feeds.StatefulFeed(iterable, iterable.dataset)
    return None
