"""Detects inputs of `fit` whose batches would differ between a resumed and an uninterrupted run."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any

from keepstep.data import seeding
from keepstep.data.samplers import samplers_of
from keepstep.integrations.common.loaders import loads_at_random
from keepstep.integrations.common.overriding import overrides
from keepstep.integrations.keras import private, progress
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import WarningScope

# The path that users pass in `harmless=` if the order of the data does not matter.
PATH = "fit/data"
_SHUFFLES = "with shuffle=True, Keras shuffles as if the run had just begun"
_STARTS_OVER = "with steps_per_epoch, its data starts over"


def why_inexact(model: Any) -> str | None:
    """Return why the input data of the current `fit` cannot resume exactly, or `None` if it can."""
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
        # The callback restores the RNG that the loader shuffles with, as it was at the start of the
        # epoch. With `steps_per_epoch`, Keras draws from that RNG earlier.
        batches = len(x) if isinstance(x.sampler, torch.utils.data.SequentialSampler) else -1
    elif isinstance(x, private.package_of(model).utils.Sequence):
        if arguments.get("shuffle"):
            return _SHUFFLES
        # tf_keras takes the number of workers in `fit`, and Keras 3 in the dataset.
        workers = arguments.get("workers", getattr(x, "workers", 1))
        if cause := _why_sequence_differs(x, private.package_of(model).utils.Sequence, workers):
            return cause
        batches = len(x) if isinstance(x, Sized) else -1
    elif arguments.get("shuffle") and not private.shuffles_same_each_epoch(model):
        return _SHUFFLES
    else:
        return None if steps is None else _STARTS_OVER
    return None if steps in (None, batches) else _STARTS_OVER


def _why_loader_differs(loader: Any) -> str | None:
    # The loader's own generator also seeds its workers.
    for_workers = loader.generator if loader.num_workers else None
    if seeding.held_rngs(for_workers, *samplers_of(loader), loader.dataset, loader.collate_fn):
        return "its loader draws from a generator of its own, which starts over"
    if loader.persistent_workers and loads_at_random(loader):
        return "its persistent workers start their random draws over"
    shuffles = hasattr(loader.sampler, "set_epoch") and getattr(loader.sampler, "shuffle", True)
    if shuffles and private.sets_sampler_epochs():
        return "Keras counts its sampler's epochs as if the run had just begun"
    return None


def _why_sequence_differs(sequence: Any, base: type, workers: int) -> str | None:
    if seeding.held_rngs(sequence):
        return "its dataset draws from a generator of its own, which starts over"
    for hook in ("on_epoch_begin", "on_epoch_end"):
        if overrides(type(sequence), base, hook):
            return (
                f"its dataset has an {hook}, and what that changes, such as an order, starts over"
            )
    if workers > 1 and _rngs_used_by(lambda: sequence[0]):
        return "its workers draw from the global generators in no fixed order"
    return None


def prefetch_rngs(model: Any) -> set[str]:
    """Return the names of the global RNGs that a prefetching thread may draw from."""
    x, names = private.fit_arguments(model).get("x"), set(progress.rng_states())
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if private.backend_of(model) != "tensorflow":
        # On these backends only tf.data prefetches on a thread. PyTorch's RNG is left out, because
        # the training step uses it.
        return names - {"torch"} if tf is not None and isinstance(x, tf.data.Dataset) else set()
    if torch is not None and isinstance(x, torch.utils.data.DataLoader):
        batches = itertools.chain(x)  # `chain` starts the loader only when a batch is requested.
        at_start = _rngs_used_by(lambda: next(batches, None))
        only_at_start = at_start - _rngs_used_by(lambda: next(batches, None))
        return names - only_at_start
    return names


def watch_shared_rngs(
    model: Any, callbacks: list[Any], names: set[str], warnings: WarningScope
) -> list[Any]:
    """Surround `callbacks` with two more, which warn if a callback draws from the RNGs in `names`.

    The warning comes at the end of the epoch. Only the last batch is checked, because until then
    the prefetching thread also draws from those RNGs.
    """
    states: dict[str, dict[str, Any]] = {}

    def record_before(batch: int, logs: object = None) -> None:
        states["before"] = progress.rng_states()

    def record_after(batch: int, logs: object = None) -> None:
        states["after"] = progress.rng_states()

    def warn_if_shared(epoch: int, logs: object = None) -> None:
        if states and (shared := names & progress.changed_rngs(states["before"], states["after"])):
            warnings.warn(
                "shared-rng",
                f"A callback and the input both draw from the global generator of "
                f"{listed(sorted(shared))}, so this fit did not resume exactly within epoch "
                f"{epoch}. Give that callback a generator of its own, and a state_dict and "
                "load_state_dict that keep it. If the draws do not matter, pass "
                f"harmless={PATH!r} to CheckpointManagerCallback.",
                paths=[PATH],
            )

    callback_of = private.package_of(model).callbacks.LambdaCallback
    first = callback_of(on_train_batch_end=record_before)
    last = callback_of(on_train_batch_end=record_after, on_epoch_end=warn_if_shared)
    return [first, *callbacks, last]


def _rngs_used_by(load: Callable[[], object]) -> set[str]:
    """Return the names of the global RNGs that `load` draws from. Their state is restored."""
    before = progress.rng_states()
    try:
        load()
        return progress.changed_rngs(before, progress.rng_states())
    finally:
        progress.set_rng_states(before)
