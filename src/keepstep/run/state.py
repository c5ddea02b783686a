"""`RunState`: which run a manager continues, and the folders (*tiers*) that store that run.

`catalog/lineage.py` explains attempts, lineages and decisions.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from keepstep import job
from keepstep.catalog import history, lineage
from keepstep.catalog.lineage import AttemptRecord, Decision
from keepstep.catalog.listing import Listing
from keepstep.checkpoint.saves import HarmlessArgument, Restored, Saves
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.manifest.schema import Lineage
from keepstep.proof.files import HistoryFolder
from keepstep.proof.observer import Observer
from keepstep.proof.trial import new_monitor
from keepstep.run.attempt import Attempt
from keepstep.run.mirror.config import Mirror
from keepstep.run.retention import step_of
from keepstep.run.tier import Tier
from keepstep.run.tiers import Tiers
from keepstep.runtime import log
from keepstep.runtime.errors import KeepstepError, listed
from keepstep.runtime.warnings import WarningScope, warn
from keepstep.storage import outages
from keepstep.timeline.recorder import Timeline

# How long optional reads and writes wait for a storage outage. Training continues if they fail.
_MAX_OUTAGE_SECONDS = 5.0
_MAX_LINKED = 8
_ROLLED_BACK = "The run has been rolled back to an earlier checkpoint."


class RunState:
    """Which run a manager's objects belong to, and where that run is stored.

    Args:
        local: The run folder.
        mirror: The run folder's mirror, if it has one.
        observer: Reads the objects' state for the resume check.
        harmless: The manager's `harmless=`.
        warnings: The warning scope that applies `harmless`. It must be active during the
            construction.
        earlier: The run of an earlier manager with the same objects and the same folder, if any.
            Its attempt continues.
        incremental: Whether unchanged files are linked.

    Attributes:
        harmless: The paths in which NaN does not count as divergence. It has no warning codes.
        warnings: The scope that is active whenever the manager does something that can warn.
        tiers: The locations that store the run.
        timeline: Records what `keepstep log` shows.
        monitor: Checks each resume of the run.
        on_resume: Starts that check. A trainer replaces it, since it applies a restore later.
        previous_step: The step that was last saved or restored. It is the same on all ranks.
    """

    def __init__(
        self,
        local: Tier,
        mirror: Mirror | None,
        observer: Observer,
        harmless: HarmlessArgument,
        warnings: WarningScope,
        earlier: "RunState | None",
        *,
        incremental: bool,
    ) -> None:
        self.harmless_argument, self.harmless, self.warnings = harmless, harmless.paths, warnings
        self.attempt: Attempt = earlier.attempt if earlier else Attempt()
        self.timeline: Timeline = earlier.timeline if earlier else Timeline()
        warnings.listener = self.timeline.record_warning
        self.tiers = Tiers(local, mirror, self.attempt, incremental=incremental)
        self.previous_step = (self.attempt.last and self.attempt.last.step) or 0
        self.monitor = new_monitor(observer, [HistoryFolder(t.store, t.path) for t in self.tiers])
        self.monitor.on_step = self.timeline.record_step
        self.monitor.on_probes = self.timeline.record_last_probe
        self.timeline.store_in(self.monitor.folders, local.options)
        self.on_resume = self.monitor.record_restore
        self._is_restoring, self._change = False, ""

    @classmethod
    def of(
        cls,
        saves: Saves,
        local: Tier,
        mirror: Mirror | None,
        observer: Observer,
        harmless: HarmlessArgument,
        warnings: WarningScope,
        *,
        incremental: bool,
    ) -> Self:
        """Create a manager's run, and register it with the `Checkpoint`'s `saves`.

        From then on, the run is updated after every restore of that `Checkpoint`. It also takes
        over from an earlier manager of the same folder, or else from a restore that has already
        happened.
        """
        known = saves.runs.get(key := (local.path, local.name))
        earlier = known if isinstance(known, RunState) else None
        run = cls(local, mirror, observer, harmless, warnings, earlier, incremental=incremental)
        saves.add_run(key, run)
        if earlier is None and (restored := saves.restored) is not None:
            with run.restoring():
                run.record_restore(restored, is_of_another_run=False)
            run._join_run_of(restored, restored.time)
        return run

    @property
    def lineage(self) -> Lineage:
        """The lineage of the next save."""
        return msgspec.structs.replace(self.attempt.lineage, mirror=self.tiers.mirror_id)

    def linked_runs(self, saves: Saves) -> list[str]:
        """Return the ids of the other runs that the same objects are saved to.

        An example is a second manager that keeps the best checkpoints. A restore from this run
        continues those runs too. Some of their managers may not exist yet.
        """
        earlier = self.attempt.last.linked_runs if self.attempt.last else []
        ids = dict.fromkeys([*(run.lineage.run for run in reversed(saves.runs.values())), *earlier])
        return [run_id for run_id in ids if run_id != self.lineage.run][:_MAX_LINKED]

    def scan(self, *, rescan_mirror: bool = True) -> Listing:
        """List the checkpoints to restore from. All ranks call this. See `Tiers.scan`."""
        self.attempt.agree(self.tiers.options)
        return self.tiers.scan(rescan_mirror=rescan_mirror)

    def own_part(self, listing: Listing) -> Listing:
        """Return `listing` without other runs, or all of it before the first save or restore."""
        if self.attempt.last is None:
            return listing
        own = self.attempt.lineage
        return listing.of_run(own.run, [e for e in listing.entries if lineage.belongs_to(own, e)])

    def select(self, listing: Listing, run_id: str | None = None) -> Listing:
        """Return the part of a listing that has the run to restore from.

        That is the run `run_id` if given. Otherwise it is the run that the objects already belong
        to, or else the run that a restart would choose.

        Raises:
            KeepstepError: The choice is ambiguous, and the user has to pass `run_id`.
        """
        if run_id is not None:
            if run_id not in listing.runs:
                raise lineage.no_such_run(self.tiers.local.path, run_id, list(listing.runs))
            return listing.of_run(run_id)
        if self.attempt.last is not None and (own := self.own_part(listing)).runs:
            return own
        return self._select_for_restart(listing)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """A context manager for the manager's own restores, after which it calls `resume`.

        Inside the block, `record_restore` does not change which run the objects belong to.
        """
        self._is_restoring = True
        try:
            yield
        finally:
            self._is_restoring = False

    def start(self) -> None:
        """Agree on a new run. All ranks call this when there is nothing to restore."""

        def on_first_rank() -> Lineage:
            for tier in self.tiers:
                tier.warn_before_new_run()
            return self.attempt.lineage

        own = job.decide(self.tiers.options, "starting a run", on_first_rank)
        if self.attempt.last is None:
            self.attempt.begin(msgspec.convert(own, Lineage), None)
            self.timeline.begin(self.attempt.lineage, None)
        self.tiers.record_resume(None)

    def resume(
        self, listing: Listing, chosen: Listing, restored: RunEntry, decision: Decision = ""
    ) -> None:
        """Begin a new attempt. All ranks call this after the manager's own restore.

        Args:
            listing: Everything that the tiers hold.
            chosen: The part of `listing` that belongs to the restored run.
            restored: The restored checkpoint.
            decision: Why this checkpoint was chosen. It is written to the run's history if a plain
                restart would choose another checkpoint.
        """
        head = lineage.head_of(restored)

        def on_first_rank() -> Lineage:
            self.attempt.resume(listing, self.tiers.with_lost_parts(chosen), head)
            if decision and not self._restart_takes(restored, listing):
                self._record_decision(decision, restored, listing)
            return self.attempt.lineage

        own = msgspec.convert(
            job.decide(self.tiers.options, "resuming a run", on_first_rank), Lineage
        )
        self.attempt.begin(own, head, listing.checkpoints)
        self.timeline.begin(own, head, is_rollback=decision == "rollback")
        if decision == "rollback":  # No evaluator rolls back, so this need not wait for a step.
            self.timeline.record_step(None)
            self.timeline.settle()
        self.previous_step = step_of(restored)
        rollbacks = [d.lineage.resumed_from for d in listing.decisions if d.decision == "rollback"]
        if decision == "rollback" or head.save_id in rollbacks:
            self._change = _ROLLED_BACK
        self.tiers.record_resume(restored)
        others = [run_id for run_id in listing.runs if run_id != own.run]
        if others and self.tiers.is_first_rank:
            log.notice(
                f"Continuing run {own.run}. {listing.path} or its mirror also has checkpoints of "
                f"other runs, which are left alone: {listed(others)}. To delete one, use "
                "`keepstep rm FOLDER --run ID`"
            )

    def check_resume(self, change: str = "") -> None:
        """Start the resume check, once a restore is complete. `change` is as in `Restored`."""
        if (head := self.attempt.last) is not None:
            step = None if head.auto_numbered else head.step
            self.on_resume(head, self.attempt.lineage, step, change or self._change)

    def record_restore(self, restored: Restored, *, is_of_another_run: bool) -> None:
        """Update the run after any restore of the objects, including one without the manager.

        The objects continue a run in this manager's folders if the restored checkpoint belongs to
        that run or is linked to it. Otherwise, if they had a run here and were fully restored from
        a run that none of their managers has (`is_of_another_run`), they start a new run.
        """
        self.attempt.divergence.record(restored.head, restored.arrays)
        self._change = restored.change
        if restored.is_on_all_ranks or self.tiers.options.local:
            self.previous_step = restored.head.step or 0
        if restored.was_repaired:
            self.tiers.record_repair(restored.head.save_id)
        if self._is_restoring or self._join_run_of(restored, None):
            return
        if is_of_another_run and restored.is_whole and self.attempt.last is not None:
            self.attempt.begin(lineage.new_run(), None)
            self.timeline.begin(self.attempt.lineage, None)

    def _join_run_of(self, restored: Restored, saved_by: float | None) -> bool:
        """Continue the run in this manager's folders that a restored checkpoint is part of.

        A run that the checkpoint lists in `linked_runs` counts too. Returns whether there is such a
        run. Checkpoints saved after the time `saved_by` are ignored: they are another job's work,
        which the restore has not seen.
        """
        head, holder = restored.head, self.tiers.tier_containing(restored.path)
        if holder is None and not head.linked_runs:
            return False
        listing = self._listing_at_restore(restored, holder, saved_by)
        runs = listing.runs if holder is not None else {}
        containing = [
            run for run, own in runs.items() if any(e.save_id == head.save_id for e in own)
        ]
        name = os.path.basename(restored.path)
        is_other_librarys = any(entry.name == name for entry in listing.of_other_libraries)
        if found := containing or [run for run in head.linked_runs if run in listing.runs]:
            chosen = listing.of_run(found[0])
        elif is_other_librarys and self.attempt.last is None:
            chosen = Listing(listing.path)  # That run has no id, so it continues under a new one.
        else:
            return False
        newer = [e for e in chosen.valid if lineage.head_of(e).order > head.order]
        change = _ROLLED_BACK if self.attempt.has_saved or newer else ""
        self.attempt.resume(listing, chosen, head)
        self.timeline.begin(self.attempt.lineage, head, is_rollback=bool(change and holder))
        self.tiers.record_listing(listing)
        if holder is not None:  # A linked run has no probes of it, and may count other steps.
            self.check_resume(change)
        return True

    def _listing_at_restore(
        self, restored: Restored, holder: Tier | None, saved_by: float | None
    ) -> Listing:
        """List the checkpoints that existed at a restore, as far as this rank knows them.

        `holder` is the tier that contains the restored checkpoint, if any does.
        """
        entries: Sequence[RunEntry] = []
        if self.tiers.is_first_rank:  # The other ranks learn the outcome at the next save.
            with contextlib.suppress(OSError, KeepstepError), outages.at_most(_MAX_OUTAGE_SECONDS):
                entries = self.tiers.listing().checkpoints
        if saved_by is not None:
            entries = [e for e in entries if e.head is None or e.head.time <= saved_by]
        head = restored.head
        is_member = holder is not None and holder.is_own_name(os.path.basename(restored.path))
        if is_member and head.order and all(e.save_id != head.save_id for e in entries):
            entries = [*entries, RunEntry(restored.path, EntryState.COMMITTED, head.save_id, head)]
        return Listing(self.tiers.local.path, entries)

    def _select_for_restart(self, listing: Listing) -> Listing:
        if not listing.runs:
            return listing
        return listing.of_run(listing.choose_run(self.tiers.eligible_runs(listing)))

    def _restart_takes(self, entry: RunEntry, listing: Listing) -> bool:
        """Whether a restart without `run_id` would restore the checkpoint `entry`."""
        try:
            latest = self._select_for_restart(listing).latest()
        except KeepstepError:
            return False
        return latest is not None and (latest.save_id, latest.name) == (entry.save_id, entry.name)

    def _record_decision(self, decision: Decision, restored: RunEntry, listing: Listing) -> None:
        """Write a decision to each tier's history, so that it outlasts this process and node."""
        now, earlier = time.time(), (record.order for record in listing.decisions)
        order = listing.next_order(max(earlier, default=0), now)
        head = lineage.head_of(restored)
        record = AttemptRecord(self.lineage, now, decision, order, restored.name, head.order)
        local, *others = self.tiers
        try:
            self.attempt.record(local.store, local.path, record)
        except OSError as error:
            warn(
                "history-not-written",
                f"Could not record in {local.path} that the run continues from {restored.name}: "
                f"{error}. Until the next save, a restart will not know that.",
            )
        for tier in others:  # If this fails, the next copy includes the history.
            with contextlib.suppress(OSError), outages.at_most(_MAX_OUTAGE_SECONDS):
                history.write(tier.store, tier.path, record)
