"""`RunState`: the one owner of a manager's run, with its identity and its storage tiers."""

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
from keepstep.checkpoint.saves import Restored, Saves
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import Lineage
from keepstep.run.attempt import Attempt
from keepstep.run.mirror.settings import Mirror
from keepstep.run.retention import step_of
from keepstep.run.tier import Tier
from keepstep.run.tiers import Tiers
from keepstep.runtime import log
from keepstep.runtime.errors import KeepstepError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage import outages

# Training goes on after these, so they do not wait out an outage.
_PATIENCE_SECONDS = 5.0
_MOST_LINKED = 8


class RunState:
    """Which run a manager's objects belong to, and where that run is stored.

    Args:
        local: The run folder.
        mirror: Its mirror, if it has one.
        harmless: The paths that the run does not depend on.
        attempt: Set if another manager has had the same objects and the same folder.
        incremental: Whether unchanged files are linked.

    Attributes:
        tiers: Where the run is stored.
        previous_step: The step that was last saved or restored. It is the same on all ranks.
    """

    def __init__(
        self,
        local: Tier,
        mirror: Mirror | None,
        harmless: Patterns,
        attempt: Attempt | None,
        *,
        incremental: bool,
    ) -> None:
        self.harmless, self.attempt = harmless, attempt or Attempt()
        self.tiers = Tiers(local, mirror, self.attempt, incremental=incremental)
        self.previous_step = (self.attempt.last and self.attempt.last.step) or 0
        self._is_restoring = False

    @classmethod
    def of(
        cls,
        saves: Saves,
        local: Tier,
        mirror: Mirror | None,
        harmless: Patterns,
        *,
        incremental: bool,
    ) -> Self:
        """The run of a `Checkpoint` in a folder, which from now on hears of its restores."""
        earlier = saves.runs.get(key := (local.path, local.name))
        attempt = earlier.attempt if isinstance(earlier, RunState) else None
        run = saves.runs[key] = cls(local, mirror, harmless, attempt, incremental=incremental)
        if attempt is None and (restored := saves.restored) is not None:
            with run.restoring():
                run.note_restore(restored, is_of_another_run=False)
            run._follow(restored, restored.time)
        return run

    @property
    def lineage(self) -> Lineage:
        """The lineage of the next save."""
        return msgspec.structs.replace(self.attempt.lineage, mirror=self.tiers.mirror_id)

    def linked_runs(self, saves: Saves) -> list[str]:
        """The other runs that the same objects are saved to, such as a folder of the best ones.

        A restore from this run continues those too. Some of their managers may not exist yet.
        """
        earlier = self.attempt.last.linked_runs if self.attempt.last else []
        ids = dict.fromkeys([*(run.lineage.run for run in reversed(saves.runs.values())), *earlier])
        return [run_id for run_id in ids if run_id != self.lineage.run][:_MOST_LINKED]

    def scan(self, *, afresh: bool = True) -> Listing:
        """On all ranks: the checkpoints to choose from. See `Tiers.scan`."""
        self.attempt.agree(self.tiers.options)
        return self.tiers.scan(afresh=afresh)

    def own_part(self, listing: Listing) -> Listing:
        """A listing without other runs. Until the objects are in a run, it stays as it is."""
        if self.attempt.last is None:
            return listing
        own = self.attempt.lineage
        return listing.of_run(own.run, [e for e in listing.entries if lineage.belongs_to(own, e)])

    def select(self, listing: Listing, run_id: str | None = None) -> Listing:
        """A listing with just one run: the one asked for, the objects' own, or a restart's.

        Raises:
            KeepstepError: That does not settle it, and the user has to choose.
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
        """A block in which the manager itself restores, and so needs no `note_restore`."""
        self._is_restoring = True
        try:
            yield
        finally:
            self._is_restoring = False

    def start(self) -> None:
        """On all ranks, when there is nothing to restore: agree on a new run."""

        def on_first_rank() -> Lineage:
            for tier in self.tiers:
                tier.warn_before_fresh_start()
            return self.attempt.lineage

        own = job.decide(self.tiers.options, "starting a run", on_first_rank)
        if self.attempt.last is None:
            self.attempt.begin(msgspec.convert(own, Lineage), None)
        self.tiers.note_resume(None)

    def resume(
        self, listing: Listing, chosen: Listing, restored: RunEntry, decision: Decision = ""
    ) -> None:
        """On all ranks, after the manager's own restore: begin a new attempt.

        Args:
            listing: All that the tiers hold.
            chosen: Its part that is of the restored run.
            restored: The checkpoint.
            decision: What to record, if a restart would not come to the same checkpoint.
        """
        head = lineage.head_of(restored)

        def on_first_rank() -> Lineage:
            self.attempt.resume(listing, self.tiers.with_lost_parts(chosen), head)
            if decision and not self._restart_takes(restored, listing):
                self._record(decision, restored, listing)
            return self.attempt.lineage

        own = msgspec.convert(
            job.decide(self.tiers.options, "resuming a run", on_first_rank), Lineage
        )
        self.attempt.begin(own, head, listing.checkpoints)
        self.previous_step = step_of(restored)
        self.tiers.note_resume(restored)
        others = [run_id for run_id in listing.runs if run_id != own.run]
        if others and self.tiers.is_first_rank:
            log.notice(
                f"Continuing run {own.run}. {listing.path} or its mirror also has checkpoints of "
                f"other runs, which are left alone: {listed(others)}. To delete one, use "
                "`keepstep rm FOLDER --run ID`"
            )

    def note_restore(self, restored: Restored, *, is_of_another_run: bool) -> None:
        """Follow a restore. Objects continue a run only if they were restored from its folders."""
        self.attempt.divergence.note(restored.head, restored.arrays)
        if restored.is_on_all_ranks or self.tiers.options.local:
            self.previous_step = restored.head.step or 0
        if restored.was_repaired:
            self.tiers.note_repair(restored.head.save_id)
        if self._is_restoring or self._follow(restored, None):
            return
        if is_of_another_run and restored.is_whole and self.attempt.last is not None:
            self.attempt.begin(lineage.new_run(), None)

    def _follow(self, restored: Restored, saved_by: float | None) -> bool:
        """Continue the run that a checkpoint stands for here, if it stands for one.

        What was saved after `saved_by` is another job's work, which the restore had not seen.
        """
        head, holder = restored.head, self.tiers.holder_of(restored.path)
        if holder is None and not head.linked_runs:
            return False
        entries: Sequence[RunEntry] = []
        if self.tiers.is_first_rank:  # The others learn the outcome at the next save.
            with contextlib.suppress(OSError, KeepstepError), outages.at_most(_PATIENCE_SECONDS):
                entries = self.tiers.listing().checkpoints
        if saved_by is not None:
            entries = [e for e in entries if e.head is None or e.head.time <= saved_by]
        is_member = holder is not None and holder.is_own_name(os.path.basename(restored.path))
        if is_member and head.order and all(e.save_id != head.save_id for e in entries):
            entries = [*entries, RunEntry(restored.path, EntryState.COMMITTED, head.save_id, head)]
        listing = Listing(self.tiers.local.path, entries)
        runs = listing.runs if holder is not None else {}
        with_it = [run for run, own in runs.items() if any(e.save_id == head.save_id for e in own)]
        name = os.path.basename(restored.path)
        is_other_librarys = any(entry.name == name for entry in listing.of_other_libraries)
        if found := with_it or [run for run in head.linked_runs if run in listing.runs]:
            chosen = listing.of_run(found[0])
        elif is_other_librarys and self.attempt.last is None:
            chosen = Listing(listing.path)  # That run has no id, so it goes on under a new one.
        else:
            return False
        self.attempt.resume(listing, chosen, head)
        self.tiers.note_listing(listing)
        return True

    def _select_for_restart(self, listing: Listing) -> Listing:
        if not listing.runs:
            return listing
        return listing.of_run(listing.choose_run(self.tiers.eligible_runs(listing)))

    def _restart_takes(self, entry: RunEntry, listing: Listing) -> bool:
        try:
            latest = self._select_for_restart(listing).latest()
        except KeepstepError:
            return False
        return latest is not None and (latest.save_id, latest.name) == (entry.save_id, entry.name)

    def _record(self, decision: Decision, restored: RunEntry, listing: Listing) -> None:
        """Make a decision durable in each tier, so that it outlasts this process and its node."""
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
        for tier in others:  # If this fails, the next copy takes the history along.
            with contextlib.suppress(OSError), outages.at_most(_PATIENCE_SECONDS):
                history.write(tier.store, tier.path, record)
