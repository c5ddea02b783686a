"""The inputs of `fit` that a resumed run gets in another order than an unbroken one."""

import sys
from collections.abc import Iterator, Sized
from typing import Any

from keepstep.expert import samplers_of, seeding
from keepstep.integrations.keras import private
from keepstep.integrations.shared import loads_at_random

# The name under which the user can mark them as harmless.
PATH = "fit/data"
_SHUFFLES = "with shuffle=True, Keras shuffles as if the run had just begun"
_STARTS_OVER = "with steps_per_epoch, its data starts over"


def why_inexact(model: Any) -> str | None:
    """Why the `fit` that is beginning cannot go on where an earlier one stopped, if it cannot."""
    arguments = private.fit_arguments(model)
    x, steps = arguments.get("x"), arguments.get("steps_per_epoch")
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if isinstance(x, Iterator):
        return "its generator starts over"
    if tf is not None and isinstance(x, tf.data.Dataset):
        if private.reshuffles(x):
            return "its dataset reshuffles as if the run had just begun"
        batches = int(x.cardinality())
    elif torch is not None and isinstance(x, torch.utils.data.DataLoader):
        if cause := _why_loader_differs(x):
            return cause
        # The callback restores the generator that it shuffles with, as of the epoch's start. With
        # `steps_per_epoch`, Keras draws from that earlier.
        batches = len(x) if isinstance(x.sampler, torch.utils.data.SequentialSampler) else -1
    elif isinstance(x, private.package_of(model).utils.Sequence):
        if arguments.get("shuffle"):
            return _SHUFFLES
        batches = len(x) if isinstance(x, Sized) else -1
    elif arguments.get("shuffle") and not private.shuffles_arrays_alike(model):
        return _SHUFFLES
    else:
        return None if steps is None else _STARTS_OVER
    return None if steps in (None, batches) else _STARTS_OVER


def _why_loader_differs(loader: Any) -> str | None:
    # The loader's own generator also seeds its workers.
    for_workers = loader.generator if loader.num_workers else None
    if seeding.own_generators(for_workers, *samplers_of(loader), loader.dataset, loader.collate_fn):
        return "its loader draws from a generator of its own, which starts over"
    if loader.persistent_workers and loads_at_random(loader):
        return "its persistent workers start their random draws over"
    return None
