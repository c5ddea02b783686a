"""Finishing an epoch of a `DistributedSampler` on another number of ranks.

All ranks cut their samples from one order, and take their batches in step. So what they have
had between them is the beginning of that order, and the rest can be shared out afresh.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class EpochSharding(NamedTuple):
    """How an epoch is shared out, from batch `first` on, when `done` samples had been used."""

    replicas: int
    batch_size: int
    first: int = 0
    done: int = 0

    def continued(self, index: int, now: "EpochSharding") -> "EpochSharding":
        """The cut for a loader that is laid out as `now`, and goes on at a batch."""
        if self[:2] == now[:2]:
            return self
        done = self.done + (index - self.first) * self.replicas * self.batch_size
        return now._replace(first=index, done=done)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if _samples_like(batches, BatchSampler) else None


def _samples_like(sampler: object, base: Any) -> bool:
    """Whether a sampler picks as its base does. torchdata's subclasses only count beside that."""
    if not isinstance(sampler, base):
        return False
    cls: Any = type(sampler)
    return bool(cls.__iter__ is base.__iter__ or cls.__iter__.__module__.startswith("torchdata."))


def sharding_of(loader: DataLoader[Any]) -> EpochSharding | None:
    """How a loader shares out a whole epoch, or `None` if it has no stock `DistributedSampler`."""
    sampler = _sampler_of(loader)
    if not _samples_like(sampler, DistributedSampler):
        return None
    return EpochSharding(sampler.num_replicas, getattr(loader.batch_sampler, "batch_size", 1))


def rest_of_epoch(loader: DataLoader[Any], sharding: EpochSharding) -> Iterator[Any]:
    """This rank's batches of indices, padded or cut short as the sampler would."""
    sampler = _sampler_of(loader)
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    left = list(whole)[sharding.done :]
    each = (
        len(left) // sharding.replicas if sampler.drop_last else -(-len(left) // sharding.replicas)
    )
    own = list(
        itertools.islice(
            itertools.cycle(left), sampler.rank, each * sharding.replicas, sharding.replicas
        )
    )
    batches: Any = loader.batch_sampler
    return iter(
        own if batches is None else BatchSampler(own, sharding.batch_size, batches.drop_last)
    )
