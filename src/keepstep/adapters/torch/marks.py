"""Marks, which say that a plain tensor is one shard of a larger array.

`mark_shard` sets them for the user. Optimizer state gets its parameter's mark. DeepSpeed and FSDP1
keep a parameter's shard outside the parameter, and a *finder* for each gives the same description.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from math import prod
from typing import NamedTuple

import torch

from keepstep.manifest import boxes
from keepstep.manifest.schema import Box, Shape

# A mark is a plain tuple, so that `torch.save` and `torch.load` need nothing of keepstep for it.
_ATTRIBUTE = "_keepstep_shard"


class Mark(NamedTuple):
    """Where the values of the plain tensor `local` lie in an array of `shape`.

    `offset` is the corner of a box, or the start of a range in the flattened array.
    """

    local: torch.Tensor
    shape: Shape
    offset: Shape | int

    def pieces(self) -> list[tuple[Box, torch.Tensor]]:
        """Return the boxes that the shard covers, each with the view that holds its values."""
        local = self.local.detach()
        if not local.numel():
            return []
        if not isinstance(self.offset, int):
            box = Box(self.offset, (1,) * (len(self.shape) - local.ndim) + tuple(local.shape))
            return [(box, local.view(box.shape))]
        covered = boxes.of_range(self.shape, self.offset, local.numel())
        views = torch.split(local.view(-1), [prod(box.shape) for box in covered])
        return [(box, view.view(box.shape)) for box, view in zip(covered, views, strict=True)]

    def fault(self) -> str:
        """Return why the tensor does not fit at its place, or `""` if it does."""
        own, whole = list(self.local.shape), f"an array of shape {list(self.shape)}"
        if isinstance(self.offset, int):
            if not 0 <= self.offset <= prod(self.shape) - prod(own):
                return f"{prod(own)} elements at offset {self.offset} do not fit in {whole}"
            return "" if self.local.is_contiguous() else "a flat range must be contiguous"
        if len(self.offset) != len(self.shape) or len(own) > len(self.shape):
            return f"shape {own} and offset {list(self.offset)} do not have the axes of {whole}"
        lengths = [1] * (len(self.shape) - len(own)) + own
        spans = zip(self.offset, lengths, self.shape, strict=True)
        if all(0 <= at <= full - length for at, length, full in spans):
            return ""
        return f"shape {own} at offset {list(self.offset)} does not fit in {whole}"

    def given_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mark another tensor as the same part of another array, and return it."""
        setattr(tensor, _ATTRIBUTE, (self.shape, self.offset))
        return tensor


# Each finder, by the attribute that the tensors that it describes have.
finders: dict[str, Callable[[torch.Tensor], Mark | None]] = {
    _ATTRIBUTE: lambda tensor: Mark(tensor.detach(), *getattr(tensor, _ATTRIBUTE))
}
# The attributes of the parameters that a library empties, while it keeps their shards elsewhere.
emptied_by: list[str] = []
_marked_by_user: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()
_ids_by_memory: dict[Hashable, int] = {}


def mark_for_user(tensor: torch.Tensor, shape: Shape, offset: Shape | int) -> None:
    """Mark a tensor, and with it any detached alias that a `state_dict` makes of it."""
    mark = Mark(tensor, shape, offset)
    if fault := mark.fault():
        raise ValueError(f"Cannot mark this tensor: {fault}.")
    _marked_by_user[id(tensor)] = mark.given_to(tensor)


def has_user_marks() -> bool:
    """Whether any tensor that `mark_shard` has marked is alive."""
    return bool(_marked_by_user)


def index_memory() -> None:
    """Note where the user's marked tensors are now, since `to` may have moved them."""
    _ids_by_memory.clear()
    _ids_by_memory.update({_memory(t): key for key, t in list(_marked_by_user.items())})


def of(tensor: torch.Tensor) -> Mark | None:
    """Return a tensor's mark, or `None` if it is a whole array."""
    for attribute, find in finders.items():
        if hasattr(tensor, attribute) and (mark := find(tensor)) is not None:
            return mark
    if _ids_by_memory and type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        memory = _memory(tensor)
        original = _marked_by_user.get(_ids_by_memory.get(memory, 0))
        if original is not None and tensor.numel() and _memory(original) == memory:
            return of(original)
    return None


def is_placeholder(param: torch.Tensor) -> bool:
    """Whether a library keeps a parameter's shard, so that the parameter itself is unreliable."""
    return any(hasattr(param, attribute) for attribute in finders if attribute != _ATTRIBUTE)


def may_have_any(tensors: Sequence[torch.Tensor]) -> bool:
    """A quick test that is false only if none of the tensors has a mark."""
    return bool(_ids_by_memory) or any(any(map(hasattr, tensors, repeat(a))) for a in finders)


def share(param: torch.Tensor, slots: Iterable[object]) -> None:
    """Give a parameter's mark, if it has one, to each of its slots that has its local shape."""
    if (mark := of(param)) is not None:
        for slot in slots:
            if type(slot) is torch.Tensor and slot.shape == mark.local.shape:
                mark.given_to(slot)


def _memory(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
