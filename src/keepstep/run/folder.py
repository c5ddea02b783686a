"""The one owner of a manager's run folder: listing, sweeping, flagging and pruning it."""

import errno
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Protocol

import msgspec

from keepstep import job
from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing, number_of
from keepstep.catalog.lookalikes import lookalikes
from keepstep.errors import listed, warn
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.leases import litter_warning
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions
from keepstep.policies import Best, Keep, Saved
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.ownership import Ownership
from keepstep.saving.report import MirrorStatus
from keepstep.saving.request import Destination, Tidied
from keepstep.storage.locate import Location, locate


class Follower(Protocol):
    """What reads a folder's checkpoints after they are saved."""

    def note_save(self, rendezvous: Rendezvous, saved: RunEntry) -> tuple[Set[str], MirrorStatus]:
        """On all ranks. Returns the ids of the saves that it still needs, and how it is doing."""


class RunFolder:
    """The entries called `<name>-<number>` in a directory. Nothing else there is touched.

    Attributes:
        disk: Set if it has been found out which ranks see the same folder as this one.
        follower: Is told of each save, and can keep checkpoints from being pruned.
        steps_elsewhere: The steps that the run has in another place.
        incomplete: The ids of the saves of which some disk's part is gone.
    """

    def __init__(
        self,
        directory: Location,
        name: str,
        max_to_keep: int | None,
        keep: Sequence[Keep],
        options: CheckpointOptions | None,
    ) -> None:
        if not isinstance(name, str) or not name or re.search(r"[/\\\0]", name):
            raise ValueError(f"checkpoint_name must be a plain file name, not {name!r}.")
        self.store, self.path = locate(directory, options)
        self.max_to_keep, self.keep, self.options = max_to_keep, keep, options
        self.ownership = Ownership()
        self.disk: Disk | None = None
        self.follower: Follower | None = None
        self.steps_elsewhere: list[int] = []
        self.incomplete: set[str] = set()
        self.name, self._pattern = name, re.compile(re.escape(name) + "-(-?[0-9]+)")
        self._damaged: dict[tuple[str, str], str] = {}
        self._warned: set[str] = set()
        self._other_steps: list[int] = []  # A save's own scan passes over other libraries' names.
        self._from_first_rank = Listing(self.path)

    def listing(self) -> Listing:
        """What is there now. A rank that must not touch storage has it as it was last told."""
        if job.relays(job.world_of(self.options).rank, self.options):
            listing = self._from_first_rank
        else:
            listing = self.scan()
        return self.with_damage(listing)

    def disk_of(self, rank: int, size: int) -> Disk:
        """The disk of one of a job's ranks. They share one, unless it has been found otherwise."""
        return self.disk or Disk.shared(rank, size)

    def with_damage(self, listing: Listing) -> Listing:
        """A listing with the damage that has been noted."""
        return listing.with_damage(self._damaged)

    def scan(self) -> Listing:
        """What this rank finds there now, without the damage that was noted."""
        listing = scanning.scan(self.store, self.path, self._pattern.fullmatch)
        self.ownership.note_look(listing)
        self._other_steps = [self.step_of(e) for e in listing.checkpoints if not e.ours]
        return listing

    def scan_on_first_rank(self) -> Listing:
        """What rank 0 finds there now, without the damage that was noted. All ranks have to ask."""
        with job.meet(self.options) as rendezvous:
            return self.share(rendezvous, self.scan)

    def share(self, rendezvous: Rendezvous, get: Callable[[], Listing]) -> Listing:
        """Give all ranks a listing of rank 0's, each with the paths as it spells them."""
        entries = rendezvous.decide("listing a run", lambda: get().checkpoints)
        if rendezvous.rank:
            entries = [
                replace(entry, path=self.store.join(self.path, entry.name))
                for entry in msgspec.convert(entries, list[RunEntry])
            ]
        self._from_first_rank = Listing(self.path, entries)
        return self._from_first_rank

    def note_damage(self, entry: RunEntry, fault: str | None) -> None:
        """Remember damage that only reading the data shows, or with `None` that there is none."""
        if fault is None:
            self._damaged.pop((entry.path, entry.save_id), None)
        else:
            self._damaged[entry.path, entry.save_id] = fault

    def destination(self, step: int | None, restored_ids: Set[str]) -> "RunDestination":
        """Where a step is saved. With `None`, all ranks agree on the next number that is free."""
        scanned: list[Listing] = []

        def next_number() -> int:
            scanned.append(self.scan_for_save())
            free = (EntryState.UNFINISHED, EntryState.ABSENT)
            taken = [self.step_of(e) for e in scanned[0].entries if e.state not in free]
            return max([*taken, *self.steps_elsewhere, *self._other_steps], default=0) + 1

        number = job.decide(self.options, "numbering a save", next_number) if step is None else step
        path = self.store.join(self.path, f"{self.name}-{number}")
        self.ownership.has_steps = step is not None
        return RunDestination(self, path, number, restored_ids, scanned[0] if scanned else None)

    def warn_before_fresh_start(self) -> None:
        """Point out what may be the checkpoints of this run, though none can be resumed from."""
        if scanning.inspect(self.store, self.path).is_checkpoint:
            raise ValueError(
                f"{self.path} is a checkpoint, not a run folder. Give the manager the folder "
                "above it, or restore it with Checkpoint.restore."
            )
        if others := lookalikes(self.store, self.path, self._pattern.match):
            warn(
                f"Starting afresh, though {self.path} has {listed(others)}: not keepstep's, or not "
                f"finished checkpoints called {self.name}-<step>. If they are this run's, stop "
                "it: wait for a copy or a mount to complete, pass their prefix as "
                "checkpoint_name=, or restore one in init_fn. If not, give this run a folder of "
                "its own. What a first save that was killed has left needs nothing done."
            )

    def saved(self, entries: list[RunEntry]) -> list[Saved]:
        """Checkpoints as policies see them."""
        return [
            Saved(self.step_of(e), e.head.time, {k: float(v) for k, v in e.head.metrics.items()})
            for e in entries
            if e.head is not None
        ]

    def scan_for_save(self) -> Listing:
        """The one scan of a save, which no entry can fail."""
        listing = scanning.scan_for_save(self.store, self.path, self._pattern.fullmatch)
        self.ownership.note_look(listing)
        return listing.with_damage(self._damaged)

    def sweep(self, listing: Listing) -> None:
        """Remove what dead writers left, flag damage, and say what cannot be looked at."""
        for entry in listing.entries:
            if entry.state is EntryState.UNREADABLE:
                self._warn_once(
                    f"{entry.path} cannot be read, so it is neither pruned nor counted, and may "
                    f"stop this run from being resumed. Repair it or move it away. {entry.fault}"
                )
            if not entry.ours or entry.alias:
                continue
            format = table.writable(entry.format)
            with litter_warning(entry.path):
                format.sweep(self.store, entry)
                if entry.state is EntryState.DAMAGED and not entry.flagged:
                    told = (entry.path, entry.save_id) in self._damaged  # By a restore.
                    if format.flag(self.store, entry, entry.fault) and not told:
                        warn(f"Flagged {entry.path}. {entry.fault}")

    def prune(
        self,
        listing: Listing,
        last: RunEntry,
        restored_ids: Set[str],
        needed: Set[str] = frozenset(),
    ) -> list[str]:
        """After the save `last`, delete the checkpoints that are not kept. Returns their paths.

        The saves whose ids are `needed` stay for now.
        """
        spared = self.ownership.spared(listing, self._ahead_of(last, listing), restored_ids)
        listing = listing.without(spared)
        if self.max_to_keep is None:
            return []
        useless = [entry for entry in listing.own if entry.save_id in self.incomplete]
        listing = listing.without({entry.path for entry in useless})
        saved, deleted = self.saved(listing.own), []
        for entry in useless + listing.prunable(self.max_to_keep, self.keep, saved):
            if entry.save_id in needed:
                continue
            self._check_metric_names(saved)
            with litter_warning(entry.path):
                if table.writable(entry.format).delete(self.store, entry):
                    deleted.append(entry.path)
        return deleted

    def _ahead_of(self, last: RunEntry, listing: Listing) -> list[RunEntry]:
        """The checkpoints from further on in training than a save."""
        if self.ownership.has_steps or last.head is None:
            return [entry for entry in listing.own if self.step_of(entry) > self.step_of(last)]
        # The next free number is always the highest. The count of saves is a weaker sign, so it
        # is heeded only for those that would go.
        kept = self.max_to_keep or len(listing.own)
        would_go = listing.prunable(kept, self.keep, self.saved(listing.own))
        return [e for e in would_go if e.head and e.head.save_counter > last.head.save_counter]

    def _check_metric_names(self, saved: list[Saved]) -> None:
        known = sorted({name for one in saved for name in one.metrics})
        for policy in self.keep:
            if isinstance(policy, Best) and policy.metric not in known:
                self._warn_once(
                    f"Pruning {self.path} with none kept as best: no save has the metric "
                    f"{policy.metric!r}. The saved metrics are: {listed(known) or 'none'}.",
                    cause=policy.metric,
                )

    def _warn_once(self, message: str, cause: str | None = None) -> None:
        if (cause or message) not in self._warned:
            self._warned.add(cause or message)
            warn(message)

    def step_of(self, entry: RunEntry) -> int:
        """The number in an entry's name."""
        found = self._pattern.fullmatch(entry.name)
        return int(found[1]) if found else number_of(entry.name) or 0


