"""Telling whether gradients have come since an optimizer's last step.

A gradient looks the same before and after the step that uses it. So a hook on each tracked
optimizer marks, at each step, the gradients of a few parameters.
"""

import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from keepstep.adapters.torch import private, subclasses

_SAMPLES = 8


class _Mark(NamedTuple):
    """A parameter and its gradient as they were at the last step."""

    param: "weakref.ref[torch.Tensor]"
    version: int
    gradient: "weakref.ref[torch.Tensor] | None"
    gradient_version: int


_marks: "weakref.WeakKeyDictionary[Optimizer, list[_Mark]]" = weakref.WeakKeyDictionary()


def is_watched(optimizer: Optimizer) -> bool:
    """Whether its steps are being marked."""
    return optimizer in _marks


def watch(optimizer: Optimizer) -> None:
    """Mark the optimizer's steps from now on, by the parameters that it now trains."""
    if not private.takes_step_hooks(optimizer):
        return
    if optimizer not in _marks:
        optimizer.register_step_post_hook(_after_step)
    _marks[optimizer] = list(map(_mark, samples(optimizer)))


def samples(optimizer: Optimizer) -> list[torch.Tensor]:
    """A few of the parameters that are being trained, from the first to the last."""
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    return trained[:: len(trained) // _SAMPLES + 1] + trained[-1:]


def new_gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    """The sampled gradients that have been made, or added to, since the last step."""
    found = []
    for mark in _marks.get(optimizer, ()):
        param = mark.param()
        # A parameter that has changed was stepped where no hook runs, as in compiled code.
        if param is None or param.grad is None or private.tensor_version(param) != mark.version:
            continue
        same = mark.gradient is not None and mark.gradient() is param.grad
        if not same or private.tensor_version(param.grad) != mark.gradient_version:
            found.append(param.grad)
    return found


def would_count(gradient: torch.Tensor) -> bool:
    """Whether a gradient has not been zeroed, and is not one that a scaler would skip."""
    values = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    values = private.coo_parts(values)[1] if values.is_sparse else subclasses.plain_part(values)
    return not values.is_meta and bool(values.any()) and bool(values.isfinite().all())


def _mark(param: torch.Tensor) -> _Mark:
    gradient, version = param.grad, private.tensor_version(param)
    if gradient is None:
        return _Mark(weakref.ref(param), version, None, 0)
    return _Mark(
        weakref.ref(param), version, weakref.ref(gradient), private.tensor_version(gradient)
    )


def _after_step(*_: object) -> None:
    if torch.compiler.is_compiling():
        return
    # Those of all optimizers: a GAN's generator leaves gradients on the critic that nobody wants.
    for reference in _marks.keyrefs():
        optimizer = reference()
        if optimizer is not None:
            params = (mark.param() for mark in _marks[optimizer])
            _marks[optimizer] = [_mark(param) for param in params if param is not None]
