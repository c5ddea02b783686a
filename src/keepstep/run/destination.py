"""One save of a manager: its name in the run folder, its lineage, and the pruning after it."""

import contextlib
import errno
import os
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import structs

from keepstep import job
from keepstep.catalog import lineage
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.manifest.schema import Head
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import Disk
from keepstep.run.retention import step_of
from keepstep.run.state import RunState
from keepstep.runtime.errors import KeepstepError, listed
from keepstep.saving.report import SaveReport
from keepstep.saving.request import ENDING, Destination, Prepared, Tidied


class RunDestination(Destination):
    """The destination of one step in a run folder.

    The folder is scanned once per save. Leftover files are removed before the write, and old
    checkpoints are pruned after the commit.

    Args:
        run: The run to save to.
        step: The step. With `None`, all ranks agree on the next free number.
        needs_checksum: Whether the header needs a checksum of the weights, as it does with metrics.

    Attributes:
        on_durable: Called with the header once the save is durable, and whether it is to be
            mirrored.
        step: The number in the checkpoint's name.
        may_move: Whether the save may still get another name, because the checkpoint at its path
            has metrics and may turn out to be the best. `settle` sets it.
    """

    def __init__(self, run: RunState, step: int | None, *, needs_checksum: bool) -> None:
        self._run, self._tier, self._is_auto_numbered = run, run.tiers.local, step is None
        self._listing: Listing | None = None
        self._needs_checksum, self.may_move = needs_checksum, False
        self.on_durable: list[Callable[[Head, bool], None]] = []
        run.tiers.disks.find()
        if step is None:
            step = job.decide(self._tier.options, "numbering a save", self._next_number)
        self.step: int = step
        super().__init__(self._tier.store, self._tier.path_for(step))
        self._lineage, self._last = run.lineage, run.attempt.last

    def disk(self, rendezvous: Rendezvous) -> Disk:
        return self._run.tiers.disks.own(rendezvous.rank, rendezvous.size)

    def settle(self, rendezvous: Rendezvous, format: Format) -> None:
        label = f"saving {self.store.split(self.path)[1]}"
        path = self._run.tiers.paths.get(self.step, self.path)
        existing = self._inspect_target(path, format) if self.disk(rendezvous).leads else None

        def choose(sent: list[object]) -> Answer:
            found = [msgspec.convert(entry, RunEntry) for entry in sent[1:] if entry is not None]
            assert existing is not None
            is_free = all(
                e.name == existing.name and self._may_overwrite(e) for e in (existing, *found)
            )
            name = existing.name if is_free else self._new_name()
            needs_checksum = self._needs_checksum or bool(self._earlier_metrics())
            may_move = is_free and bool(existing.head and existing.head.metrics)
            return Answer((name, needs_checksum, may_move))

        name, self.needs_weights_checksum, self.may_move = rendezvous.round(
            label, existing, choose
        )[0]
        self.path = self.store.join(self._tier.path, name)

    def prepare(self) -> Prepared:
        listing = self._listing = self._listing or self._tier.scan_for_save()
        # This comes before the write, because leftover files may be what fills the disk.
        self._tier.remove_leftovers(listing)
        if self._last is None:
            self._lineage = structs.replace(
                self._lineage, began_beside=self._other_librarys_latest(listing)
            )
        own = [entry for entry in listing.own if lineage.belongs_to(self._lineage, entry)]
        earlier = own or self._run.attempt.unexpected_checkpoints(listing.own)
        return Prepared(self._run.attempt.with_orders_seen(listing), earlier)

    def conclude(self, head: Head, format: Format) -> Head:
        assert self._listing is not None
        last = self._last
        head = structs.replace(
            head,
            lineage=self._lineage,
            previous_step=self._previous_step(),
            auto_numbered=self._is_auto_numbered,
        )
        # A run often ends by saving its last step again without metrics. That save inherits the
        # metrics, so that the step can stay the best.
        if last is not None and last.weights_checksum == head.weights_checksum:
            head.metrics = {**self._earlier_metrics(), **head.metrics}
        own = [entry for entry in self._listing.own if lineage.supersedes(self._lineage, entry)]
        finite = [entry.path for entry in own if lineage.head_of(entry).finite]
        if head.finite is False and finite == [self.path]:
            cause = (
                f"Not replacing the run's only finite checkpoint with one that has NaN or infinity "
                f"in {listed(head.not_finite, 3)}. Call manager.rollback(), or save another step"
            )
            raise FileExistsError(errno.EEXIST, cause, self.path)
        old = next((entry for entry in self._listing.entries if entry.path == self.path), None)
        self._tier.check_before_commit(self.path, head, format, old)
        return head

    def move(self, rendezvous: Rendezvous) -> bool:
        name = rendezvous.decide("choosing another name", self._new_name)
        self.path = self.store.join(self._tier.path, name)
        return True

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        attempt, tier = self._run.attempt, self._tier
        attempt.record_save(lineage.head_of(saved))
        if rendezvous.rank == 0:
            # The checkpoint itself holds the lineage, and the next save retries.
            with contextlib.suppress(OSError):
                attempt.record(tier.store, tier.path)
        # Only the first rank on each disk has scanned the folder, so the others have no listing.
        listing = self._listing and self._listing.with_saved(saved)
        deleted, status = self._run.tiers.record_save(rendezvous, saved, listing)
        for listener in self.on_durable:
            listener(lineage.head_of(saved), self._run.tiers.is_last_mirrored)
        if listing is not None and rendezvous.rank == 0:
            attempt.warn_of_other_runs(tier.path, listing.own)
        return Tidied(tuple(deleted), status)

    def end(
        self, rendezvous: Rendezvous, seconds: float, report: Callable[[], SaveReport] | None
    ) -> None:
        timeline, head = self._run.timeline, self._run.attempt.last

        # Rank 0 records the save before it answers, so that all ranks return to a folder at rest.
        def record(messages: list[Any]) -> Answer:
            if report is not None and head is not None:
                timeline.record_save(head, report(), messages)
            return Answer()

        warnings = timeline.take_warnings() if rendezvous.rank and report else []
        rendezvous.round(ENDING, (seconds, warnings), record)

    def _next_number(self) -> int:
        """Return the step for a save without one: the highest step in use, plus one."""
        self._listing = self._tier.scan_for_save()
        free = (EntryState.UNFINISHED, EntryState.ABSENT)
        taken = [step_of(entry) for entry in self._listing.entries if entry.state not in free]
        return max([*taken, self._run.tiers.step_elsewhere], default=0) + 1

    def _other_librarys_latest(self, listing: Listing) -> str:
        """Return the name of another library's latest checkpoint in the folder, or `""`.

        A run's first save stores that name as `Lineage.began_beside`.
        """
        # A save's listing has only names like the manager's, so the folder is scanned in full. A
        # run that has already started needs no scan: the folder was empty then, so any other
        # checkpoints are its own exports.
        if not self._run.attempt.is_settled:
            with contextlib.suppress(OSError, KeepstepError):
                listing = self._tier.scan()
        return next((entry.name for entry in reversed(listing.of_other_libraries)), "")

    def _inspect_target(self, path: str, format: Format) -> RunEntry:
        """Return what is at a path, or raise if a manager must not save over it."""
        if self.store.is_alias(path):
            cause = "Not saving through a link, which may lead into another run. Remove it"
            raise FileExistsError(errno.EEXIST, cause, path)
        existing = format.inspect(self.store, path) or RunEntry(path, EntryState.ABSENT)
        if existing.head is not None and not existing.ours:
            cause = f"Not saving over a checkpoint that {format.title} wrote. Save a later step"
            raise FileExistsError(errno.EEXIST, cause, path)
        if not (existing.is_checkpoint and format.native):
            format.check_target(self.store, path)
        return existing

    def _may_overwrite(self, existing: RunEntry) -> bool:
        """Whether a path is free or holds a superseded checkpoint. `conclude` checks again."""
        if existing.is_checkpoint and existing.head is None:
            return bool(self._lineage.resumed_from)
        return not existing.is_checkpoint or lineage.supersedes(self._lineage, existing)

    def _new_name(self) -> str:
        """Return an alternative name for this step, such as `ckpt-alt1a2b3c-10`."""
        return self.store.split(self._tier.path_for(self.step, os.urandom(3).hex()))[1]

    def _earlier_metrics(self) -> Mapping[str, float | str]:
        """Return the last checkpoint's metrics if it has the same step as this save."""
        return self._last.metrics if self._last and self._last.step == self.step else {}

    def _previous_step(self) -> int | None:
        """Return the step that the run saved or restored before this one, or 0 for a new run.

        When a step is saved twice, both saves store the same previous step, so that `EverySteps`
        treats them alike.
        """
        if self._last is None:
            return 0
        return self._last.previous_step if self._last.step == self.step else self._last.step
