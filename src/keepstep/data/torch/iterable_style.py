"""What a `DataLoader` over an `IterableDataset` needs, to begin each pass as in a new process."""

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
    """A `StatefulDataLoader` over a stream, which is as complete as its dataset's state is."""

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self._inner = accessor_for(holder.dataset)
        if self._inner is not None:
            # It does not restore the global generators of its workers.
            self.is_complete = self._inner.is_complete and not holder.num_workers
            self.omits = self._inner.omits
        # Workers that start anew have copies of the dataset, and leave it as it is.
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
    """The `starting` of a feed over a loader of a stream.

    It does not hold the feed: workers that are left to the cycle collector take seconds to end.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._collate = loader, loader.collate_fn
        # The generators that the `collate_fn` has made at its first call.
        self._late: list[Any] | None = None

    @contextmanager
    def __call__(self, strategy: ResumeStrategy) -> Iterator[None]:
        loader, collate = self._loader, self._loader.collate_fn
        if loader.persistent_workers and is_hugging_face_stream(loader.dataset):
            # Such a stream keeps nothing in its workers, and only new ones can be seeded.
            private.drop_workers(loader)
        if collate is not self._collate:
            self._collate, self._late = collate, None
        if not loader.num_workers:  # A worker makes its generators anew in each pass.
            loader.collate_fn = partial(self._collate_seeded, strategy)
        try:
            yield
        finally:
            loader.collate_fn = collate

    def _collate_seeded(self, strategy: ResumeStrategy, samples: Any) -> Any:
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
