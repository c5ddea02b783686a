"""Moving bytes between host memory and tensors on any device."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

_CPU = torch.device("cpu")
# Three chunks at a time fill the bus, and bound the pinned memory.
_transfers = threading.BoundedSemaphore(3)


def choose(like: Any, device: Any, saved: str) -> torch.device:
    """Where a new tensor goes: beside `like`, on `device`, or on the kind it was saved from."""
    if isinstance(like, torch.Tensor):
        chosen = torch.get_default_device() if like.device.type == "meta" else like.device
        return _CPU if chosen.type == "meta" else chosen
    if device is not None:
        return torch.device(device)
    if saved and (present := torch.accelerator.current_accelerator(check_available=True)):
        return present if present.type == saved else _CPU
    return _CPU


def wait(tensors: Iterable[torch.Tensor]) -> None:
    """Let the work that is queued on the tensors' devices finish, on all streams."""
    for device in {tensor.device for tensor in tensors} - {_CPU}:
        torch.accelerator.synchronize(device)


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy to or from a contiguous host tensor, and return when the copy is complete."""
    if not (target.is_cuda or source.is_cuda):
        target.copy_(source)
        return
    host, remote = (source, target) if target.is_cuda else (target, source)
    # A copy through pinned memory runs at the bus's speed, and on a side stream it neither
    # waits for nor holds up the other threads. PyTorch pools both the memory and the streams.
    stream = torch.cuda.Stream(remote.device)  # type: ignore[no-untyped-call]
    with _transfers, torch.cuda.device(remote.device), torch.cuda.stream(stream):
        pinned = torch.empty(host.shape, dtype=host.dtype, device=_CPU, pin_memory=True)
        if target.is_cuda:
            target.copy_(pinned.copy_(source), non_blocking=True)
            stream.synchronize()
        else:
            pinned.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
            stream.synchronize()
            target.copy_(pinned)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. Only its text tells that of the CPU's allocator."""
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError)
