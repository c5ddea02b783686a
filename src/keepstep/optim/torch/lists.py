"""Helpers for `variables`, `get_weights` and `set_weights`, which list an optimizer's state."""

import numpy as np
import torch
from torch import Tensor

from keepstep.manifest import dtypes


class Variable(torch.nn.Parameter):
    """A named view of an optimizer's iteration count or of one of its slots."""

    name = ""


def with_name(name: str, tensor: Tensor) -> Tensor:
    """Return a view with a `.name`. A subclass, such as a sharded tensor, is returned unchanged."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return tensor
    view = Variable(tensor.detach(), requires_grad=False)
    view.name = name
    return view


def to_numpy(tensor: Tensor) -> dtypes.Array:
    """Copy a tensor to a NumPy array."""
    tensor = tensor.detach().to("cpu", copy=True)
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.to_numpy("bfloat16"))
    return tensor.numpy()


def to_tensor(weight: object) -> Tensor:
    """A tensor with the values of an array or a number."""
    if isinstance(weight, Tensor):
        return weight.detach()
    array = np.array(weight)
    return torch.from_numpy(array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


def check(values: list[Tensor], targets: list[tuple[str, Tensor]]) -> None:
    """Raise a `ValueError` unless there is a value of the right shape for each variable."""
    counts = f"set_weights got {len(values)} weights, but the optimizer has {len(targets)}"
    if len(values) != len(targets):
        raise ValueError(
            f"{counts}: the iteration count, and the slots of the variables that are bound. "
            "If some are not bound yet, call build(var_list) first."
        )
    for (name, target), value in zip(targets, values, strict=True):
        if value.shape != target.shape:
            raise ValueError(
                f"{counts} of other shapes: {name} is {list(target.shape)}, and the weight for "
                f"it {list(value.shape)}."
            )
