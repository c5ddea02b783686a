"""A small thread pool in which each thread has its own scratch buffer."""

import _thread
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Generic, TypeVar

from keepstep.storage.buffers import Scratch

T = TypeVar("T")

# This cap limits the scratch memory. Writes use this many threads, to keep the disk's queue full.
MOST_THREADS = 8

_limit = ContextVar("keepstep_threads", default=MOST_THREADS)


def cores() -> int:
    """Return how many threads to use for CPU-bound work such as copying and hashing."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def spare_cores() -> int:
    """Return how many threads can copy or hash while leaving one core free for training."""
    return max(cores() - 1, 1)


def read_threads() -> int:
    """Return how many threads to use for reads, which may block on the disk."""
    return max(4, cores())


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """Limit the size of the pools that this thread starts within a block, to save memory."""
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)


class Workers(Generic[T]):
    """Runs a list of tasks on several threads, and stops at the first error.

    It uses the low-level `_thread` module. A `ThreadPoolExecutor` rejects work during interpreter
    shutdown, when a save must still finish, and Ctrl-C inside `threading.Thread.start` can leave a
    lock held.
    """

    def __init__(self, work: Callable[[T, Scratch], None], tasks: Sequence[T]) -> None:
        self._work, self._tasks = work, tasks
        self._positions = itertools.count()
        self._errors: list[BaseException] = []
        self._stopped = False
        # Each worker holds its own lock while it runs. A worker that starts late finds no tasks.
        self._locks: list[_thread.LockType] = []

    def start(self, threads: int) -> None:
        """Start up to `threads - 1` worker threads. The caller becomes the last one in `wait`."""
        for _ in range(min(threads, len(self._tasks), _limit.get()) - 1):
            self._locks.append(lock := _thread.allocate_lock())
            try:
                _thread.start_new_thread(self._help, (lock,))
            except RuntimeError:
                return  # No more threads can be started, so the existing ones do the work.

    def wait(self) -> None:
        """Run tasks on the calling thread until all are done, and raise the first error."""
        self._drain()
        self.cancel()
        # A worker that starts late keeps this object alive, and must not keep tracebacks alive too.
        errors, self._errors = self._errors, []
        if errors:
            raise next((error for error in errors if not isinstance(error, Exception)), errors[0])

    def cancel(self) -> None:
        """Start no more tasks and wait for the running ones. A Ctrl-C is deferred until then."""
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
        """Run tasks until none is left, one has failed, or the work is cancelled."""
        scratch = Scratch()
        try:
            while not (self._stopped or self._errors):
                if (position := next(self._positions)) >= len(self._tasks):
                    return
                self._work(self._tasks[position], scratch)
        except BaseException as error:
            self._errors.append(error)


def run(work: Callable[[T, Scratch], None], tasks: Sequence[T], threads: int) -> None:
    """Call `work` on every task in parallel, and stop at the first error.

    No thread is still running a task when this function returns or raises.
    """
    workers = Workers(work, tasks)
    try:
        workers.start(threads)
        workers.wait()
    except BaseException:
        workers.cancel()
        raise
