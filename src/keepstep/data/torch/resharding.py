"""Finishing an epoch of a `DistributedSampler` with another world size or batch size.

All ranks take their samples from one shared order, and advance in lockstep. So the samples that
they have used form a prefix of that order, and the rest can be sharded again.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class EpochSharding(NamedTuple):
    """How an epoch is divided between ranks and into batches, from one batch on.

    Attributes:
        replicas: The world size.
        batch_size: The batch size of each rank.
        first: The index of the first batch that is divided in this way.
        done: How many samples all ranks together had used before that batch.
    """

    replicas: int
    batch_size: int
    first: int = 0
    done: int = 0

    def continued(self, index: int, now: "EpochSharding") -> "EpochSharding":
        """Return the sharding from batch `index` on, with the world and batch size of `now`."""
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
    """Return whether `sampler` is a `base` that chooses its indices as that class does.

    torchdata's subclasses qualify, because they only add a counter.
    """
    if not isinstance(sampler, base):
        return False
    cls: Any = type(sampler)
    return bool(cls.__iter__ is base.__iter__ or cls.__iter__.__module__.startswith("torchdata."))


def sharding_of(loader: DataLoader[Any]) -> EpochSharding | None:
    """Return the sharding of a whole epoch, or `None` without a standard `DistributedSampler`."""
    sampler = _sampler_of(loader)
    if not _samples_like(sampler, DistributedSampler):
        return None
    return EpochSharding(sampler.num_replicas, getattr(loader.batch_sampler, "batch_size", 1))


def rest_of_epoch(loader: DataLoader[Any], sharding: EpochSharding) -> Iterator[object]:
    """Return this rank's remaining batches of indices, padded or truncated as the sampler would."""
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
