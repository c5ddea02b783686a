"""Detecting a save or restore that starts in the middle of another, as from a signal handler.

Both run on the same thread, so a lock cannot separate them. Instead, the outer operation registers
the objects that it is working on, and the inner operation checks for a conflict.
"""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from keepstep.runtime.errors import UnsupportedError


class DisturbedError(UnsupportedError):
    """A save was interrupted by code that may have changed the objects. Nothing was committed."""


@dataclass(eq=False)
class Saving:
    """A save that is currently reading the tracked objects. `root` is the `id` of their root."""

    root: int
    path: str
    disturbed: bool = False

    def check(self) -> None:
        """Raise `DisturbedError` if the save may have read a mixture of two states."""
        if self.disturbed:
            raise DisturbedError(
                f"The save to {self.path} was given up: the same objects were saved or restored "
                "in the middle of it, as by a signal handler, and may have changed. Pass signals= "
                "to the manager, or set a flag in the handler and save from the training loop."
            )


@dataclass(eq=False)
class Restoring:
    """A restore in progress. `ids` returns the `id` of each object that it has reached."""

    path: str
    ids: Callable[[], Set[int]]


class _UnderWay(threading.local):
    work: tuple[Saving | Restoring, ...] = ()


_under_way = _UnderWay()


@contextmanager
def doing(work: Saving | Restoring) -> Iterator[None]:
    """Register a save or a restore as in progress on this thread for the duration of a block."""
    outer = _under_way.work
    try:
        _under_way.work = (*outer, work)
        yield
        _under_way.work = outer
    except BaseException:  # Not `finally`, because Ctrl-C may also interrupt the line above.
        _under_way.work = outer
        raise


def disturb(root: object) -> None:
    """Record that `root` may change, so that a save of it that this thread has interrupted fails.

    That save's next `Saving.check` raises `DisturbedError`.
    """
    for work in _under_way.work:
        if isinstance(work, Saving) and work.root == id(root):
            work.disturbed = True


def check_not_restoring(ids: Callable[[], Set[int]]) -> None:
    """Raise `UnsupportedError` if this thread is in the middle of restoring what is to be saved.

    `ids` returns the `id` of each object to save. It is called only if a restore is in progress.
    """
    for work in _under_way.work:
        if isinstance(work, Restoring) and not work.ids().isdisjoint(ids()):
            raise UnsupportedError(
                f"A save was asked for in the middle of the restore from {work.path}, as by a "
                "signal handler, when the objects hold neither their old state nor the saved one. "
                "That checkpoint is unharmed. Pass signals= to the manager, or set a flag in the "
                "handler and save from the training loop."
            )
