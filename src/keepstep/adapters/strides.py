"""Calculations on the strides of arrays, shared by the adapters for NumPy and PyTorch."""

from collections.abc import Sequence


def may_overlap(shape: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    """Whether two elements of an array may share memory, as in a broadcast or a sliding window."""
    extent = item_size
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < extent:
            return 0 not in shape
        extent += stride * (length - 1)
    return False


def significant_strides(shape: Sequence[int], strides: Sequence[int], unit: int) -> tuple[int, ...]:
    """Return the strides in bytes, skipping axes of length 1, whose strides are arbitrary.

    `unit` is the number of bytes in one unit of `strides`: 1 for NumPy, and the item size for
    PyTorch.
    """
    return tuple(stride * unit for stride, n in zip(strides, shape, strict=True) if n > 1)


def axes_of(strides: Sequence[int]) -> str:
    """Return the order of an array's axes in memory, outermost first, such as `"1 0"`.

    The result is empty if the axes are in their usual order, or if the array is broadcast.
    """
    axes = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return "" if axes == sorted(axes) or 0 in strides else " ".join(map(str, axes))
