"""Recognizes weights and optimizer state that reach a save through a state dict.

`state_dict` returns detached tensors, which no longer say what they are. That matters in two cases.
Under ZeRO stage 3 they are empty, and the save would lose the weights. And if they differ between
ranks, they are shards that no other world size can use. So the tensors that a save finds outside
any module or optimizer are compared with the modules and optimizers of the whole process.
"""

import contextlib
import re
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from keepstep.adapters.torch import flat_buffers, marks, memory, private
from keepstep.graph import heap, registry
from keepstep.graph.adapter import RefusedError, local_shards
from keepstep.graph.capture import Capture
from keepstep.manifest import paths
from keepstep.runtime.errors import UnsupportedError

_EMPTIED = (
    "it is the empty tensor that ZeRO stage 3 leaves in place of a weight, so the weight would be "
    "lost. Track the engine or the module itself, and not its state_dict()"
)
_DIGITS = re.compile("[0-9]+")
_FLOATS = np.float16, np.float32, np.float64
_SAMPLES = 16
# The errors of an object that is half built, or of a kind that keepstep refuses.
_UNUSABLE = AttributeError, KeyError, RuntimeError, RefusedError, UnsupportedError

# Searching the heap at every save would be too slow. These are the modules and optimizers that
# searches have found, by `id`, and the `_pattern` of each tensor that a search could not explain.
_holders: "weakref.WeakValueDictionary[int, Module | Optimizer]" = weakref.WeakValueDictionary()
_unexplained: set[tuple[str, bool]] = set()


def inspect(capture: Capture, has_other_ranks: bool) -> None:
    """Refuse the empty weights of ZeRO stage 3, and set `ArrayInfo.needs_mark` where it applies."""
    may_be_emptied = bool(marks.emptied_by) and any(a.shape == (0,) for a in capture.arrays)
    if not (has_other_ranks or may_be_emptied):
        return
    loose = _loose_tensors(capture)
    if not has_other_ranks:
        loose = {path: tensor for path, tensor in loose.items() if not tensor.numel()}
    trained = _trained(loose) if loose else set()
    of_shards = tuple(
        paths.join(holder.path, "state/")
        for holder in capture.holders
        if isinstance(holder.obj, Optimizer) and _has_marks(holder.obj)
    )
    for info, (_, array, path) in zip(capture.arrays, capture.live, strict=False):
        if path in trained:
            info.needs_mark = True
        elif has_other_ranks and info.shape and path.startswith(of_shards):
            info.needs_mark = _is_unmarked(array)


def _is_unmarked(array: object) -> bool:
    return type(array) is torch.Tensor and marks.of(array) is None


def _loose_tensors(capture: Capture) -> dict[str, torch.Tensor]:
    """Return the plain floating-point tensors that no tracked module or optimizer holds."""
    held: set[int] = set()
    optimizers = []
    for holder in capture.holders:
        if isinstance(holder.obj, Module):
            held.update(map(id, private.buffers(holder.obj).values()))
        elif isinstance(holder.obj, Optimizer):
            optimizers.append(paths.join(holder.path, ""))
    below_optimizers = tuple(optimizers)
    tensors = {
        path: _as_tensor(array)
        for _, array, path in capture.live
        if id(array) not in held and not path.startswith(below_optimizers)
    }
    return {
        path: one
        for path, one in tensors.items()
        if one is not None and one.ndim and one.is_floating_point()
    }


def _as_tensor(array: Any) -> torch.Tensor | None:
    """Return an unmarked tensor, or view a NumPy array as the tensor that it may have been."""
    if type(array) is np.ndarray and array.dtype in _FLOATS and array.flags.writeable:
        return torch.from_numpy(array) if array.flags.forc else None
    return array if _is_unmarked(array) else None


def _trained(loose: dict[str, torch.Tensor]) -> set[str]:
    """Return the paths of the loose tensors that are trainable weights or sharded state."""
    trained, others = _compare(loose)
    if not others <= _unexplained:
        _holders.update({id(one): one for one in heap.instances(Module, Optimizer)})
        trained, others = _compare(loose)
        _unexplained.update(others)
    return trained


