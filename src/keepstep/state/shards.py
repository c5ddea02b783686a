"""`mark_shard`, which declares that a tensor is one rank's part of a larger array."""

import operator
from collections.abc import Sequence
from typing import TypeVar

from keepstep.graph import registry
from keepstep.graph.adapter import TakesMarks

T = TypeVar("T")


def mark_shard(tensor: T, shape: Sequence[int], offset: Sequence[int] | int) -> T:
    """Declare that a plain PyTorch tensor is part of a larger array, and return the tensor.

    The parts that the ranks hold under one path are saved as one array. It then restores into any
    other parts, on any world size, and is exported whole. Optimizer state that has its parameter's
    shape gets the same mark. Ranks may hold the same part, if their values for it are equal.

    Args:
        tensor: A tensor or a parameter. The mark belongs to this object, so a copy has none.
        shape: The shape of the whole array.
        offset: A tuple is the index of the tensor's first element in the whole array. Leading axes
            that the tensor lacks have length 1, as for one expert in a stack of experts. An int is
            the position of the tensor's first element in the flattened array.

    Raises:
        TypeError: `tensor` is not a plain tensor, or `shape` or `offset` has no integers.
        ValueError: The tensor does not fit there.

    Examples:
        >>> import torch
        >>> path = keepstep.save("runs/whole", {"weight": torch.arange(8).view(4, 2)})
        >>> rows = keepstep.mark_shard(torch.zeros(1, 2, dtype=torch.int64), (4, 2), (2, 0))
        >>> status = keepstep.Checkpoint(weight=rows).restore(path)
        >>> rows
        tensor([[4, 5]])
    """
    adapter = registry.adapter_for_class(type(tensor))
    if not (isinstance(adapter, TakesMarks) and adapter.can_mark(tensor)):
        raise TypeError(
            f"mark_shard takes a plain, dense PyTorch tensor, and this is a {type(tensor).__name__}"
            ". A DTensor or a JAX array needs no mark."
        )
    start = tuple(map(operator.index, offset)) if isinstance(offset, Sequence) else None
    place = operator.index(offset) if start is None else start  # type: ignore[arg-type]
    whole = tuple(map(operator.index, shape))
    if min(whole, default=0) < 0:
        raise ValueError(f"mark_shard needs the length of every axis, and got {list(whole)}.")
    adapter.mark(tensor, whole, place)
    return tensor
