"""Exposes the host memory of tensors as `memoryview`s.

It avoids `Tensor.numpy`, which is slower, does not support every dtype, and would prevent the
user's tensor from being resized afterwards.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from operator import add, and_, eq, le
from typing import Any

import torch

from keepstep.adapters.strides import significant_strides
from keepstep.graph.adapter import Placement, RefusedError

FREED = "its memory has been freed. Gather or reload it first"


@functools.lru_cache(maxsize=4096)
def _bytes_at(size: int) -> Callable[[int], Any]:
    """Return a function that wraps the `size` bytes at an address in a ctypes array.

    The array has an `owner` attribute, for the object that keeps the memory alive.
    """
    namespace = {"_type_": ctypes.c_char, "_length_": size, "__slots__": ("owner",)}
    raw: Any = type("Bytes", (ctypes.Array,), namespace)
    return raw.from_address  # type: ignore[no-any-return]


def of(tensor: torch.Tensor, address: int) -> memoryview:
    """Return the memory of a contiguous tensor, whose `data_ptr()` is `address`."""
    size, storage = tensor.nbytes, tensor.untyped_storage()
    if address + size > storage.data_ptr() + storage.nbytes():
        raise RefusedError(FREED)
    raw = _bytes_at(size)(address)
    # Holding the tensor is not enough, since `tensor.data = ...` gives it another storage.
    raw.owner = storage
    return memoryview(raw).cast("B")


def of_all(
    tensors: Sequence[torch.Tensor], addresses: list[int], sizes: list[int]
) -> tuple[list[memoryview], list[int], list[bool]]:
    """Return the memory of many contiguous tensors at once, without a Python loop.

    The three lists hold each tensor's bytes, the address of its storage, and whether it covers its
    whole allocation. Each memory view keeps the memory of all the tensors alive.
    """
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    ends = list(map(add, addresses, sizes))
    starts = list(map(torch.UntypedStorage.data_ptr, storages))
    capacities = list(map(torch.UntypedStorage.nbytes, storages))
    if not all(map(le, ends, map(add, starts, capacities))):
        raise RefusedError(FREED)
    owns = map(and_, map(eq, sizes, capacities), map(torch.UntypedStorage.resizable, storages))
    # Slicing one view of the whole address space is much faster than creating many views.
    everything = _bytes_at(sys.maxsize // 2)(0)
    everything.owner = storages
    memories = map(memoryview(everything).cast("B").__getitem__, map(slice, addresses, ends))
    return list(memories), starts, list(owns)


def is_allocated(tensor: torch.Tensor) -> bool:
    """Whether the storage of a tensor that is not empty still reaches to its last element."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    end = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def base_of(tensor: torch.Tensor) -> tuple[int, bool]:
    """Return the address of a tensor's storage, and whether the tensor covers its allocation.

    A storage that is not resizable may be part of a larger allocation, so it gives `False`.
    """
    storage = tensor.untyped_storage()
    return storage.data_ptr(), tensor.nbytes == storage.nbytes() and storage.resizable()


def locate(tensor: torch.Tensor) -> Placement:
    """Return a tensor's offset, size and strides within its storage, in bytes."""
    storage, unit = tensor.untyped_storage(), tensor.element_size()
    return Placement(
        storage.data_ptr(),
        storage.nbytes(),
        int(tensor.storage_offset()) * unit,
        tensor.nbytes,
        () if tensor.is_contiguous() else significant_strides(tensor.shape, tensor.stride(), unit),
        tensor.data_ptr() if tensor.is_cpu else 0,
        is_borrowed=tensor.is_cpu and not storage.resizable(),
    )
