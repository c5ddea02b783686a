"""Detects gradients that have been accumulated since an optimizer's last step.

A gradient looks the same before and after the step that uses it. So at each step, a hook on each
tracked optimizer records the identity and version of a few sampled gradients.

A *leftover* is a gradient that is still unused when another optimizer steps. A slower optimizer
accumulates its leftovers, whereas a GAN discards them. Each step of an optimizer shows which of the
two its loop does, and that decides whether its later leftovers count.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from keepstep.adapters.torch import private, subclasses

_SAMPLES = 8


class _Mark(NamedTuple):
    """The identity and the version counter that a gradient had at some moment."""

    gradient: "weakref.ref[torch.Tensor]"
    version: int

    def writes_since(self, gradient: torch.Tensor | None) -> int | None:
        """How often `gradient` has been written since, or `None` if it is another tensor."""
        if gradient is None or self.gradient() is not gradient:
            return None
        return private.tensor_version(gradient) - self.version


@dataclass(slots=True)
class _Sample:
    """A sampled parameter.

    Attributes:
        version: The parameter's version counter at the optimizer's last step.
        used: Its gradient at that step.
        leftover: Its unused gradient at another optimizer's step since then.
    """

    param: "weakref.ref[torch.Tensor]"
    version: int
    used: _Mark | None
    leftover: _Mark | None = None

    def new_gradient(self) -> torch.Tensor | None:
        """Return the gradient, if it has been created or added to since the last step."""
        param = self.param()
        # If the parameter has changed, a step has run without the hook, as in compiled code.
        if param is None or param.grad is None or private.tensor_version(param) != self.version:
            return None
        return None if self.used and self.used.writes_since(param.grad) == 0 else param.grad

    def has_used_leftover(self) -> bool | None:
        """After a step, return whether it has used the leftover, or `None` if that is unknown."""
        if self.leftover is None or (param := self.param()) is None:
            return None
        if (writes := self.leftover.writes_since(param.grad)) is None:
            return False
        # Zeroing in place and another backward pass take two writes. A loop that has replaced the
        # gradient since the step before does not zero in place.
        if writes < 2 or (self.used and self.used.writes_since(param.grad) is None):
            return True
        return None


@dataclass
class _Steps:
    """What is known about one optimizer's steps.

    Attributes:
        has_stepped: Whether a step has been seen.
        uses_leftovers: Whether its steps use leftovers, or `None` until one has shown that.
        overtaken_by: The last other optimizer that stepped while this one had leftovers.
        scales: The scales of the tracked `GradScaler`s at the last save.
    """

    samples: list[_Sample] = field(default_factory=list)
    has_stepped: bool = False
    uses_leftovers: bool | None = None
    overtaken_by: "weakref.ref[Optimizer] | None" = None
    scales: list[float] = field(default_factory=list)

    def leftovers_count(self) -> bool:
        """Whether the optimizer's next step is expected to use its leftovers."""
        if self.uses_leftovers is not None or self.has_stepped:
            return bool(self.uses_leftovers)
        # Before any step, the only sign is that the loop has cleared the other optimizer's
        # gradients and has spared these.
        other = self.overtaken_by() if self.overtaken_by else None
        return other is not None and not any(map(_is_nonzero, _gradients(samples(other))))


_recorded: "weakref.WeakKeyDictionary[Optimizer, _Steps]" = weakref.WeakKeyDictionary()


def is_watched(optimizer: Optimizer) -> bool:
    """Whether an optimizer's steps are being recorded."""
    return optimizer in _recorded


def watch(optimizer: Optimizer) -> None:
    """Record an optimizer's steps from now on, for a sample of its trainable parameters."""
    if not private.takes_step_hooks(optimizer):
        return
    if optimizer not in _recorded:
        optimizer.register_step_post_hook(_after_step)
        _recorded[optimizer] = _Steps()
    steps = _recorded[optimizer]
    known = {(id(sample.param()), sample.version): sample for sample in steps.samples}
    steps.samples = [
        known.get((id(param), private.tensor_version(param))) or _sample(param)
        for param in samples(optimizer)
    ]


