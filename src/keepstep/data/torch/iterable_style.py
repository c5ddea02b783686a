"""Resuming a `DataLoader` over an `IterableDataset`.

Each iteration over the loader must start the same way in a resumed process as in the original one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from keepstep.adapters.torch import private
from keepstep.data import seeding
from keepstep.data.accessors import StateAccessor, accessor_for
from keepstep.data.private import is_hugging_face_stream
from keepstep.data.replay import ResumeStrategy


class TorchdataAccessor(StateAccessor):
    """Accesses torchdata's `StatefulDataLoader` over an `IterableDataset`.

    The loader's state is at most as complete as the state of its dataset.
    """

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self._inner = accessor_for(holder.dataset)
        if self._inner is not None:
            # torchdata does not restore the global RNG state of its workers.
            self.is_complete = self._inner.is_complete and not holder.num_workers
            self.omits = self._inner.omits
        # Workers that restart in each epoch use copies of the dataset, so the original does not
        # change.
        keeps_dataset = not holder.num_workers or holder.persistent_workers
        self.carries_over = bool(self._inner and self._inner.carries_over and keeps_dataset)

    def rewind(self) -> None:
        if not self.holder.persistent_workers:
            self.holder.load_state_dict({})
        if self._inner is not None:
            self._inner.rewind()

    def starts_reproducibly(self, epoch: int) -> bool:
        return is_hugging_face_stream(self.holder.dataset)


class StreamPassSetup:
    """A strategy's `pass_context`, which makes the workers and `collate_fn` reproducible.

    It keeps no reference to the strategy. That would be a reference cycle, and workers that are
    left to the garbage collector take seconds to exit.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._collate = loader, loader.collate_fn
        # The RNGs that `collate_fn` has created in its first call.
        self._late: list[object] | None = None

    @contextmanager
    def __call__(self, strategy: ResumeStrategy) -> Iterator[None]:
        loader, collate = self._loader, self._loader.collate_fn
        if loader.persistent_workers and is_hugging_face_stream(loader.dataset):
            # Such a dataset keeps no state in its workers, and only new workers can be seeded.
            private.drop_workers(loader)
        if collate is not self._collate:
            self._collate, self._late = collate, None
        if not loader.num_workers:  # A worker would create these RNGs again in each pass.
            loader.collate_fn = partial(self._collate_seeded, strategy)
        try:
            yield
        finally:
            loader.collate_fn = collate

    def _collate_seeded(self, strategy: ResumeStrategy, samples: object) -> object:
        """Call `collate_fn`, seeding any RNGs that it created in its first call."""
        if self._late is None:
            known = seeding.held_rngs(self._collate)
            batch = self._collate(samples)
            self._late = seeding.without(seeding.held_rngs(self._collate), known)
            if not self._late:
                return batch
        if not self._late:
            return self._collate(samples)
        with seeding.Seeded(strategy.seeds, ("collate", strategy.seed_position), self._late):
            return self._collate(samples)
