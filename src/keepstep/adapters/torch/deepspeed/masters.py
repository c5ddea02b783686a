"""DeepSpeed's optimizer wrappers, which step a master copy of their part of the weights."""

import weakref
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from torch.optim import Optimizer

from keepstep.adapters.torch.deepspeed import private
from keepstep.adapters.torch.flat_buffers import Layout
from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph import heap, registry
from keepstep.graph.adapter import Adapter, RefusedError

# Each inner optimizer's wrapper and layout.
_known: "weakref.WeakKeyDictionary[Optimizer, tuple[weakref.ref[Any], Layout]]" = (
    weakref.WeakKeyDictionary()
)
# The optimizers for which a search has found no wrapper, with the `id` of their first tensors.
_unwrapped: "weakref.WeakKeyDictionary[Optimizer, list[int]]" = weakref.WeakKeyDictionary()


class WrapperAdapter(TorchOptimizerAdapter[Any]):
    """Saves a wrapper as the optimizer inside it, which the script may track instead."""

    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        if (inner := note_wrapper(obj)) is None:
            raise RefusedError("it is DeepSpeed's stand-in for an optimizer. Track only the engine")
        return registry.adapter_for_class(type(inner)).resolve(inner)


def note_wrapper(wrapper: Any) -> Optimizer | None:
    """Learn a wrapper's layout, and return its inner optimizer, if it has one."""
    inner = private.inner_optimizer(wrapper)
    if inner is not None and (inner not in _known or _known[inner][0]() is not wrapper):
        _known[inner] = (
            weakref.ref(wrapper),
            Layout.of(private.spans(wrapper), has_masters=True),
        )
    return inner


def find_layout(optimizer: Optimizer) -> Layout | None:
    """Return the layout of an optimizer that one of DeepSpeed's wrappers steps."""
    if optimizer not in _known:
        # A wrapper replaces the parameters by its masters, or at stage 3 removes them.
        groups = getattr(optimizer, "param_groups", ())
        firsts = [tensor for group in groups for tensor in group["params"][:1]]
        is_ordinary = any(isinstance(tensor, torch.nn.Parameter) for tensor in firsts)
        if is_ordinary or _unwrapped.get(optimizer) == list(map(id, firsts)):
            return None
        for wrapper in all_wrappers():
            if private.inner_optimizer(wrapper) is optimizer:
                note_wrapper(wrapper)
        _unwrapped[optimizer] = list(map(id, firsts))
    return _known[optimizer][1] if optimizer in _known else None


def has_master(param: torch.Tensor) -> bool:
    """Whether a parameter has a master in a wrapper that keepstep has seen."""
    return any(layout.span(id(param)) is not None for _, layout in list(_known.values()))


def layout_of_wrapper(wrapper: Any) -> Layout | None:
    """Return a wrapper's layout, or `None` if it steps no optimizer."""
    return None if (inner := note_wrapper(wrapper)) is None else _known[inner][1]


def all_wrappers() -> list[Any]:
    """Search the process for DeepSpeed's optimizer wrappers."""
    # Trainers import DeepSpeed if it is installed. Creating an engine also initializes this.
    return heap.instances(DeepSpeedOptimizer) if comm.is_initialized() else []
