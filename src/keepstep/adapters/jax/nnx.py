"""Flax NNX, whose modules and variables are filled in place."""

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
    """A variable that holds one array."""

    resizes = Fill.ADOPT

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return (self if isinstance(private.nnx_value(obj), _ARRAYS) else _BOXES), obj

    def view(self, obj: Any) -> View:
        value = private.nnx_value(obj)
        view = registry.array_adapter(value).view(value)
        role = "trainable" if issubclass(private.nnx_kind(obj), nnx.Param) else "frozen"
        return structs.replace(view, identity=id(obj), role=role, memory=None, fill=Fill.ADOPT)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        return host.payloads_of([private.nnx_value(obj) for obj in objs])

    def origin(self, live: str, saved: str) -> str:
        return ARRAYS.origin(live, saved)

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        value = private.nnx_value(like)
        return ARRAYS.allocate(info, None if isinstance(value, np.ndarray) else value, device)

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        value = private.nnx_value(like)
        return new if isinstance(value, np.ndarray) else ARRAYS.finish(new, info, value, device)

    def adopt(self, obj: Any, new: Any) -> None:
        private.set_nnx_value(obj, new)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return obj.copy()


class _BoxAdapter(ContainerAdapter, SingleValue):
    """A variable that holds a number, or a tree."""

    kind = "module"

    def children(self, obj: Any) -> dict[Any, Any]:
        return {self.value_key: as_child(private.nnx_value(obj))}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        private.set_nnx_value(obj, changes[self.value_key])


class _NumberedChildren(PairsChildren):
    """Finds a child called `"0"` under the number 0, which is its key in NNX's pure dicts."""

    def pair_children(
        self, obj: object, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge]:
        keys = enumerate(graph.nodes[node].keys or ())
        return {str(key): Edge(node, position) for position, key in keys if type(key) is int}


class ModuleAdapter(_NumberedChildren, HasOptionalChildren):
    """Modules, optimizers, metrics and streams: the attributes that NNX counts as state."""

    kind, fixed_types = "module", True

    def children(self, obj: Any) -> dict[Any, Any]:
        numbers = self.optional_children(obj)
        held = (item for item in vars(obj).items() if item[0] in numbers or _holds_state(item[1]))
        return {name: as_child(value) for name, value in held}

    def optional_children(self, obj: Any) -> dict[str, bool]:
        """The attributes that hold no array, and that `nnx.data` has made state."""
        return {
            name: False
            for name in private.nnx_data_names(obj)
            if _is_plain_data(vars(obj).get(name))
        }

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        vars(obj).update(changes)


class StateAdapter(_NumberedChildren, DataAdapter):
    """`nnx.State`, which has the paths of the module that it was taken from."""

    kind = "dict"

    def children(self, obj: Any) -> dict[Any, Any]:
        return {str(key): obj[key] for key in obj}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        keys = {str(key): key for key in obj}
        for name, value in changes.items():
            obj[keys[name]] = value

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return nnx.State(like.raw_mapping)


def _holds_state(value: Any) -> bool:
    if isinstance(value, _STATE):
        return True
    leaves = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, _STATE))
    return any(isinstance(leaf, _STATE) for leaf in leaves)


def _is_plain_data(value: Any) -> bool:
    if _holds_state(value):
        return False
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(
        isinstance(leaf, int | float | complex | str | np.generic) for leaf in leaves
    )


def _on_attach(original: Callable[..., None], module: Any, name: str, value: Any) -> None:
    stateful = isinstance(value, (*_VARIABLES, _OBJECT))
    original(module, name, pending.offer(module, name, value) if stateful else value)


_BOXES = _BoxAdapter()
registry.add(VariableAdapter(), *_VARIABLES)
registry.add(StateAdapter(), nnx.State)
registry.add(ModuleAdapter(), _OBJECT)
registry.capabilities["flax.nnx"] = registry.Capabilities(
    watch=patching.Switch(patching.Patch(_OBJECT, "__setattr__", _on_attach))
)
