"""Applying a rule to tensors: densely, to some rows, or with PyTorch's fused Adam kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from keepstep.optim.update_rules import Rule, Values

# At this step count both of the kernel's bias corrections are exactly 1. With a learning rate that
# includes the corrections, the kernel then computes Keras's rule, and epsilon needs no rescaling.
_FAR_STEP = 1e30


class Update(NamedTuple):
    """One parameter's part of a step: the parameter, its gradient and its optimizer state."""

    param: Tensor
    grad: Tensor
    slots: dict[str, Tensor]


class Batch(NamedTuple):
    """The updates of one parameter group, with its hyperparameters and this step's scalars."""

    settings: Values
    factors: Values
    updates: list[Update]


def apply_dense(rule: Rule, settings: Values, factors: Values, update: Update) -> None:
    """Update a whole parameter and its slots, computing in at least float32."""
    dtype = torch.promote_types(update.param.dtype, torch.float32)
    slots = {name: slot.to(dtype) for name, slot in update.slots.items()}
    update.param.sub_(rule.apply(torch, settings, factors, slots, update.grad.to(dtype)))
    for name, slot in update.slots.items():
        if slots[name] is not slot:
            slot.copy_(slots[name])


def apply_to_rows(rule: Rule, settings: Values, factors: Values, update: Update) -> None:
    """Update only the rows that a sparse gradient has. Duplicate rows are summed first."""
    grad = (update.grad if update.grad.is_sparse else update.grad.to_sparse()).coalesce()
    rows = tuple(grad.indices())
    slots = {name: slot[rows] for name, slot in update.slots.items()}
    part = Update(update.param[rows], grad.values(), slots)
    apply_dense(rule, settings, factors, part)
    update.param[rows] = part.param
    for name, slot in update.slots.items():
        slot[rows] = slots[name]


def can_fuse(update: Update) -> bool:
    """Whether PyTorch's fused Adam kernel can update a parameter.

    The kernel ignores strides, so the parameter's memory must have no gaps or overlaps.
    """
    param = update.param
    if type(param) not in (Tensor, torch.nn.Parameter) or not (param.is_cpu or param.is_cuda):
        return False
    if any(tensor.dtype != param.dtype for tensor in (update.grad, *update.slots.values())):
        return False
    # `empty_like` keeps the strides only of a tensor that has neither gaps nor overlaps.
    return param.is_contiguous() or _same_layout(torch.empty_like(param, device="meta"), param)


def fused_adam(
    factors: Values, updates: list[Update], state: Mapping[Tensor, dict[str, Tensor]]
) -> None:
    """Take Adam's step in one kernel. Slots in `state` get their parameter's memory layout."""
    params = [update.param for update in updates]
    columns: dict[str, list[Tensor]] = {name: [] for name in updates[0].slots}
    for param, _, slots in updates:
        for name, slot in slots.items():
            state[param][name] = slot = _laid_out(slot, param)
            columns[name].append(slot)
    steps = {d: torch.full((), _FAR_STEP, dtype=torch.float32, device=d) for d in _devices(params)}
    adam(
        params,
        [_laid_out(update.grad, update.param) for update in updates],
        columns["m"],
        columns["v"],
        columns.get("vhat", []),
        [steps[param.device] for param in params],
        fused=True,
        amsgrad="vhat" in columns,
        beta1=factors["beta_1"],
        beta2=factors["beta_2"],
        lr=factors["lr"],
        eps=factors["epsilon"],
        weight_decay=0.0,
        maximize=False,
    )
    torch.autograd.graph.increment_version(params)


def _devices(tensors: list[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors}


def _same_layout(first: Tensor, second: Tensor) -> bool:
    return first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """Return `tensor` with the memory layout of `like`, copying it only if necessary."""
    return tensor if _same_layout(tensor, like) else torch.empty_like(like).copy_(tensor)
