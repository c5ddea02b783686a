"""Adapters for dense tensors of any strides and on any device, including lazy and meta tensors."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from itertools import repeat
from operator import attrgetter, is_, not_
from typing import Any, Generic, TypeVar

import torch
from torch.nn import Parameter
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from keepstep.adapters.strides import axes_of, may_overlap
from keepstep.adapters.torch import (
    before_step,
    bits,
    compound,
    device_transfer,
    devices,
    flat_buffers,
    marks,
    memory,
    private,
    subclasses,
)
from keepstep.graph import heap
from keepstep.graph.adapter import (
    Adapter,
    Fill,
    HasViews,
    Placement,
    RefusedError,
    TakesMarks,
    Trainable,
    View,
    ViewsInBulk,
)
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.device_transfer import OnDevice
from keepstep.manifest.payload import Gatherable, Payload, Shard, Sharded
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import ArrayInfo, Box, Shape

DTYPES: dict[str, torch.dtype] = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtypes.find(name := str(dtype).removeprefix("torch."))
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COMPLEX = frozenset(name for name, dtype in DTYPES.items() if dtype.is_complex)
_REAL_NAMES = {dtype: name for dtype, name in _NAMES.items() if not dtype.is_complex}
_NOTHING = memoryview(bytearray())
_PLAIN_CLASSES: dict[type, str] = {torch.Tensor: "torch", Parameter: "torch.parameter"}

TensorT = TypeVar("TensorT", bound=torch.Tensor)


def _in_role_of(tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Make `new` a `Parameter` if `tensor` is one, and make it trainable if `tensor` is."""
    if isinstance(tensor, Parameter):
        new = Parameter(new, tensor.requires_grad)
        new.__dict__.update(tensor.__dict__)
        return new
    return new.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that holds this process's values, which a mark may say is another."""
    mark = marks.of(tensor)
    return tensor if mark is None else mark.local


