"""Tensors that are made of other tensors, and the values that name a dtype or a device."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from keepstep.adapters.torch import private
from keepstep.graph.adapter import (
    Adapter,
    CreatesFromState,
    RefusedError,
    ValueAdapter,
)
from keepstep.manifest.schema import Atom, Key

NAMES = ("torch.dtype", "torch.device", "torch.qscheme")

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(x): x for x in (*_BY_ROW, torch.sparse_csc, torch.sparse_bsc, torch.sparse_coo)}


class SparseAdapter(CreatesFromState):
    """Sparse tensors of every layout."""

    kind, name, holds_user_arrays = "data", "torch.sparse", False

    def get_state(self, obj: Any) -> Any:
        obj = obj.detach()
        state = {"layout": str(obj.layout), "shape": tuple(obj.shape)}
        if obj.layout is torch.sparse_coo:
            indices, values = private.coo_parts(obj)
            return state | {"indices": indices, "values": values, "coalesced": obj.is_coalesced()}
        by_row = obj.layout in _BY_ROW
        return state | {
            "compressed": obj.crow_indices() if by_row else obj.ccol_indices(),
            "indices": obj.col_indices() if by_row else obj.row_indices(),
            "values": obj.values(),
        }

    def set_state(self, obj: Any, state: Any) -> None:
        new = self.create(state).to(obj.device)
        with torch.no_grad():
            if obj.layout is not torch.sparse_coo:
                obj.resize_as_sparse_(new)
            obj.copy_(new)

    def signature(self, obj: Any) -> str:
        return f"{obj.layout} {obj.dtype}{list(obj.shape)}".replace("torch.", "")

    def create(self, state: Any) -> Any:
        # The indices are checked, since kernels would follow them out of bounds.
        layout, parts = (
            _LAYOUTS[state["layout"]],
            (state["indices"], state["values"], state["shape"]),
        )
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(
                *parts, is_coalesced=state["coalesced"], check_invariants=True
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
            return torch.sparse_compressed_tensor(
                state["compressed"], *parts, layout=layout, check_invariants=True
            )


class QuantizedAdapter(CreatesFromState):
    """Quantized tensors, as their integers and how to scale them."""

    kind, name, holds_user_arrays = "data", "torch.quantized", False

    def get_state(self, obj: Any) -> Any:
        if obj.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scaling = obj.q_scale(), obj.q_zero_point(), None
        else:
            scaling = (
                obj.q_per_channel_scales(),
                obj.q_per_channel_zero_points(),
                obj.q_per_channel_axis(),
            )
        return dict(
            zip(("values", "scale", "zero_point", "axis"), (obj.int_repr(), *scaling), strict=True)
        )

    def set_state(self, obj: Any, state: Any) -> None:
        obj.data = self.create(state).to(obj.device)

    def signature(self, obj: Any) -> str:
        return f"{obj.dtype}{list(obj.shape)}".removeprefix("torch.")

    def create(self, state: Any) -> Any:
        return private.quantized(
            state["values"], state["scale"], state["zero_point"], state["axis"]
        )


class PackedAdapter(CreatesFromState):
    """The packed weights of dynamically quantized recurrent layers."""

    kind, name, holds_user_arrays = "data", "torch.packed", False

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        name, state = private.packed_state(obj)
        if state is None:
            raise RefusedError(f"it is an object of the C++ class {name}. Save its tensors instead")
        return self, obj

    def get_state(self, obj: Any) -> Any:
        return dict(zip(("class", "parts"), private.packed_state(obj), strict=True))

    def set_state(self, obj: Any, state: Any) -> None:
        private.set_packed(obj, state["parts"])

    def signature(self, obj: Any) -> str:
        return f"packed {_shapes(obj)}".replace("torch.", "")

    def create(self, state: Any) -> Any:
        return private.new_packed(state["class"], state["parts"])


def _shapes(part: Any) -> str:
    if isinstance(part, torch.ScriptObject):
        return _shapes(private.packed_state(part)[1])
    if isinstance(part, list | tuple):
        return ", ".join(filter(None, map(_shapes, part)))
    return f"{part.dtype}{list(part.shape)}" if isinstance(part, torch.Tensor) else ""


SPARSE, QUANTIZED, PACKED = SparseAdapter(), QuantizedAdapter(), PackedAdapter()


class NameAdapter(ValueAdapter):
    """Dtypes, devices and quantization schemes."""

    def encode(self, obj: Any, encode: Callable[[Any], Key]) -> Key:
        return Atom(f"torch.{type(obj).__name__}", str(obj).removeprefix("torch."))

    def decode(self, atom: Atom, parts: list[Any], find_class: Callable[[str], Any]) -> Any:
        if atom.kind == "torch.device":
            return torch.device(atom.text)
        found = vars(torch)[atom.text]
        if not isinstance(found, torch.dtype | torch.qscheme):
            raise TypeError(atom.text)
        return found
