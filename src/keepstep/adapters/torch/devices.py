"""Chooses the device for a new tensor, and recognizes out-of-memory errors."""

import torch

from keepstep.adapters.torch import private

CPU = torch.device("cpu")


def choose(like: object, device: torch.device | str | int | None, saved: str) -> torch.device:
    """Return the device for a new tensor.

    It is the device of `like` if that is a tensor, or else `device`. If neither is given, it is the
    type of device that the tensor was `saved` from, if this machine has one, or else the CPU.
    """
    if isinstance(like, torch.Tensor):
        chosen = torch.get_default_device() if like.device.type == "meta" else like.device
        return CPU if chosen.type == "meta" else chosen
    if device is not None:
        return torch.device(device)
    if saved and (present := accelerator()):
        return present if present.type == saved else CPU
    return CPU


def accelerator() -> torch.device | None:
    """Return the type of accelerator that this machine has, as a device, or `None`."""
    return private.built_for() if torch.accelerator.is_available() else None


def accelerator_kind() -> str:
    """Return the device type that this build of PyTorch supports, such as `"cuda"`, or `""`."""
    built_for = private.built_for()
    return "" if built_for is None else built_for.type


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation. On the CPU, only its message shows that."""
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError)
