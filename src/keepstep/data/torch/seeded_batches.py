"""Making one batch of a map-style `DataLoader`, under the seed of its place in the run."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from keepstep.data import seeding

# The base seeds, the batch's place, and its indices.
Task = tuple[dict[str, int], object, Any]


class SeededBatches:
    """The dataset that workers get. Each item is a batch, and whether all its draws were seeded."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._rngs = self._search()
        self._worker_init_rngs: list[Any] = []  # Those that the user's `worker_init_fn` has made.
        self._calls, self._searches, self._missed_one = 0, True, False

    def __getitem__(self, task: Task) -> tuple[Any, bool]:
        batch = self._make(task)
        self._calls += 1
        # A search costs too much for every batch, so it comes after the 1st, 2nd, 4th and so on.
        if self._searches and self._calls.bit_count() == 1 and self._adopt_new_rngs():
            batch = self._make(task)
            # What makes a new generator at each call seeds it itself.
            self._searches = not self._adopt_new_rngs()
            self._missed_one |= self._searches and self._calls > 1
        return batch, not (self._worker_init_rngs or self._missed_one)

    def record_worker_init(self) -> None:
        """Leave to the user the generators that have appeared since the worker began."""
        self._calls, self._worker_init_rngs = 0, seeding.without(self._search(), self._rngs)

    def _make(self, task: Task) -> Any:
        seeds, position, indices = task
        dataset: Any = self.dataset
        with seeding.Seeded(seeds, position, self._rngs):
            if not self._batched:
                return self._collate(dataset[indices])
            many = getattr(dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [dataset[index] for index in indices])

    def _search(self) -> list[Any]:
        held = seeding.held_rngs(self.dataset, self._collate)
        inner = getattr(self.dataset, "dataset", None), getattr(self.dataset, "transform", None)
        return held + seeding.without(
            seeding.referenced_rngs(self.dataset, self._collate, *inner), held
        )

    def _adopt_new_rngs(self) -> bool:
        found = seeding.without(self._search(), self._worker_init_rngs)
        if is_new := bool(seeding.without(found, self._rngs)):
            self._rngs = found
        return is_new


class WorkerInit:
    """A `worker_init_fn` after which `get_worker_info()` has the user's dataset."""

    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self._user_init = user_init

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        seeded_batches: Any = info.dataset
        object.__setattr__(
            info, "dataset", seeded_batches.dataset
        )  # The worker goes on with the maker.
        if self._user_init is not None:
            self._user_init(worker)
        seeded_batches.record_worker_init()
