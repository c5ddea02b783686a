"""Dense tensors: on any device, of any layout, lazy, or on the meta device."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from keepstep.adapters.strides import may_overlap
from keepstep.adapters.torch import compound, devices, private
from keepstep.graph.adapter import Adapter, ArrayAdapter, Fill, RefusedError, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.schema import ArrayInfo, Box, Shape

DTYPES: dict[str, torch.dtype] = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtypes.find(name := str(dtype).removeprefix("torch."))
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPLEX = frozenset(name for name, dtype in DTYPES.items() if dtype.is_complex)
_NOTHING = memoryview(bytearray())
_FREED = "its memory has been freed. Gather or reload it first"


@functools.lru_cache(maxsize=4096)
def _bytes_at(size: int) -> Callable[[int], Any]:
    namespace = {"_type_": ctypes.c_char, "_length_": size, "__slots__": ("owner",)}
    raw: Any = type("Bytes", (ctypes.Array,), namespace)
    return raw.from_address  # type: ignore[no-any-return]


def _memory(tensor: torch.Tensor, address: int) -> memoryview:
    # Not through `numpy()`, which is slower, lacks some dtypes, and would leave the user's
    # tensor unable to be resized.
    size, storage = tensor.nbytes, tensor.untyped_storage()
    if address + size > storage.data_ptr() + storage.nbytes():
        raise RefusedError(_FREED)
    raw = _bytes_at(size)(address)
    raw.owner = storage  # Not the tensor, which `tensor.data = ...` gives another storage.
    return memoryview(raw).cast("B")


def _in_role_of(tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """New values as a parameter, or as a tensor that takes gradients, if `tensor` is one."""
    if isinstance(tensor, Parameter):
        new = Parameter(new, tensor.requires_grad)
        new.__dict__.update(tensor.__dict__)
        return new
    return new.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _host(data: memoryview, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the bits where no conversion is due, since not every dtype has a copy kernel."""
    lazy = any(t.is_conj() or t.is_neg() for t in (target, source))
    if target.dtype == source.dtype and not lazy and (bits := _INTEGERS.get(target.itemsize)):
        target, source = target.view(bits), source.view(bits)
    devices.copy(target, source)


