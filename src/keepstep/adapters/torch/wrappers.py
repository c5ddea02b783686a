"""Removes the wrappers that compile, replicate or activation-checkpoint a module."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from keepstep.adapters.torch import private
from keepstep.graph.registry import mro_names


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
    cls: type = module.__class__
    while (wrapping := _wrapping(cls)) is not None:
        attribute, prefix = wrapping
        if attribute not in private.submodules(module):  # The wrapper is still being constructed.
            break
        module = private.submodules(module)[attribute]
        cls = module.__class__
        keys, metadata = keys + prefix, f"{metadata}{attribute}."
    return Unwrapped(module, keys, metadata)


def named_tensors(
    module: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Yield a module's parameters and persistent buffers under all their keys, running no hooks.

    Each item is the key, the module that holds the tensor, its name there, and the tensor.
    """
    module = unwrap(module).module
    skipped = private.non_persistent(module)
    for name, tensor in (private.parameters(module) | private.buffers(module)).items():
        if tensor is not None and name not in skipped:
            yield prefix + name, module, name, tensor
    for name, child in private.submodules(module).items():
        if child is not None:
            yield from named_tensors(child, f"{prefix}{name}.")
