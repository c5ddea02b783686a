"""Choosing the framework for a network, or for a stored snapshot."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from keepstep.runtime.errors import UnsupportedError

if TYPE_CHECKING:
    from keepstep.snapshots.network import Network


def network_for(module: object) -> "Network":
    """Wrap a user's network in the `Network` subclass for its framework."""
    from keepstep.snapshots import introspection

    framework = None
    if type(module) is tuple and len(module) == 2 and callable(module[0]):
        framework = "jax"
    elif callable(module):
        framework = next(
            filter(None, (introspection.family(p) for _, p in introspection.walk(module))), None
        )
        bound = isinstance(module, functools.partial) and "jax" in sys.modules
        if framework is None and bound:
            framework = "jax"
    if framework == "keras":
        framework = sys.modules["keras"].backend.backend()
    if framework not in ("torch", "jax", "tensorflow"):
        raise UnsupportedError(
            f"Cannot save a snapshot of a {type(module).__name__}. Pass a callable module of "
            "PyTorch, Flax, Equinox, TensorFlow or Keras, or for JAX a pair (function, params)."
        )
    network: Network = _module(framework, "tracing").network_for(module)
    return network


def loader_for(framework: str) -> Callable[..., object]:
    """Return the function that builds a callable snapshot from a program and its weights."""
    load: Callable[..., object] = _module(framework, "loading").load
    return load


def _module(framework: str, name: str) -> ModuleType:
    try:
        for package in (framework, "flatbuffers") if framework == "jax" else (framework,):
            import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"This snapshot needs {framework}, which cannot be imported ({error}). Install "
            f"keepstep[{framework}]."
        ) from error
    return import_module(f"keepstep.snapshots.{framework}.{name}")
