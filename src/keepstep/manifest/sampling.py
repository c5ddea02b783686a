"""Sampling an array's bytes, which detects most changes to it without reading all of it."""

from typing import NamedTuple, Self

import numpy as np


class Samples(NamedTuple):
    """A sampling pattern: `stretches` ranges of `width` bytes, which start `stride` bytes apart."""

    stretches: int
    stride: int
    width: int

    @classmethod
    def spread(cls, size: int, stretches: int, width: int) -> Self:
        """Return a pattern whose ranges are spaced evenly over `size` bytes.

        Because of rounding, fewer than `stretches` bytes may be left after the last range.
        """
        return cls(stretches, (size - width) // (stretches - 1), width)

    @property
    def elements(self) -> slice:
        """The pattern as a slice of a flattened array whose elements are `width` bytes wide."""
        step = self.stride // self.width
        return slice(0, (self.stretches - 1) * step + 1, step)

    def of(self, memory: memoryview) -> bytes:
        """Return the sampled bytes of an array in host memory."""
        return np.ndarray(self.stretches, f"V{self.width}", memory, strides=self.stride).tobytes()
