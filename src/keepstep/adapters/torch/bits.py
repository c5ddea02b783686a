"""Copies tensors bit for bit, as integers, since not every dtype has its own kernels."""

from collections.abc import Sequence
from itertools import groupby

import torch

from keepstep.manifest.sampling import Samples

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


def sampled_bytes(tensors: Sequence[tuple[torch.Tensor, Samples]]) -> torch.Tensor:
    """Concatenate samples of some tensors' bytes in C order, on their device.

    For a tensor that is not contiguous, each range of the pattern must be one element.
    """
    rows = groupby((_sampled_rows(*pair) for pair in tensors), lambda some: some.shape[1])
    parts = [torch.cat(list(equally_wide)).view(-1) for _, equally_wide in rows]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _sampled_rows(tensor: torch.Tensor, pattern: Samples) -> torch.Tensor:
    stretches, stride, width = pattern
    if not tensor.is_contiguous():  # Flattening would copy all of it.
        positions = torch.arange(stretches, device=tensor.device) * (stride // width)
        tensor, stride = _as_integers(tensor.resolve_neg()).take(positions), width
    return flat_bytes(tensor).as_strided((stretches, width), (stride, 1))


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
