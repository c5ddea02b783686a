"""The host memory of tensors, as `memoryview`s.

It is not reached through `numpy()`, which is slower, lacks some dtypes, and would leave the
user's tensor unable to be resized.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from operator import add, le
from typing import Any

import torch

from keepstep.graph.adapter import RefusedError

FREED = "its memory has been freed. Gather or reload it first"


@functools.lru_cache(maxsize=4096)
def _bytes_at(size: int) -> Callable[[int], Any]:
    namespace = {"_type_": ctypes.c_char, "_length_": size, "__slots__": ("owner",)}
    raw: Any = type("Bytes", (ctypes.Array,), namespace)
    return raw.from_address  # type: ignore[no-any-return]


def of(tensor: torch.Tensor, address: int) -> memoryview:
    """The memory of a contiguous tensor, which is at an address."""
    size, storage = tensor.nbytes, tensor.untyped_storage()
    if address + size > storage.data_ptr() + storage.nbytes():
        raise RefusedError(FREED)
    raw = _bytes_at(size)(address)
    raw.owner = storage  # Not the tensor, which `tensor.data = ...` gives another storage.
    return memoryview(raw).cast("B")


def of_all(
    tensors: Sequence[torch.Tensor], addresses: list[int], sizes: list[int]
) -> list[memoryview]:
    """`of` for many tensors, without a loop in Python. Each view keeps all their memory alive."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    ends = list(map(add, addresses, sizes))
    starts = map(torch.UntypedStorage.data_ptr, storages)
    if not all(map(le, ends, map(add, starts, map(torch.UntypedStorage.nbytes, storages)))):
        raise RefusedError(FREED)
    everything = _bytes_at(sys.maxsize // 2)(0)  # Slicing this is far quicker than making views.
    everything.owner = storages
    return list(map(memoryview(everything).cast("B").__getitem__, map(slice, addresses, ends)))
