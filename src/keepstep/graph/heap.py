"""Searching the whole process for objects, where nothing else leads to them.

A search takes a few tenths of a second in a process that has imported PyTorch.
"""

import gc
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, filterfalse, repeat, starmap, tee
from types import FrameType
from typing import Any

import numpy as np

from keepstep.graph.registry import subclasses


def instances(*classes: type) -> list[Any]:
    """All objects of some Python classes and of their subclasses."""
    kinds = {*classes, *chain.from_iterable(map(subclasses, classes))}
    return _of_types(chain.from_iterable(_tracked()), kinds)


def numpy_arrays() -> list[Any]:
    """The NumPy arrays that objects, or the local variables of the calling thread, refer to."""
    # The collector lists neither arrays nor the dicts and tuples that hold nothing else.
    kinds = {np.ndarray, dict, tuple}
    level = _untracked_parts(chain(_tracked(), [[_local_values()]]), kinds)
    arrays = instances(np.memmap)
    while level:
        arrays += _of_types(level, {np.ndarray})
        level = _untracked_parts([dict(zip(map(id, level), level, strict=True)).values()], kinds)
    return arrays


def _tracked() -> Iterator[list[Any]]:
    # Lazily, so that a search runs no Python code while it holds every object. Otherwise a thread
    # that is building a tuple could get a turn, and would fail on the extra reference.
    return starmap(gc.get_objects, [()])


def _untracked_parts(batches: Iterable[Iterable[Any]], kinds: Collection[type]) -> list[Any]:
    parts = chain.from_iterable(starmap(gc.get_referents, batches))
    return _of_types(filterfalse(gc.is_tracked, parts), kinds)


def _of_types(objects: Iterable[Any], kinds: Collection[type]) -> list[Any]:
    # `tee` keeps its last few items. If it is among them, they would wait for the collector.
    objects, copies = tee(chain(objects, repeat(None, 256)))
    return list(compress(objects, map(kinds.__contains__, map(type, copies))))


def _local_values() -> list[Any]:
    values: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        variables = frame.f_locals
        values += list(variables.values())
        # Before Python 3.13 this is a copy that the frame keeps, and with it every value, such as
        # a batch on a GPU. The three references are the frame's, this variable and the argument.
        is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and sys.getrefcount(variables) <= 3:
            variables.clear()
        frame = frame.f_back
    return values
