"""The adapter for Keras 3 variables, which delegates most work to the adapter of their backend."""

import copy
import random
from collections.abc import Sequence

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

# Backends differ in which of these dtypes they use for step counts and seeds.
_COUNTS = ("int32", "uint32", "int64")


class VariableAdapter(host.HostArrayAdapter, NamedVariable):
    """Handles variables. They are filled in place on PyTorch, and get a new array elsewhere."""

    def resolve(self, obj: keras.Variable) -> tuple[Adapter, object]:
        if obj.dtype == "string":
            return registry.resolve(private.raw(obj), "")
        return self, obj

    def view(self, obj: keras.Variable) -> View:
        role, raw = "trainable" if obj.trainable else "frozen", private.raw(obj)
        view = View(id(obj), obj.dtype, tuple(obj.shape), "keras", role, fill=Fill.ADOPT)
        if obj.dtype in _COUNTS:
            view.accepts = _COUNTS
        if raw is not None and keras.backend.backend() in ("tensorflow", "torch"):
            # The backend's own optimizers refer to the variable by this array.
            inner = registry.array_adapter(raw).view(raw)
            view.identity, view.is_collective = inner.identity, inner.is_collective
            if inner.fill is Fill.IN_PLACE and not view.accepts:
                view.fill, view.memory = inner.fill, inner.memory
        return view

    def name(self, obj: keras.Variable) -> str:
        return str(obj.path)

    def prepare(self, objs: Sequence[keras.Variable]) -> None:
        raws = list(map(private.raw, objs))
        registry.array_adapter(raws[0]).prepare(raws)

    def written(self, objs: Sequence[keras.Variable]) -> None:
        raws = list(map(private.raw, objs))
        registry.array_adapter(raws[0]).written(raws)

    def payloads(self, objs: Sequence[keras.Variable]) -> list[Payload]:
        raws = list(map(private.raw, objs))
        if empty := [obj.path for obj, raw in zip(objs, raws, strict=True) if raw is None]:
            raise RefusedError(
                f"{empty[0]} has no value right now, because it is being built or fit has passed "
                "it to a step. Track the model that it belongs to"
            )
        return host.payloads_of(raws)

    def write(self, obj: keras.Variable, dtype: str, box: Box, data: memoryview) -> None:
        raw = private.raw(obj)
        registry.array_adapter(raw).write(raw, dtype, box, data)

    def finish(
        self, new: dtypes.Array, info: ArrayInfo, like: keras.Variable | None, device: object
    ) -> object:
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

    def adopt(self, obj: keras.Variable, new: dtypes.Array) -> None:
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

    def clone(self, obj: keras.Variable, *, values: bool = True) -> keras.Variable:
        return copy.deepcopy(obj)


VARIABLES = VariableAdapter()


class GlobalRandom(SavedOnly):
    """The RNG that the functions of `keras.random` use when they are given no seed."""

    def get_state(self) -> dtypes.Array | None:
        seeds = private.global_seeds()
        return None if seeds is None else seeds.state.numpy().astype(np.int64)

    def set_state(self, state: dtypes.Array) -> None:
        python = random.getstate()  # Creating Keras's generator draws from Python's RNG.
        variable = private.ensure_global_seeds().state
        random.setstate(python)
        host.assign(variable, np.asarray(state).astype(variable.dtype))
