"""State that modules of other libraries omit from their state dict, or do not load back from it.

`tests/state/test_libraries.py` fails if those libraries change what this module relies on.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from keepstep.adapters.torch import private
from keepstep.graph.registry import mro_names
from keepstep.manifest.paths import METRIC_STATE
from keepstep.runtime.errors import MismatchError

if TYPE_CHECKING:
    from torchmetrics import Metric

Entries = Mapping[str, Any]


class Supplement(NamedTuple):
    """What keepstep does for one module class, in addition to calling the module's own methods.

    Attributes:
        extra_entries: Returns entries to save beside those of the module's state dict.
        owns: Whether a key's entry goes to `load`, and is hidden from `load_state_dict`.
        load: Puts those entries into the module.
    """

    extra_entries: Callable[[Any], Entries]
    owns: Callable[[str], bool]
    load: Callable[[Any, Entries], None]


def metric_state(metric: "Metric") -> Entries:
    """Return the values that a torchmetrics metric has accumulated."""
    return {METRIC_STATE: {**metric.metric_state, "_update_count": private.metric_count(metric)}}


def load_metric(metric: "Metric", entries: Entries) -> None:
    """Load a torchmetrics metric's accumulated values, if `entries` has them."""
    if METRIC_STATE not in entries:
        return
    saved, live = entries[METRIC_STATE], metric_state(metric)[METRIC_STATE]
    # A state that starts as one number may grow by broadcasting, so its shape is not checked.
    reshaped = [
        name
        for name, first in private.metric_defaults(metric).items()
        if isinstance(first, torch.Tensor)
        and first.numel() > 1
        and getattr(saved.get(name), "shape", None) != first.shape
    ]
    if different := sorted({*reshaped, *(saved.keys() ^ live.keys())}):
        raise MismatchError(
            f"The saved metric differs from the live {type(metric).__name__} in "
            f"{', '.join(different)}. Create it with the arguments that it had, or pass its path "
            "as keep_live= to start it from scratch."
        )
    for name, value in saved.items():
        setattr(metric, name, _own_copy(value, metric.device))
    private.refresh_metric(metric)


def _own_copy(value: object, device: torch.device) -> object:
    # The metrics in a `MetricCollection` share their states. If a new collection got shared
    # tensors, it would update them twice.
    if isinstance(value, list):
        return [_own_copy(item, device) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def _load_scales(layer: Any, entries: Entries) -> None:
    """Load the quantization state of a 4-bit layer of bitsandbytes."""
    weight = layer.weight
    if getattr(weight, "quant_state", None) is None and not entries:
        return
    if getattr(weight, "quant_state", None) is None or not entries:
        raise MismatchError(
            f"Of a live {type(layer).__name__} and the saved one, only one has been quantized. "
            "Move the model to its device before saving and before restoring."
        )
    scales = type(weight.quant_state).from_dict(dict(entries), weight.device)
    if scales.shape != weight.quant_state.shape:
        shapes = list(weight.quant_state.shape), list(scales.shape)
        raise MismatchError("A 4-bit weight is {} live, and was saved as {}.".format(*shapes))
    layer.quant_state = weight.quant_state = scales
    weight.blocksize, weight.quant_type = scales.blocksize, scales.quant_type
    weight.compress_statistics = scales.nested


# The keys are class names, so that the classes need not be imported.
_SUPPLEMENTS = {
    "torchmetrics.metric.Metric": Supplement(metric_state, METRIC_STATE.__eq__, load_metric),
    "bitsandbytes.nn.modules.Linear4bit": Supplement(
        lambda _: {}, lambda key: key.startswith("weight."), _load_scales
    ),
}


@functools.lru_cache(maxsize=4096)
def for_class(cls: type) -> Supplement | None:
    """Return the supplement for a module class, or `None` if it needs none."""
    return next(filter(None, map(_SUPPLEMENTS.get, mro_names(cls))), None)
