"""Reading a few values from each of several arrays, with one transfer from each device."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from math import prod

from keepstep.graph.adapter import ArrayAdapter, View
from keepstep.manifest import dtypes
from keepstep.manifest.device_transfer import DeviceTransfer, OnDevice
from keepstep.manifest.payload import Gather, Gatherable, Payload, Sharded
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import Box, Shape

VALUES_PER_ARRAY = 16
# An integer array of up to this size is read whole, since it may be an RNG's state.
_WHOLE_BYTES = 8192


def read(arrays: Sequence[tuple[ArrayAdapter, object, View]]) -> dict[int, bytes]:
    """Return the bytes of evenly spaced values of each array.

    The keys are indices into `arrays`. The positions depend only on an array's shape. A sharded
    array gives values of this process's first shard. An array that cannot be read is left out.
    """
    found: dict[int, bytes] = {}
    by_device: dict[tuple[Gather, Hashable], dict[int, tuple[object, Samples]]] = defaultdict(dict)
    downloads: dict[DeviceTransfer, Gather] = {}
    for index, payload in _payloads(arrays).items():
        view = arrays[index][2]
        shape, dtype = view.shape or (), dtypes.get(view.dtype)
        # A JAX array whose shards are all in this process has a method of `Sharded` as its payload.
        if isinstance(sharded := getattr(payload, "__self__", payload), Sharded):
            if not sharded.shards:
                continue
            shape, payload = sharded.shards[0].box.shape, sharded.shards[0].payload
        pattern = _pattern(shape, dtype.size, dtype.floating)
        if isinstance(payload, memoryview):
            found[index] = pattern.of(payload)
        elif isinstance(payload, Gatherable):
            by_device[payload.gather, payload.device][index] = payload.array, pattern
        elif isinstance(payload, OnDevice):
            gather = downloads.setdefault(payload.transfer, partial(_download, payload.transfer))
            by_device[gather, None][index] = payload.array, pattern
        else:
            with suppress(Exception):
                found[index] = _read_corner(payload, shape, dtype.size)
    for (gather, _), wanted in by_device.items():
        with suppress(Exception):  # The device may be out of memory.
            gathered, start = gather(list(wanted.values())), 0
            for index, (_, pattern) in wanted.items():
                found[index] = gathered[start : start + pattern.stretches * pattern.width]
                start += len(found[index])
    return found


def _payloads(arrays: Sequence[tuple[ArrayAdapter, object, View]]) -> dict[int, Payload]:
    found: dict[int, Payload] = {}
    indirect: dict[ArrayAdapter, dict[int, object]] = defaultdict(dict)
    for index, (adapter, array, view) in enumerate(arrays):
        if view.memory is not None:
            found[index] = view.memory
        elif not view.is_collective:
            indirect[adapter][index] = array
    for adapter, some in indirect.items():
        with suppress(Exception):  # For example, TensorFlow's graph mode has no session now.
            found.update(zip(some, adapter.payloads(list(some.values())), strict=True))
    return found


def _read_corner(payload: Callable[[Box, memoryview], None], shape: Shape, item_size: int) -> bytes:
    """Read the first values of an array that can only be read in slices."""
    corner = (*(min(n, 1) for n in shape[:-1]), *(min(n, VALUES_PER_ARRAY) for n in shape[-1:]))
    data = memoryview(bytearray(prod(corner) * item_size))
    payload(Box((0,) * len(shape), corner), data)
    return bytes(data)


@lru_cache(256)
def _pattern(shape: Shape, item_size: int, is_floating: bool) -> Samples:
    size = prod(shape)
    is_whole = not is_floating and size * item_size <= _WHOLE_BYTES
    count = size if is_whole else min(size, VALUES_PER_ARRAY)
    return Samples(count, max((size - 1) // max(count - 1, 1), 1) * item_size, item_size)


def _download(transfer: DeviceTransfer, arrays: Sequence[tuple[object, Samples]]) -> bytes:
    into = memoryview(bytearray(sum(p.stretches * p.width for _, p in arrays)))
    try:
        if not transfer.download_samples(arrays, into):
            raise MemoryError
    finally:
        transfer.wait()
    return bytes(into)
