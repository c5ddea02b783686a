"""Sampling the bytes of large arrays, to detect writes that a version counter misses.

A write through `.data` or through NumPy does not increase the version. A write that changes the
whole array, or any `GAP` consecutive bytes, changes a sample. A smaller write may fall between two
samples.
"""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from keepstep.manifest.device_transfer import DeviceTransfer, OnDevice, Samples

GAP = 256 << 10
# A sample is one CPU cache line, which costs no more to read than a single value.
_WIDTH = 64
_STRETCH = np.dtype(f"V{_WIDTH}")


def of_memory(memory: memoryview) -> bytes:
    """The samples of an array in host memory."""
    stretches, stride, _ = _layout(len(memory))
    return np.ndarray(stretches, _STRETCH, memory, strides=stride).tobytes()


def begin_on_devices(arrays: dict[int, tuple[OnDevice, int]]) -> dict[int, memoryview]:
    """Start to download samples of device arrays, each given with its size in bytes.

    The returned buffers are filled once the device transfers have been waited for. Arrays on a
    device that has no free memory for the samples are omitted.
    """
    by_bus: dict[DeviceTransfer, dict[int, tuple[object, Samples]]] = defaultdict(dict)
    for index, (payload, size) in arrays.items():
        by_bus[payload.transfer][index] = payload.array, _layout(size)
    found: dict[int, memoryview] = {}
    for bus, group in by_bus.items():
        ends = list(
            accumulate((layout.stretches * _WIDTH for _, layout in group.values()), initial=0)
        )
        memory = memoryview(bytearray(ends[-1]))
        if bus.download_samples(list(group.values()), memory):
            found |= {index: memory[ends[at] : ends[at + 1]] for at, index in enumerate(group)}
    return found


def _layout(size: int) -> Samples:
    """Evenly spaced samples for an array of `size` bytes, from its start to about its end."""
    gaps = -(-size // GAP)
    return Samples(gaps + 1, (size - _WIDTH) // gaps, _WIDTH)
