"""Finding a loader's samplers, and reading or setting what determines its batches."""

from collections import deque
from typing import Any


def set_epoch_on_all(epoch: int, iterable: object) -> None:
    """Call `set_epoch` on an iterable, its samplers and its dataset, wherever it exists."""
    parts = {id(part): part for part in (iterable, *samplers_of(iterable))}
    dataset = getattr(iterable, "dataset", None)
    for part in (parts | {id(dataset): dataset}).values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def samplers_of(loader: object) -> list[Any]:
    """Return a loader's batch sampler and sampler, and all samplers that those wrap."""
    found: dict[int, Any] = {}
    queue = deque([loader])
    while queue:
        holder = queue.popleft()
        for name in ("batch_sampler", "sampler"):
            if (sampler := getattr(holder, name, None)) is not None and id(sampler) not in found:
                found[id(sampler)] = sampler
                queue.append(sampler)
    return list(found.values())


def rank_of(loader: object) -> int | None:
    """Return the rank for which a loader's sampler shards the data, or `None` if it does not."""
    names = ("rank", "process_index")
    ranks = (getattr(sampler, name, None) for sampler in samplers_of(loader) for name in names)
    return next((rank for rank in ranks if isinstance(rank, int)), None)


def layout_of(loader: object) -> dict[str, int]:
    """Return the loader's `batch_size` and `num_workers`, which determine each batch's samples.

    A setting that the loader does not have is left out.
    """
    sizes = (getattr(part, "batch_size", None) for part in (loader, *samplers_of(loader)))
    found = {
        "batch_size": next(filter(None, sizes), None),
        "num_workers": getattr(loader, "num_workers", None),
    }
    return {name: value for name, value in found.items() if isinstance(value, int)}
