"""Getting gradients for `minimize`, and checking and summing those of `apply_gradients`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from keepstep.optim import frameworks

Named = list[tuple[str | None, Tensor]]

# Codes for the kind of gradient that a rank has. The code of a sparse gradient is its number of
# sparse dimensions.
_NONE, _DENSE = -1, 255


def named(variables: Any, algorithm: str) -> Named:
    """Return pairs of an optional name and a tensor, from tensors, pairs, a dict or a module.

    `algorithm` is the optimizer's class name, for the error about another framework's variables.
    """
    frameworks.check(variables, algorithm, "torch")
    if isinstance(variables, torch.nn.Module):
        variables = variables.named_parameters()
    elif isinstance(variables, Mapping):
        variables = variables.items()
    elif isinstance(variables, Tensor):
        variables = [variables]
    pairs = [item if isinstance(item, tuple) else (None, item) for item in variables]
    for pair in pairs:
        if len(pair) != 2 or not isinstance(pair[1], Tensor) or isinstance(pair[0], Tensor):
            frameworks.check(pair[-1], algorithm, "torch")
            raise TypeError(
                "Variables must be tensors, or pairs of a name and a tensor, and one is a "
                f"{type(pair[-1] if pair[0] is None else pair).__name__}."
            )
    return [(None if name is None else str(name), tensor) for name, tensor in pairs]


def of_loss(loss: object, params: list[Tensor]) -> list[Tensor | None]:
    """The gradients of a loss's sum. Each parameter's `.grad` is left as it was."""
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError(
            "The loss is not a tensor that requires a gradient. Compute it from variables that "
            "have requires_grad=True, outside torch.no_grad()."
        )
    trained = [param for param in params if param.requires_grad]
    if not trained:
        return [None] * len(params)
    before = [param.grad for param in trained]
    try:
        for param in trained:
            param.grad = None
        # `autograd.grad` would bypass the hooks with which DDP averages gradients.
        torch.autograd.backward(loss.sum(), inputs=trained)
        return [param.grad if param.requires_grad else None for param in params]
    finally:
        for param, grad in zip(trained, before, strict=True):
            param.grad = grad


def by_parameter(pairs: Iterable[tuple[object, Tensor]]) -> dict[Tensor, Tensor | None]:
    """Map each parameter to its gradient, validated and converted to its dtype and device."""
    found: dict[Tensor, Tensor | None] = {}
    for position, (grad, param) in enumerate(pairs):
        if param in found:
            raise ValueError(f"Variable {position} is given twice. Sum its gradients first.")
        if grad is not None:
            grad = torch.as_tensor(grad, dtype=param.dtype, device=param.device).detach()
            if grad.shape != param.shape:
                raise ValueError(
                    f"Variable {position} has shape {list(param.shape)}, and its gradient "
                    f"{list(grad.shape)}. The pairs are (gradient, variable)."
                )
        found[param] = grad
    return found


def summed(
    grads: dict[Tensor, Tensor | None], group: "distributed.ProcessGroup"
) -> dict[Tensor, Tensor | None]:
    """Sum gradients over a process group. A gradient that a rank lacks counts as 0."""
    if not grads:
        return grads
    kinds = torch.tensor([_kind(grad) for grad in grads.values()], device=next(iter(grads)).device)
    distributed.all_reduce(kinds, distributed.ReduceOp.MAX, group)
    sums: dict[Tensor, Tensor | None] = dict.fromkeys(grads)
    works = []
    for (param, grad), kind in zip(grads.items(), kinds.tolist(), strict=True):
        if kind == _NONE:
            continue
        if kind == _DENSE:
            total = torch.zeros_like(param, memory_format=torch.contiguous_format)
            if grad is not None:
                total += grad
        elif grad is None:
            total = param.new_zeros(()).expand(param.shape).to_sparse(kind)
        else:
            total = grad.clone()
        sums[param] = total
        works.append(distributed.all_reduce(total, group=group, async_op=True))
    for work in works:
        work.wait()
    return sums


def _kind(grad: Tensor | None) -> int:
    return _NONE if grad is None else grad.sparse_dim() if grad.is_sparse else _DENSE
