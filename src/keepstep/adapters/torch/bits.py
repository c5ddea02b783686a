"""Copies tensors bit for bit, as integers, since not every dtype has its own kernels."""

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_lazy_conj_or_neg(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a pending conjugation or negation, so its memory is not its values."""
    return tensor.is_conj() or tensor.is_neg()


def copy(target: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Copy a tensor's values into another. They are converted only if the dtypes differ."""
    is_lazy = has_lazy_conj_or_neg(target) or has_lazy_conj_or_neg(source)
    if target.dtype == source.dtype and not is_lazy and target.itemsize in _INTEGERS:
        target, source = _as_integers(target), _as_integers(source)
    target.copy_(source, non_blocking=non_blocking)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bytes in C order, on its device. A contiguous tensor is not copied."""
    if has_lazy_conj_or_neg(tensor):
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = _as_integers(tensor).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
