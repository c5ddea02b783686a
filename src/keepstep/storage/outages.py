"""Retries with exponential backoff while a bucket or a mounted file system is unavailable."""

import contextlib
import errno
import math
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from keepstep.runtime import log

T = TypeVar("T")

# This is long enough to survive an outage of two minutes.
RETRY_SECONDS = 180.0
LONGEST_PAUSE = 5.0
_FIRST_PAUSE = 0.05
_LOG_AFTER = 10.0
_PERMANENT = {
    *(errno.EACCES, errno.EPERM, errno.ENOTSUP, errno.EINVAL, errno.EXDEV),
    *(errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EFBIG),
}

_at_most = ContextVar("keepstep_retry_seconds", default=math.inf)


@contextlib.contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """Limit this thread's retry time within a block, for callers that do their own retrying."""
    token = _at_most.set(seconds)
    try:
        yield
    finally:
        _at_most.reset(token)


class Retries:
    """The exponential backoff schedule for one request.

    Attributes:
        count: The number of failed attempts so far.
    """

    def __init__(self, path: str, seconds: float) -> None:
        self._path, self._seconds = path, min(seconds, _at_most.get())
        self._began, self._pause, self._has_logged = time.monotonic(), _FIRST_PAUSE, False
        self.count = 0

    @property
    def has_time(self) -> bool:
        """Whether there is still time for another attempt."""
        return time.monotonic() - self._began < self._seconds

    def pause(self) -> None:
        """Wait before the next attempt."""
        self.count += 1
        if not self._has_logged and time.monotonic() - self._began > _LOG_AFTER:
            self._has_logged = True
            log.notice(
                f"No answer for {self._path} yet. Trying for {self._seconds:g} s in all "
                "(CheckpointOptions.retry_seconds)"
            )
        # Do not use the global RNG, whose state is part of the training run.
        time.sleep(self._pause * random.SystemRandom().uniform(0.5, 1))
        self._pause = min(self._pause * 2, LONGEST_PAUSE)


def is_transient(error: BaseException) -> bool:
    """Return whether a file system error may be a temporary outage, and so worth a retry."""
    return isinstance(error, OSError) and error.errno is not None and error.errno not in _PERMANENT


def retrying(path: str, seconds: float, work: Callable[[], T]) -> T:
    """Call `work`, and retry it for up to `seconds` after transient file system errors."""
    retries = Retries(path, seconds)
    while True:
        try:
            return work()
        except OSError as error:
            if not (is_transient(error) and retries.has_time):
                raise
        retries.pause()
