"""Making the PyTorch data loaders of a trainer resumable. PyTorch is imported only when needed."""

from collections.abc import Iterable
from typing import Any, TypeVar

from keepstep import RandomState, ResumableLoader
from keepstep.data import seeding
from keepstep.data.loader import strategy_of
from keepstep.data.position import fingerprint

Batch = TypeVar("Batch")


def resumable(loader: Iterable[Batch]) -> ResumableLoader[Batch]:
    """Wrap `loader` in a `ResumableLoader` unless it is one. The global RNG state is unchanged."""
    if isinstance(loader, ResumableLoader):
        return loader
    rngs = RandomState()
    before = rngs.state_dict()
    wrapped = ResumableLoader(loader)
    rngs.load_state_dict(before)
    return wrapped


def set_apart(loader: ResumableLoader[Any], number: int) -> None:
    """Give one of several results of `resumable` its own seeds, or they would all shuffle alike."""
    if number:
        strategy = strategy_of(loader)
        strategy.seeds = {name: seeding.mix(seed, number) for name, seed in strategy.seeds.items()}


def give_loader_own_generator(loader: Any) -> None:
    """Give a loader with persistent workers its own `generator`, unless it has one.

    Otherwise the loader would draw a seed from PyTorch's global RNG only the first time that it is
    iterated. A resumed run would draw that seed again, so its RNG state would diverge.
    """
    import torch

    inner = getattr(loader, "base_dataloader", loader)
    if getattr(inner, "persistent_workers", False) and inner.generator is None:
        generator = torch.Generator(torch.get_default_device())
        inner.generator = generator.manual_seed(torch.initial_seed())


def loads_at_random(loader: Any) -> bool:
    """Return whether a loader's first batch differs between two loads, as with augmentation.

    The global RNG state is unchanged.
    """
    import torch

    rngs, batches = RandomState(), loader.batch_sampler
    before = rngs.state_dict()
    try:
        probe = torch.utils.data.DataLoader(
            loader.dataset,
            None if batches is None else getattr(batches, "batch_size", None) or 1,
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),  # A dataset may open files only in a worker.
            worker_init_fn=loader.worker_init_fn,
        )
        return fingerprint(next(iter(probe), None)) != fingerprint(next(iter(probe), None))
    except Exception:
        # A dataset may accept only its own sampler's keys, and that must not stop training.
        return False
    finally:
        rngs.load_state_dict(before)
