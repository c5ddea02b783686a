"""Resuming loaders that accelerate or Fabric has prepared.

The strategy works on the inner `DataLoader`. Its batches then pass through the wrapper's own steps,
so that they are moved to the device and accelerate sees the end of the epoch.
"""

import sys
from contextlib import closing
from typing import Any

from keepstep.data import samplers
from keepstep.data.replay import Batches, ResumeStrategy


class _InnerLoaderProxy:
    """Replaces the loader inside accelerate's wrapper, and yields the strategy's batches.

    It has no `state_dict`, so that accelerate does not ask for one.
    """

    def __init__(self, loader: Any, batches: Batches) -> None:
        self.dataset, self.sampler = loader.dataset, loader.sampler
        self.batch_sampler, self._loader, self._batches = loader.batch_sampler, loader, batches
        self.is_empty = True

    def __iter__(self) -> Batches:
        for batch in self._batches:
            self.is_empty = False
            yield batch

    def __len__(self) -> int:
        return len(self._loader)


class AccelerateWrapper:
    """A strategy's `wrap_batches`, which passes batches through accelerate's `DataLoaderShard`."""

    def __init__(self, prepared: Any) -> None:
        self._prepared = prepared
        self._shared_seeds: dict[str, int] | None = None

    def __call__(self, strategy: ResumeStrategy, batches: Batches, start: int) -> Batches:
        self._share_seeds(strategy)
        prepared = self._prepared
        # Work on a copy, so that the user's loader stays usable. `copy.copy` would return an object
        # of another class.
        copy = object.__new__(type(prepared))
        vars(copy).update(vars(prepared), iteration=strategy.epoch, skip_batches=0)
        copy.base_dataloader = _InnerLoaderProxy(prepared.base_dataloader, batches)
        if start:  # Ranks synchronize their RNGs only at the start of an epoch.
            copy.rng_types = None
        with closing(batches):
            try:
                for batch in copy:
                    if copy.base_dataloader.is_empty:  # Older versions yield `None` in that case.
                        return
                    prepared.end_of_dataloader = copy.end_of_dataloader
                    prepared.remainder = copy.remainder
                    yield batch
            finally:
                if any(one is copy for one in copy.gradient_state.dataloader_references):
                    copy.end()

    def _share_seeds(self, strategy: ResumeStrategy) -> None:
        """Give all ranks rank 0's seeds. They must shuffle alike to get disjoint shards."""
        shares = (
            getattr(one, "num_processes", 1) for one in samplers.samplers_of(strategy.iterable)
        )
        if strategy.seeds is not self._shared_seeds and max(shares, default=1) > 1:
            broadcast = sys.modules["accelerate.utils"].broadcast_object_list
            strategy.seeds = self._shared_seeds = broadcast([strategy.seeds])[0]


class FabricWrapper:
    """A strategy's `wrap_batches`, which moves batches to the device as Fabric's loader does."""

    def __init__(self, prepared: Any) -> None:
        self._device, self._package = prepared.device, type(prepared).__module__.rpartition(".")[0]

    def __call__(self, strategy: ResumeStrategy, batches: Batches, start: int) -> Batches:
        to_device = sys.modules[f"{self._package}.utilities"].move_data_to_device
        with closing(batches):
            for batch in batches:
                yield batch if self._device is None else to_device(batch, self._device)
