"""Finds NaN and infinity in arrays, and decides whether they show that training has diverged."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from keepstep.formats import chunking
from keepstep.manifest import columns
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import GRADIENTS, SavedGraph, optimizer_parts
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry
from keepstep.storage.buffers import Scratch
from keepstep.storage.chunk_data import Part, bytes_of

# The worst kind of value in some data, from best to worst.
FINITE, INFINITE, NAN = range(3)

# For each dtype with a sign bit: its size in bytes, and the bit patterns of its largest finite
# value and of its infinity. Larger patterns are NaN. Values are compared as integers, because that
# is faster and because NumPy lacks some of these dtypes.
_HALF, _SINGLE = (2, 0x7BFF, 0x7C00), (4, 0x7F7FFFFF, 0x7F800000)
_DOUBLE = 8, 0x7FEFFFFFFFFFFFFF, 0x7FF0000000000000
_SIGNED = {
    "float16": _HALF,
    "complex32": _HALF,
    "float32": _SINGLE,
    "complex64": _SINGLE,
    "float64": _DOUBLE,
    "complex128": _DOUBLE,
    "bfloat16": (2, 0x7F7F, 0x7F80),
    "float8_e5m2": (1, 0x7B, 0x7C),
    "float8_e4m3": (1, 0x77, 0x78),
    "float8_e3m4": (1, 0x6F, 0x70),
    "float8_e4m3fn": (1, 0x7E, 0x7E),
}
# These dtypes have no infinity, and exactly one byte value that means NaN.
_ONE_NAN = {
    "float8_e4m3fnuz": 0x80,
    "float8_e4m3b11fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e8m0fnu": 0xFF,
    "float8_e5m3fnu": 0xFF,
}
# The optax fields that hold per-parameter state. Other fields may be infinite on purpose, such as a
# best loss that starts at infinity.
_OPTAX_SLOTS = ("mu", "nu", "nu_max", "trace", "sum_of_squares", "ema", "v", "v_row", "v_col")
_GRADIENT = re.compile(r"(^|[/_.])grad(ient)?s?($|[/_.])")


def worst(data: memoryview, dtype: str) -> int:
    """The worst kind of value in an array's raw bytes: `FINITE`, `INFINITE` or `NAN`."""
    if dtype in _ONE_NAN:
        return NAN if (np.frombuffer(data, np.uint8) == _ONE_NAN[dtype]).any() else FINITE
    if dtype not in _SIGNED:
        return FINITE
    size, largest_finite, infinity = _SIGNED[dtype]
    # A sum is finite only if all its terms are. It takes one pass, and the exact test takes two.
    if size >= 4 and np.isfinite(np.einsum("i->", np.frombuffer(data, f"<f{size}"))):
        return FINITE
    sign = 1 << (8 * size - 1)
    largest_positive = int(np.frombuffer(data, f"<i{size}").max(initial=0))
    largest_negative = int(np.frombuffer(data, f"<u{size}").max(initial=0)) - sign
    magnitude = max(largest_positive, largest_negative)
    return NAN if magnitude > infinity else INFINITE if magnitude > largest_finite else FINITE


class FileScan:
    """Scans the array data of one file for NaN and infinity, in any order and on any thread.

    Adjacent arrays of the same dtype are scanned together, and separately only if that finds a
    non-finite value.
    """

    def __init__(self, arrays: Sequence[ArrayInfo], sizes: Iterable[int]) -> None:
        self._starts = list(accumulate(sizes, initial=0))
        self._runs: list[tuple[str, int, int]] = []
        self._found: list[tuple[int, int]] = []
        first = 0
        for dtype, run in groupby(map(attrgetter("dtype"), arrays)):
            after = first + len(list(run))
            self._runs.append((dtype, self._starts[first], self._starts[after]))
            first = after
        self._run_starts = [start for _, start, _ in self._runs]

    def look(self, offset: int, data: memoryview) -> None:
        """Scan one block of the file, which must not start or end in the middle of an element.

        `offset` is the block's position in bytes, counted from the start of the first array.
        """
        end = offset + len(data)
        first, after = (
            bisect_right(self._run_starts, offset) - 1,
            bisect_right(self._run_starts, end),
        )
        for dtype, run_start, run_end in self._runs[max(first, 0) : after]:
            low, high = max(run_start, offset), min(run_end, end)
            if low >= high or worst(data[low - offset : high - offset], dtype) == FINITE:
                continue
            while low < high:
                position = bisect_right(self._starts, low) - 1
                stop = min(self._starts[position + 1], high)
                self._found.append((position, worst(data[low - offset : stop - offset], dtype)))
                low = stop

    def look_at_chunks(self, chunks: Iterable[Part]) -> None:
        """Scan all chunks of a file that is not being written, such as a linked file."""
        scratch, offset = Scratch(), 0
        for chunk in chunks:
            self.look(offset, bytes_of(chunk, scratch))
            offset += len(chunk)

    def found(self) -> dict[int, int]:
        """Map the position in the file of each non-finite array to `INFINITE` or `NAN`."""
        return {position: kind for position, kind in sorted(self._found) if kind != FINITE}


class Findings(NamedTuple):
    """The keys of the arrays that are not finite.

    Attributes:
        diverged: Parameters and optimizer state that hold NaN or infinity.
        with_nan: Other arrays that hold NaN, which may be a placeholder. Gradients are omitted.
    """

    diverged: list[str]
    with_nan: list[str]


def classify(body: Body, found: Sequence[tuple[int, ArrayInfo, int]]) -> Findings:
    """Sort non-finite arrays into those that show divergence and those that only hold NaN.

    Each item of `found` has an array's index in the graph, its info, and `INFINITE` or `NAN`.
    """
    findings = Findings([], [])
    slots = slots_of(body) if found else set()
    for index, info, kind in found:
        if index in slots or is_parameter(info):
            findings.diverged.append(info.key)
        elif kind == NAN and not (_GRADIENT.search(info.key) or columns.holds_values(info)):
            findings.with_nan.append(info.key)
    return findings


def scan_whole(body: Body, payloads: list[Payload]) -> Findings:
    """Read all floating-point arrays of a graph, only to scan them for NaN and infinity."""
    found = []
    for index, info in enumerate(body.arrays):
        if info.dtype in _SIGNED or info.dtype in _ONE_NAN:
            scratch, chunks = Scratch(), chunking.cut([index], body.arrays, payloads).parts
            kinds = [worst(bytes_of(chunk, scratch), info.dtype) for chunk in chunks]
            if any(kinds):
                found.append((index, info, max(kinds)))
    return classify(body, found)


def is_parameter(info: ArrayInfo) -> bool:
    """Whether an array is a parameter of a model."""
    if info.role == "trainable" or info.origin == "torch.parameter":
        return True
    return info.origin.startswith("jax") and "params" in info.key.split("/")  # Flax's convention.


def slots_of(body: Body) -> set[int]:
    """The indices of the arrays that hold an optimizer's per-parameter state."""
    holders: list[Entry] = []
    for node in body.nodes:
        if node.owners is not None and (node.info or {}).get("signature") != GRADIENTS:
            holders += optimizer_parts(node, body.nodes)[1].values
        elif str((node.info or {}).get("class", "")).startswith("optax."):
            named = zip(node.keys or (), node.values, strict=False)
            holders += [entry for key, entry in named if key in _OPTAX_SLOTS]
    graph = SavedGraph(body)
    reached = (entry for holder in holders for entry in graph.reach(holder))
    return {entry.index for entry in reached if type(entry) is ArrayRef}
