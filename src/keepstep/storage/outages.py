"""For how long a request is tried again while a bucket or a mount does not answer."""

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

# Which outlasts an outage of two minutes.
RETRY_SECONDS = 180.0
LONGEST_PAUSE = 5.0
_FIRST_PAUSE = 0.05
_TELL_AFTER = 10.0
_FOR_GOOD = {
    *(errno.EACCES, errno.EPERM, errno.ENOTSUP, errno.EINVAL, errno.EXDEV),
    *(errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EFBIG),
}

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


def may_pass(error: BaseException) -> bool:
    """Whether a file system's error may be an outage, and not a refusal or a mistake."""
    return isinstance(error, OSError) and error.errno is not None and error.errno not in _FOR_GOOD


def retrying(path: str, seconds: float, work: Callable[[], T]) -> T:
    """Do something on a mounted file system, and try again while that may be having an outage."""
    retries = Retries(path, seconds)
    while True:
        try:
            return work()
        except OSError as error:
            if not (may_pass(error) and retries.has_time):
                raise
        retries.pause()
