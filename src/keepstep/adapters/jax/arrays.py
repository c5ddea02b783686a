"""Adapters for JAX's arrays.

They are immutable, so a restore creates new arrays with the sharding of the old ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, TypeAlias

import jax
import numpy as np

from keepstep.adapters import host
from keepstep.adapters.jax import private
from keepstep.adapters.numpy.arrays import NumpyArrayAdapter, dtype_name
from keepstep.graph.adapter import Fill, PytreeLeaf, RefusedError, Shardable, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Gatherable, GoneError, Payload, Shard, Sharded
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import ArrayInfo, Box, Shape

_PLAIN, _WEAK, _KEY = "jax", "jax.weak", "jax.key."
_KEY_KINDS = ("threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg")
ORIGINS = (_PLAIN, _WEAK, *(_KEY + kind for kind in _KEY_KINDS))

# A concrete array, or the abstract array that `jax.eval_shape` returns in its place.
Leaf: TypeAlias = "jax.Array | jax.ShapeDtypeStruct"
# Where a new array goes: a device, a sharding, or `None` for an uncommitted array.
_Placement: TypeAlias = "jax.Device | jax.sharding.Sharding | None"


def _is_key(array: Leaf) -> bool:
    return not isinstance(array.dtype, np.dtype)


class JaxArrayAdapter(host.HostArrayAdapter, PytreeLeaf):
    """Handles `jax.Array`, and `ShapeDtypeStruct`, which is an abstract array."""

    resizes = Fill.REPLACE
    # On the CPU, a payload keeps a reference to the buffer, so JAX copies the array if it is
    # donated.
    immutable = True

    def view(self, obj: Leaf) -> View:
        if isinstance(obj, jax.core.Tracer):
            raise RefusedError("it is being traced. Save and restore outside jit, grad and vmap")
        is_abstract = isinstance(obj, jax.ShapeDtypeStruct) or obj.is_deleted()
        shape = tuple(obj.shape)
        if _is_key(obj):
            kind, words = private.key_layout(obj.dtype)
            dtype, shape, origin = "uint32", shape + words, _KEY + kind
        else:
            dtype, origin = dtype_name(obj.dtype), _WEAK if obj.weak_type else _PLAIN
        return View(id(obj), dtype, shape, origin, fill=Fill.REPLACE, is_abstract=is_abstract)

    def payloads(self, objs: Sequence[jax.Array]) -> list[Payload]:
        with jax.transfer_guard("allow"):
            return [_payload(jax.random.key_data(obj) if _is_key(obj) else obj) for obj in objs]

    def allocate(
        self, info: ArrayInfo, like: "Leaf | None", device: "_Placement | str"
    ) -> "dtypes.Array | LocalShards":
        placement = _placement(like, info, device)
        if not isinstance(placement, jax.sharding.Sharding) or placement.is_fully_replicated:
            return host.aligned(info.dtype, info.shape)
        indices = placement.addressable_devices_indices_map(info.shape).values()
        held = {_box(index, info.shape) for index in indices}
        return LocalShards(info, {box: host.aligned(info.dtype, box.shape) for box in held})

    def origin(self, live: str, saved: str) -> str:
        # A training step can change whether an array is weakly typed. The saved type is the one
        # that the next step expects.
        alike = saved in ORIGINS and saved.startswith(_KEY) == live.startswith(_KEY)
        return saved if alike else live

    def supports(self, dtype: str) -> bool:
        # Without `jax_enable_x64`, JAX would silently truncate a 64-bit type.
        try:
            wanted = dtypes.to_numpy(dtype)
            return wanted.kind not in "SUMm" and jax.dtypes.canonicalize_dtype(wanted) == wanted
        except TypeError:
            return False

    def finish(
        self,
        new: "dtypes.Array | LocalShards",
        info: ArrayInfo,
        like: "Leaf | None",
        device: "_Placement | str",
    ) -> jax.Array:
        with private.outside_traces(), jax.transfer_guard("allow"):
            placement = _placement(like, info, device)
            if not isinstance(placement, jax.sharding.Sharding):
                array: jax.Array = jax.device_put(new, placement)
            else:  # Each process supplies its own shards, and none waits for another.
                array = jax.make_array_from_callback(info.shape, placement, partial(_part, new))
            if info.origin.startswith(_KEY):
                array = jax.random.wrap_key_data(array, impl=info.origin.removeprefix(_KEY))
            return private.weakly_typed(array) if info.origin == _WEAK else array

    def clone(self, obj: Leaf, *, values: bool = True) -> Leaf:
        return obj


@dataclass
class LocalShards:
    """The shards of a new array that belong on this process's devices.

    `parts` maps each shard's slice of the whole array to the NumPy array that a restore fills.
    """

    info: ArrayInfo
    parts: dict[Box, dtypes.Array]


class LocalShardsAdapter(NumpyArrayAdapter, Shardable):
    """Handles `LocalShards`, so that a restore reads only the shards that this process needs."""

    def view(self, obj: Any) -> View:
        return View(id(obj), obj.info.dtype, obj.info.shape, "numpy")

    def shards(self, obj: LocalShards) -> list[tuple[Box, dtypes.Array]]:
        return list(obj.parts.items())


def _box(index: Any, shape: Shape) -> Box:
    """Convert a JAX shard index, which is a tuple of slices, to a `Box`."""
    spans = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _part(new: dtypes.Array | LocalShards, index: Any) -> dtypes.Array:
    """Return the restored values for the shard at `index`."""
    return (
        new.parts[_box(index, new.info.shape)]
        if isinstance(new, LocalShards)
        else new[(*index, ...)]
    )


def _is_on_host(shard: jax.Array) -> bool:
    """Whether a shard is in host memory, as on a CPU or after offloading from an accelerator."""
    is_offloaded = shard.sharding.memory_kind in ("pinned_host", "unpinned_host")
    return is_offloaded or getattr(shard.device, "platform", None) == "cpu"


def _fetch(shard: jax.Array, dtype: str, box: Box, out: memoryview) -> None:
    """Copy one slice of a single-device array into the host buffer `out`."""
    try:
        # If the user has set a mesh, JAX would place the slice on all of its devices.
        with private.without_mesh(), private.outside_traces(), jax.transfer_guard("allow"):
            # JAX caches an array's host copy. Using a new array frees that cache afterwards.
            part = shard.copy() if box.shape == shard.shape else shard[boxes.slices(box)]
            dtypes.view(out, dtype, box.shape)[...] = np.asarray(part)
    except (RuntimeError, ValueError) as error:
        if shard.is_deleted():
            raise GoneError from error
        raise


@partial(jax.jit, static_argnums=1)
def _sampled_bytes(arrays: list[jax.Array], patterns: tuple[Samples, ...]) -> jax.Array:
    parts = (a.reshape(-1)[p.elements] for a, p in zip(arrays, patterns, strict=True))
    return jax.numpy.concatenate([part.view(np.uint8) for part in parts])


def _gather(arrays: Sequence[tuple[jax.Array, Samples]]) -> bytes:
    with private.without_mesh(), private.outside_traces(), jax.transfer_guard("allow"):
        found = _sampled_bytes([array for array, _ in arrays], tuple(p for _, p in arrays))
        return np.asarray(found).tobytes()


def _payload(array: jax.Array) -> Payload:
    """Return the source from which a save reads the part of an array that this process holds."""
    dtype = dtype_name(array.dtype)

    def on_device(data: jax.Array) -> Payload:
        if _is_on_host(data):
            return host.payloads_of([np.asarray(data)])[0]  # This makes no copy.
        return Gatherable(partial(_fetch, data, dtype), data, data.device, _gather)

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
    # An array that one process holds alone is saved as an ordinary array of that process, since it
    # may differ between processes.
    return sharded.__call__ if array.is_fully_addressable else sharded


def _placement(like: "Leaf | None", info: ArrayInfo, device: "_Placement | str") -> _Placement:
    """Return the device or the sharding for a new array that replaces the live array `like`.

    Without a `like`, `device` decides. A result of `None` leaves the array uncommitted, so that JAX
    can move it.
    """
    if like is None:
        return jax.devices(device)[0] if isinstance(device, str) else device
    # If `like` has another shape, it is only a sample from the object's state dict, and its
    # sharding does not apply.
    if ARRAYS.view(like).shape != info.shape:
        return None
    if not isinstance(like, jax.ShapeDtypeStruct):
        return like.sharding if like.committed else None
    if isinstance(getattr(like.sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = private.current_mesh()
        return None if mesh is None else jax.NamedSharding(mesh, like.sharding.spec)
    return like.sharding


ARRAYS = JaxArrayAdapter()
