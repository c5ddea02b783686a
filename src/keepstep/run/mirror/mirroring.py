"""Keeping a mirror up to date during training, and finishing the copies at the end.

All ranks copy together, each on its own background thread. A *pass* copies checkpoints one after
another until none is waiting. The ranks stay synchronised because each is asked for the same number
of passes, and only rank 0 decides when a pass ends.
"""

import _thread
import contextlib
import errno
import itertools
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import astuple, replace
from typing import Any, NamedTuple

from keepstep import job
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import RunEntry
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import World
from keepstep.run.arguments import save_policies
from keepstep.run.attempt import Attempt
from keepstep.run.mirror.backlog import Backlog
from keepstep.run.mirror.config import Mirror, mirror_tier
from keepstep.run.mirror.copier import CONTENTION, Choice, Copier, Interruptible
from keepstep.run.mirror.disks import Disks
from keepstep.runtime import log
from keepstep.runtime.errors import KeepstepError
from keepstep.runtime.warnings import KeepstepWarning, current_scope, warn
from keepstep.saving.report import MirrorStatus
from keepstep.storage import outages
from keepstep.storage.local import LocalStore

# A background pass retries for ever, so each scan of a bucket can give up quickly.
_SCAN_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
# A rank that is exiting with an error waits at most this long for the other ranks, which may be
# stuck in a collective without it.
_FAILING_TIMEOUT = 15.0


class _Report(NamedTuple):
    """The mirror's state, as rank 0 sends it to all ranks.

    Both the saving thread and the mirror's thread receive reports, possibly out of order. The
    report with the highest `number` is the current one.
    """

    number: int = 0
    status: MirrorStatus = MirrorStatus()
    is_waiting: bool = False


