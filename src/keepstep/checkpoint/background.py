"""Saves that go on while training does, and seeing to it that none fails unnoticed."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable

from keepstep.errors import printable


class Flight:
    """One background save. Its thread is no daemon, so the process waits for it at exit."""

    def __init__(self, path: str, work: Callable[[], None]) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._work: Callable[[], None] | None = work
        self._process = os.getpid()
        _flights.add(self)
        if threading.main_thread().is_alive():  # In an exit handler, nothing waits for threads.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="keepstep-save", daemon=False).start()
                return
        self._run()
        self.collect()  # There may be no later call to raise its error.

    @property
    def done(self) -> bool:
        """Whether it has ended. In a forked child, the parent's save is none of our business."""
        return self._done.is_set() or self._process != os.getpid()

    def wait(self) -> None:
        """Wait until it has ended, well or not."""
        if not self.done:
            self._done.wait()

    def collect(self) -> None:
        """Wait, and raise its error if that has not been raised yet."""
        self.wait()
        _flights.discard(self)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work is not None
            work()
        except BaseException as error:
            error.add_note(f"This is from the background save to {printable(self.path)}.")
            traceback.clear_frames(error.__traceback__)  # They hold the staged copy.
            self._error = error
        else:
            _flights.discard(self)
        finally:
            del work
            self._done.set()


_flights: set[Flight] = set()


def wait_for(path: str) -> None:
    """Wait for this process's background saves to a checkpoint, or into a run folder."""
    for flight in list(_flights):
        if not flight.done:
            places = os.path.realpath(flight.path), os.path.realpath(os.path.dirname(flight.path))
            if os.path.realpath(path) in places:
                flight.wait()


def _report_at_exit() -> None:
    for flight in list(_flights):
        try:
            flight.collect()
        except BaseException as error:
            lines = "".join(traceback.format_exception(error)).splitlines()
            print("keepstep: a background save failed.", file=sys.stderr)
            print(*map(printable, lines), sep="\n", file=sys.stderr)


atexit.register(_report_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_flights.clear)
