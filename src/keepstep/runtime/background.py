"""Running saves in the background, and making sure that no failure goes unnoticed.

Ctrl-C can interrupt the main thread at any line, and a signal handler can run between any two
lines. So a `BackgroundSave` has everything it needs as soon as it is constructed, any caller that
waits for it starts it if necessary, and no lock is held by Python code while other code needs it.
"""

import _thread
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable

from keepstep.runtime import log, process
from keepstep.runtime.errors import printable
from keepstep.runtime.process import at_exit, at_fork
from keepstep.runtime.warnings import (
    KeepstepWarning,
    current_scope,
    raise_warning,
    warnings_raised_last,
)

# A function that writes a save, and returns another function that notifies the user's code.
Work = Callable[[], Callable[[], None]]


class Latch:
    """A signal-safe replacement for `threading.Event`, whose `wait` is not signal-safe."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = _thread.allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        """Release all waiting threads. Only one thread may call this."""
        if not self.is_set:
            self.is_set = True
            self._lock.release()

    def wait(self) -> None:
        """Wait until the latch is set."""
        if not self.is_set:
            with self._lock:
                pass


class BackgroundSave:
    """One background save. Its thread is not a daemon, so the process waits for it at exit."""

    def __init__(self, path: str, work: Work) -> None:
        self.path = path
        self._work: Work | None = work
        self._warnings = current_scope()
        self._error: BaseException | None = None
        self._written, self._announced = Latch(), Latch()
        self._process = os.getpid()
        self._has_thread = False
        # After an interrupted `start` there may be two threads. The first to claim the save runs
        # it.
        self._claims: dict[str, object] = {}
        self._runner: int | None = None

    @property
    def done(self) -> bool:
        """Whether the save has ended. In a forked child, the parent's save counts as ended."""
        return self._announced.is_set or self._process != os.getpid()

    @property
    def runs_here(self) -> bool:
        """Whether the caller is running inside this save, as an `on_save` callback is."""
        return not self.done and self._runner == threading.get_ident()

    def start(self) -> None:
        """Run the save on a new thread. If no thread can start, run it now and raise its error."""
        _watch_end_of_child(self._process)
        if not self._start_thread():
            self._run()
            if self._error is not None and not threading.main_thread().is_alive():
                # An error in an exit handler does not change the exit status.
                process.fail_at_the_end()
            self.collect()  # There may be no later call to raise its error.

    def keep_going(self) -> None:
        """Make sure that the save runs, even if `start` was interrupted."""
        if not (self._has_thread or self._claims or self._start_thread()):
            self._run()

    def wait(self) -> None:
        """Wait until the save has succeeded or failed."""
        if self.done or self.runs_here:
            return
        self.keep_going()
        self._written.wait()
        if not log.is_interrupted():
            self._announced.wait()

    def collect(self) -> None:
        """Wait for the save, and raise its error unless an earlier call has raised it."""
        self.wait()
        if self._written.is_set or self.done:
            error, self._error = self._error, None
            _uncollected.pop(self, None)
            if isinstance(error, KeepstepWarning):  # The save itself has succeeded.
                raise_warning(error)
            elif error is not None:
                raise error

    def _start_thread(self) -> bool:
        """Try to run the save on a new thread, and return whether the thread has started."""
        _uncollected[self] = None
        if not threading.main_thread().is_alive():
            return False  # Python does not wait for a thread that an exit handler starts.
        thread = threading.Thread(target=self._run, name="keepstep-save", daemon=False)
        failures: list[BaseException] = []
        tried = Latch()

        def start() -> None:
            try:
                thread.start()
                self._has_thread = True
            except BaseException as error:
                failures.append(error)
            finally:
                tried.set()

        # Ctrl-C within `Thread.start` can leave the new thread blocked for ever. Signals interrupt
        # only the main thread, so another one makes the call.
        try:
            _thread.start_new_thread(start, ())
        except RuntimeError:
            return False
        tried.wait()
        if failures and not isinstance(failures[0], RuntimeError):
            raise failures[0]
        return not failures

    def _run(self) -> None:
        claim = object()
        try:
            if self._claims.setdefault("runner", claim) is claim:
                self._runner = threading.get_ident()
                self._write_and_announce()
        finally:
            if self._claims.get("runner") is claim:
                self._written.set()
                self._announced.set()

    def _write_and_announce(self) -> None:
        """Write the save and run its callback. Keep any error for `collect` to raise."""
        try:
            assert self._work is not None
            with self._warnings.active(), warnings_raised_last():
                announce = self._work()
                self._written.set()
                announce()
        except BaseException as error:
            error.add_note(f"This is from the background save to {printable(self.path)}.")
            # The frames would keep the staging buffer alive.
            traceback.clear_frames(error.__traceback__)
            self._error = error
        else:
            _uncollected.pop(self, None)
        finally:
            self._work = None


# The saves that are running, or whose error has not been raised, oldest first.
_uncollected: dict[BackgroundSave, None] = {}


def wait_for(path: str) -> None:
    """Wait for this process's background saves that write to `path` or directly inside it."""
    for save in list(_uncollected):
        if not save.done:
            places = os.path.realpath(save.path), os.path.realpath(os.path.dirname(save.path))
            if os.path.realpath(path) in places:
                save.wait()


def wait_for_all() -> None:
    """Wait for all of this process's background saves."""
    for save in list(_uncollected):
        save.wait()


# The tasks to run at exit, after the last background save has ended.
_last_tasks: dict[Callable[[], None], None] = {}
# If this module is first imported in an exit handler, Python will not run the exit handler that the
# module registers.
_has_ended = not threading.main_thread().is_alive()


def do_at_the_end(task: Callable[[], None]) -> None:
    """Run a task when the process exits. If the task raises, the exit status shows a failure."""
    _watch_end_of_child(os.getpid())
    _last_tasks[task] = None


def forget(task: Callable[[], None]) -> None:
    """Cancel a task that was passed to `do_at_the_end`."""
    _last_tasks.pop(task, None)


def has_ended() -> bool:
    """Whether the process is so far into its exit that a new `do_at_the_end` task cannot run."""
    return _has_ended


def _report_failures() -> bool:
    """Wait for all saves, run the exit tasks, and print the errors that nobody has seen.

    Return whether there were any such errors.
    """
    global _has_ended
    _has_ended, failed = True, False
    for save in list(_uncollected):
        try:
            save.collect()
        except BaseException as error:
            process.print_failure("a background save failed.", error)
            failed = True
    for task in list(_last_tasks):
        try:
            task()
        except BaseException as error:
            process.print_failure("the last save did not reach a safe place.", error)
            failed = True
    return failed


def _at_exit() -> None:
    if _report_failures():
        process.fail_at_the_end()


def _at_end_of_child() -> None:
    if _report_failures():
        raise SystemExit(process.FAILED)


@functools.cache
def _watch_end_of_child(pid: int) -> None:
    """Report failures at the end of a `multiprocessing` child, which runs no `atexit` handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _at_end_of_child, exitpriority=-sys.maxsize)


at_exit(_at_exit)
at_fork(after_in_child=_uncollected.clear)
at_fork(after_in_child=_last_tasks.clear)
