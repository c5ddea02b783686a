"""State that the modules of other libraries leave out of their state dict, or do not load again.

The uses of those libraries' private names are all here, and `tests/state/test_libraries.py` fails
when one changes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from keepstep.adapters.torch import private
from keepstep.graph.registry import lineage
from keepstep.manifest.paths import METRIC_STATE
from keepstep.runtime.errors import MismatchError

Entries = Mapping[str, Any]


class Supplement(NamedTuple):
    """What keepstep does for one class of module, beside calling its own methods.

    Attributes:
        more: Gives entries to save beside those of the module's state dict.
        owns: Tells the entries that `load` is for, and that the module is not to see.
        load: Puts those entries into the module.
    """

    more: Callable[[Any], Entries]
    owns: Callable[[str], bool]
    load: Callable[[Any, Entries], None]


def metric_state(metric: Any) -> Entries:
    """What a metric of torchmetrics has added up."""
    return {METRIC_STATE: {**metric.metric_state, "_update_count": metric.update_count}}


def load_metric(metric: Any, entries: Entries) -> None:
    """Put back what `metric_state` gave, if the entries have that."""
    if METRIC_STATE not in entries:
        return
    saved, live = entries[METRIC_STATE], metric_state(metric)[METRIC_STATE]
    # A state that starts as one number may grow by broadcasting.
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
            f"{', '.join(different)}. Make it with the arguments that it had, or pass its path as "
            "keep_live= to start it afresh."
        )
    for name, value in saved.items():
        setattr(metric, name, _own_copy(value, metric.device))
    private.clear_metric_cache(metric)


def _own_copy(value: Any, device: torch.device) -> Any:
    # The metrics of a collection share their states, and a new one would update them twice.
    if isinstance(value, list):
        return [_own_copy(item, device) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def _load_scales(layer: Any, entries: Entries) -> None:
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


# By the name of the class, which spares importing it.
_SUPPLEMENTS = {
    "torchmetrics.metric.Metric": Supplement(metric_state, METRIC_STATE.__eq__, load_metric),
    "bitsandbytes.nn.modules.Linear4bit": Supplement(
        lambda _: {}, lambda key: key.startswith("weight."), _load_scales
    ),
}


@functools.lru_cache(maxsize=4096)
def for_class(cls: type) -> Supplement | None:
    """The supplement for a class of module, if it needs one."""
    return next(filter(None, map(_SUPPLEMENTS.get, lineage(cls))), None)
