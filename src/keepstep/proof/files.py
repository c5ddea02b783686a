"""Reading probes from a run's history, and writing its log files without holding up training.

`catalog/history.py` names the files. A probe file has one JSON value in each line: a `Baseline`,
and then each `Probe`. It only ever grows, so a write that is cut short costs only its last line.
"""

import _thread
import contextlib
import os
import time
from collections.abc import Callable

import msgspec

from keepstep.catalog import history
from keepstep.proof.records import Baseline, Probe
from keepstep.runtime import background, log
from keepstep.runtime.errors import KeepstepError
from keepstep.storage import outages
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store

# Each rank keeps the probes of this many checkpoints in each tier.
_KEPT = 5
# A kill may follow at once, so training waits briefly for a local write, which takes far less.
_WAIT_SECONDS = 0.01
_POLL_SECONDS, _SETTLE_SECONDS, _FLUSH_SECONDS = 0.001, 0.5, 5.0
_READ_SECONDS = 5.0


class HistoryFolder:
    """One rank's log files in one tier. A short-lived thread writes them."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path, self.is_local = store, path, isinstance(store, LocalStore)
        self._process, self._writing = os.getpid(), _thread.allocate_lock()
        self._waiting: dict[history.Name, Callable[[Store, str], None]] = {}
        # A mirror's folder is created by its first copy. These tasks came before that.
        self._too_early: dict[history.Name, Callable[[Store, str], None]] = {}
        self._probe_files: list[history.Name] | None = None
        self._has_failed = self._is_slow = False

    def read(self, name: history.Name) -> tuple[Baseline, list[Probe]] | None:
        """Read a probe file up to any damage. Returns `None` if it has no readable probe."""
        records: list[Probe] = []
        errors = OSError, EOFError, KeepstepError, ValueError, RecursionError
        with contextlib.suppress(*errors), outages.at_most(_READ_SECONDS):
            path = name.path_in(self.store, self.path)
            first, *rest = history.read(self.store, path).split(b"\n")
            baseline = msgspec.json.decode(first, type=Baseline)
            for line in rest:
                records.append(msgspec.json.decode(line, type=Probe))
        return (baseline, records) if records else None

    def write(self, name: history.Name, contents: Callable[[], bytes], ranks: int) -> None:
        """Start writing a file. `contents` is called later, so that it returns the latest data."""

        def put(store: Store, run: str) -> None:
            store.put(name.path_in(store, run), contents())
            self._prune(name, ranks)

        self.submit(name, put)

    def submit(self, name: history.Name, task: Callable[[Store, str], None]) -> None:
        """Start a task that writes a file, in place of any that still waits to write that file.

        The task is called with the store and the run folder. Its errors are only logged. If the run
        folder does not exist yet, the task is called again after a later write, or by `flush`.
        """
        if self._process != os.getpid():  # The parent's thread may have held the lock at the fork.
            self._process, self._writing, self._waiting = os.getpid(), _thread.allocate_lock(), {}
            self._too_early = {}
        self._waiting[name] = task
        if len(self._waiting) > 2 * _KEPT:  # The storage hangs.
            self._waiting.pop(next(iter(list(self._waiting))), None)
        background.do_at_the_end(self.flush)
        self._start()

    def flush(self) -> None:
        """Wait a few seconds at most for the files to be written."""
        background.forget(self.flush)
        if self._wait(_FLUSH_SECONDS) and self._too_early:
            self._queue_again()
            self._start()
            self._wait(_FLUSH_SECONDS)

    def settle(self) -> None:
        """After a blocking save or a restore, let a local write end, so the folder is at rest."""
        if self.is_local and not self._is_slow:
            self._is_slow = not self._wait(_SETTLE_SECONDS) and self._process == os.getpid()

    def _start(self) -> None:
        done = _thread.allocate_lock()
        done.acquire()
        try:
            _thread.start_new_thread(self._run, (done,))
        except RuntimeError:  # Some versions of Python start no thread in an exit handler.
            if background.has_ended():
                self._run(done)
        else:
            if self.is_local:
                done.acquire(timeout=_WAIT_SECONDS)

    def _wait(self, seconds: float) -> bool:
        """Return whether this process's writes have ended in time."""
        for _ in range(round(seconds / _POLL_SECONDS) if self._process == os.getpid() else 0):
            if not (self._waiting or self._writing.locked()):
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _run(self, done: _thread.LockType) -> None:
        # If another thread is writing, it takes on the new file too.
        while self._waiting and self._writing.acquire(blocking=False):
            try:
                with outages.at_most(0):
                    self._write_next()
            except BaseException as error:
                if not self._has_failed:
                    self._has_failed = True
                    log.info(f"Could not write to the history in {self.path}: {error}")
            finally:
                self._writing.release()
        done.release()

    def _write_next(self) -> None:
        name = next(iter(list(self._waiting)))
        task = self._waiting.pop(name)
        self._too_early.pop(name, None)
        try:
            task(self.store, self.path)
        except FileNotFoundError:
            self._too_early = dict([*self._too_early.items(), (name, task)][-_KEPT:])
        else:
            self._queue_again()

    def _queue_again(self) -> None:
        too_early, self._too_early = self._too_early, {}
        for name, task in too_early.items():
            self._waiting.setdefault(name, task)

    def _prune(self, written: history.Name, ranks: int) -> None:
        """Delete this rank's oldest probe files, and those of ranks that no longer exist."""
        if written.kind != "probes":
            return
        if self._probe_files is None:
            self._probe_files = [
                name
                for name in history.log_files(self.store, self.path, written.run)
                if name.kind == "probes" and name.rank % ranks == written.rank
            ]
        if written not in self._probe_files:
            self._probe_files.append(written)
        while len(self._probe_files) > _KEPT:
            self.store.delete(self._probe_files.pop(0).path_in(self.store, self.path))