def samples(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return a few of the trainable parameters, evenly spaced from the first to the last."""
    trained = _trained(optimizer)
    return trained[:: len(trained) // _SAMPLES + 1] + trained[-1:]


def unused_gradient(optimizer: Optimizer, tracked: Iterable[object]) -> torch.Tensor | None:
    """Return a sampled gradient that a watched optimizer's next step would use, if it has one.

    `tracked` are the objects that are saved with the optimizer.
    """
    # A step that a `GradScaler` skips calls no hook. Its gradients are not finite, unless they were
    # clipped by value or overflowed on another rank. Then only the scaler shows the skip.
    steps = _recorded[optimizer]
    scalers = [obj for obj in tracked if isinstance(obj, torch.amp.GradScaler)]
    scales = [scaler.get_scale() for scaler in scalers]
    if scales != steps.scales and any(map(private.may_have_skipped_a_step, scalers)):
        _record_step(optimizer)
    steps.scales = scales
    if _waiting_gradient(steps) is None:
        return None
    for other, theirs in _watched():
        is_new = any(sample.new_gradient() is not None for sample in theirs.samples)
        if is_new and _has_overflowed(other):
            _record_step(other)
    return _waiting_gradient(steps)


def first_gradient(optimizer: Optimizer) -> torch.Tensor | None:
    """Return a sampled gradient that the first step of an optimizer would use, if it has one."""
    found = next(filter(_is_nonzero, _gradients(samples(optimizer))), None)
    return None if found is None or _has_overflowed(optimizer) else found


def _waiting_gradient(steps: _Steps) -> torch.Tensor | None:
    for sample in steps.samples:
        if (gradient := sample.new_gradient()) is not None:
            is_leftover = sample.leftover and sample.leftover.writes_since(gradient) == 0
            if (not is_leftover or steps.leftovers_count()) and _is_nonzero(gradient):
                return gradient
    return None


def _trained(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _gradients(params: list[torch.Tensor]) -> list[torch.Tensor]:
    return [param.grad for param in params if param.grad is not None]


def _local_values(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return private.coo_parts(values)[1] if values.is_sparse else subclasses.plain_part(values)


def _is_nonzero(gradient: torch.Tensor) -> bool:
    values = _local_values(gradient)
    return not values.is_meta and bool(values.any())


def _has_overflowed(optimizer: Optimizer) -> bool:
    """Whether any of an optimizer's gradients is not finite. It waits once for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for values in map(_local_values, _gradients(_trained(optimizer))):
        if not values.is_meta:
            by_device.setdefault(values.device, []).append(values.isfinite().all())
    return not all(torch.stack(are_finite).all() for are_finite in by_device.values())


def _mark(gradient: torch.Tensor | None) -> _Mark | None:
    if gradient is None:
        return None
    return _Mark(weakref.ref(gradient), private.tensor_version(gradient))


def _sample(param: torch.Tensor) -> _Sample:
    return _Sample(weakref.ref(param), private.tensor_version(param), _mark(param.grad))


def _watched() -> list[tuple[Optimizer, _Steps]]:
    optimizers = (reference() for reference in _recorded.keyrefs())
    return [(optimizer, _recorded[optimizer]) for optimizer in optimizers if optimizer is not None]


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or (steps := _recorded.get(optimizer)) is None:
        return
    if verdicts := {sample.has_used_leftover() for sample in steps.samples} - {None}:
        steps.uses_leftovers = True in verdicts
    _record_step(optimizer)


def _record_step(optimizer: Optimizer) -> None:
    """Mark an optimizer's gradients as used, and the new ones of all others as leftovers."""
    for other, steps in _watched():
        if other is optimizer:
            params = (sample.param() for sample in steps.samples)
            steps.samples = [_sample(param) for param in params if param is not None]
            steps.has_stepped = True
            continue
        for sample in steps.samples:
            if (gradient := sample.new_gradient()) is not None:
                sample.leftover, steps.overtaken_by = _mark(gradient), weakref.ref(optimizer)