def _compare(loose: dict[str, torch.Tensor]) -> tuple[set[str], set[tuple[str, bool]]]:
    """Return the paths of the tensors that `_holders` train, and the `_pattern` of the others."""
    known = _TrainingState(list(_holders.values()))
    for path, tensor in loose.items():
        if known.is_emptied(path, tensor):
            raise registry.refusal(path, _EMPTIED)
    trained = {path for path, tensor in loose.items() if known.is_trained(path, tensor)}
    return trained, {_pattern(path, one) for path, one in loose.items() if path not in trained}


def _pattern(path: str, tensor: torch.Tensor) -> tuple[str, bool]:
    """Return a path without its digits, which a growing list changes, and whether it is empty."""
    return _DIGITS.sub("", path), not tensor.numel()


class _TrainingState:
    """The weights and the sharded optimizer state of some modules and optimizers.

    A tensor is one of them if it has the same memory. A copy, as from `clone` or `cpu`, is
    recognized by having a weight's shape and values. If those are all alike, as in a new bias, it
    must have the weight's name too.
    """

    def __init__(self, holders: list[Module | Optimizer]) -> None:
        self._memory: set[Hashable] = set()
        self._unsharded_state: set[Hashable] = set()
        self._weights: dict[torch.Size, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        self._names_by_sample: dict[Hashable, dict[tuple[float, ...], set[str]]] = {}
        self._emptied: dict[str, list[torch.Tensor]] = defaultdict(list)
        for holder in holders:
            with contextlib.suppress(*_UNUSABLE):
                if isinstance(holder, Optimizer):
                    is_sharded = _has_marks(holder) or flat_buffers.layout_of(holder) is not None
                    found = self._memory if is_sharded else self._unsharded_state
                    found.update(map(_memory, _state_of(holder)))
                    continue
                for name, param in private.parameters(holder).items():
                    if param is not None and not is_lazy(param):
                        self._add_parameter(name, param)

    def _add_parameter(self, name: str, param: torch.Tensor) -> None:
        if any(hasattr(param, attribute) for attribute in marks.emptied_by):
            self._emptied[name].append(param)
        if param.requires_grad:
            shards = local_shards(*registry.resolve(param, name)) or ()
            for values in filter(_is_dense, (param, *(part for _, part in shards))):
                self._memory.add(_memory(values))
                self._weights[values.shape].append((name, values))

    def is_emptied(self, path: str, tensor: torch.Tensor) -> bool:
        """Whether a tensor is the empty data of a parameter whose values a library keeps."""
        emptied = chain.from_iterable(self._emptied.values())
        return tensor.shape == (0,) and (
            _last_name(path) in self._emptied
            or any(one.device == tensor.device and tensor.is_set_to(one) for one in emptied)
        )

    def is_trained(self, path: str, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a trainable weight, or the state of a sharded optimizer."""
        if not _is_dense(tensor):
            return False
        if _memory(tensor) in self._memory:
            return True
        # Reading a sample waits for the device, so rule out what is cheap to rule out.
        if _memory(tensor) in self._unsharded_state or tensor.shape not in self._weights:
            return False
        if (alike := (tensor.shape, tensor.dtype)) not in self._names_by_sample:
            self._names_by_sample[alike] = defaultdict(set)
            for name, weight in self._weights[tensor.shape]:
                self._names_by_sample[alike][_sample(weight, tensor.dtype)].add(name)
        sample = _sample(tensor, tensor.dtype)
        names = self._names_by_sample[alike].get(sample, ())
        return bool(names) and (len(set(sample)) > 1 or _last_name(path) in names)


def _has_marks(optimizer: Optimizer) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(marks.of(param) for group in groups for param in group.get("params", ()))


def _state_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yield an optimizer's state, and the tensors that it steps."""
    for stepped, slots in list(optimizer.state.items()):
        values = slots.values() if isinstance(slots, dict) else ()
        yield from filter(_is_dense, (stepped, *values))


def _is_dense(value: object) -> bool:
    """Whether a value is a tensor that has elements, and holds them in memory of its own."""
    return (
        isinstance(value, torch.Tensor)
        and not private.is_dispatch_subclass(type(value))
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested)
        and value.numel() > 0
        and value.data_ptr() != 0
        and memory.is_allocated(value)
    )


def _memory(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _sample(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    """Return a few of a tensor's values, as a copy of it in `dtype` would have them."""
    step = max(tensor.numel() // _SAMPLES, 1)
    return tuple(tensor.detach().flatten()[::step].real.to(dtype).tolist())


def _last_name(path: str) -> str:
    return re.split("[./]", path)[-1]
