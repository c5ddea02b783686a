"""Making the requests to a key-value store on a thread, so that a caller can stop waiting.

A request blocks for as long as the store's host is silent, as when it is frozen or its link is cut.
No framework has a timeout for all of its requests, and a signal does not interrupt them.
"""

import _thread
import os
import queue
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.1
# However short the timeout is, a busy machine must not look like a silent one.
_LEAST_SECONDS = 1.0


class SilentStoreError(TimeoutError):
    """The key-value store has not answered a request in time."""


class _Request:
    """One call of a function. The lock `done` is released when the call has ended."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self.result: Any = None
        self.error: BaseException | None = None
        self.unanswered_seconds = 0.0
        self.done = _thread.allocate_lock()
        self.done.acquire()

    def run(self) -> None:
        work, self.work = self.work, None
        try:
            self.result = None if work is None else work()
        except BaseException as error:
            self.error = error
        del work  # It refers to the store, whose server closes when the last reference goes.
        self.done.release()


class StoreThread:
    """Runs one store's requests in order, on a thread that ends when this object is collected.

    It uses only locks and queues that are implemented in C, so signal handlers may use it too.
    """

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._running: list[_Request | None] = [None]
        self._process: int | None = os.getpid()
        try:
            _thread.start_new_thread(_serve, (self._requests, self._running))
        except RuntimeError:  # The interpreter is shutting down, or there are too many threads.
            self._process = None
        weakref.finalize(self, self._requests.put, None).atexit = False

    def call(self, work: Callable[[], T], timeout: float) -> T:
        """Return the result of `work`, which makes requests to the store, or raise its error.

        Raises:
            SilentStoreError: This call, or an earlier one that is still running, has had no answer
                for `timeout` seconds. So the calls that clean up after a timeout fail at once.
        """
        if self._process != os.getpid() or sys.is_finalizing():  # There is no thread.
            return work()
        request = _Request(work)
        try:
            self._requests.put(request)
            self._wait(request, max(timeout, _LEAST_SECONDS))
        finally:
            request.work = None  # A request that has not begun is never sent.
        if request.error is not None:
            try:
                raise request.error
            finally:
                request.error = None
        result: T = request.result
        return result

    def _wait(self, request: _Request, timeout: float) -> None:
        # Counting ticks leaves out any time for which this process itself was suspended.
        watched, seconds = None, 0.0
        while not request.done.acquire(timeout=_TICK_SECONDS):
            if (running := self._running[0]) is None:
                continue
            if running is not watched:
                watched, seconds = running, running.unanswered_seconds
            seconds += _TICK_SECONDS
            running.unanswered_seconds = max(running.unanswered_seconds, seconds)
            if running.unanswered_seconds >= timeout:
                raise SilentStoreError(
                    f"The job's key-value store has not answered for {timeout:g} seconds "
                    "(CheckpointOptions.timeout). Its host, which is usually rank 0's, is frozen "
                    "or cannot be reached. Restart the job, which resumes from its last checkpoint."
                )


def _serve(requests: queue.SimpleQueue[_Request | None], running: list[_Request | None]) -> None:
    while (request := requests.get()) is not None:
        running[0] = request
        request.run()
        running[0] = request = None
