"""For how long a request is tried again while a bucket does not answer."""

import contextlib
import math
import random
import time
from collections.abc import Iterator
from contextvars import ContextVar

from keepstep import log

# Which outlasts an outage of two minutes.
RETRY_SECONDS = 180.0
LONGEST_PAUSE = 5.0
_FIRST_PAUSE = 0.05
_TELL_AFTER = 10.0

_at_most = ContextVar("keepstep_retry_seconds", default=math.inf)


@contextlib.contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """A block in which this thread gives up sooner, since it has its own way to try again."""
    token = _at_most.set(seconds)
    try:
        yield
    finally:
        _at_most.reset(token)


class Retries:
    """Paces the attempts of one request.

    Attributes:
        count: How many attempts have failed.
    """

    def __init__(self, path: str, seconds: float) -> None:
        self._path, self._seconds = path, min(seconds, _at_most.get())
        self._began, self._pause, self._has_told = time.monotonic(), _FIRST_PAUSE, False
        self.count = 0

    @property
    def has_time(self) -> bool:
        """Whether the limit has not been reached."""
        return time.monotonic() - self._began < self._seconds

    def pause(self) -> None:
        """Wait before the next attempt."""
        self.count += 1
        if not self._has_told and time.monotonic() - self._began > _TELL_AFTER:
            self._has_told = True
            log.notice(
                f"No answer for {self._path} yet. Trying for {self._seconds:g} s in all "
                "(CheckpointOptions.retry_seconds)"
            )
        # Not the global generator, which is part of the run's state.
        time.sleep(self._pause * random.SystemRandom().uniform(0.5, 1))
        self._pause = min(self._pause * 2, LONGEST_PAUSE)
