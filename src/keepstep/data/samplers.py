"""The parts of a data pipeline that feeds act on: its samplers, its epoch and its workers."""

from collections import deque
from typing import Any


def set_epoch_on_all(epoch: int, iterable: Any) -> None:
    """Call `set_epoch` on an iterable, and on its samplers and its dataset, where they have it."""
    parts = {id(part): part for part in (iterable, *samplers_of(iterable))}
    dataset = getattr(iterable, "dataset", None)
    for part in (parts | {id(dataset): dataset}).values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def samplers_of(loader: Any) -> list[Any]:
    """A loader's batch sampler and sampler, and those that they wrap."""
    found: dict[int, Any] = {}
    queue = deque([loader])
    while queue:
        holder = queue.popleft()
        for name in ("batch_sampler", "sampler"):
            if (sampler := getattr(holder, name, None)) is not None and id(sampler) not in found:
                found[id(sampler)] = sampler
                queue.append(sampler)
    return list(found.values())


def rank_of(loader: Any) -> int | None:
    """The rank for which a loader's sampler picks a share of the data, if it does."""
    names = ("rank", "process_index")
    ranks = (getattr(sampler, name, None) for sampler in samplers_of(loader) for name in names)
    return next((rank for rank in ranks if isinstance(rank, int)), None)


def layout_of(loader: Any) -> dict[str, int]:
    """The settings that decide which samples make up a batch, as far as the loader has them."""
    sizes = (getattr(part, "batch_size", None) for part in (loader, *samplers_of(loader)))
    found = {
        "batch_size": next(filter(None, sizes), None),
        "num_workers": getattr(loader, "num_workers", None),
    }
    return {name: value for name, value in found.items() if isinstance(value, int)}
