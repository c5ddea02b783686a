"""Showing how far the replay of an epoch has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keepstep.runtime import log
from keepstep.storage.progress import ProgressBar

_FIRST_LINE_SECONDS, _LATER_LINE_SECONDS = 1.0, 60.0


@contextmanager
def progress(total: int, faster_choice: str) -> Iterator[Callable[[], None]]:
    """A block with a function to call for each batch. A job's log gets lines, a terminal a bar."""
    done, next_line = 0, time.monotonic() + _FIRST_LINE_SECONDS

    def advance() -> None:
        nonlocal done, next_line
        done += 1
        if time.monotonic() >= next_line:
            next_line = time.monotonic() + _LATER_LINE_SECONDS
            log.notice(f"Replaying the data: batch {done:,} of {total:,}. {faster_choice}.")
        bar.advance(1)

    with ProgressBar("Replaying the data", total, None) as bar:
        yield advance