class TensorAdapter(ArrayAdapter):
    """Tensors and parameters."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        cls = type(obj)
        if cls is not torch.Tensor and cls is not Parameter and private.is_dispatch_subclass(cls):
            raise RefusedError(
                f"a {cls.__name__} does not hold its own values. Track plain tensors, or give "
                "it an adapter with keepstep.register_adapter"
            )
        if obj.layout is torch.strided and obj.dtype in _NAMES and not obj.is_nested:
            return self, obj
        if obj.is_nested or obj.is_mkldnn:
            raise RefusedError("it is a nested or MKL-DNN tensor. Call unbind() or to_dense()")
        if obj.layout is not torch.strided:
            return compound.SPARSE, obj
        return (compound.QUANTIZED if obj.is_quantized else self), obj

    def view(self, obj: Any) -> View:
        dtype, shape = _NAMES.get(obj.dtype), tuple(obj.shape)
        if dtype is None:
            raise RefusedError(f"the dtype {obj.dtype} cannot be saved. View it as uint8")
        if type(obj) is not torch.Tensor and isinstance(obj, Parameter):  # The second test is slow.
            origin, role = "torch.parameter", "trainable" if obj.requires_grad else "frozen"
        else:
            origin, role = "torch", "trainable" if obj.requires_grad and obj.is_leaf else ""
        address = obj.data_ptr()
        signed = obj.is_neg() or (dtype in _COMPLEX and obj.is_conj())
        if address and obj.is_cpu and obj.is_contiguous() and not signed and 0 not in shape:
            memory = _memory(obj, address)
            return View((address, dtype, shape), dtype, shape, origin, role, "", memory)
        view = View(id(obj), dtype, shape, origin, role, "" if obj.is_cpu else obj.device.type)
        if obj.is_meta:
            view.fill, view.hollow = Fill.ADOPT, True
        elif 0 in shape:
            view.memory = _NOTHING
        elif obj.untyped_storage().nbytes() == 0:
            raise RefusedError(_FREED)
        else:
            view.identity = (
                address,
                dtype,
                shape,
                obj.stride(),
                obj.device,
                obj.is_conj(),
                obj.is_neg(),
            )
            if may_overlap(shape, obj.stride(), 1):
                view.fill = Fill.ADOPT if role else Fill.REPLACE
        return view

    def read(self, obj: Any, box: Box, out: memoryview) -> None:
        _copy(_host(out, obj.dtype, box.shape), obj.detach()[boxes.slices(box)])

    def write(self, obj: Any, dtype: str, box: Box, data: memoryview) -> None:
        if dtype in DTYPES:
            source = _host(data, DTYPES[dtype], box.shape)
        else:  # A float type that PyTorch lacks, to be cast.
            source = torch.from_numpy(dtypes.view(data, dtype, box.shape).astype("float32"))
        with torch.inference_mode(obj.is_inference()):
            _copy(obj.detach()[boxes.slices(box)], source)

    def allocate(self, info: ArrayInfo, like: Any, device: Any) -> Any:
        dtype, where = DTYPES[info.dtype], devices.choose(like, device, info.device)
        # Fused optimizers take it for granted that a slot is laid out as its parameter is.
        alike = type(like) in (torch.Tensor, Parameter) and like.shape == info.shape
        with _trainable_mode():
            if alike and like.layout is torch.strided:
                return torch.empty_like(like, dtype=dtype, device=where, requires_grad=False)
            return torch.empty(info.shape, dtype=dtype, device=where)

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        with _trainable_mode():
            new = obj.detach().clone() if values else torch.empty_like(obj, requires_grad=False)
        return _in_role_of(obj, new)

    def refresh(self, obj: Any, view: View) -> View:
        # The view holds its storage, so no other storage can have come to be at that address.
        if view.memory and obj.is_contiguous():
            now = obj.data_ptr(), _NAMES.get(obj.dtype), obj.shape
            if now == view.identity:
                return view
        return self.view(obj)

    def backup(self, obj: Any) -> Callable[[], Any]:
        device = obj.device
        if device.type in ("cpu", "meta") or is_lazy(obj):
            return super().backup(obj)

        def moved(tensor: torch.Tensor, to: torch.device | str) -> torch.Tensor:
            with _trainable_mode():
                return _in_role_of(tensor, tensor.detach().to(to))

        return functools.partial(moved, moved(obj, "cpu"), device)

    def supports(self, dtype: str) -> bool:
        return dtype in DTYPES

    def prepare(self, objs: Sequence[Any]) -> None:
        devices.wait(objs)

    def written(self, objs: Sequence[Any]) -> None:
        # So that autograd notices, if a graph that used the old values is still about.
        torch.autograd.graph.increment_version(objs)

    def finish(self, new: Any, info: ArrayInfo, like: Any, device: Any) -> Any:
        trainable = info.role == "trainable" and (new.is_floating_point() or new.is_complex())
        if info.origin == "torch.parameter":
            return Parameter(new, trainable)
        return new.requires_grad_() if trainable else new

    def adopt(self, obj: Any, new: Any) -> None:
        if obj.device == new.device:
            obj.data = new
            return
        # Only a swap can take a tensor off the meta device and leave it the same object.
        cls = getattr(obj, "cls_to_become", type(obj))
        new = new.detach().as_subclass(cls).requires_grad_(obj.requires_grad)
        private.swap(obj, new)

    def has_gradient(self, obj: Any) -> bool:
        return obj.grad is not None


TENSORS = TensorAdapter()


class LazyAdapter(TensorAdapter):
    """The parameters and buffers of a lazy module, before they have a shape."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return self, obj

    def view(self, obj: Any) -> View:
        view = View(id(obj), _NAMES[obj.dtype], None, "torch", fill=Fill.ADOPT)
        if isinstance(obj, Parameter):
            view.origin, view.role = (
                "torch.parameter",
                "trainable" if obj.requires_grad else "frozen",
            )
        return view

    def clone(self, obj: Any, *, values: bool = True) -> Any:
        return type(obj)(obj.requires_grad, obj.device, obj.dtype)

    def adopt(self, obj: Any, new: Any) -> None:
        obj.materialize((0,))
        super().adopt(obj, new)


def _trainable_mode() -> contextlib.AbstractContextManager[Any]:
    """Tensors made in inference mode could never be trained."""
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    return contextlib.nullcontext()
