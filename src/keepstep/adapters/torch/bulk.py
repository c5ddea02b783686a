"""Stacks many small tensors into one array and back, for columns."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator

import torch

from keepstep.adapters.torch import bits, devices, marks, memory
from keepstep.adapters.torch.tensors import DTYPES
from keepstep.graph.adapter import BulkArrays, RowType
from keepstep.manifest import dtypes
from keepstep.manifest.dtypes import Array

# How many tensors go to or from a device at once, which bounds the memory that this takes there.
_BATCH = 2048
# The dtypes that NumPy has too, and that every kernel supports.
_COMMON = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_NAMES = {DTYPES[name]: name for name in _COMMON.split()}


def _traits(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, torch.device, bool] | None:
    if (
        tensor.requires_grad
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.dtype not in _NAMES
        or not tensor.is_contiguous()
        or bits.has_lazy_conj_or_neg(tensor)
        or not tensor.data_ptr()
        or marks.of(tensor) is not None
    ):
        return None
    owns = memory.base_of(tensor)[1]
    if not (owns or memory.is_allocated(tensor)):
        return None
    return tensor.dtype, tensor.shape, tensor.device, not owns


def _batches(rows: Array) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield consecutive slices of the rows, each also as a tensor that has the same memory."""
    dtype = DTYPES[rows.dtype.name]
    for start in range(0, len(rows), _BATCH):
        some = rows[at := slice(start, start + _BATCH)]
        yield at, torch.frombuffer(dtypes.bytes_of(some), dtype=dtype).view(some.shape)


class BulkTensors(BulkArrays):
    """Handles tensors of the class `Tensor` itself that need no gradient."""

    origin = "torch"

    def supports(self, dtype: str) -> bool:
        return dtype in _NAMES.values()

    def traits(self, arrays: list[torch.Tensor]) -> list[Hashable]:
        # Equal keys are kept once, since each takes more memory than its tensor's values.
        known: dict[Hashable, Hashable] = {}
        return [known.setdefault(key, key) for key in map(_traits, arrays)]

    def row_type(self, array: torch.Tensor) -> RowType | None:
        if (found := _traits(array)) is None:
            return None
        dtype, shape, device, is_view = found
        kind = "" if array.is_cpu else device.type
        return RowType(self.origin, _NAMES[dtype], tuple(shape), kind, is_view)

    def addresses(self, arrays: list[torch.Tensor]) -> Iterable[int]:
        return map(torch.Tensor.data_ptr, arrays)

    def stack(self, arrays: list[torch.Tensor], out: Array) -> None:
        for at, rows in _batches(out):
            rows.copy_(torch.stack(arrays[at]))

    def unstack(
        self, like: object, device: torch.device | str | None, saved_device: str, rows: Array
    ) -> list[torch.Tensor]:
        where, made = devices.choose(like, device, saved_device), list[torch.Tensor]()
        with torch.inference_mode(False):
            for _, some in _batches(rows):
                made += torch.ops.aten.unbind_copy(some.to(where))
        return made

    def fill(self, arrays: list[torch.Tensor], rows: Array) -> None:
        # This mode can write to inference tensors too, and still counts the others' versions.
        with torch.inference_mode():
            for at, some in _batches(rows):
                sources = some.to(arrays[at.start].device).unbind()
                deque(map(torch.Tensor.copy_, arrays[at], sources), maxlen=0)
