"""Loading each batch of a map-style `DataLoader` under a seed derived from its position."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

from keepstep.adapters.torch import rng
from keepstep.data import seeding

# The work for one batch: the base seeds, its epoch, index and rank, and its sample indices.
Task = tuple[dict[str, int], tuple[int, int, int], Any]


class SeededBatches:
    """The dataset that the workers index, which maps a `Task` to a whole collated batch.

    Each item is a pair of the batch and a flag that says whether all RNGs were seeded for it.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._may_draw = _may_draw(self.dataset, self._collate)
        self._rngs = self._search()
        # The RNGs that the user's `worker_init_fn` has created.
        self._worker_init_rngs: list[object] = []
        self._calls, self._searches, self._missed_one = 0, True, False

    def __getitem__(self, task: Task) -> tuple[object, bool]:
        had_accelerator = not self._may_draw or rng.uses_accelerator()
        batch = self._make(task)
        if not had_accelerator and rng.uses_accelerator():
            batch = self._make(task)  # The device's RNG can be seeded only now that it exists.
        self._calls += 1
        # Searching for RNGs is too slow for every batch, so it follows calls 1, 2, 4, 8 and so on.
        if self._searches and self._calls.bit_count() == 1 and self._adopt_new_rngs():
            batch = self._make(task)
            # Code that creates a new RNG in every call seeds that RNG itself, so stop searching.
            self._searches = not self._adopt_new_rngs()
            self._missed_one |= self._searches and self._calls > 1
        return batch, not (self._worker_init_rngs or self._missed_one)

    def record_worker_init(self) -> None:
        """Record the RNGs that `worker_init_fn` has created. Seeding those is left to the user."""
        self._calls, self._worker_init_rngs = 0, seeding.without(self._search(), self._rngs)

    def _make(self, task: Task) -> object:
        seeds, position, indices = task
        dataset: Any = self.dataset
        with seeding.Seeded(seeds, position, self._rngs) if self._may_draw else nullcontext():
            if not self._batched:
                return self._collate(dataset[indices])
            many = getattr(dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [dataset[index] for index in indices])

    def _search(self) -> list[object]:
        held = seeding.held_rngs(self.dataset, self._collate)
        inner = getattr(self.dataset, "dataset", None), getattr(self.dataset, "transform", None)
        return held + seeding.without(
            seeding.referenced_rngs(self.dataset, self._collate, *inner), held
        )

    def _adopt_new_rngs(self) -> bool:
        """Search for RNGs again, and return whether there are new ones to seed."""
        found = seeding.without(self._search(), self._worker_init_rngs)
        if is_new := bool(seeding.without(found, self._rngs)):
            self._rngs = found
        return is_new


def _may_draw(dataset: Any, collate: object) -> bool:
    """Whether making a batch runs any of the user's code. If not, it needs no seeding."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    parts = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    is_plain = all(type(part) in (torch.Tensor, np.ndarray, range) for part in parts)
    return not (is_plain and collate in (default_collate, default_convert))


class WorkerInit:
    """Wraps the user's `worker_init_fn`, so that `get_worker_info()` shows the user's dataset."""

    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self._user_init = user_init

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        seeded_batches: Any = info.dataset
        object.__setattr__(
            info, "dataset", seeded_batches.dataset
        )  # The worker keeps its own reference to the `SeededBatches`.
        if self._user_init is not None:
            self._user_init(worker)
        seeded_batches.record_worker_init()
