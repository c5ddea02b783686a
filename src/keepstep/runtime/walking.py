"""Adjusts the interpreter's settings for a walk over a large or deep object graph."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from keepstep.runtime.process import at_fork

# A manifest nests at most 200 deep, and a walk uses at most 12 frames for each level.
_EXTRA_FRAMES = 2400

_lock = threading.RLock()
# For each running walk: whether the collector was on, and the recursion limit, before the first.
_walks: dict[object, tuple[bool, int]] = {}


@contextmanager
def walking() -> Iterator[None]:
    """Raise the recursion limit and pause the garbage collector, for the length of a block.

    Creating a few records for each of ten thousand tensors triggers a full collection. In a process
    that has imported a framework, that takes longer than all the rest of the work.
    """
    walk = object()
    try:
        with _lock:
            before = next(iter(_walks.values()), (gc.isenabled(), sys.getrecursionlimit()))
            _walks[walk] = before
            sys.setrecursionlimit(before[1] + _EXTRA_FRAMES)
            gc.disable()
        yield
        _end(walk)
    except BaseException:  # Not `finally`: Ctrl-C may also come within the line above.
        _end(walk)
        raise


def _end(walk: object) -> None:
    with _lock:
        if list(_walks) == [walk]:
            collecting, limit = _walks[walk]
            sys.setrecursionlimit(limit)
            if collecting:
                gc.enable()
        _walks.pop(walk, None)


def _after_fork() -> None:
    # The threads that were walking are not in the child.
    global _lock
    _lock = threading.RLock()
    for walk in list(_walks):
        _end(walk)


at_fork(after_in_child=_after_fork)
