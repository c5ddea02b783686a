"""The geometry of boxes, which are rectangular slices of an array."""

import itertools
from collections import Counter
from collections.abc import Iterator
from math import prod

import numpy as np
import numpy.typing as npt

from keepstep.manifest.schema import MAX_CHUNK_BYTES, Box, Shape

_MAX_CUT_AXES = 8


def whole(shape: Shape) -> Box:
    """Return the box that covers the whole array."""
    return Box((0,) * len(shape), shape)


def cut(shape: Shape, item_size: int) -> Iterator[Box]:
    """Cut an array, in C order, into contiguous boxes of at most `MAX_CHUNK_BYTES` each."""
    axis, row = len(shape), item_size
    while axis and row * shape[axis - 1] <= MAX_CHUNK_BYTES:
        axis -= 1
        row *= shape[axis]
    if axis == 0 or 0 in shape:
        yield whole(shape)
        return
    length, inner = shape[axis - 1], shape[axis:]
    rows = MAX_CHUNK_BYTES // row
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for first in range(0, length, rows):
            yield Box(
                (*outer, first, *(0,) * len(inner)),
                (*(1,) * len(outer), min(rows, length - first), *inner),
            )


def of_range(shape: Shape, start: int, count: int) -> list[Box]:
    """Return, in order, the boxes that make up `count` elements of the flattened array.

    Each is contiguous, and there are at most `2 * len(shape) - 1` of them.
    """
    found, stop = [], start + count
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop and shape:
        corner = tuple(start // step % full for step, full in zip(strides, shape, strict=True))
        axis = next(a for a, step in enumerate(strides) if start % step == 0 <= stop - start - step)
        rows = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        found.append(Box(corner, (*(1,) * axis, rows, *shape[axis + 1 :])))
        start += rows * strides[axis]
    return found if shape or not count else [whole(())]


def describe(box: Box) -> str:
    """Return the box as it is written in an index, such as `[0:2,4:8]`."""
    return f"[{','.join(f'{part.start}:{part.stop}' for part in slices(box))}]"


def slices(box: Box) -> tuple[slice, ...]:
    """Return the NumPy index that selects the box."""
    return tuple(slice(at, at + n) for at, n in zip(box.start, box.shape, strict=True))


def flat_start(box: Box, shape: Shape) -> int | None:
    """Return the box's offset in elements in C order, or `None` if it is not contiguous."""
    position, spread = 0, False
    for at, length, full in zip(box.start, box.shape, shape, strict=True):
        if spread and length != full:
            return None
        spread = spread or length > 1
        position = position * full + at
    return position


def overlap(first: Box, second: Box) -> Box | None:
    """Return the intersection of two boxes, or `None` if it is empty."""
    start = tuple(map(max, first.start, second.start))
    ends = zip(slices(first), slices(second), start, strict=True)
    shape = tuple(min(a.stop, b.stop) - at for a, b, at in ends)
    return Box(start, shape) if all(n > 0 for n in shape) else None


def within(box: Box, outer: Box) -> Box:
    """Return `box` in coordinates relative to the start of `outer`, which contains it."""
    return Box(tuple(a - b for a, b in zip(box.start, outer.start, strict=True)), box.shape)


def shifted(box: Box, corner: Shape) -> Box:
    """Return `box` with `corner` added to its start. This is the inverse of `within`."""
    return Box(tuple(a + b for a, b in zip(box.start, corner, strict=True)), box.shape)


def copy_overlap(out: memoryview, wanted: Box, held: Box, data: memoryview) -> None:
    """Copy the elements that lie in both of two boxes from `data` to `out`.

    `data` has the bytes of the box `held`, and `out` those of the box `wanted`.
    """

    def elements(memory: memoryview, shape: Shape) -> npt.NDArray[np.void]:
        return np.frombuffer(memory, f"V{len(memory) // prod(shape)}").reshape(shape)

    shared = overlap(wanted, held)
    assert shared is not None
    source = elements(data, held.shape)[slices(within(shared, held))]
    elements(out, wanted.shape)[slices(within(shared, wanted))] = source


def inside(box: Box, shape: Shape) -> bool:
    """Whether the box is a non-empty part of an array of that shape."""
    return len(box.start) == len(box.shape) == len(shape) and all(
        at >= 0 and n > 0 and at + n <= full
        for at, n, full in zip(box.start, box.shape, shape, strict=True)
    )


def tile(boxes: list[Box], shape: Shape) -> bool:
    """Whether boxes that lie inside an array cover each of its elements exactly once."""
    starts = [flat_start(box, shape) for box in boxes]
    runs = [(at, prod(b.shape)) for at, b in zip(starts, boxes, strict=True) if at is not None]
    if len(runs) < len(boxes):
        return _corners_cancel(boxes, shape)
    end = 0
    for at, length in sorted(runs):
        if at != end:
            return False
        end += length
    return end == prod(shape)


def _corners_cancel(boxes: list[Box], shape: Shape) -> bool:
    # The indicator function of a box is a signed sum of the orthants at its corners. So boxes tile
    # the array exactly when all their corners cancel except the array's own. This avoids comparing
    # every pair of boxes.
    axes = [i for i, full in enumerate(shape) if any(box.shape[i] != full for box in boxes)]
    if len(axes) > _MAX_CUT_AXES:
        return False
    total: Counter[Shape] = Counter()
    for weight, box in ((-1, whole(shape)), *((1, box) for box in boxes)):
        for far in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(box.start[i] + f * box.shape[i] for i, f in zip(axes, far, strict=True))
            total[corner] += -weight if sum(far) % 2 else weight
    return not any(total.values())
