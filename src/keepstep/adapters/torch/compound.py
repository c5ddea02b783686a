"""Adapters for sparse, quantized and packed tensors, and for dtype, device and qscheme objects."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from keepstep.adapters.torch import private
from keepstep.graph.adapter import (
    Adapter,
    RefusedError,
    StateAdapter,
    ValueAdapter,
)
from keepstep.manifest.schema import Atom, Key

NAMES = ("torch.dtype", "torch.device", "torch.qscheme")

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(x): x for x in (*_BY_ROW, torch.sparse_csc, torch.sparse_bsc, torch.sparse_coo)}


class SparseAdapter(StateAdapter):
    """Handles sparse tensors of every layout."""

    kind, name, holds_user_arrays = "data", "torch.sparse", False

    def get_state(self, obj: torch.Tensor) -> dict[str, object]:
        obj = obj.detach()
        state: dict[str, object] = {"layout": str(obj.layout), "shape": tuple(obj.shape)}
        if obj.layout is torch.sparse_coo:
            indices, values = private.coo_parts(obj)
            return state | {"indices": indices, "values": values, "coalesced": obj.is_coalesced()}
        by_row = obj.layout in _BY_ROW
        return state | {
            "compressed": obj.crow_indices() if by_row else obj.ccol_indices(),
            "indices": obj.col_indices() if by_row else obj.row_indices(),
            "values": obj.values(),
        }

    def set_state(self, obj: torch.Tensor, state: dict[str, Any]) -> None:
        new = self.create(state).to(obj.device)
        with torch.no_grad():
            if obj.layout is not torch.sparse_coo:
                obj.resize_as_sparse_(new)
            obj.copy_(new)

    def signature(self, obj: torch.Tensor) -> str:
        return f"{obj.layout} {obj.dtype}{list(obj.shape)}".replace("torch.", "")

    def create(self, state: dict[str, Any]) -> torch.Tensor:
        # The indices are validated, since kernels would otherwise read out of bounds.
        layout, parts = (
            _LAYOUTS[state["layout"]],
            (state["indices"], state["values"], state["shape"]),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
            # PyTorch 2.11 says this even to a caller that asks for the checks.
            warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
            if layout is torch.sparse_coo:
                return torch.sparse_coo_tensor(
                    *parts, is_coalesced=state["coalesced"], check_invariants=True
                )
            return torch.sparse_compressed_tensor(
                state["compressed"], *parts, layout=layout, check_invariants=True
            )


class QuantizedAdapter(StateAdapter):
    """Handles quantized tensors, which are saved as their integers, scales and zero points."""

    kind, name, holds_user_arrays = "data", "torch.quantized", False

    def get_state(self, obj: torch.Tensor) -> dict[str, object]:
        scaling: tuple[object, ...]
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

    def set_state(self, obj: torch.Tensor, state: dict[str, Any]) -> None:
        obj.data = self.create(state).to(obj.device)

    def signature(self, obj: torch.Tensor) -> str:
        return f"{obj.dtype}{list(obj.shape)}".removeprefix("torch.")

    def create(self, state: dict[str, Any]) -> torch.Tensor:
        return private.quantized(
            state["values"], state["scale"], state["zero_point"], state["axis"]
        )


class PackedAdapter(StateAdapter):
    """Handles the packed weights of dynamically quantized recurrent layers."""

    kind, name, holds_user_arrays = "data", "torch.packed", False

    def resolve(self, obj: torch.ScriptObject) -> tuple[Adapter, object]:
        name, state = private.packed_state(obj)
        if state is None:
            raise RefusedError(f"it is an object of the C++ class {name}. Save its tensors instead")
        return self, obj

    def get_state(self, obj: torch.ScriptObject) -> dict[str, object]:
        return dict(zip(("class", "parts"), private.packed_state(obj), strict=True))

    def set_state(self, obj: torch.ScriptObject, state: dict[str, Any]) -> None:
        private.set_packed(obj, state["parts"])

    def signature(self, obj: torch.ScriptObject) -> str:
        return f"packed {_shapes(obj)}".replace("torch.", "")

    def create(self, state: dict[str, Any]) -> torch.ScriptObject:
        return private.new_packed(state["class"], state["parts"])


def _shapes(part: object) -> str:
    """Describe the dtypes and shapes of all tensors inside packed weights."""
    if isinstance(part, torch.ScriptObject):
        return _shapes(private.packed_state(part)[1])
    if isinstance(part, list | tuple):
        return ", ".join(filter(None, map(_shapes, part)))
    return f"{part.dtype}{list(part.shape)}" if isinstance(part, torch.Tensor) else ""


SPARSE, QUANTIZED, PACKED = SparseAdapter(), QuantizedAdapter(), PackedAdapter()


class NameAdapter(ValueAdapter):
    """Handles dtypes, devices and quantization schemes, which are stored by name."""

    def encode(
        self, obj: torch.dtype | torch.device | torch.qscheme, encode: Callable[[object], Key]
    ) -> Key:
        return Atom(f"torch.{type(obj).__name__}", str(obj).removeprefix("torch."))

    def decode(
        self, atom: Atom, parts: list[object], find_class: Callable[[str], object]
    ) -> torch.dtype | torch.device | torch.qscheme:
        if atom.kind == "torch.device":
            return torch.device(atom.text)
        found = vars(torch)[atom.text]
        if not isinstance(found, torch.dtype | torch.qscheme):
            raise TypeError(atom.text)
        return found
