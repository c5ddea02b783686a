"""One copy to the mirror by all ranks: choosing a checkpoint, copying it, and then pruning."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from keepstep import job
from keepstep.catalog import history, lineage, scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.native import folders
from keepstep.formats.native.checkpoint_copy import CopyJob, KnownFiles, copy_checkpoint
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import Disk
from keepstep.run.attempt import Attempt
from keepstep.run.mirror.backlog import Backlog
from keepstep.run.mirror.disks import Disks
from keepstep.run.retention import step_of
from keepstep.run.tier import Tier
from keepstep.runtime import log
from keepstep.runtime.errors import CorruptError, NotFoundError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Located
from keepstep.storage.progress_bar import ProgressListener

# The errno values of a copy that fails because another process is writing to the same path.
CONTENTION = (errno.EBUSY, errno.ESTALE)


class Choice(NamedTuple):
    """The checkpoint that rank 0 has chosen to copy."""

    name: str
    save_id: str
    name_in_mirror: str
    # The name of an earlier checkpoint in the mirror. Files that are identical to its files are
    # linked instead of copied.
    link_from: str | None


class Interruptible(ProgressListener):
    """A progress listener that aborts a copy once a newer checkpoint has to be copied first."""

    def __init__(self, is_overtaken: Callable[[], bool]) -> None:
        self._is_overtaken = is_overtaken

    def advance(self, count: int) -> None:
        if self._is_overtaken():
            raise InterruptedError(errno.EINTR, "A newer checkpoint has to go first")


class Copier:
    """Copies checkpoints from a local run folder to its mirror.

    All ranks copy, but only rank 0 tracks the backlog and chooses what to copy next.

    A manager that has not saved may be an evaluator next to a running job. Such a manager copies
    what is waiting, but it prunes nothing, and it stops if the running job writes the same path.

    Args:
        disks: The local tier, and which ranks share its disks.
        tier: The mirror.
        backlog: The checkpoints that are waiting.
        attempt: The attempt of the run whose checkpoints are copied.
        links: Whether to link files that the mirror already has, instead of copying them.
    """

    def __init__(
        self, disks: Disks, tier: Tier, backlog: Backlog, attempt: Attempt, *, links: bool
    ) -> None:
        self._disks, self._local, self._tier = disks, disks.tier, tier
        self._backlog, self._attempt = backlog, attempt
        self._links, self._known = links, KnownFiles()
        # The mirror's entries, except the run's valid checkpoints.
        self._others = Listing(tier.path)
        # The mirror's entries by step. Consecutive copies reuse one scan until `_is_stale` is set.
        self._by_step: dict[int, list[RunEntry]] = {}
        self._is_stale = True
        self._chosen: tuple[RunEntry, RunEntry | None] | None = None
        self._history_sent: object = None
        self._has_saved = self._has_reported_other_files = False
        self._kept: set[str] = set()
        self._locks: dict[int, threading.RLock] = {}

    @property
    def last_seen(self) -> Listing:
        """The mirror's listing from the last scan, updated with the copies since then."""
        own = self._backlog.mirrored
        others = self._others.without({entry.path for entry in own})
        return replace(others, entries=[*others.entries, *own])

    def record_resume(self, local: list[RunEntry], listing: Listing) -> None:
        """Queue the run's checkpoints in `local` that are not in `listing`, the mirror's."""
        self._is_stale = True
        self._leave_other_runs()
        own = [entry for entry in local if lineage.belongs_to(self._attempt.lineage, entry)]
        self._backlog.start_from(own, self._split_listing(listing))

    def record_save(self, saved: RunEntry) -> None:
        """Add a local save to the backlog."""
        self._has_saved = self._is_stale = True
        self._kept = set()
        self._leave_other_runs()
        self._backlog.add(saved)

    def keep(self, entry: RunEntry) -> None:
        """Protect a checkpoint that is about to be restored from pruning, until the next save.

        Otherwise a copy that ends during a rollback would prune it, because the attempt still
        continues from the newer checkpoint.
        """
        with self._pruning():
            self._kept = {entry.save_id}

    def choose(self, *, newest: bool) -> Choice | None:
        """On rank 0: choose the next checkpoint to copy and its name in the mirror.

        Returns `None` if nothing is waiting. `newest` is as for `Backlog.take`.
        """
        backlog, tier = self._backlog, self._tier
        self._chosen = None
        if not backlog.wanted():
            self._is_stale = True
            return None
        if self._is_stale:
            self._scan()
        if (entry := backlog.take(newest=newest)) is None:
            return None
        self._is_stale = True  # Unless the copy succeeds.
        path, there = self._place_for(entry)
        if (
            there is not None
            and there.state is EntryState.DAMAGED
            and there.save_id == entry.save_id
        ):
            table.writable(NATIVE).delete(tier.store, there)
        self._chosen, self._is_stale = (entry, there), False
        earlier = (e for e in reversed(backlog.mirrored) if e.format == NATIVE and not e.alias)
        beside = next((e.name for e in earlier), None) if self._links else None
        return Choice(entry.name, entry.save_id, tier.store.split(path)[1], beside)

    def copy(self, rendezvous: Rendezvous, choice: Choice, progress: ProgressListener) -> None:
        """On all ranks: copy the chosen checkpoint. A damaged or missing one is skipped."""
        began, local, tier = time.monotonic(), self._local, self._tier
        source = Located(local.store, local.store.join(local.path, choice.name))
        target = Located(tier.store, tier.store.join(tier.path, choice.name_in_mirror))
        copy = CopyJob(
            source,
            target,
            choice.save_id,
            rendezvous,
            progress,
            self._disk(rendezvous),
            choice.link_from,
            self._known,
            partial(self._check_before_commit, str(target)),
        )
        try:
            written = copy_checkpoint(copy)
        except BaseException as error:
            self._is_stale = True
            is_contended = isinstance(error, OSError) and error.errno in CONTENTION
            if not self._has_saved and (is_contended or isinstance(error, NotFoundError)):
                self._backlog.clear()
            elif isinstance(error, CorruptError | NotFoundError):
                self._give_up(error)
            else:
                raise
        else:
            self._conclude(str(target), written, time.monotonic() - began)
        finally:
            self._backlog.end_copy()

    def _leave_other_runs(self) -> None:
        """Clear the backlog if the objects were restored from another run since the last save."""
        last = self._backlog.last
        if last is not None and not lineage.belongs_to(self._attempt.lineage, last):
            self._backlog.clear()

    def _scan(self) -> None:
        """List the mirror again, update the backlog, and remove leftover files there."""
        tier, self._is_stale = self._tier, False
        try:
            listing = tier.scan_for_save()
            self._backlog.mirrored = self._split_listing(listing)
            tier.remove_leftovers(listing)
        except BaseException:
            self._is_stale = True
            raise
        self._by_step = {}
        for entry in listing.entries:
            self._by_step.setdefault(step_of(entry), []).append(entry)

    def _split_listing(self, listing: Listing) -> list[RunEntry]:
        """Return the run's valid checkpoints in a listing, and store the rest in `_others`."""
        own = [entry for entry in listing.own if lineage.belongs_to(self._attempt.lineage, entry)]
        decisions = listing.decisions or self._others.decisions
        self._others = replace(listing.without({entry.path for entry in own}), decisions=decisions)
        return own

    def _place_for(self, entry: RunEntry) -> tuple[str, RunEntry | None]:
        """Return a checkpoint's target path in the mirror, and the entry that is there now."""
        tier, step, head = self._tier, step_of(entry), lineage.head_of(entry)
        there = {other.path: other for other in self._by_step.get(step, ())}
        saves = [other for other in there.values() if other.is_checkpoint]
        same = [other.path for other in saves if other.save_id == entry.save_id]
        for path in (*same, tier.path_for(step), *(other.path for other in saves)):
            other = there.get(path)
            is_ours = other is None or (
                other.ours and not other.alias and other.state is not EntryState.UNRELATED
            )
            if other is None or (is_ours and tier.may_replace(other, head)):
                return path, other
        path = tier.path_for(step, entry.save_id[-6:])
        return path, there.get(path)

    def _check_before_commit(self, path: str) -> None:
        assert self._chosen is not None
        entry, there = self._chosen
        self._tier.check_before_commit(path, lineage.head_of(entry), table.writable(NATIVE), there)

    def _disk(self, rendezvous: Rendezvous) -> Disk | None:
        """Return this rank's local disk, or `None` if rank 0 does its I/O for it."""
        options = self._local.options
        if job.is_relayed(options):
            return None if job.relays(rendezvous.rank, options) else Disk()
        return self._disks.own(rendezvous.rank, rendezvous.size)

    def _give_up(self, error: Exception) -> None:
        """On rank 0: drop the chosen checkpoint, which is damaged or missing, and warn."""
        if self._chosen is None:
            return
        entry = self._chosen[0]
        # A save may already have replaced this checkpoint, since the backlog is updated only after
        # that.
        now = scanning.inspect(self._local.store, entry.path)
        is_own = lineage.supersedes(self._attempt.lineage, now)
        was_saved_again = is_own and now.save_id != entry.save_id
        is_still_wanted = not was_saved_again and entry.save_id in self._backlog.wanted()
        self._backlog.record_loss(entry)
        if isinstance(error, CorruptError):
            self._local.record_damage(entry, str(error))
        if is_still_wanted or isinstance(error, CorruptError):
            warn(
                "mirror-failed",
                f"{entry.path} is not mirrored, and the next save will be instead. {error}",
            )

    def _conclude(self, path: str, written: int, seconds: float) -> None:
        """On rank 0: record and log a finished copy, pin it, and prune the mirror."""
        if self._chosen is None:
            return
        (entry, there), backlog = self._chosen, self._backlog
        pins = there.pins if there is not None and there.is_checkpoint else frozenset()
        copy = replace(entry, path=path, pins=entry.pins | pins)
        self._tier.pin(copy, entry.pins - pins)
        self._send_history()
        alike = [other for other in self._by_step.get(step_of(copy), ()) if other.path != path]
        self._by_step[step_of(copy)], backlog.copy_seconds = [*alike, copy], seconds
        backlog.record_arrival(copy, there)
        log.info(
            f"Mirrored {entry.path} to {path}: {log.byte_count(written)} in {seconds:.2f} s; "
            f"{backlog.status(None)}"
        )
        if backlog.mirrored[-1] is copy or not backlog.wanted():
            self._prune()
        self._report_other_files(entry)

    def _prune(self) -> None:
        """Prune the checkpoints that this attempt's newest mirrored save supersedes."""
        mirrored, tier = self._backlog.mirrored, self._tier
        last = next(filter(self._attempt.continues_from, reversed(mirrored)), None)
        if not self._has_saved or last is None or lineage.head_of(last).lineage is None:
            return
        with self._pruning():
            deleted = set(tier.prune(Listing(tier.path, mirrored), last, self._kept))
        self._backlog.mirrored = [entry for entry in mirrored if entry.path not in deleted]
        self._is_stale = True  # Pins may have changed too.
        for gone in sorted(deleted):
            log.info(f"Deleted {gone}")
        self._attempt.warn_of_other_runs(tier.path, self.last_seen.own)

    def _pruning(self) -> threading.RLock:
        """Return this process's lock for pruning. A lock inherited by a fork might be held."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _send_history(self) -> None:
        """Copy the run's history files to the mirror, if there may be new ones.

        I/O errors are ignored, so that they do not stop checkpoints from being copied.
        """
        own, local, tier = self._attempt.lineage, self._local, self._tier
        if (state := (own.attempt, self._attempt.has_saved)) != self._history_sent:
            with contextlib.suppress(OSError):
                history.copy(local.store, local.path, tier.store, tier.path, own.run)
                self._history_sent = state

    def _report_other_files(self, entry: RunEntry) -> None:
        """Log once that a checkpoint's folder has files that are not keepstep's, so not copied."""
        others = folders.other_files(self._local.store, entry.path)
        if others and not self._has_reported_other_files:
            self._has_reported_other_files = True
            log.notice(
                f"The mirror gets only keepstep's files, and not {listed(others)} in "
                f"{entry.path}. Track what the run needs, or pass it as metadata"
            )
