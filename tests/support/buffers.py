"""Ring buffers of several layouts, and counting the bytes that a save adds to a disk."""

import os
from pathlib import Path

import numpy as np

SIZE = 24_000_000


class Ring:
    """A buffer that gets new rows along `axis` of its `arrays`, and is tracked as `state`.

    It starts close to its end, so the third window of 1% wraps around.
    """

    def __init__(self, state, arrays, axis=0):
        self.state, self.arrays = state, [np.moveaxis(array, axis, 0) for array in arrays]
        self.size, self.at = sum(array.nbytes for array in arrays), 0.975

    def advance(self, share=0.01):
        for array in self.arrays:
            first, count = round(self.at * len(array)), round(share * len(array))
            array[np.arange(first, first + count) % len(array)] += 1
        self.at = (self.at + share) % 1


def noise(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8).astype(dtype)


def one_array(size=SIZE, seed=0):
    array = noise(size // 1000, 250, seed=seed)
    return Ring(array, [array])


def views(size=SIZE):
    array = noise(100, size // 100, dtype="uint8")
    return Ring(list(array), [array.reshape(-1)])


def named_views(size=SIZE):
    array = noise(100, size // 100, dtype="uint8")
    return Ring({chr(97 + n // 10) + chr(97 + n % 10): v for n, v in enumerate(array)}, [array])


def transitions(size=SIZE):
    """Columns whose rows differ greatly in size, as for images and rewards."""
    rows = size // (2 * 3 * 40 * 40 + 12)
    images = {name: noise(rows, 1, 3, 40, 40, dtype="uint8") for name in ("seen", "next")}
    state = images | {"action": noise(rows, 1, dtype="int64"), "reward": noise(rows, 1)}
    return Ring(state, state.values())


def environments_first(size=SIZE):
    array = noise(8, size // 800, 25)
    return Ring(array, [array], axis=1)


def array_for_each_environment(size=SIZE):
    arrays = [noise(size // 400, 25, seed=seed) for seed in range(4)]
    return Ring(arrays, arrays)


def fortran_order(size=SIZE):
    array = np.asfortranarray(one_array(size).state)
    return Ring(array, [array])


def three_buffers(size=SIZE):
    state = {
        name: noise(size // row, row, dtype="uint8")
        for name, row in zip("abc", (100, 200, 300), strict=True)
    }
    return Ring(state, state.values())


class Meter:
    """Measures saves on a disk. A file counts unless the last measured folder had it too."""

    def __init__(self):
        self._known = set()

    def added(self, folder):
        """The number of new bytes in a checkpoint, with its headers and its manifest."""
        stats = [os.stat(file) for file in Path(folder).iterdir()]
        sizes = {(stat.st_ino, stat.st_mtime_ns): stat.st_size for stat in stats}
        new, self._known = sizes.keys() - self._known, set(sizes)
        return sum(map(sizes.get, new))
