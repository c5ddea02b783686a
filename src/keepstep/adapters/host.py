"""Support for frameworks whose arrays cannot be read or written in place.

Their values are passed through NumPy arrays on the host.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Fill
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Box

# JAX and TensorFlow use a NumPy array's memory without a copy only if it has this alignment.
_ALIGNMENT = 64


def aligned(dtype: str, shape: tuple[int, ...]) -> dtypes.Array:
    """Return an uninitialized array whose memory a framework can use without a copy."""
    size = prod(shape) * dtypes.get(dtype).size
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtypes.to_numpy(dtype)).reshape(shape)


def payloads_of(arrays: Sequence[object]) -> list[Payload]:
    """Return each array's bytes, or else a function that reads a slice of them.

    Either of those is called a payload. The arrays may belong to different frameworks.
    """
    found: dict[int, Payload] = {}
    indirect: dict[ArrayAdapter, dict[int, object]] = {}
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
    """The base for arrays that are never written in place.

    A restore fills a NumPy array, and `finish` converts that to the framework's type.
    """

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        return aligned(info.dtype, info.shape)

    def write(self, obj: object, dtype: str, box: Box, data: memoryview) -> None:
        raise AssertionError(f"a {type(obj).__name__} is never written in place")

    def read(self, obj: object, box: Box, out: memoryview) -> None:
        (payload,), view = self.payloads([obj]), self.view(obj)
        if isinstance(payload, memoryview):
            whole = dtypes.view(payload, view.dtype, view.shape or ())
            dtypes.view(out, view.dtype, box.shape)[...] = whole[boxes.slices(box)]
        else:
            payload(box, out)

    def backup(self, obj: object) -> Callable[[], object]:
        view = self.view(obj)
        if view.fill is Fill.REPLACE or view.shape is None or 0 in view.shape:
            # A restore never writes to such an array, so its clone needs no memory.
            return super().backup(obj)
        values = dtypes.empty(view.dtype, view.shape)
        self.read(obj, boxes.whole(view.shape), dtypes.bytes_of(values))

        def rebuild() -> object:
            variable = self.clone(obj)
            assign(variable, values)
            return variable

        return rebuild

    @abstractmethod
    def payloads(self, objs: Sequence[Any]) -> list[Payload]: ...


class _Sliceable(Protocol):
    @property
    def shape(self) -> Iterable[int]: ...

    def __getitem__(self, index: object, /) -> npt.ArrayLike: ...


def by_slices(array: _Sliceable, dtype: str) -> Callable[[Box, memoryview], None]:
    """Return a function that copies a requested slice of a device array into a host buffer."""
    return partial(_read_slice, array, dtype)


def _read_slice(array: _Sliceable, dtype: str, box: Box, out: memoryview) -> None:
    whole = box.shape == tuple(array.shape)
    # Frameworks cache an array's host copy. A slice is a new array, so its cache is freed with it.
    dtypes.view(out, dtype, box.shape)[...] = np.asarray(
        array[...] if whole else array[boxes.slices(box)]
    )


def assign(variable: object, values: npt.ArrayLike) -> None:
    """Set a variable of any framework to the values of a NumPy array."""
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
