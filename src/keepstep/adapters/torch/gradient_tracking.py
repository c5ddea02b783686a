"""Detects gradients that have been accumulated since an optimizer's last step.

A gradient looks the same before and after the step that uses it. So at each step, a hook on each
tracked optimizer records the identity and version of a few sampled gradients.
"""

import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from keepstep.adapters.torch import private, subclasses

_SAMPLES = 8


class _Sample(NamedTuple):
    """A sampled parameter and its gradient, with their version counters at the last step."""

    param: "weakref.ref[torch.Tensor]"
    version: int
    gradient: "weakref.ref[torch.Tensor] | None"
    gradient_version: int


_recorded: "weakref.WeakKeyDictionary[Optimizer, list[_Sample]]" = weakref.WeakKeyDictionary()


def is_watched(optimizer: Optimizer) -> bool:
    """Whether an optimizer's steps are being recorded."""
    return optimizer in _recorded


def watch(optimizer: Optimizer) -> None:
    """Record an optimizer's steps from now on, for a sample of its trainable parameters."""
    if not private.takes_step_hooks(optimizer):
        return
    if optimizer not in _recorded:
        optimizer.register_step_post_hook(_after_step)
    _recorded[optimizer] = list(map(_record, samples(optimizer)))


def samples(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return a few of the trainable parameters, evenly spaced from the first to the last."""
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    return trained[:: len(trained) // _SAMPLES + 1] + trained[-1:]


def new_gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the sampled gradients that have been created or added to since the last step."""
    found = []
    for sample in _recorded.get(optimizer, ()):
        param = sample.param()
        # If the parameter has changed, a step has run without the hook, as in compiled code.
        if param is None or param.grad is None or private.tensor_version(param) != sample.version:
            continue
        same = sample.gradient is not None and sample.gradient() is param.grad
        if not same or private.tensor_version(param.grad) != sample.gradient_version:
            found.append(param.grad)
    return found


def would_count(gradient: torch.Tensor) -> bool:
    """Whether a gradient would affect the next step, because it is nonzero and finite.

    A `GradScaler` skips the step if a gradient is not finite.
    """
    values = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    values = private.coo_parts(values)[1] if values.is_sparse else subclasses.plain_part(values)
    return not values.is_meta and bool(values.any()) and bool(values.isfinite().all())


def _record(param: torch.Tensor) -> _Sample:
    gradient, version = param.grad, private.tensor_version(param)
    if gradient is None:
        return _Sample(weakref.ref(param), version, None, 0)
    return _Sample(
        weakref.ref(param), version, weakref.ref(gradient), private.tensor_version(gradient)
    )


def _after_step(*_: object) -> None:
    """Record the sampled gradients as they are now, so that later changes can be detected."""
    if torch.compiler.is_compiling():
        return
    # The records of all optimizers are renewed, since in a GAN the generator's backward pass leaves
    # gradients on the discriminator that are never meant to be used.
    for reference in _recorded.keyrefs():
        optimizer = reference()
        if optimizer is not None:
            params = (sample.param() for sample in _recorded[optimizer])
            _recorded[optimizer] = [_record(param) for param in params if param is not None]
