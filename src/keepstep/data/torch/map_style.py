"""Resuming a map-style `DataLoader` at any batch, without loading the earlier batches.

The loader's own samplers still choose the indices, and its dataset and `collate_fn` still build the
batches. But each runs under a seed derived from the epoch and the batch's index. So a batch is the
same no matter which worker loads it, or what that worker has loaded before.
"""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader

from keepstep.adapters.python.objects import has_state_dict
from keepstep.data import changes, samplers, seeding, worker_signals
from keepstep.data.position import DataPosition, fingerprint
from keepstep.data.replay import PositionedBatches, ResumeStrategy
from keepstep.data.torch import resharding
from keepstep.data.torch.dataset_check import DatasetCheck
from keepstep.data.torch.seeded_batches import SeededBatches, Task, WorkerInit
from keepstep.graph.copies import independent_copy
from keepstep.graph.digest import digest
from keepstep.graph.introspection import package_of

# How many batches of indices to draw under one seed. Seeding costs more than drawing does.
_DRAW = 64
_COPIED = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_OTHER_INDICES = (
    f"The dataset or the sampler has changed, or the sampler has hidden state. {changes.DRAWN_ANEW}"
)
_UNSEEDED = (
    "The dataset draws from a generator that it gets only in a worker, or late. Make that "
    "generator in the dataset's __init__, where it is seeded for each batch."
)


class _TaskSampler:
    """The sampler of the inner loader. It yields the tasks that the strategy has planned."""

    def __init__(self) -> None:
        self.planned: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        return self.planned


def _identity(batch: Any) -> object:
    return batch