class Mirroring:
    """Runs the background copies from one manager's folder to its mirror.

    Args:
        disks: The manager's folder, and which ranks share its disks.
        mirror: The user's settings.
        attempt: The attempt of the run whose checkpoints are copied.
        links: Whether to link files that the mirror already has, instead of copying them.

    Attributes:
        tier: The mirror.
    """

    def __init__(self, disks: Disks, mirror: Mirror, attempt: Attempt, *, links: bool) -> None:
        self._local, self.tier = disks.tier, mirror_tier(mirror, disks.tier)
        when, inherits = save_policies(mirror.when), mirror.keep is None
        self.backlog = Backlog(self.tier.retention, when, inherits_pins=inherits)
        self._copier = Copier(disks, self.tier, self.backlog, attempt, links=links)
        self._options = self._local.options or CheckpointOptions()
        self._retry_seconds = (self.tier.options or self._options).retry_seconds
        self._is_mounted = isinstance(self.tier.store, LocalStore)
        self._world, self._channel, self._process = World(), "", os.getpid()
        self._numbers, self._report = itertools.count(1), _Report()
        self._last_saved: RunEntry | None = None
        self._error: str | None = None
        self._asked = self._passes = 0
        self._is_closing = self._is_urgent = False
        # Copies run on other threads and at exit, where the manager's scope is not current.
        self._warnings = current_scope()
        # `RLock` and `SimpleQueue` are implemented in C, so a signal handler cannot interrupt them
        # halfway. Putting an item in `_alarm` ends the pause between two retries.
        self._working = threading.RLock()
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def status(self) -> MirrorStatus:
        """How far the mirror is behind."""
        return self.backlog.status(self._error) if self._world.rank == 0 else self._report.status

    @property
    def has_begun(self) -> bool:
        """Whether the run has been resumed, or has saved."""
        return bool(self._channel)

    def listing(self, *, rescan: bool, waits: bool) -> Listing:
        """Return the listing of the mirror.

        Args:
            rescan: Whether to scan the mirror even if the run has begun and has a cached listing.
            waits: Whether to retry during an outage of a mount. A bucket is always retried.
        """
        if self.has_begun and not rescan:
            return self._copier.last_seen
        try:
            seconds = self._retry_seconds if waits and self._is_mounted else 0
            return outages.retrying(self.tier.path, seconds, self.tier.scan)
        except (OSError, KeepstepError) as error:
            error.add_note(
                f"The mirror {self.tier.path} cannot be listed, and may have the run's newest "
                "checkpoint. Nothing has changed. Start again once it can be reached."
            )
            raise

    def record_save(self, rendezvous: Rendezvous, saved: RunEntry) -> tuple[Set[str], MirrorStatus]:
        """On all ranks: add a local save to the backlog, and start copying if anything is due.

        Returns the ids of the saves that the local folder must not prune yet, and the mirror's
        status.
        """
        self._last_saved = saved
        needed = self._update(rendezvous, lambda: self._copier.record_save(saved))
        return needed, self._report.status

    def record_resume(self, local: list[RunEntry]) -> None:
        """On all ranks, after a scan: queue the valid local checkpoints that the mirror lacks."""
        listing = self.tier.with_damage(self.tier.shared)
        with job.new_rendezvous(self._options) as rendezvous:
            self._update(rendezvous, lambda: self._copier.record_resume(local, listing))

    def keep(self, entry: RunEntry) -> None:
        """Protect one of the mirror's checkpoints from pruning, as it is about to be restored."""
        self._copier.keep(entry)

    def finish(self, *, urgent: bool = False) -> bool:
        """On all ranks: copy the last save and all that is waiting, or raise an error.

        If `urgent` is true, a running copy of an older checkpoint is aborted. Returns `False` if
        this process has not used the mirror.
        """
        if not self.has_begun or self._process != os.getpid():
            return False
        self.backlog.make_last_due()
        self._is_closing, self._is_urgent = True, urgent
        self._alarm.put(None)
        try:
            with self._warnings.active(), self._working:
                self._serve()
                self._is_closing = False
                if self._report.is_waiting or self._report.status.saves_behind:
                    self._last_pass()
        finally:
            self._is_closing = self._is_urgent = False
        return True

    def _update(self, rendezvous: Rendezvous, change: Callable[[], None]) -> set[str]:
        """Call `change` on rank 0 to update the backlog, and start a pass if anything is waiting.

        Returns the ids of the saves that must not be pruned yet.
        """
        if self._process != os.getpid():  # A thread of the parent's may have held the lock.
            self._process, self._working = os.getpid(), threading.RLock()

        def on_first_rank() -> tuple[str, list[str], Sequence[object]]:
            change()
            needed = list(self.backlog.needed())
            return self._channel or job.take_channel(), needed, self._new_report()

        self._channel, needed, report = rendezvous.decide("offering to the mirror", on_first_rank)
        if self._world.size != rendezvous.size:
            self._world = job.world_of(self._options)
        if self._receive(report).is_waiting:
            self._asked += 1
            # If no thread can be started, `finish` runs the pass.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._serve, ())
        return set(needed)

    def _new_report(self) -> tuple[int, tuple[object, ...], bool]:
        """On rank 0: return the fields of a new `_Report`, as plain values that can be sent."""
        backlog = self.backlog
        return next(self._numbers), astuple(backlog.status(self._error)), bool(backlog.wanted())

    def _receive(self, sent: Sequence[Any]) -> _Report:
        """Decode and return a report from rank 0. Store it, unless a newer one has arrived."""
        report = _Report(sent[0], MirrorStatus(*sent[1]), sent[2])
        self._report = max(self._report, report, key=lambda one: one.number)
        return report

    def _serve(self) -> None:
        """Run the requested passes, unless another thread is already running them."""
        while self._passes < self._asked and self._working.acquire(blocking=False):
            try:
                if self._passes < self._asked:
                    self._passes += 1
                    with self._warnings.active():
                        self._pass_in_background()
            finally:
                self._working.release()

    def _pass_in_background(self) -> None:
        """Copy all waiting checkpoints. Retry after a failure, until any rank is closing."""
        pause = _FIRST_PAUSE
        while True:
            rendezvous = job.new_rendezvous(self._options, self._world, self._channel)
            try:
                if not self._copy_next(rendezvous, _SCAN_SECONDS, may_stop=True):
                    return
                pause = _FIRST_PAUSE
            except InterruptedError:
                continue
            except Exception as error:
                # A conflict with another process that copies the same checkpoint is not an outage,
                # so it is reported only if it repeats.
                is_contended = isinstance(error, OSError) and error.errno in CONTENTION
                if not is_contended or pause > _FIRST_PAUSE:
                    self._report_failure(error)
                if rendezvous.scattered and self._is_closing:
                    self._passes = self._asked
                    return
                if not self._is_closing:
                    with contextlib.suppress(queue.Empty):
                        self._alarm.get(timeout=pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _last_pass(self) -> None:
        """Copy what is still waiting on the calling thread, and raise if that keeps failing."""
        options = self._options
        if _is_failing():
            options = replace(options, timeout=min(options.timeout, _FAILING_TIMEOUT))
        retries: outages.Retries | None = None
        while True:
            rendezvous = job.new_rendezvous(options, self._world, self._channel)
            try:
                if not self._copy_next(rendezvous, math.inf):
                    break
                retries = None
            except Exception as error:
                self._error = str(error)
                retries = retries or outages.Retries(self.tier.path, self._retry_seconds)
                if rendezvous.scattered or not self._tries_again(error, retries, options):
                    error.add_note(self._not_arrived())
                    raise
                retries.pause()
        if self._report.status.saves_behind:
            raise OSError(errno.EIO, f"It is damaged or gone. {self._not_arrived()}")

    def _tries_again(
        self, error: Exception, retries: outages.Retries, options: CheckpointOptions
    ) -> bool:
        """On all ranks: decide whether to retry a failed copy.

        For a mounted mirror, transient errors are retried. A bucket's requests have already been
        retried, so there only a conflict with another writer is tried again.
        """
        # An error without an errno, such as a timeout while waiting for a rank, is never retried.
        if not isinstance(error, OSError) or error.errno is None:
            return False
        may_pass = outages.is_transient(error) if self._is_mounted else error.errno in CONTENTION
        with job.new_rendezvous(options, self._world, self._channel) as rendezvous:
            return rendezvous.decide("retrying a copy", lambda: may_pass and retries.has_time)

    def _copy_next(self, rendezvous: Rendezvous, patience: float, may_stop: bool = False) -> bool:
        """On all ranks: copy one checkpoint. Returns `False` if the pass is over.

        `patience` is how many seconds rank 0 waits for an outage while it scans the mirror. With
        `may_stop`, `finish` can end the pass early if it is urgent or if copies are failing.
        """

        def choose(closing: list[bool]) -> Answer:
            if may_stop and any(closing) and (self._error or self._is_urgent):
                return Answer((None, self._new_report()))
            with outages.at_most(patience):
                return Answer((self._copier.choose(newest=self._is_urgent), self._new_report()))

        def is_overtaken() -> bool:
            last = self._last_saved
            return may_stop and self._is_urgent and last is not None and choice[1] != last.save_id

        with rendezvous:
            (choice, report), _ = rendezvous.round("mirroring", self._is_closing, choose)
            self._receive(report)
            if choice is not None:
                self._copier.copy(rendezvous, Choice(*choice), Interruptible(is_overtaken))
        if choice is not None and self._error is not None:
            self._error = None
            log.info(f"The mirror {self.tier.path} works again")
        return choice is not None

    def _report_failure(self, error: Exception) -> None:
        """Record a failed copy. Rank 0 warns about the first of consecutive failures."""
        is_new, self._error = self._error is None, str(error) or repr(error)
        if is_new and self._world.rank == 0:
            message = (
                f"Cannot copy to the mirror {self.tier.path}: {self._error.rstrip('.')}. Saves "
                f"to {self._local.path} go on, and keep what it still needs. It catches up by "
                "itself once it works again. manager.mirror_status shows how far behind it is."
            )
            try:
                warn("mirror-failed", message)
            # A filter has made it an error, which no caller could catch here.
            except KeepstepWarning:
                log.notice(message)

    def _not_arrived(self) -> str:
        """Return the part of an error message that says what the mirror has, and what to do."""
        status = self.status
        has = "has no checkpoint" if status.path is None else f"has {status.path} as its newest"
        return (
            f"Not every save that was due has reached the mirror, which {has}. Keep "
            f"{self._local.path} until a restart or `keepstep copy` has caught up."
        )


def _is_failing() -> bool:
    """Whether an exception is propagating, or an uncaught one is ending the program."""
    return sys.exception() is not None or hasattr(sys, "last_value")
