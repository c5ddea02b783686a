"""Loaders that accelerate or Fabric has prepared.

The feed works on the `DataLoader` inside, and its batches then pass through the wrapper's own
steps: they are put on the device, and accelerate sees the epoch end.
"""

import sys
from contextlib import closing
from typing import Any

from keepstep.data import samplers
from keepstep.data.replay import Batches, ResumeStrategy


class _InnerLoaderProxy:
    """Stands for the loader inside accelerate's. It has no `state_dict`, so none is asked for."""

    def __init__(self, loader: Any, batches: Batches) -> None:
        self.dataset, self.sampler = loader.dataset, loader.sampler
        self.batch_sampler, self._loader, self._batches = loader.batch_sampler, loader, batches

    def __iter__(self) -> Batches:
        return self._batches

    def __len__(self) -> int:
        return len(self._loader)


class AccelerateWrapper:
    """The `wrap_batches` of a feed over the loader inside a `DataLoaderShard`."""

    def __init__(self, prepared: Any) -> None:
        self._prepared = prepared
        self._shared_seeds: dict[str, int] | None = None

    def __call__(self, strategy: ResumeStrategy, batches: Batches, start: int) -> Batches:
        self._share_seeds(strategy)
        prepared = self._prepared
        # A copy, since the user's own has to stay usable. `copy.copy` would make another class.
        copy = object.__new__(type(prepared))
        vars(copy).update(vars(prepared), iteration=strategy.epoch, skip_batches=0)
        copy.base_dataloader = _InnerLoaderProxy(prepared.base_dataloader, batches)
        if start:  # Ranks meet to level their generators, which they do only as an epoch begins.
            copy.rng_types = None
        with closing(batches):
            try:
                for batch in copy:
                    prepared.end_of_dataloader = copy.end_of_dataloader
                    prepared.remainder = copy.remainder
                    yield batch
            finally:
                if any(one is copy for one in copy.gradient_state.dataloader_references):
                    copy.end()

    def _share_seeds(self, strategy: ResumeStrategy) -> None:
        """All ranks cut their batches from one order, so they need the first rank's seeds."""
        shares = (
            getattr(one, "num_processes", 1) for one in samplers.samplers_of(strategy.iterable)
        )
        if strategy.seeds is not self._shared_seeds and max(shares, default=1) > 1:
            broadcast = sys.modules["accelerate.utils"].broadcast_object_list
            strategy.seeds = self._shared_seeds = broadcast([strategy.seeds])[0]


class FabricWrapper:
    """The `wrap_batches` of a feed over the loader inside Fabric's."""

    def __init__(self, prepared: Any) -> None:
        self._device, self._package = prepared.device, type(prepared).__module__.rpartition(".")[0]

    def __call__(self, strategy: ResumeStrategy, batches: Batches, start: int) -> Batches:
        to_device = sys.modules[f"{self._package}.utilities"].move_data_to_device
        with closing(batches):
            for batch in batches:
                yield batch if self._device is None else to_device(batch, self._device)
