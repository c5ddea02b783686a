"""Saves and restores that begin in the middle of another, as from a signal handler.

Both run on one thread, so no lock can keep them apart. The outer one says here which objects it is
working on, and the inner one looks.
"""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from keepstep.runtime.errors import UnsupportedError


class DisturbedError(UnsupportedError):
    """A save was interrupted by code that may have changed the objects. Nothing was committed."""


@dataclass(eq=False)
class Reading:
    """A save that is reading the objects under a root, which is known by its `id`."""

    root: int
    path: str
    disturbed: bool = False

    def check(self) -> None:
        """Raise `DisturbedError` if what has been read may be a mixture of two states."""
        if self.disturbed:
            raise DisturbedError(
                f"The save to {self.path} was given up: the same objects were saved or restored "
                "in the middle of it, as by a signal handler, and may have changed. Pass signals= "
                "to the manager, or set a flag in the handler and save from the training loop."
            )


@dataclass(eq=False)
class Restoring:
    """A restore that is at work. `ids` gives the `id` of each object that it has reached."""

    path: str
    ids: Callable[[], Set[int]]


class _UnderWay(threading.local):
    work: tuple[Reading | Restoring, ...] = ()


_under_way = _UnderWay()


@contextmanager
def doing(work: Reading | Restoring) -> Iterator[None]:
    """A block in which this thread does some work."""
    outer = _under_way.work
    try:
        _under_way.work = (*outer, work)
        yield
        _under_way.work = outer
    except BaseException:  # Not `finally`: Ctrl-C may also come within the line above.
        _under_way.work = outer
        raise


def disturb(root: object) -> None:
    """Tell the saves of a root that this thread has interrupted that it may have changed."""
    for work in _under_way.work:
        if isinstance(work, Reading) and work.root == id(root):
            work.disturbed = True


def check_not_restoring(ids: Callable[[], Set[int]]) -> None:
    """Refuse to save objects that this thread is in the middle of restoring."""
    for work in _under_way.work:
        if isinstance(work, Restoring) and not work.ids().isdisjoint(ids()):
            raise UnsupportedError(
                f"A save was asked for in the middle of the restore from {work.path}, as by a "
                "signal handler, when the objects hold neither their old state nor the saved one. "
                "That checkpoint is unharmed. Pass signals= to the manager, or set a flag in the "
                "handler and save from the training loop."
            )
