"""Flax NNX, whose modules and variables are filled in place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from msgspec import structs

from keepstep import pending
from keepstep.adapters import host, patching
from keepstep.adapters.jax.arrays import ARRAYS
from keepstep.adapters.jax.pytrees import as_child
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, ContainerAdapter, Fill, Info, View
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_STATE = (nnx.Variable, nnx.Pytree, *_ARRAYS)


class VariableAdapter(host.HostArrayAdapter):
    """A variable that holds one array."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return (self if isinstance(obj.get_raw_value(), _ARRAYS) else _BOXES), obj

    def view(self, obj: Any) -> View:
        value = obj.get_raw_value()
        view = registry.array_adapter(value).view(value)
        role = "trainable" if isinstance(obj, nnx.Param) else "frozen"
        return structs.replace(view, identity=id(obj), role=role, memory=None, fill=Fill.ADOPT)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        return host.payloads_of([obj.get_raw_value() for obj in objs])

    def origin(self, live: str, saved: str) -> str:
        return ARRAYS.origin(live, saved)

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        value = like.get_raw_value()
        return ARRAYS.allocate(info, None if isinstance(value, np.ndarray) else value, device)

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        value = like.get_raw_value()
        return new if isinstance(value, np.ndarray) else ARRAYS.finish(new, info, value, device)

    def adopt(self, obj: Any, new: Any) -> None:
        obj.set_raw_value(new)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return obj.copy()


class _BoxAdapter(ContainerAdapter):
    """A variable that holds a number, or a tree."""

    kind = "module"

    def children(self, obj: Any) -> dict[Any, Any]:
        return {"value": as_child(obj.get_raw_value())}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        obj.set_raw_value(changes["value"])


class ModuleAdapter(ContainerAdapter):
    """Modules, optimizers, metrics and streams: the attributes that hold variables or arrays."""

    kind, typed = "module", True

    def children(self, obj: Any) -> dict[Any, Any]:
        return {name: as_child(value) for name, value in vars(obj).items() if _holds_state(value)}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        vars(obj).update(changes)


class StateAdapter(ContainerAdapter):
    """`nnx.State`, which has the paths of the module that it was taken from."""

    kind, plain = "dict", True

    def children(self, obj: Any) -> dict[Any, Any]:
        return {str(key): obj[key] for key in obj}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        keys = {str(key): key for key in obj}
        for name, value in changes.items():
            obj[keys[name]] = value

    def reset(self, obj: Any, children: Any) -> None:
        self.update(obj, children)

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        return nnx.State(like.raw_mapping)


def _holds_state(value: Any) -> bool:
    if isinstance(value, _STATE):
        return True
    leaves = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, _STATE))
    return any(isinstance(leaf, _STATE) for leaf in leaves)


def _on_attach(original: Callable[..., None], module: Any, name: str, value: Any) -> None:
    stateful = isinstance(value, nnx.Variable | nnx.Pytree)
    original(module, name, pending.offer(module, name, value) if stateful else value)


_BOXES = _BoxAdapter()
registry.add(VariableAdapter(), nnx.Variable)
registry.add(StateAdapter(), nnx.State)
registry.add(ModuleAdapter(), nnx.Pytree)
registry.capabilities["flax.nnx"] = registry.Capabilities(
    watch=patching.Switch(patching.Patch(nnx.Pytree, "__setattr__", _on_attach))
)
