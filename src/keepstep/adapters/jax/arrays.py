"""JAX's arrays. They cannot be written, so a restore makes new ones, placed as the old were."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.jax import private
from keepstep.adapters.numpy.arrays import dtype_name
from keepstep.graph.adapter import Fill, RefusedError, View
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo

_PLAIN, _WEAK, _KEY = "jax", "jax.weak", "jax.key."
_KEY_KINDS = ("threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg")
ORIGINS = (_PLAIN, _WEAK, *(_KEY + kind for kind in _KEY_KINDS))


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)


class JaxArrayAdapter(host.HostArrayAdapter):
    """Arrays, and the `ShapeDtypeStruct`s that stand for them."""

    def view(self, obj: Any) -> View:
        if isinstance(obj, jax.core.Tracer):
            raise RefusedError("it is being traced. Save and restore outside jit, grad and vmap")
        hollow = isinstance(obj, jax.ShapeDtypeStruct) or obj.is_deleted()
        shape = tuple(obj.shape)
        if _is_key(obj):
            kind, words = private.key_layout(obj.dtype)
            dtype, shape, origin = "uint32", shape + words, _KEY + kind
        else:
            dtype, origin = dtype_name(obj.dtype), _WEAK if obj.weak_type else _PLAIN
        return View(id(obj), dtype, shape, origin, fill=Fill.REPLACE, hollow=hollow)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        found: list[Payload] = []
        for obj in objs:
            array = jax.random.key_data(obj) if _is_key(obj) else obj
            shards = array.addressable_shards
            if shards[0].device.platform == "cpu" and array.is_fully_replicated:
                found += host.payloads_of([np.asarray(shards[0].data)])  # Which copies nothing.
            else:
                found.append(host.by_slices(array, dtype_name(array.dtype)))
        return found

    def origin(self, live: str, saved: str) -> str:
        # A step turns weak types into what it computes, so the saved ones are those it expects.
        alike = saved in ORIGINS and saved.startswith(_KEY) == live.startswith(_KEY)
        return saved if alike else live

    def supports(self, dtype: str) -> bool:
        # Without x64, JAX would cut a 64-bit type down in silence.
        try:
            wanted = dtypes.to_numpy(dtype)
            return wanted.kind not in "SUMm" and jax.dtypes.canonicalize_dtype(wanted) == wanted
        except TypeError:
            return False

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        with private.outside_traces():
            placement = _placement(like, info, device)
            if not info.origin.startswith(_KEY):
                array = jax.device_put(new, placement)
                return private.weakly_typed(array) if info.origin == _WEAK else array
            key = jax.random.wrap_key_data(new, impl=info.origin.removeprefix(_KEY))
            return key if placement is None else jax.device_put(key, placement)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return obj


def _placement(like: Any, info: ArrayInfo, device: Any) -> Any:
    """Where a new array goes. `None` leaves it uncommitted, to go wherever a step needs it."""
    if like is None:
        return jax.devices(device)[0] if isinstance(device, str) else device
    if ARRAYS.view(like).shape != info.shape:  # It is only an example, from an opaque state.
        return None
    abstract = isinstance(like, jax.ShapeDtypeStruct)
    if abstract and isinstance(getattr(like.sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = private.current_mesh()
        return None if mesh.empty else jax.NamedSharding(mesh, like.sharding.spec)
    return like.sharding if abstract or like.committed else None


ARRAYS = JaxArrayAdapter()