class IndexStrategy(ResumeStrategy):
    """Skips batches by skipping their sample indices.

    It loads the skipped batches anyway with `resume="replay"`, or if the dataset has an RNG that
    cannot be seeded for each batch. In the second case, the position includes the fingerprint of
    the most recent batch.
    """

    method, can_seek = "index", True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._samplers = samplers.samplers_of(loader)
        rngs = seeding.held_rngs(loader.generator, *self._samplers, besides=loader.dataset)
        super().__init__(loader, rngs)
        self._tasks = _TaskSampler()
        self._inner: DataLoader[Any] | None = None
        self._inner_settings: list[object] = []
        self._samplers_at_start: list[Any] | None = None
        self._sharding = resharding.sharding_of(loader)
        self.is_portable = self._sharding is not None
        self._unseeded = False
        self._dataset_check = DatasetCheck(loader)

    def draw_base_seeds(self) -> dict[str, int]:
        # As in the unwrapped loader, all seeds derive from its `generator`, or else from PyTorch's
        # global RNG.
        drawn = None if self.rngs else seeding.global_rngs()["torch"].draw()
        return {"": seeding.mix(drawn, digest(self.rngs))}

    def length(self) -> int | None:
        try:
            return None if self._sharding and self._sharding.first else len(self.iterable)
        except TypeError:  # The sampler has no length.
            return None

    def get_state(self) -> dict[str, Any]:
        state = {
            "samplers": self._samplers_at_start or self._sampler_states(),
            "sampler_seeds": [sampler.initial_seed for sampler in self._seedable_samplers()],
            "unseeded": self._unseeded,
        }
        if self._sharding is not None:
            state |= {"cut": list(self._sharding), "rank": self._rank()}
        return super().get_state() | state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._samplers_at_start, self._unseeded = state["samplers"], state.get("unseeded", False)
        self._rewind_samplers()
        seeds = state.get("sampler_seeds", ())
        for sampler, seed in zip(self._seedable_samplers(), seeds, strict=False):
            sampler.initial_seed = seed
        self._sharding = now = resharding.sharding_of(self.iterable)
        if now is not None and "cut" in state and state["index"]:
            saved = resharding.EpochSharding(*state["cut"])
            self._sharding = saved.continued(state["index"], now)
            if self._sharding != saved or state["rank"] != self._rank():
                self.position = DataPosition(self.position.batches, None)

    def data_state(self) -> dict[str, Any]:
        return self._dataset_check.get_state()

    def set_data_state(self, state: dict[str, Any] | None) -> None:
        self._dataset_check.set_state(state)

    def start_epoch(self, epoch: int) -> None:
        super().start_epoch(epoch)
        self._samplers_at_start, self._sharding = None, resharding.sharding_of(self.iterable)

    def catch_up(self) -> bool:
        if carries_over := bool(self._stateful_samplers()):
            deque(itertools.islice(self._indices(), self.position.batches), maxlen=0)
        return carries_over

    def is_repeatable(self) -> bool:
        if self._unseeded and self.iterable.persistent_workers:
            self.warn_inexact("Its workers begin again", _UNSEEDED)
        first, second = (_hash_of(itertools.islice(self._indices(), _DRAW)) for _ in range(2))
        return first == second

    def changes_batches(self, setting: str) -> bool:
        return self._unseeded or (setting == "batch_size" and not self.is_portable)

    def speedup_hint(self) -> str:
        if self._unseeded:
            return _UNSEEDED.removesuffix(".")
        return 'resume="auto" would go there without loading them, and lose only hidden state'

    def load(self, start: int) -> PositionedBatches:
        first = self._sharding.first if self._sharding else 0
        if first > start:  # The earlier batches were sharded for another world size or batch size.
            start = first
        loads_from = first if self.resume == "replay" or self._unseeded else start
        return self.skip_batches(self._load_from(loads_from), start - loads_from)

    def _load_from(self, start: int) -> PositionedBatches:
        """Yield the batches from `start` on with their positions, loading no earlier batch."""
        saved, positions = self.position, deque[tuple[DataPosition, Task]]()
        self._dataset_check.before_loading()
        self._tasks.planned = self._plan(self._indices(), start, positions)
        inner = self._inner_loader()
        assert inner.generator is not None
        inner.generator.manual_seed(seeding.mix(self.seeds[""], self.epoch))
        with worker_signals.protect_workers(inner, self.warnings):
            loaded = iter(inner)
        for count, (batch, is_seeded) in enumerate(loaded):
            position, task = positions.popleft()
            self._unseeded |= not is_seeded
            if self._unseeded:
                position = position._replace(last=fingerprint(batch))
                if position.batches == saved.batches and saved.last not in (None, position.last):
                    self.warn_of_different_batches(saved.batches, _UNSEEDED)
            if not count:
                self._check_dataset(task, batch, in_new_epoch=not saved.batches)
            if position.batches == 1:
                self._dataset_check.record_first_batch(self.epoch, self._rank(), task[2], batch)
            yield batch, position

    def _check_dataset(self, task: Task, batch: object, *, in_new_epoch: bool) -> None:
        """Warn if the dataset has changed since the save, given the first batch of a pass."""
        has_warned = self.warnings.has_warned("data-position")
        reload = None if self._unseeded or has_warned else self._reload
        check = self._dataset_check
        how = check.compare(self.seeds, (task, batch), reload, in_new_epoch=in_new_epoch)
        if how is not None or has_warned:
            check.forget_first_batch()
        if how is not None and not has_warned:
            self.warn_of_changed_data(how)

    def _reload(self, task: Task) -> Generator[int | None, None, None]:
        """Load one batch again and again, and yield its fingerprints.

        If the loader has workers, a new worker does that. So the dataset opens no file in this
        process, and the loader's own workers are not disturbed.
        """
        loader = self.iterable
        settings: dict[str, Any] = {}
        if loader.num_workers:
            settings = {"num_workers": 1, "prefetch_factor": 1, "timeout": loader.timeout}
            settings["multiprocessing_context"] = loader.multiprocessing_context
        again = self._task_loader(itertools.repeat(task), settings)
        assert again.generator is not None
        again.generator.manual_seed(seeding.mix(self.seeds[""], task[1][0]))
        with seeding.preserved(self.restored_rngs):
            with worker_signals.protect_workers(again, self.warnings):
                loaded = iter(again)
            for batch, is_seeded in loaded:
                yield fingerprint(batch) if is_seeded else None

    def _plan(
        self, indices: Iterator[object], start: int, positions: deque[tuple[DataPosition, Task]]
    ) -> Iterator[Task]:
        """Yield a `Task` for each batch from `start` on, and add it to `positions` too.

        It also warns if the earlier batches' sample indices differ from those of the saved run.
        """
        # The rank is part of each seed, because ranks often have the same base seed and should
        # still augment differently.
        saved, rank, order = self.position, self._rank(), 0
        count = self._sharding.first if self._sharding else 0
        if self._sharding and count:
            indices = resharding.rest_of_epoch(self.iterable, self._sharding)
        for batch in indices:
            count, order = count + 1, _extend(order, batch)
            if count == saved.batches and saved.order not in (order, None):
                self.warn_of_different_batches(count, _OTHER_INDICES)
            if count > start:
                task = self.seeds, (self.epoch, count - 1, rank), batch
                positions.append((DataPosition(count, order), task))
                yield task
        self.record_end(count, saved.batches)

    def _stateful_samplers(self) -> list[Any]:
        # torchdata's samplers only count the indices that they have yielded. Loading that count
        # would skip those indices.
        own = (sampler for sampler in self._samplers if package_of(type(sampler)) != "torchdata")
        return list(filter(has_state_dict, own))

    def _seedable_samplers(self) -> list[Any]:
        """Return accelerate's samplers, which copy PyTorch's seed when they are created."""
        return [s for s in self._samplers if isinstance(getattr(s, "initial_seed", None), int)]

    def _sampler_states(self) -> list[Any]:
        return [independent_copy(sampler.state_dict()) for sampler in self._stateful_samplers()]

    def _rewind_samplers(self) -> None:
        states = self._samplers_at_start or ()
        for sampler, state in zip(self._stateful_samplers(), states, strict=False):
            sampler.load_state_dict(independent_copy(state))

    def _rank(self) -> int:
        return samplers.rank_of(self.iterable) or 0

    def _indices(self) -> Iterator[object]:
        """Start the samplers for this epoch, and return their batches of indices."""
        if self._samplers_at_start is None:
            self._samplers_at_start = self._sampler_states()
        else:
            self._rewind_samplers()
        samplers.set_epoch_on_all(self.epoch, self.iterable)
        return self._draw()

    def _draw(self) -> Iterator[object]:
        """Yield the sampler's batches of indices, reseeding the RNGs once every `_DRAW` batches."""
        loader = self.iterable
        with self.seeded(-1):
            source = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        for round_ in itertools.count():
            with self.seeded(round_):
                # Copied, since a sampler may fill one list again and again.
                drawn = [list(b) if type(b) is list else b for b in itertools.islice(source, _DRAW)]
            yield from drawn
            if len(drawn) < _DRAW:
                return

    def _inner_loader(self) -> DataLoader[Any]:
        """Return the `DataLoader` that runs the tasks, rebuilt if any setting has changed."""
        loader = self.iterable
        settings = {name: getattr(loader, name) for name in _COPIED}
        current_settings = [id(loader.dataset), loader.collate_fn, loader.worker_init_fn, settings]
        current_settings.append(torch.get_default_device())
        if self._inner is None or current_settings != self._inner_settings:
            self._inner_settings = current_settings
            self._inner = self._task_loader(self._tasks, settings)
        return self._inner

    def _task_loader(self, tasks: Iterable[object], settings: dict[str, Any]) -> DataLoader[Any]:
        return DataLoader(
            SeededBatches(self.iterable),  # type: ignore[arg-type]
            batch_size=None,
            sampler=tasks,
            collate_fn=_identity,
            worker_init_fn=WorkerInit(self.iterable.worker_init_fn),
            # The loader draws its workers' base seed on the default device.
            generator=torch.Generator(torch.get_default_device()),
            **settings,
        )


def _hash_of(batches: Iterator[object]) -> int:
    return functools.reduce(_extend, batches, 0)


def _extend(order: int, batch: Any) -> int:
    """Return the running hash `order` of the epoch's sample indices, extended by one batch.

    An index that is not an integer counts as 0, because its `repr` may differ between processes.
    """
    indices = batch.tolist() if hasattr(batch, "tolist") else batch
    indices = indices if isinstance(indices, list) else [indices]
    if set(map(type, indices)) != {int}:  # Plain ints are the usual case, and this test is fast.
        indices = [int(i) if isinstance(i, Integral) else 0 for i in indices]
    return seeding.mix(order, indices)