class RunDestination(Destination):
    """One step's place in a run folder. The folder is scanned once, swept, and then pruned.

    Attributes:
        step: The number in its name.
    """

    def __init__(
        self, run: RunFolder, path: str, step: int, restored_ids: Set[str], listing: Listing | None
    ) -> None:
        super().__init__(run.store, path)
        self.step, self._run, self._listing = step, run, listing
        self._restored_ids = frozenset(restored_ids)

    def disk(self, rendezvous: Rendezvous) -> Disk:
        return self._run.disk_of(rendezvous.rank, rendezvous.size)

    def check(self, format: Format) -> None:
        if self.store.is_alias(self.path):
            cause = "Not saving through a link, which may lead into another run. Remove it"
            raise FileExistsError(errno.EEXIST, cause, self.path)
        there = None if format.native else format.inspect(self.store, self.path)
        if there is not None and there.head is not None and not there.ours:
            cause = f"Not saving over a checkpoint that {format.title} wrote. Save a later step"
            raise FileExistsError(errno.EEXIST, cause, self.path)
        super().check(format)

    def prepare(self) -> Listing:
        self._listing = self._listing or self._run.scan_for_save()
        self._run.sweep(self._listing)  # Before writing, since litter may be what fills the disk.
        return self._listing

    def before_commit(self, head: Head) -> None:
        assert self._listing is not None
        finite = [entry for entry in self._listing.sound if entry.head and entry.head.finite]
        if head.finite is False and [entry.path for entry in finite] == [self.path]:
            cause = (
                f"Not replacing the run's only finite checkpoint with one that has NaN or infinity "
                f"in {listed(head.not_finite, 3)}. Call manager.rollback(), or save another step"
            )
            raise FileExistsError(errno.EEXIST, cause, self.path)
        self._run.ownership.note_written(self.store.split(self.path)[1], head.save_id)

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        run = self._run
        needed, mirror = (
            run.follower.note_save(rendezvous, saved) if run.follower else (set(), None)
        )
        listing, deleted = Listing(run.path), []
        if self._listing is not None:  # Only a leader has scanned.
            run.ownership.note_written(saved.name, saved.save_id)
            listing = self._listing.with_saved(saved)
            deleted = run.prune(listing, saved, self._restored_ids, needed)
        if job.is_relayed(run.options):
            run.share(rendezvous, lambda: listing.without(deleted))
        return Tidied(tuple(deleted), mirror)
