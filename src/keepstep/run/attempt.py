"""`Attempt`: the part of a run that one process trains, from a start or a restore to the next.

`catalog/lineage.py` explains lineages, decisions, and when one checkpoint supersedes another.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from keepstep import job
from keepstep.catalog import history, lineage
from keepstep.catalog.lineage import AttemptRecord
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import RunEntry
from keepstep.manifest.schema import Head, Lineage
from keepstep.options import CheckpointOptions
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import Code, WarningScope
from keepstep.saving.divergence import DivergenceTracker
from keepstep.storage.store import Store

_BOTH_ARE_KEPT = (
    "Neither job deletes or replaces the other's checkpoints. `keepstep ls` shows the runs, and "
    "`keepstep rm --run` deletes one."
)


class Attempt:
    """Tracks which run a set of live objects belongs to, and which checkpoints they descend from.

    A new instance stands for a new run. Each restore resets the same instance to a new attempt.

    Attributes:
        last: The manifest header of the run's checkpoint that the objects were last saved as or
            restored from.
        has_saved: Whether there has been a save since the attempt last began.
        is_settled: Whether the run's id has been chosen, by a resume, a start or a save.
        divergence: Tracks which arrays held NaN in the checkpoint `last`.
    """

    def __init__(self) -> None:
        self._lineage, self._process = lineage.new_run(), os.getpid()
        self.last: Head | None = None
        self.has_saved = self.is_settled = False
        self.divergence = DivergenceTracker(warns=True)
        self._recorded: set[tuple[str, str]] = set()
        self._expected: set[str] = set()
        self._has_listed_at_start, self._listed_folders = False, set[str]()
        self._warnings = WarningScope()

    @property
    def lineage(self) -> Lineage:
        """The lineage of the next save. A forked child process continues as a new attempt."""
        if self._process != os.getpid():
            self._process, parent, last = os.getpid(), self._lineage, self.last
            if last is None:
                self._lineage = lineage.new_run(parent.run if self.is_settled else None)
            else:
                self._lineage = lineage.resumed(
                    parent.run, last, [last], parent.passed_over, parent
                )
        return self._lineage

    def with_orders_seen(self, listing: Listing) -> Listing:
        """Return a copy of `listing` whose `next_order` is above all that this attempt has seen.

        The next save must sort after every checkpoint that the attempt knows about, even if that
        checkpoint is no longer in this folder and came from a machine whose clock runs ahead.
        """
        own, last = self.lineage, 0 if self.last is None else self.last.order
        seen = (own.seen_up_to, *own.seen.values(), *own.passed_over.values())
        return replace(listing, other_order=max(listing.other_order, last, *seen))

    def resume(self, listing: Listing, chosen: Listing, restored: Head) -> None:
        """Begin a new attempt after restoring the checkpoint with the header `restored`.

        `listing` has all runs in the folder, and `chosen` has only the run that was restored.
        """
        before = self.lineage
        run_id = chosen.run_id or before.run
        seen = [lineage.head_of(entry) for entries in chosen.runs.values() for entry in entries]
        if self.last is not None and run_id == before.run:
            # A rollback within a run is not a choice between runs, so it rejects no further runs.
            # Otherwise a run that was started by accident could win over the real one.
            own = lineage.resumed(run_id, restored, seen, before.passed_over, before)
        else:
            own = lineage.resumed(
                run_id, restored, seen, lineage.latest_orders_of_other_runs(run_id, listing.runs)
            )
        self.begin(own, restored, listing.checkpoints)

    def begin(self, own: Lineage, restored: Head | None, present: Sequence[RunEntry] = ()) -> None:
        """Begin a new attempt with the lineage `own`. `restored` is `None` for a new run.

        `present` lists the checkpoints that exist now, which will not be reported as another job's.
        """
        self._lineage, self._process, self.last = own, os.getpid(), restored
        self.has_saved, self.is_settled, self._has_listed_at_start = False, True, True
        self._expected = {entry.save_id for entry in present}

    def agree(self, options: CheckpointOptions) -> None:
        """On all ranks: take over rank 0's `lineage` and `last`.

        After a restore without the manager, only rank 0 has listed the folder and updated them.
        """
        own, last = job.decide(options, "agreeing on the run", lambda: (self.lineage, self.last))
        if job.world_of(options).rank:
            self._lineage, self.last = msgspec.convert([own, last], tuple[Lineage, Head | None])

    def record_save(self, head: Head) -> None:
        """Record a durable save, and take over rank 0's lineage from its manifest header."""
        assert head.lineage is not None
        self._lineage, self._process, self.last = head.lineage, os.getpid(), head
        self.has_saved = self.is_settled = True

    def record(self, store: Store, folder: str, record: AttemptRecord | None = None) -> None:
        """Write the attempt to a folder's history, unless it is already there.

        Pass `record` to include a decision, such as a rollback.
        """
        record = record or AttemptRecord(self.lineage, time.time())
        if (key := (folder, record.lineage.attempt)) not in self._recorded:
            history.write(store, folder, record)
            self._recorded = {key, *(old for old in self._recorded if old[1] == key[1])}

    def continues_from(self, entry: RunEntry) -> bool:
        """Whether this attempt has saved the checkpoint `entry`, or has resumed from it."""
        own, other = self.lineage, lineage.head_of(entry).lineage
        return entry.save_id == own.resumed_from or (
            other is not None and other.attempt == own.attempt
        )

    def unexpected_checkpoints(self, entries: Sequence[RunEntry]) -> list[RunEntry]:
        """Return the entries that seem to be another job's checkpoints.

        This attempt does not supersede them, did not see them when it began, and has not yet warned
        about them.
        """
        own = self.lineage
        unexpected = (e for e in entries if e.save_id not in self._expected and not e.alias)
        return [entry for entry in unexpected if not lineage.supersedes(own, entry)]

    def warn_of_other_runs(self, folder: str, entries: Sequence[RunEntry]) -> None:
        """After a save has reached a folder, warn once about other jobs' checkpoints there."""
        was_listed = self._has_listed_at_start or folder in self._listed_folders
        self._listed_folders.add(folder)
        code: Code = "another-writer" if was_listed else "not-resumed"
        others = self.unexpected_checkpoints(entries)
        if not others or self._warnings.has_warned(code, folder):
            return
        self._expected = self._expected | {entry.save_id for entry in others}
        names = listed([entry.name for entry in reversed(others)], 3)
        if was_listed:
            self._warnings.warn(
                code,
                f"There is another writer in {folder}, or a volume or a copy has arrived late: "
                f"{names} appeared after this job began. If that is the real run, stop this job. "
                f"{_BOTH_ARE_KEPT}",
                once=folder,
            )
        else:
            self._warnings.warn(
                code,
                f"Saving to {folder} without having restored from it, so this is a new run beside "
                f"the one that has {names}. If the script was meant to resume, stop it and make it "
                f"restore first. {_BOTH_ARE_KEPT}",
                once=folder,
            )
