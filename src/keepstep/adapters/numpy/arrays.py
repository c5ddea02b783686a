"""NumPy's arrays, and the values that describe or come out of them."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keepstep.adapters.strides import axes_of, long_strides, may_overlap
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
from keepstep.manifest.schema import ArrayInfo, Atom, Box, Key


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The format's name for a dtype, which must have one."""
    name = dtypes.name_of(dtype)
    if name is None:
        remedy = "Save a dict of its fields" if dtype.names else "Convert it with astype or tolist"
        raise RefusedError(f"the dtype {dtype} has no portable form as bytes. {remedy}")
    return name


def _outermost(array: Any) -> tuple[Any, Any]:
    """The last array among those that one is a view of, and what lends that its memory."""
    lender = array.base
    while True:
        if isinstance(lender, np.ndarray):
            array, lender = lender, lender.base
        elif isinstance(lender, memoryview):
            lender = lender.obj
        elif hasattr(lender, "__array_interface__") and hasattr(lender, "base"):
            lender = lender.base  # What `as_strided` puts in between.
        else:
            return array, lender


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class NumpyArrayAdapter(HasViews):
    """Arrays of any layout and byte order."""

    resizes = Fill.REPLACE

    def view(self, obj: Any) -> View:
        array = obj
        if type(obj) is not np.ndarray:
            if hasattr(obj, "mask"):
                raise RefusedError("it is a masked array. Save its data and its mask")
            array = np.asarray(obj)
        name, flags = dtype_name(array.dtype), array.flags
        view = View(id(obj), name, array.shape, "numpy", base=id(obj))
        if obj.base is not None and array.size:
            root, lender = _outermost(obj)
            view.base, view.owns = id(root) if lender is None else self.locate(obj).base, False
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

    def locate(self, obj: Any) -> Placement:
        root, lender = _outermost(obj)
        base = Placement(id(root), root.nbytes, 0, 0, (), _address(root))
        adapter = registry.adapter_for_class(type(lender))
        if isinstance(root, np.memmap) and isinstance(lender, mmap.mmap):
            if root.mode != "c":  # With copy-on-write, the file does not change.
                base = base._replace(file=str(root.filename or ""), file_offset=root.offset)
        elif isinstance(adapter, ArrayAdapter):  # As after `tensor.numpy()`.
            base = locate(adapter, lender) or base
        elif lender is not None:
            with contextlib.suppress(TypeError, ValueError, BufferError):  # It shows no bytes.
                raw = np.frombuffer(lender, np.uint8)
                base = Placement(id(lender), raw.nbytes, 0, 0, (), _address(raw))
        address = _address(obj)
        strides = () if obj.flags.c_contiguous else long_strides(obj.shape, obj.strides, 1)
        offset = base.offset + address - base.address
        return base._replace(offset=offset, size=obj.nbytes, strides=strides, address=address)

    def with_axes(self, new: Any, axes: Sequence[int]) -> Any:
        return new.transpose(axes).copy().transpose(np.argsort(axes))

    def read(self, obj: Any, box: Box, out: memoryview) -> None:
        target = dtypes.view(out, dtype_name(obj.dtype), box.shape)
        target[...] = np.asarray(obj)[boxes.slices(box)]

    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        source = dtypes.view(data, dtype, box.shape)
        if not np.can_cast(source.dtype, obj.dtype, "unsafe"):
            source = source.astype(np.float32)  # Not every two small float types convert.
        with np.errstate(all="ignore"):
            np.asarray(obj)[boxes.slices(box)] = source

    def on_host(self, obj: Any) -> bool:
        return True

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        return dtypes.empty(info.dtype, info.shape)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return np.array(obj, order="K") if values else np.empty_like(obj, subok=False)


class ScalarAdapter(ValueAdapter):
    """NumPy's scalars, which are values like Python's numbers and keep their type."""

    def encode(self, obj: Any, encode: Callable[[Any], Key]) -> Key:
        if isinstance(obj, str | bytes):
            return encode(np.asarray(obj).item())
        name = dtype_name(obj.dtype)
        raw = np.asarray(obj, dtypes.to_numpy(name)).tobytes()
        return Atom("numpy.scalar", name, (raw.hex(),))

    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> Any:
        return dtypes.view(memoryview(bytes.fromhex(parts[0])), atom.text, ())[()]


class DTypeAdapter(ValueAdapter):
    """Dtypes, as configurations often hold them."""

    def encode(self, obj: Any, encode: Callable[[Any], Key]) -> Key:
        return Atom("numpy.dtype", dtype_name(obj))

    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> Any:
        return dtypes.to_numpy(atom.text)
