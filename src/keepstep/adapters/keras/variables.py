"""Keras 3 variables, which hand most of the work to the adapter of their backend."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.keras import private
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, ArrayAdapter, Fill, NamedVariable, RefusedError, View
from keepstep.graph.registry import SavedOnly
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box
from keepstep.runtime.errors import MismatchError

# Each backend has its own choice among these for step counts and seeds.
_COUNTS = ("int32", "uint32", "int64")


class VariableAdapter(host.HostArrayAdapter, NamedVariable):
    """A variable is filled in place on PyTorch, and takes a new array on the other backends."""

    def resolve(self, obj: Any) -> tuple[Adapter, object]:
        if obj.dtype == "string":
            return registry.resolve(private.raw(obj), "")
        return self, obj

    def view(self, obj: Any) -> View:
        role, raw = "trainable" if obj.trainable else "frozen", private.raw(obj)
        view = View(id(obj), obj.dtype, tuple(obj.shape), "keras", role, fill=Fill.ADOPT)
        if obj.dtype in _COUNTS:
            view.accepts = _COUNTS
        if raw is not None and keras.backend.backend() in ("tensorflow", "torch"):
            # The backend's own optimizers know the variable as this array.
            inner = registry.array_adapter(raw).view(raw)
            view.identity = inner.identity
            if inner.fill is Fill.IN_PLACE and not view.accepts:
                view.fill, view.memory = inner.fill, inner.memory
        return view

    def name(self, obj: Any) -> str:
        return str(obj.path)

    def prepare(self, objs: Sequence[Any]) -> None:
        raws = list(map(private.raw, objs))
        registry.array_adapter(raws[0]).prepare(raws)

    def written(self, objs: Sequence[Any]) -> None:
        raws = list(map(private.raw, objs))
        registry.array_adapter(raws[0]).written(raws)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        raws = list(map(private.raw, objs))
        if empty := [obj.path for obj, raw in zip(objs, raws, strict=True) if raw is None]:
            raise RefusedError(
                f"{empty[0]} has no value just now, as it is being built or fit has lent it to a "
                "step. Track the model that it belongs to"
            )
        return host.payloads_of(raws)

    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        raw = private.raw(obj)
        registry.array_adapter(raw).write(raw, dtype, box, data)

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        if like is None:
            return keras.ops.convert_to_tensor(new)
        converted = new.astype(dtypes.to_numpy(like.dtype), copy=False)
        # A seed is 32 bits, which one backend reads as signed and another as unsigned.
        if like.dtype in _COUNTS and converted is not new and new.size:
            seed = (
                like.name == "seed_generator_state" and -(2**31) <= new.min() <= new.max() < 2**32
            )
            if not (seed or np.array_equal(converted, new)):
                raise MismatchError(
                    f"The saved values of {info.key!r} are {info.dtype}, and do not fit into the "
                    f"{like.dtype} of this backend. Nothing has changed."
                )
        return converted

    def adopt(self, obj: Any, new: Any) -> None:
        raw = private.raw(obj)
        if private.awaits_initializer(obj):
            private.set_initializer(obj, lambda *_, **__: keras.ops.convert_to_tensor(new))
        elif keras.backend.backend() in ("tensorflow", "torch"):
            host.assign(raw, new)
        else:
            adapter = registry.named(keras.backend.backend())
            assert isinstance(adapter, ArrayAdapter)
            info = ArrayInfo(obj.path, obj.dtype, new.shape, "")
            private.set_raw(obj, adapter.finish(new, info, raw, None))

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return copy.deepcopy(obj)


VARIABLES = VariableAdapter()


class GlobalRandom(SavedOnly):
    """The generator that the functions of `keras.random` use when they are given no seed."""

    def get_state(self) -> Any:
        seeds = private.global_seeds(make=False)
        return None if seeds is None else seeds.state.numpy().astype(np.int64)

    def set_state(self, state: Any) -> None:
        python = random.getstate()  # Making the generator draws from this one.
        variable = private.global_seeds(make=True).state
        random.setstate(python)
        host.assign(variable, np.asarray(state).astype(variable.dtype))
