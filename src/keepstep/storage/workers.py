"""Runs a list of tasks on a few threads, each with a scratch buffer of its own."""

import _thread
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Generic, TypeVar

from keepstep.storage.buffers import Scratch

T = TypeVar("T")

# The cap bounds the scratch memory. Writing uses this many, to keep the disk's queue full.
MOST_THREADS = 8

_limit = ContextVar("keepstep_threads", default=MOST_THREADS)


def cores() -> int:
    """How many threads can copy or hash at once."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def spare_cores() -> int:
    """How many threads can copy or hash at once, and leave a core to training."""
    return max(cores() - 1, 1)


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


class Workers(Generic[T]):
    """Tasks that some threads work through. The first error stops them.

    The threads are those of `_thread`. An executor takes no work while the interpreter shuts down,
    when a save must still finish. And Ctrl-C within `threading.Thread.start` can leave a lock held.
    """

    def __init__(self, work: Callable[[T, Scratch], None], tasks: Sequence[T]) -> None:
        self._work, self._tasks = work, tasks
        self._positions = itertools.count()
        self._errors: list[BaseException] = []
        self._stopped = False
        # Each helper holds its own while it works. One that starts late finds nothing to do.
        self._locks: list[_thread.LockType] = []

    def start(self, threads: int) -> None:
        """Start helpers, so that there are this many threads once the caller joins in `wait`."""
        for _ in range(min(threads, len(self._tasks), _limit.get()) - 1):
            self._locks.append(lock := _thread.allocate_lock())
            try:
                _thread.start_new_thread(self._help, (lock,))
            except RuntimeError:
                return  # No more threads can be had, so those that there are do the work.

    def wait(self) -> None:
        """Help until all tasks are done, and raise the first error."""
        self._drain()
        self.cancel()
        # A helper that starts late holds on to this object, and must not hold tracebacks too.
        errors, self._errors = self._errors, []
        if errors:
            raise next((error for error in errors if not isinstance(error, Exception)), errors[0])

    def cancel(self) -> None:
        """Begin no further task, and wait for those in hand. A Ctrl-C is raised after that."""
        self._stopped = True
        interrupt: BaseException | None = None
        while self._locks:
            try:
                with self._locks[-1]:
                    self._locks.pop()
            except BaseException as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt

    def _help(self, lock: _thread.LockType) -> None:
        with lock:
            self._drain()

    def _drain(self) -> None:
        scratch = Scratch()
        try:
            while not (self._stopped or self._errors):
                if (position := next(self._positions)) >= len(self._tasks):
                    return
                self._work(self._tasks[position], scratch)
        except BaseException as error:
            self._errors.append(error)


def run(work: Callable[[T, Scratch], None], tasks: Sequence[T], threads: int) -> None:
    """Do all tasks, or stop at the first error. No thread is still working when this ends."""
    workers = Workers(work, tasks)
    try:
        workers.start(threads)
        workers.wait()
    except BaseException:
        workers.cancel()
        raise
