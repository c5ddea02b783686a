"""The interpreter's settings for a walk over a large or deep graph."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from keepstep.manifest.schema import MAX_DEPTH

_FRAMES_PER_LEVEL = 12

_lock = threading.RLock()
_walks: list[tuple[bool, int]] = []


@contextmanager
def walking() -> Iterator[None]:
    """Make room on the stack for the deepest graph, and hold the cycle collector off.

    A few records for each of ten thousand tensors set off a full collection, which takes
    longer in a process that has imported a framework than all the rest of the work.
    """
    with _lock:
        _walks.append(_walks[0] if _walks else (gc.isenabled(), sys.getrecursionlimit()))
        sys.setrecursionlimit(_walks[0][1] + MAX_DEPTH * _FRAMES_PER_LEVEL)
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            _end()


def _end() -> None:
    if len(_walks) == 1:
        collecting, limit = _walks[0]
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()
    del _walks[-1:]


def _after_fork() -> None:
    # The threads that were walking are not in the child.
    global _lock
    _lock = threading.RLock()
    while _walks:
        _end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
