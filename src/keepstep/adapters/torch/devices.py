"""Which device a tensor goes to, and what a device's errors mean."""

from typing import Any

import torch

from keepstep.adapters.torch import private

CPU = torch.device("cpu")


def choose(like: Any, device: Any, saved: str) -> torch.device:
    """Where a new tensor goes: beside `like`, on `device`, or on the kind it was saved from."""
    if isinstance(like, torch.Tensor):
        chosen = torch.get_default_device() if like.device.type == "meta" else like.device
        return CPU if chosen.type == "meta" else chosen
    if device is not None:
        return torch.device(device)
    if saved and (present := accelerator()):
        return present if present.type == saved else CPU
    return CPU


def accelerator() -> torch.device | None:
    """The kind of accelerator that this machine has, if any."""
    return private.built_for() if torch.accelerator.is_available() else None


def accelerator_kind() -> str:
    """The type of device that this build of PyTorch drives, such as `cuda`, or an empty string."""
    built_for = private.built_for()
    return "" if built_for is None else built_for.type


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. Only its text tells that of the CPU's allocator."""
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError)
