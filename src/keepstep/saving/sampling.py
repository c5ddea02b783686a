"""Samples of large arrays, which show a change that no version counter has seen.

A write through `.data` or through NumPy counts no version. One that changes a whole array, or any
stretch of `GAP` bytes, changes a sample. One that changes fewer values may fall between two.
"""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from keepstep.manifest.bus import Bus, OnDevice, Samples

GAP = 256 << 10
# One line of the processor's cache, which costs no more to read than one value.
_WIDTH = 64
_STRETCH = np.dtype(f"V{_WIDTH}")


def of_memory(memory: memoryview) -> bytes:
    """The samples of an array in host memory."""
    stretches, stride, _ = _places(len(memory))
    return np.ndarray(stretches, _STRETCH, memory, strides=stride).tobytes()


def begin_on_devices(arrays: dict[int, tuple[OnDevice, int]]) -> dict[int, memoryview]:
    """The samples of arrays with some sizes. They are there once their buses are waited for.

    Those on a device that has no memory to spare are left out.
    """
    by_bus: dict[Bus, dict[int, tuple[object, Samples]]] = defaultdict(dict)
    for index, (payload, size) in arrays.items():
        by_bus[payload.bus][index] = payload.array, _places(size)
    found: dict[int, memoryview] = {}
    for bus, some in by_bus.items():
        ends = list(
            accumulate((places.stretches * _WIDTH for _, places in some.values()), initial=0)
        )
        memory = memoryview(bytearray(ends[-1]))
        if bus.download_samples(list(some.values()), memory):
            found |= {index: memory[ends[at] : ends[at + 1]] for at, index in enumerate(some)}
    return found


def _places(size: int) -> Samples:
    """Evenly spread, from the first byte to about the last."""
    gaps = -(-size // GAP)
    return Samples(gaps + 1, (size - _WIDTH) // gaps, _WIDTH)
