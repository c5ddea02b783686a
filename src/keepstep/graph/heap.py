"""Searches the whole Python heap, for objects that cannot be reached from the tracked ones.

A search takes a few tenths of a second in a process that has imported PyTorch.
"""

import gc
import sys
from collections.abc import Collection
from itertools import chain, compress, filterfalse, starmap
from types import FrameType
from typing import Any

import numpy as np

from keepstep.graph.introspection import locals_of
from keepstep.graph.registry import subclasses


def instances(*classes: type) -> list[Any]:
    """Return the live instances of some classes and of their subclasses."""
    return _of_types(_referents(), {*classes, *chain.from_iterable(map(subclasses, classes))})


def numpy_arrays() -> list[Any]:
    """Return the NumPy arrays that the program refers to."""
    # Include a `memmap` that only a tensor holds, since writing to it changes a file.
    arrays, level = [], _referents() + gc.get_referrers(np.memmap)
    while level:
        found = _of_types(level, {np.ndarray, np.memmap, dict, tuple})
        arrays += _of_types(found, {np.ndarray, np.memmap})
        # The collector does not list the dicts and tuples that hold only arrays and values.
        level = gc.get_referents(*filterfalse(gc.is_tracked, found))
    return arrays


def _referents() -> list[object]:
    """Return everything that any object, or a local variable of this thread, refers to."""
    # No Python code may run while every object is held. A thread that is building a tuple could
    # then get a turn, and would fail on the extra reference.
    found: list[object] = next(starmap(gc.get_referents, starmap(gc.get_objects, [()])))
    found += _local_values()
    return found


def _of_types(objects: list[Any], kinds: Collection[type]) -> list[Any]:
    chosen = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    return list(dict(zip(map(id, chosen), chosen, strict=True)).values())


def _local_values() -> list[object]:
    values: list[object] = []
    frame: FrameType | None = sys._getframe(3)  # The caller of this module.
    while frame is not None:
        values += locals_of(frame).values()
        frame = frame.f_back
    return values
