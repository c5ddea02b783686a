"""Holding off Python's cycle collector while many small records are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the collector from running inside the block.

    A few records for each of ten thousand tensors set off a full collection, which takes
    longer in a process that has imported a framework than all the rest of the work.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
