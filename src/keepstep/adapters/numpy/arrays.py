"""Adapters for NumPy's arrays, scalars and dtypes."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from keepstep.adapters.strides import axes_of, may_overlap, significant_strides
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Fill,
    HasViews,
    Placement,
    RefusedError,
    ValueAdapter,
    View,
    locate,
)
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Gatherable, Payload
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import ArrayInfo, Atom, Box, Key


def dtype_name(dtype: np.dtype[np.generic]) -> str:
    """Return the name under which a dtype is stored. Raise `RefusedError` if it has none."""
    name = dtypes.name_of(dtype)
    if name is None:
        remedy = "Save a dict of its fields" if dtype.names else "Convert it with astype or tolist"
        raise RefusedError(f"the dtype {dtype} has no portable form as bytes. {remedy}")
    return name


def _outermost(array: dtypes.Array) -> tuple[dtypes.Array, Any]:
    """Follow a view's `base` chain to the underlying array.

    Return that array, and the object whose memory it borrows, such as a tensor or an `mmap`. The
    object is `None` if the array has its own memory.
    """
    owner: object = array.base
    while True:
        if isinstance(owner, np.ndarray):
            array, owner = owner, owner.base
        elif isinstance(owner, memoryview):
            owner = owner.obj
        elif hasattr(owner, "__array_interface__") and hasattr(owner, "base"):
            owner = owner.base  # `as_strided` puts such an object into the chain.
        else:
            return array, owner


def _address(array: dtypes.Array) -> int:
    return int(array.__array_interface__["data"][0])


def _gather(arrays: Sequence[tuple[dtypes.Array, Samples]]) -> bytes:
    parts = (np.asarray(array).flat[pattern.elements] for array, pattern in arrays)
    return b"".join(p.astype(dtypes.to_numpy(dtype_name(p.dtype))).tobytes() for p in parts)


class NumpyArrayAdapter(HasViews):
    """Handles arrays of any memory layout and byte order."""

    resizes = Fill.REPLACE

    def view(self, obj: dtypes.Array) -> View:
        array = obj
        if type(obj) is not np.ndarray:
            if hasattr(obj, "mask"):
                raise RefusedError("it is a masked array. Save its data and its mask")
            array = np.asarray(obj)
        name, flags = dtype_name(array.dtype), array.flags
        view = View(id(obj), name, array.shape, "numpy", base=id(obj))
        if obj.base is not None and array.size:
            root, owner = _outermost(obj)
            view.base, view.owns = id(root) if owner is None else self.locate(obj).base, False
        if flags.c_contiguous:
            if array.dtype == dtypes.to_numpy(name):
                view.memory = dtypes.bytes_of(array)
        elif may_overlap(array.shape, array.strides, array.itemsize):
            view.fill = Fill.REPLACE
            return view
        else:
            view.axes = axes_of(array.strides)
        if not flags.writeable:
            view.fill = Fill.REPLACE
        return view

    def locate(self, obj: dtypes.Array) -> Placement:
        root, owner = _outermost(obj)
        base = Placement(id(root), root.nbytes, 0, 0, (), _address(root))
        adapter = registry.adapter_for_class(type(owner))
        if isinstance(root, np.memmap) and isinstance(owner, mmap.mmap):
            if root.mode != "c":  # With copy-on-write, the file does not change.
                base = base._replace(file=str(root.filename or ""), file_offset=root.offset)
        # The array came from a call such as `tensor.numpy()`.
        elif isinstance(adapter, ArrayAdapter):
            base = locate(adapter, owner) or base
        elif owner is not None:
            # The owner may not support the buffer protocol.
            with contextlib.suppress(TypeError, ValueError, BufferError):
                raw = np.frombuffer(owner, np.uint8)
                base = Placement(id(owner), raw.nbytes, 0, 0, (), _address(raw))
        address = _address(obj)
        strides = () if obj.flags.c_contiguous else significant_strides(obj.shape, obj.strides, 1)
        offset = base.offset + address - base.address
        return base._replace(offset=offset, size=obj.nbytes, strides=strides, address=address)

    def with_axes(self, new: dtypes.Array, axes: Sequence[int]) -> dtypes.Array:
        return new.transpose(axes).copy().transpose(np.argsort(axes))

    def payloads(self, objs: Sequence[dtypes.Array]) -> list[Payload]:
        return [Gatherable(partial(self.read, obj), obj, None, _gather) for obj in objs]

    def read(self, obj: dtypes.Array, box: Box, out: memoryview) -> None:
        target = dtypes.view(out, dtype_name(obj.dtype), box.shape)
        target[...] = np.asarray(obj)[boxes.slices(box)]

    def write(self, obj: dtypes.Array, dtype: str, box: Box, data: memoryview) -> None:
        source = dtypes.view(data, dtype, box.shape)
        if not np.can_cast(source.dtype, obj.dtype, "unsafe"):
            # Some pairs of small float types have no direct cast.
            source = source.astype(np.float32)
        with np.errstate(all="ignore"):
            np.asarray(obj)[boxes.slices(box)] = source

    def on_host(self, obj: dtypes.Array) -> bool:
        return True

    def allocate(self, info: ArrayInfo, like: object, device: object) -> dtypes.Array:
        return dtypes.empty(info.dtype, info.shape)

    def clone(self, obj: dtypes.Array, *, values: bool = True) -> dtypes.Array:
        return np.array(obj, order="K") if values else np.empty_like(obj, subok=False)


class ScalarAdapter(ValueAdapter):
    """Handles NumPy's scalars, which are stored as values and keep their dtype."""

    def encode(self, obj: np.generic, encode: Callable[[object], Key]) -> Key:
        if isinstance(obj, str | bytes):
            return encode(np.asarray(obj).item())
        name = dtype_name(obj.dtype)
        raw = np.asarray(obj, dtypes.to_numpy(name)).tobytes()
        return Atom("numpy.scalar", name, (raw.hex(),))

    def decode(self, atom: Atom, parts: list[str], find_class: Callable[[str], object]) -> object:
        return dtypes.view(memoryview(bytes.fromhex(parts[0])), atom.text, ())[()]


class DTypeAdapter(ValueAdapter):
    """Handles dtype objects, which configs often hold."""

    def encode(self, obj: np.dtype[np.generic], encode: Callable[[object], Key]) -> Key:
        return Atom("numpy.dtype", dtype_name(obj))

    def decode(
        self, atom: Atom, parts: list[object], find_class: Callable[[str], object]
    ) -> np.dtype[np.generic]:
        return dtypes.to_numpy(atom.text)
