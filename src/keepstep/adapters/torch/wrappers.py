"""Removes the wrappers that compile, replicate, shard or activation-checkpoint a module."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from keepstep.adapters.torch import fsdp1, marks, private
from keepstep.graph.registry import mro_names

# For some classes of wrapper, a test of whether one holds gradients that no save can reach.
gradient_tests: dict[type, Callable[[Any], bool]] = {}
_wrapper_of: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)


class Unwrapped(NamedTuple):
    """A module, and the prefixes that its wrappers add to a state dict's keys and metadata."""

    module: nn.Module
    keys: str = ""
    metadata: str = ""


@functools.lru_cache(maxsize=4096)
def _wrapping(cls: type) -> tuple[str, str] | None:
    """Return a wrapper class's attribute for its inner module and its key prefix, or `None`."""
    return next(filter(None, map(private.WRAPPERS.get, mro_names(cls))), None)


def unwrap(module: nn.Module) -> Unwrapped:
    """Return the module inside any number of wrappers."""
    keys = metadata = ""
    outermost = module
    cls: type = module.__class__
    while (wrapping := _wrapping(cls)) is not None:
        attribute, prefix = wrapping
        if attribute not in private.submodules(module):  # The wrapper is still being constructed.
            break
        wrapper, module = module, private.submodules(module)[attribute]
        if attribute == private.FSDP1_MODULE:
            fsdp1.note_wrapper(wrapper, module)
        cls = module.__class__
        keys, metadata = keys + prefix, f"{metadata}{attribute}."
    if module is not outermost and isinstance(outermost, tuple(gradient_tests)):
        _wrapper_of[module] = weakref.ref(outermost)
    return Unwrapped(module, keys, metadata)


def parameters(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters by name, even if a wrapper above it has flattened them."""
    return fsdp1.parameters(module, private.parameters(module))


def hides_gradients(module: nn.Module) -> bool:
    """Whether FSDP or DeepSpeed holds gradients of a module that no save can reach."""
    wrapper = _wrapper_of[module]() if _wrapper_of and module in _wrapper_of else None
    if any(isinstance(wrapper, cls) and test(wrapper) for cls, test in gradient_tests.items()):
        return True
    return private.holds_back_gradients(module) or fsdp1.holds_back_gradients(module)


def bypasses_state_dict(module: nn.Module) -> bool:
    """Whether any parameter below a module is a shard that `load_state_dict` cannot fill."""
    return any(marks.is_placeholder(param) for param in module.parameters())


def named_tensors(
    module: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Yield a module's parameters and persistent buffers under all their keys, running no hooks.

    Each item is the key, the module that holds the tensor, its name there, and the tensor.
    """
    module = unwrap(module).module
    skipped = private.non_persistent(module)
    for name, tensor in (parameters(module) | private.buffers(module)).items():
        if tensor is not None and name not in skipped:
            yield prefix + name, module, name, tensor
    for name, child in private.submodules(module).items():
        if child is not None:
            yield from named_tensors(child, f"{prefix}{name}.")
