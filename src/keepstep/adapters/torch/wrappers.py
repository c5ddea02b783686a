"""Seeing through the wrappers that compile, replicate or checkpoint a module."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from keepstep.adapters.torch import private
from keepstep.graph.registry import lineage


class Unwrapped(NamedTuple):
    """A module, and what its wrappers add to the keys and the metadata of a state dict."""

    module: nn.Module
    keys: str = ""
    metadata: str = ""


@functools.lru_cache(maxsize=4096)
def _wrapping(cls: type) -> tuple[str, str] | None:
    return next(filter(None, map(private.WRAPPERS.get, lineage(cls))), None)


def unwrap(module: Any) -> Unwrapped:
    """Remove any number of wrappers."""
    keys = metadata = ""
    while (wrapping := _wrapping(module.__class__)) is not None:
        attribute, prefix = wrapping
        if attribute not in private.submodules(module):  # It is still being built.
            break
        module = private.submodules(module)[attribute]
        keys, metadata = keys + prefix, f"{metadata}{attribute}."
    return Unwrapped(module, keys, metadata)


def named_tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Any, str, Any]]:
    """A module's parameters and saved buffers under all their keys, without running any hook.

    Each comes as its key, the module that holds it, its name there, and the tensor.
    """
    module = unwrap(module).module
    skipped = private.non_persistent(module)
    for name, tensor in (private.parameters(module) | private.buffers(module)).items():
        if tensor is not None and name not in skipped:
            yield prefix + name, module, name, tensor
    for name, child in private.submodules(module).items():
        if child is not None:
            yield from named_tensors(child, f"{prefix}{name}.")
