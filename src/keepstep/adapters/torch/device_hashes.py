"""Hashes tensors on their device, so that ranks can compare them without copying them to the host.

The words of each block are multiplied by pseudo-random numbers, and summed modulo 2**64. A plain
sum is not enough, since the rounding errors by which replicas drift apart cancel too easily. Two
different blocks have the same hash with a probability of at most 2**-33, and usually about 2**-64.
"""

from collections.abc import Iterable
from itertools import islice

import torch

# The number of words in a block. It limits the extra device memory to 24 MiB.
_BLOCK = 1 << 20
# The constants of the SplitMix64 generator, as signed numbers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MIXES = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def of(all_bytes: Iterable[torch.Tensor], device: torch.device) -> list[str]:
    """Return a hash of each flat tensor of bytes. The hashes are the same in every process."""
    factors, sums, counts = _factors(device), [], []
    for data in all_bytes:
        is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
        blocks = torch.split(data.view(torch.int32) if is_aligned else data, _BLOCK)
        sums += [(block * factors[: len(block)]).sum() for block in blocks]
        counts.append(len(blocks))
    totals = iter(torch.stack(sums).tolist())
    return [",".join(map(str, islice(totals, count))) for count in counts]


def _factors(device: torch.device) -> torch.Tensor:
    """Return one block of odd pseudo-random multipliers, which are the same in every process."""
    numbers = torch.ones(_BLOCK, dtype=torch.int64, device=device).cumsum(0).mul_(_STEP)
    for shift, factor in _MIXES:
        numbers = numbers.bitwise_xor_(numbers >> shift).mul_(factor)
    return numbers.bitwise_xor_(numbers >> 31).bitwise_or_(1)
