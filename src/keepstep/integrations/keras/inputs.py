"""The inputs of `fit` that a resumed run gets in another order than an unbroken one."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any

from keepstep.expert import samplers_of, seeding
from keepstep.integrations.keras import private, progress
from keepstep.integrations.shared import loads_at_random, overrides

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
        # tf_keras takes the number of workers in `fit`, and Keras 3 in the dataset.
        workers = arguments.get("workers", getattr(x, "workers", 1))
        if cause := _why_sequence_differs(x, private.package_of(model).utils.Sequence, workers):
            return cause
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
    shuffles = hasattr(loader.sampler, "set_epoch") and getattr(loader.sampler, "shuffle", True)
    if shuffles and private.sets_sampler_epochs():
        return "Keras counts its sampler's epochs as if the run had just begun"
    return None


def _why_sequence_differs(sequence: Any, base: type, workers: int) -> str | None:
    if seeding.own_generators(sequence):
        return "its dataset draws from a generator of its own, which starts over"
    for hook in ("on_epoch_begin", "on_epoch_end"):
        if overrides(type(sequence), base, hook):
            return (
                f"its dataset has an {hook}, and what that changes, such as an order, starts over"
            )
    if workers > 1 and _drawn_by(lambda: sequence[0]):
        return "its workers draw from the global generators in no fixed order"
    return None


def generators_ahead(model: Any) -> set[str]:
    """The names of the global generators that a thread may draw from as it loads batches ahead."""
    x, names = private.fit_arguments(model).get("x"), set(progress.generators())
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if private.backend_of(model) != "tensorflow":
        # Only tf.data has such a thread here. PyTorch's generator belongs to the step.
        return names - {"torch"} if tf is not None and isinstance(x, tf.data.Dataset) else set()
    if torch is not None and isinstance(x, torch.utils.data.DataLoader):
        batches = itertools.chain(x)  # It starts the loader only when a batch is asked for.
        at_start = _drawn_by(lambda: next(batches, None))
        only_at_start = at_start - _drawn_by(lambda: next(batches, None))
        return names - only_at_start
    return names


def _drawn_by(load: Callable[[], object]) -> set[str]:
    """The names of the global generators that a call draws from. They are put back."""
    before = progress.generators()
    try:
        load()
        return progress.moved(before, progress.generators())
    finally:
        progress.set_generators(before)
