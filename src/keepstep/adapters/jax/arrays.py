"""JAX's arrays. They cannot be written, so a restore makes new ones, placed as the old were."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.jax import private
from keepstep.adapters.numpy.arrays import NumpyArrayAdapter, dtype_name
from keepstep.graph.adapter import Fill, PytreeLeaf, RefusedError, Shardable, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import GoneError, Payload, Shard, Sharded
from keepstep.manifest.schema import ArrayInfo, Box, Shape

_PLAIN, _WEAK, _KEY = "jax", "jax.weak", "jax.key."
_KEY_KINDS = ("threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg")
ORIGINS = (_PLAIN, _WEAK, *(_KEY + kind for kind in _KEY_KINDS))


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)


class JaxArrayAdapter(host.HostArrayAdapter, PytreeLeaf):
    """Arrays, and the `ShapeDtypeStruct`s that stand for them."""

    resizes = Fill.REPLACE
    # On the CPU a payload holds on to the memory, so JAX copies an array that is then donated.
    immutable = True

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
        return View(id(obj), dtype, shape, origin, fill=Fill.REPLACE, is_abstract=hollow)

    def payloads(self, objs: Sequence[Any]) -> list[Payload]:
        return [_payload(jax.random.key_data(obj) if _is_key(obj) else obj) for obj in objs]

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        placement = _placement(like, info, device)
        if not isinstance(placement, jax.sharding.Sharding) or placement.is_fully_replicated:
            return super().allocate(info, like, device)
        indices = placement.addressable_devices_indices_map(info.shape).values()
        held = {_box(index, info.shape) for index in indices}
        return LocalShards(info, {box: host.aligned(info.dtype, box.shape) for box in held})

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
            if not isinstance(placement, jax.sharding.Sharding):
                array = jax.device_put(new, placement)
            else:  # Each process gives its own shards, and none waits for another.
                array = jax.make_array_from_callback(info.shape, placement, partial(_part, new))
            if info.origin.startswith(_KEY):
                return jax.random.wrap_key_data(array, impl=info.origin.removeprefix(_KEY))
            return private.weakly_typed(array) if info.origin == _WEAK else array

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return obj


@dataclass
class LocalShards:
    """The boxes of a new array that this process's devices are to get, as NumPy arrays."""

    info: ArrayInfo
    parts: dict[Box, dtypes.Array]


class LocalShardsAdapter(NumpyArrayAdapter, Shardable):
    """Lets a restore read just those."""

    def view(self, obj: Any) -> View:
        return View(id(obj), obj.info.dtype, obj.info.shape, "numpy")

    def shards(self, obj: Any) -> list[tuple[Box, Any]]:
        return list(obj.parts.items())


def _box(index: Any, shape: Shape) -> Box:
    spans = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _part(new: Any, index: Any) -> Any:
    return (
        new.parts[_box(index, new.info.shape)]
        if isinstance(new, LocalShards)
        else new[(*index, ...)]
    )


def _is_on_host(shard: Any) -> bool:
    return bool(shard.device.platform == "cpu")


def _fetch(shard: Any, dtype: str, box: Box, out: memoryview) -> None:
    """Copy a box of an array on one device."""
    try:
        # A mesh that the user has set would claim the slice for all its devices.
        with private.without_mesh(), private.outside_traces():
            # Always a new array, so that the host copy which JAX caches goes with it.
            part = shard.copy() if box.shape == shard.shape else shard[boxes.slices(box)]
            dtypes.view(out, dtype, box.shape)[...] = np.asarray(part)
    except (RuntimeError, ValueError) as error:
        if shard.is_deleted():
            raise GoneError from error
        raise


def _payload(array: Any) -> Payload:
    dtype = dtype_name(array.dtype)

    def on_device(data: Any) -> Payload:
        if _is_on_host(data):
            return host.payloads_of([np.asarray(data)])[0]  # Which copies nothing.
        return partial(_fetch, data, dtype)

    held = array.addressable_shards
    if array.is_fully_replicated and array.is_fully_addressable:
        return on_device(held[0].data)
    if array.size == 0:
        return memoryview(b"")
    copies = (
        len(array.sharding.device_set) * prod(array.sharding.shard_shape(array.shape)) // array.size
    )
    shards = [
        Shard(_box(s.index, array.shape), on_device(s.data), s.replica_id, copies) for s in held
    ]
    sharded = Sharded(dtype, shards, replicated=array.is_fully_replicated and bool(held))
    # What one process holds alone is one of its plain arrays, which may differ from the others'.
    return sharded.__call__ if array.is_fully_addressable else sharded


def _placement(like: Any, info: ArrayInfo, device: Any) -> Any:
    """Where a new array goes. `None` leaves it uncommitted, to go wherever a step needs it."""
    if like is None:
        return jax.devices(device)[0] if isinstance(device, str) else device
    if ARRAYS.view(like).shape != info.shape:  # It is only an example, from an opaque state.
        return None
    abstract = isinstance(like, jax.ShapeDtypeStruct)
    if abstract and isinstance(getattr(like.sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = private.current_mesh()
        return None if mesh is None else jax.NamedSharding(mesh, like.sharding.spec)
    return like.sharding if abstract or like.committed else None


ARRAYS = JaxArrayAdapter()
