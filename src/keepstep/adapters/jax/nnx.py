"""Adapters for Flax NNX, whose modules and variables are restored in place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from msgspec import structs

from keepstep import pending
from keepstep.adapters import host
from keepstep.adapters.jax import private
from keepstep.adapters.jax.arrays import ARRAYS
from keepstep.adapters.jax.pytrees import as_child
from keepstep.graph import registry
from keepstep.graph.adapter import (
    Adapter,
    Children,
    ContainerAdapter,
    DataAdapter,
    Fill,
    HasOptionalChildren,
    Info,
    PairsChildren,
    PytreeLeaf,
    SingleValue,
    View,
)
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import ArrayInfo
from keepstep.runtime import patching

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_OBJECT, _VARIABLES = private.nnx_classes(nnx)
_STATE = (*_VARIABLES, _OBJECT, *_ARRAYS)


class VariableAdapter(host.HostArrayAdapter, PytreeLeaf):
    """Handles a variable that holds one array."""

    resizes = Fill.ADOPT

    def resolve(self, obj: nnx.Variable) -> tuple[Adapter, object]:
        return (self if isinstance(private.nnx_value(obj), _ARRAYS) else _NON_ARRAY_VARIABLES), obj

    def view(self, obj: nnx.Variable) -> View:
        value = private.nnx_value(obj)
        view = registry.array_adapter(value).view(value)
        role = "trainable" if issubclass(private.nnx_kind(obj), nnx.Param) else "frozen"
        return structs.replace(view, identity=id(obj), role=role, memory=None, fill=Fill.ADOPT)

    def payloads(self, objs: Sequence[nnx.Variable]) -> list[Payload]:
        return host.payloads_of([private.nnx_value(obj) for obj in objs])

    def origin(self, live: str, saved: str) -> str:
        return ARRAYS.origin(live, saved)

    def allocate(self, info: ArrayInfo, like: nnx.Variable, device: Any) -> object:
        value = private.nnx_value(like)
        return ARRAYS.allocate(info, None if isinstance(value, np.ndarray) else value, device)

    def finish(self, new: Any, info: ArrayInfo, like: nnx.Variable, device: Any) -> object:
        value = private.nnx_value(like)
        return new if isinstance(value, np.ndarray) else ARRAYS.finish(new, info, value, device)

    def adopt(self, obj: nnx.Variable, new: object) -> None:
        private.set_nnx_value(obj, new)

    def clone(self, obj: nnx.Variable, *, values: bool = True) -> nnx.Variable:
        return obj.copy()


class _NonArrayVariableAdapter(ContainerAdapter, SingleValue):
    """Handles a variable that holds something other than an array, such as a number or a pytree."""

    kind = "module"

    def children(self, obj: nnx.Variable) -> dict[str, object]:
        return {self.value_key: as_child(private.nnx_value(obj))}

    def update(self, obj: nnx.Variable, changes: dict[str, object]) -> None:
        private.set_nnx_value(obj, changes[self.value_key])


class _NumberedChildren(PairsChildren):
    """Matches a child called `"0"` to the saved key `0`, since NNX's pure dicts use int keys."""

    def pair_children(
        self, obj: object, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge]:
        keys = enumerate(graph.nodes[node].keys or ())
        return {str(key): Edge(node, position) for position, key in keys if type(key) is int}


class ModuleAdapter(_NumberedChildren, HasOptionalChildren):
    """Handles modules, optimizers, metrics and RNG streams, by the attributes that hold state."""

    kind, fixed_types = "module", True

    def children(self, obj: nnx.Module) -> dict[str, object]:
        numbers = self.optional_children(obj)
        held = (item for item in vars(obj).items() if item[0] in numbers or _holds_state(item[1]))
        return {name: as_child(value) for name, value in held}

    def optional_children(self, obj: nnx.Module) -> dict[str, bool]:
        """Return the attributes that hold no arrays, but that `nnx.data` has marked as state."""
        return {
            name: False
            for name in private.nnx_data_names(obj)
            if _is_plain_data(vars(obj).get(name))
        }

    def update(self, obj: nnx.Module, changes: dict[str, object]) -> None:
        vars(obj).update(changes)


class NnxStateAdapter(_NumberedChildren, DataAdapter):
    """Handles `nnx.State`, which is saved under the same paths as the module that it came from."""

    kind = "dict"

    def children(self, obj: nnx.State) -> dict[str, object]:
        return {str(key): obj[key] for key in obj}

    def update(self, obj: nnx.State, changes: dict[str, object]) -> None:
        keys = {str(key): key for key in obj}
        for name, value in changes.items():
            obj[keys[name]] = value

    def create(self, like: nnx.State, cls: object, info: Info, children: object) -> nnx.State:
        return nnx.State(like.raw_mapping)


def _holds_state(value: object) -> bool:
    if isinstance(value, _STATE):
        return True
    leaves = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, _STATE))
    return any(isinstance(leaf, _STATE) for leaf in leaves)


def _is_plain_data(value: object) -> bool:
    """Whether a value is a non-empty pytree whose leaves are all numbers or strings."""
    if _holds_state(value):
        return False
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(
        isinstance(leaf, int | float | complex | str | np.generic) for leaf in leaves
    )


def _on_attach(original: Callable[..., None], module: nnx.Module, name: str, value: object) -> None:
    """Wrap a module's `__setattr__`, to restore pending values into a new variable or submodule."""
    stateful = isinstance(value, (*_VARIABLES, _OBJECT))
    original(module, name, pending.offer(module, name, value) if stateful else value)


_NON_ARRAY_VARIABLES = _NonArrayVariableAdapter()
registry.add(VariableAdapter(), *_VARIABLES)
registry.add(NnxStateAdapter(), nnx.State)
registry.add(ModuleAdapter(), _OBJECT)
registry.capabilities["flax.nnx"] = registry.Capabilities(
    watch=patching.Switch(patching.Patch(_OBJECT, "__setattr__", _on_attach))
)
