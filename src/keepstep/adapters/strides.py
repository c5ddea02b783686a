"""Whether a strided array can be written element by element."""

from collections.abc import Sequence


def may_overlap(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    """Whether two elements may share memory, as in a broadcast or a sliding window."""
    extent = item_size
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < extent:
            return 0 not in shape
        extent += stride * (length - 1)
    return False
