"""Finishing an epoch of a `DistributedSampler` on another number of ranks.

All ranks cut their samples from one order, and take their batches in step. So what they have
had between them is the beginning of that order, and the rest can be shared out afresh.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class Cut(NamedTuple):
    """How an epoch is shared out, from batch `first` on, when `done` samples had been used."""

    replicas: int
    batch_size: int
    first: int = 0
    done: int = 0

    def continued(self, index: int, now: "Cut") -> "Cut":
        """The cut for a loader that is laid out as `now`, and goes on at a batch."""
        if self[:2] == now[:2]:
            return self
        done = self.done + (index - self.first) * self.replicas * self.batch_size
        return now._replace(first=index, done=done)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if _is_stock(batches, BatchSampler) else None


def _is_stock(sampler: object, base: Any) -> bool:
    """Whether a sampler picks as its base does. torchdata's subclasses only count beside that."""
    if not isinstance(sampler, base):
        return False
    cls: Any = type(sampler)
    return bool(cls.__iter__ is base.__iter__ or cls.__iter__.__module__.startswith("torchdata."))


def cut_of(loader: DataLoader[Any]) -> Cut | None:
    """How a loader shares out a whole epoch, or `None` if it has no stock `DistributedSampler`."""
    sampler = _sampler_of(loader)
    if not _is_stock(sampler, DistributedSampler):
        return None
    return Cut(sampler.num_replicas, getattr(loader.batch_sampler, "batch_size", 1))


def rest_of_epoch(loader: DataLoader[Any], cut: Cut) -> Iterator[Any]:
    """This rank's batches of indices, padded or cut short as the sampler would."""
    sampler = _sampler_of(loader)
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    left = list(whole)[cut.done :]
    each = len(left) // cut.replicas if sampler.drop_last else -(-len(left) // cut.replicas)
    own = list(
        itertools.islice(itertools.cycle(left), sampler.rank, each * cut.replicas, cut.replicas)
    )
    batches: Any = loader.batch_sampler
    return iter(own if batches is None else BatchSampler(own, cut.batch_size, batches.drop_last))
