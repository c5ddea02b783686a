"""The interpreter's settings for a walk over a large or deep graph."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from keepstep.manifest.schema import MAX_DEPTH
from keepstep.runtime.process import at_fork

_FRAMES_PER_LEVEL = 12

_lock = threading.RLock()
# For each walk under way, whether the collector was on and what the limit was before the first.
_walks: dict[object, tuple[bool, int]] = {}


@contextmanager
def walking() -> Iterator[None]:
    """Make room on the stack for the deepest graph, and hold the cycle collector off.

    A few records for each of ten thousand tensors set off a full collection, which takes
    longer in a process that has imported a framework than all the rest of the work.
    """
    walk = object()
    try:
        with _lock:
            before = next(iter(_walks.values()), (gc.isenabled(), sys.getrecursionlimit()))
            _walks[walk] = before
            sys.setrecursionlimit(before[1] + MAX_DEPTH * _FRAMES_PER_LEVEL)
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
