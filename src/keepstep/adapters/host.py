"""The way through NumPy, for frameworks whose arrays cannot be read or written in place."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Fill
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box

# JAX and TensorFlow take over memory that is aligned so, and copy any other.
_ALIGNMENT = 64


def aligned(dtype: str, shape: tuple[int, ...]) -> dtypes.Array:
    """A new array, yet to be written, that a framework can take without a copy."""
    size = prod(shape) * dtypes.get(dtype).size
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtypes.to_numpy(dtype)).reshape(shape)


def payloads_of(arrays: Sequence[Any]) -> list[Payload]:
    """The payloads of arrays of any frameworks."""
    found: dict[int, Payload] = {}
    indirect: dict[ArrayAdapter, dict[int, Any]] = {}
    for index, array in enumerate(arrays):
        adapter = registry.array_adapter(array)
        if (memory := adapter.view(array).memory) is None:
            indirect.setdefault(adapter, {})[index] = array
        else:
            found[index] = memory
    for adapter, some in indirect.items():
        found.update(zip(some, adapter.payloads(list(some.values())), strict=True))
    return [found[index] for index in range(len(arrays))]


class HostArrayAdapter(ArrayAdapter):
    """For arrays that are made from a NumPy array by `finish`, and are never written."""

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        return aligned(info.dtype, info.shape)

    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        raise AssertionError(f"a {type(obj).__name__} is replaced or adopts, and is not written")

    def read(self, obj: Any, box: Box, out: memoryview) -> None:
        (payload,), view = self.payloads([obj]), self.view(obj)
        if isinstance(payload, memoryview):
            whole = dtypes.view(payload, view.dtype, view.shape or ())
            dtypes.view(out, view.dtype, box.shape)[...] = whole[boxes.slices(box)]
        else:
            payload(box, out)

    def backup(self, obj: Any) -> Callable[[], Any]:
        view = self.view(obj)
        if view.fill is Fill.REPLACE or view.shape is None or 0 in view.shape:
            return super().backup(obj)  # Nothing writes to it, so its clone needs no memory.
        values = dtypes.empty(view.dtype, view.shape)
        self.read(obj, boxes.whole(view.shape), dtypes.bytes_of(values))

        def rebuild() -> Any:
            variable = self.clone(obj)
            assign(variable, values)
            return variable

        return rebuild

    @abstractmethod
    def payloads(self, objs: Sequence[Any]) -> list[Payload]: ...


def by_slices(array: Any, dtype: str) -> Payload:
    """The payload of an array on a device, which is fetched a box at a time."""
    return partial(_read_slice, array, dtype)


def _read_slice(array: Any, dtype: str, box: Box, out: memoryview) -> None:
    whole = box.shape == tuple(array.shape)
    # A slice is a new array, so the host copy that a framework caches goes with it.
    dtypes.view(out, dtype, box.shape)[...] = np.asarray(
        array[...] if whole else array[boxes.slices(box)]
    )


def assign(variable: Any, values: Any) -> None:
    """Give a variable of any framework the values of a NumPy array of its dtype."""
    adapter, variable = registry.resolve(variable, "")
    assert isinstance(adapter, ArrayAdapter)
    view = adapter.view(variable)
    values = np.require(values, dtypes.to_numpy(view.dtype), ["C", "W"])
    if view.fill is Fill.ADOPT:
        info = ArrayInfo("", view.dtype, values.shape, view.origin)
        adapter.adopt(variable, adapter.finish(values, info, variable, None))
    elif values.size:
        adapter.write(variable, view.dtype, boxes.whole(values.shape), dtypes.bytes_of(values))
        adapter.written([variable])