def _derived(tensor: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a function of a tensor's values, with the tensor's role and its mark."""
    with _trainable_mode():
        new = _in_role_of(tensor, make(_local(tensor).detach()))
    mark = marks.of(tensor)
    return new if mark is None else mark.given_to(new)


def _host(data: memoryview, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    """View a host buffer as a tensor, without a copy."""
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _is_parameter(tensor: torch.Tensor) -> bool:
    # `isinstance` is slow for `Parameter`, so plain tensors are ruled out first.
    return type(tensor) is not torch.Tensor and isinstance(tensor, Parameter)


def _role(tensor: torch.Tensor) -> str:
    if _is_parameter(tensor):
        return "trainable" if tensor.requires_grad else "frozen"
    return "trainable" if tensor.requires_grad and tensor.is_leaf else ""


def _variables_of(holder: object) -> list[object]:
    """Return a module's buffers, an optimizer's parameters and state, or a parameter itself."""
    if isinstance(holder, torch.nn.Module):
        return list(private.buffers(holder).values())
    if isinstance(holder, torch.optim.Optimizer):
        states = [state for state in list(holder.state.values()) if isinstance(state, dict)]
        params = [param for group in holder.param_groups for param in group["params"]]
        return params + [value for state in states for value in state.values()]
    return [holder]


def _payload(tensor: torch.Tensor) -> Payload:
    """Return a function that copies a slice of the tensor into a host buffer, for a save."""
    if (transfer := device_transfer.of(tensor.device)) is None:
        device = None if tensor.is_cpu else tensor.device
        return Gatherable(functools.partial(_read, tensor), tensor, device, _gather)
    is_dense = tensor.is_contiguous() and not bits.has_lazy_conj_or_neg(tensor)
    return OnDevice(transfer, tensor, functools.partial(transfer.download_box, tensor), is_dense)


def _gather(tensors: Sequence[tuple[torch.Tensor, Samples]]) -> bytes:
    return bits.sampled_bytes(tensors).cpu().numpy().tobytes()


def _read(tensor: torch.Tensor, box: Box, out: memoryview) -> None:
    bits.copy(_host(out, tensor.dtype, box.shape), tensor[boxes.slices(box)])


def _target(tensor: torch.Tensor, dtype: str) -> Payload:
    """Return a function that fills a slice of the tensor from saved bytes of type `dtype`."""
    if (transfer := device_transfer.of(tensor.device)) is None:
        return functools.partial(_write, bits.copy, tensor, dtype)
    return OnDevice(transfer, tensor, functools.partial(_write, transfer.upload, tensor, dtype))


def _write(
    copy: Callable[[torch.Tensor, torch.Tensor], None],
    tensor: torch.Tensor,
    dtype: str,
    box: Box,
    data: memoryview,
) -> None:
    if dtype in DTYPES:
        source = _host(data, DTYPES[dtype], box.shape)
    else:  # PyTorch lacks this float type, so the values are converted through float32.
        source = torch.from_numpy(dtypes.view(data, dtype, box.shape).astype("float32"))
    with torch.inference_mode(tensor.is_inference()):
        copy(tensor.detach()[boxes.slices(box)], source)


class TensorAdapter(ViewsInBulk, HasViews, Trainable, TakesMarks, Generic[TensorT]):
    """Handles tensors and parameters. One that has a mark stands for the whole array."""

    resizes: Fill | None = Fill.ADOPT

    def resolve(self, obj: TensorT) -> tuple[Adapter, object]:
        cls = type(obj)
        if cls is not torch.Tensor and cls is not Parameter and private.is_dispatch_subclass(cls):
            if subclasses.can_flatten(obj) and not obj.is_meta:
                return subclasses.SUBCLASSES, obj
            raise RefusedError(
                f"a {cls.__name__} does not hold its own values. If it is from a module's "
                "state_dict(), track the module itself. Otherwise track plain tensors, or give it "
                "an adapter with keepstep.register_adapter"
            )
        if obj.layout is torch.strided and obj.dtype in _NAMES and not obj.is_nested:
            return self, obj
        if obj.is_nested or obj.is_mkldnn:
            raise RefusedError("it is a nested or MKL-DNN tensor. Call unbind() or to_dense()")
        if obj.layout is not torch.strided:
            return compound.SPARSE, obj
        return (compound.QUANTIZED if obj.is_quantized else self), obj

    def view(self, obj: TensorT) -> View:
        mark = marks.of(obj)
        view = self._view_whole(obj) if mark is None else self._view_shard(obj, mark)
        if view.role and any(has_master(obj) for has_master in flat_buffers.master_tests):
            view.accepts = ("float32",)  # Its master takes the values with no loss.
        return view

    def _view_shard(self, obj: TensorT, mark: marks.Mark) -> View:
        if mark.local.is_meta:
            raise RefusedError("it is a shard on the meta device. Call to_empty, and then mark it")
        if fault := mark.fault():
            raise RefusedError(f"it has changed since it was marked, and {fault}. Mark it again")
        local = self._view_whole(mark.local)
        identity = (local.identity if mark.local.numel() else id(obj)), mark.shape, mark.offset
        origin, device = "torch.parameter" if _is_parameter(obj) else "torch", local.device
        return View(identity, local.dtype, mark.shape, origin, _role(obj), device, is_sharded=True)

    def can_mark(self, obj: TensorT) -> bool:
        is_plain = not (private.is_dispatch_subclass(type(obj)) or is_lazy(obj) or obj.is_nested)
        return is_plain and obj.layout is torch.strided and obj.dtype in _NAMES

    def mark(self, obj: TensorT, shape: Shape, offset: Shape | int) -> None:
        marks.mark_for_user(obj, shape, offset)

    def shards(self, obj: TensorT) -> list[tuple[Box, torch.Tensor]] | None:
        mark = marks.of(obj)
        return None if mark is None else mark.pieces()

    def _view_whole(self, obj: torch.Tensor) -> View:
        dtype, shape = _NAMES.get(obj.dtype), tuple(obj.shape)
        if dtype is None:
            raise RefusedError(f"the dtype {obj.dtype} cannot be saved. View it as uint8")
        origin, role = "torch.parameter" if _is_parameter(obj) else "torch", _role(obj)
        address = obj.data_ptr()
        signed = obj.is_neg() or (dtype in _COMPLEX and obj.is_conj())
        if address and obj.is_cpu and obj.is_contiguous() and not signed and 0 not in shape:
            own, base = memory.of(obj, address), memory.base_of(obj)
            return View((address, dtype, shape), dtype, shape, origin, role, "", own, *base)
        view = View(id(obj), dtype, shape, origin, role, "" if obj.is_cpu else obj.device.type)
        if obj.is_meta:
            view.fill, view.is_abstract = Fill.ADOPT, True
        elif 0 in shape:
            view.memory = _NOTHING
        elif not memory.is_allocated(obj):
            raise RefusedError(memory.FREED)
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
            if address:
                view.base, view.owns = memory.base_of(obj)
            if not obj.is_contiguous():
                view.axes = axes_of(obj.stride())
            if may_overlap(shape, obj.stride(), 1):
                view.fill = Fill.ADOPT if role else Fill.REPLACE
        return view

    def handles_all(self, objs: Sequence[torch.Tensor]) -> bool:
        return (
            set(map(type, objs)) <= _PLAIN_CLASSES.keys()
            and all(map(is_, map(attrgetter("layout"), objs), repeat(torch.strided)))
            and set(map(attrgetter("dtype"), objs)) <= _NAMES.keys()
            and not any(map(attrgetter("is_nested"), objs))
        )

    def views(self, objs: Sequence[TensorT]) -> list[View]:
        # Mapping each attribute over all tensors takes a third of the time of calling `view`.
        classes = list(map(type, objs))
        if not set(classes) <= _PLAIN_CLASSES.keys() or marks.may_have_any(objs):
            return list(map(self.view, objs))
        names = list(map(_REAL_NAMES.get, map(attrgetter("dtype"), objs), repeat("")))
        shapes = list(map(tuple, map(attrgetter("shape"), objs)))
        addresses = list(map(torch.Tensor.data_ptr, objs))
        sizes = list(map(attrgetter("nbytes"), objs))
        conditions: tuple[Iterable[object], ...] = (
            names,
            addresses,
            sizes,
            map(attrgetter("is_cpu"), objs),
            map(torch.Tensor.is_contiguous, objs),
            map(not_, map(torch.Tensor.is_neg, objs)),
        )
        if not all(map(all, conditions)):
            return list(map(self.view, objs))
        roles = [""] * len(objs)
        if Parameter in classes or any(map(attrgetter("requires_grad"), objs)):
            roles = list(map(_role, objs))
        identities = zip(addresses, names, shapes, strict=True)
        origins = map(_PLAIN_CLASSES.__getitem__, classes)
        memories = memory.of_all(objs, addresses, sizes)
        return list(map(View, identities, names, shapes, origins, roles, repeat(""), *memories))

    def locate(self, obj: TensorT) -> Placement | None:
        return memory.locate(obj) if marks.of(obj) is None else None

    def with_axes(self, new: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        if type(new) is not torch.Tensor or new.requires_grad or marks.of(new):
            return new
        with _trainable_mode():
            laid_out = torch.empty_permuted(
                new.shape, list(axes), dtype=new.dtype, device=new.device
            )
            return laid_out.copy_(new)

    def variables_in_process(self) -> Set[Hashable]:
        held: list[Any] = []
        for holder in heap.instances(Parameter, torch.nn.Module, torch.optim.Optimizer):
            # The object may still be under construction.
            with contextlib.suppress(AttributeError, KeyError):
                held += _variables_of(holder)
        found = set()
        for tensor in held:
            if type(tensor) in _PLAIN_CLASSES and self.handles_all([tensor]):
                with contextlib.suppress(RefusedError, RuntimeError):
                    found.add(self.view(tensor).identity)
        return found

    def read(self, obj: TensorT, box: Box, out: memoryview) -> None:
        self.payloads([obj])[0](box, out)  # type: ignore[operator]

    def write(self, obj: TensorT, dtype: str, box: Box, data: memoryview) -> None:
        self.targets([obj], [dtype])[0](box, data)  # type: ignore[operator]

    def payloads(self, objs: Sequence[TensorT]) -> list[Payload]:
        self.prepare(objs)
        # A detached tensor keeps its current memory, even if `obj.data` is replaced later.
        return [
            _payload(obj.detach()) if (mark := marks.of(obj)) is None else self._sharded(mark)
            for obj in objs
        ]

    def _sharded(self, mark: marks.Mark) -> Sharded:
        shards = [
            Shard(box, self._view_whole(piece).memory or _payload(piece))
            for box, piece in mark.pieces()
        ]
        return Sharded(_NAMES[mark.local.dtype], shards, is_marked=True)

    def targets(self, objs: Sequence[TensorT], dtypes: Sequence[str]) -> list[Payload]:
        self.prepare(objs)
        return list(map(_target, objs, dtypes))

    def allocate(
        self, info: ArrayInfo, like: Any, device: torch.device | str | None
    ) -> torch.Tensor:
        if isinstance(like, torch.Tensor) and (mark := marks.of(like)) is not None:
            if info.shape != mark.shape:
                return self.allocate(info, mark.local.new_empty(0), device)
            with _trainable_mode():
                return mark.given_to(torch.empty_like(mark.local, dtype=DTYPES[info.dtype]))
        dtype, where = DTYPES[info.dtype], devices.choose(like, device, info.device)
        # Fused optimizers assume that their state has the same memory layout as its parameter.
        alike = type(like) in (torch.Tensor, Parameter) and like.shape == info.shape
        with _trainable_mode():
            if alike and like.layout is torch.strided:
                return torch.empty_like(like, dtype=dtype, device=where, requires_grad=False)
            return torch.empty(info.shape, dtype=dtype, device=where)

    def clone(self, obj: TensorT, *, values: bool = True) -> torch.Tensor:
        return _derived(obj, torch.clone if values else torch.empty_like)

    def refresh(self, obj: TensorT, view: View) -> View:
        # The view keeps its storage alive, so no other storage can have taken that address.
        if view.memory and obj.is_contiguous():
            now = obj.data_ptr(), _NAMES.get(obj.dtype), obj.shape
            if now == view.identity:
                return view
        return self.view(obj)

    def backup(self, obj: TensorT) -> Callable[[], torch.Tensor]:
        device = obj.device
        if device.type in ("cpu", "meta") or is_lazy(obj):
            return super().backup(obj)

        on_host = _derived(obj, torch.Tensor.cpu)
        return lambda: _derived(on_host, lambda values: values.to(device))

    def supports(self, dtype: str) -> bool:
        return dtype in DTYPES

    def prepare(self, objs: Sequence[TensorT]) -> None:
        held = map(_local, objs) if marks.may_have_any(objs) else objs
        for device in set(map(attrgetter("device"), held)):
            if (transfer := device_transfer.of(device)) is not None:
                transfer.wait_for_current_stream()

    def written(self, objs: Sequence[TensorT]) -> None:
        # This lets autograd raise an error if a graph that used the old values still exists.
        torch.autograd.graph.increment_version(objs)

    def finish(
        self, new: torch.Tensor, info: ArrayInfo, like: object, device: torch.device | str | None
    ) -> torch.Tensor:
        trainable = info.role == "trainable" and (new.is_floating_point() or new.is_complex())
        if info.origin == "torch.parameter":
            parameter, mark = Parameter(new, trainable), marks.of(new)
            return parameter if mark is None else mark.given_to(parameter)
        return new.requires_grad_() if trainable else new

    def adopt(self, obj: TensorT, new: torch.Tensor) -> None:
        if obj.device == new.device:
            if obj.requires_grad and obj.is_leaf and obj.shape != new.shape:
                _forget_shape(obj)
            obj.data = new
            return
        # Only a swap can move a tensor off the meta device and keep the same Python object.
        cls = getattr(obj, "cls_to_become", type(obj))
        new = new.detach().as_subclass(cls).requires_grad_(obj.requires_grad)
        private.swap(obj, new)

    def is_parameter(self, obj: TensorT) -> bool:
        return _is_parameter(obj)

    def before_step(self, action: Callable[[], None]) -> Callable[[], None]:
        return before_step.call(action)

    def has_gradient(self, obj: TensorT) -> bool:
        return obj.grad is not None

    def set_trainable(self, obj: TensorT, trainable: bool) -> None:
        obj.requires_grad_(trainable)
        if not trainable:
            obj.grad = None  # Otherwise an optimizer would keep applying the old gradient.

    def on_host(self, obj: TensorT) -> bool:
        return bool(obj.is_cpu) and not (private.is_dispatch_subclass(type(obj)) or marks.of(obj))

    def version(self, obj: TensorT) -> int:
        return private.tensor_version(obj)


def _forget_shape(weight: torch.Tensor) -> None:
    """Prepare a weight to take on another shape, by clearing its gradient and its data.

    Autograd caches a weight's shape until its dtype changes, so the empty data has another dtype.
    """
    other = torch.float32 if weight.dtype is torch.float64 else torch.float64
    weight.grad = None
    weight.data = torch.empty(0, dtype=other, device=weight.device)


TENSORS: TensorAdapter[torch.Tensor] = TensorAdapter()


class LazyAdapter(TensorAdapter[UninitializedParameter | UninitializedBuffer]):
    """Handles the parameters and buffers of a lazy module, before they have a shape."""

    def resolve(self, obj: UninitializedParameter | UninitializedBuffer) -> tuple[Adapter, object]:
        return self, obj

    def view(self, obj: UninitializedParameter | UninitializedBuffer) -> View:
        view = View(id(obj), _NAMES[obj.dtype], None, "torch", fill=Fill.ADOPT)
        if isinstance(obj, Parameter):
            view.origin, view.role = (
                "torch.parameter",
                "trainable" if obj.requires_grad else "frozen",
            )
        return view

    def clone(
        self, obj: UninitializedParameter | UninitializedBuffer, *, values: bool = True
    ) -> torch.Tensor:
        cls: Callable[..., torch.Tensor] = type(obj)
        return cls(obj.requires_grad, obj.device, obj.dtype)

    def adopt(self, obj: UninitializedParameter | UninitializedBuffer, new: torch.Tensor) -> None:
        obj.materialize((0,))
        super().adopt(obj, new)


def _trainable_mode() -> contextlib.AbstractContextManager[object]:
    """Return a context that leaves inference mode, since inference tensors cannot be trained."""
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    return contextlib.nullcontext()
