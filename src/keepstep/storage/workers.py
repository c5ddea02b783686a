"""Runs a list of tasks on a few threads, each with a scratch buffer of its own."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from keepstep.storage.buffers import Scratch

T = TypeVar("T")

# The cap bounds the scratch memory. Writing uses this many, to keep the disk's queue full.
MOST_THREADS = 8

_limit = ContextVar("keepstep_threads", default=MOST_THREADS)


def cores() -> int:
    """How many threads can copy or hash at once."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def read_threads() -> int:
    """How many threads to use for reading, which may have to wait for a disk."""
    return max(4, cores())


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """A block in which this thread starts fewer workers, to leave memory for other things."""
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)


def run(work: Callable[[T, Scratch], None], tasks: Sequence[T], threads: int) -> None:
    """Do all tasks, or stop at the first error. No thread is still working when this ends.

    These are plain threads because a save must be able to finish while the interpreter
    shuts down, when an executor takes no more work. The caller is one of the workers.
    """
    queue = iter(tasks)
    errors: list[BaseException] = []

    def drain() -> None:
        scratch = Scratch()
        try:
            for task in queue:
                if errors:
                    return
                work(task, scratch)
        except BaseException as error:
            errors.append(error)

    # Helpers count themselves in, since Ctrl-C can leave it open whether one was started.
    helping: set[int] = set()
    changed = threading.Condition()

    def help_out() -> None:
        with changed:
            helping.add(threading.get_ident())
        drain()
        with changed:
            helping.remove(threading.get_ident())
            changed.notify()

    try:
        for _ in range(min(threads, len(tasks), _limit.get()) - 1):
            threading.Thread(target=help_out, name="keepstep-io").start()
    except RuntimeError:
        pass  # No more threads can be had, so those that there are do the work.
    except BaseException as error:
        errors.append(error)
    drain()
    while helping:
        try:
            with changed:
                changed.wait_for(lambda: not helping)
        except BaseException as error:  # Ctrl-C: they stop after the task in hand.
            errors.append(error)
    if errors:
        raise next((e for e in errors if not isinstance(e, Exception)), errors[0])
