"""The one owner of a manager's run folder: listing, sweeping, flagging and pruning it."""

import errno
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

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
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.ownership import Ownership
from keepstep.saving.request import Destination
from keepstep.storage.locate import Location, locate


class RunFolder:
    """The entries called `<name>-<number>` in a directory. Nothing else there is touched."""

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
        self._name, self._pattern = name, re.compile(re.escape(name) + "-(-?[0-9]+)")
        self._damaged: dict[tuple[str, str], str] = {}
        self._warned: set[str] = set()
        self._from_first_rank = Listing(self.path)
        if options and options.io_device:
            self.scan_on_first_rank()

    def listing(self) -> Listing:
        """What is there now. A rank that must not touch storage has it as it was last told."""
        if job.relays(job.world_of(self.options).rank, self.options):
            listing = self._from_first_rank
        else:
            listing = self._scan()
        return listing.with_damage(self._damaged)

    def scan_on_first_rank(self) -> Listing:
        """What rank 0 finds there now, without the damage that was noted. All ranks have to ask."""
        with job.meet(self.options) as rendezvous:
            return self.share(rendezvous, self._scan)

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
            return max(taken, default=0) + 1

        number = job.decide(self.options, "numbering a save", next_number) if step is None else step
        path = self.store.join(self.path, f"{self._name}-{number}")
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
                f"finished checkpoints called {self._name}-<step>. If they are this run's, stop "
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

    def prune(self, listing: Listing, step: int, restored_ids: Set[str]) -> list[str]:
        """After a save, delete the checkpoints that are not to be kept. Returns their paths."""
        spared = self.ownership.spared(listing, lambda e: self.step_of(e) > step, restored_ids)
        listing = listing.without(spared)
        if self.max_to_keep is None:
            return []
        saved, deleted = self.saved(listing.own), []
        for entry in listing.prunable(self.max_to_keep, self.keep, saved):
            self._check_metric_names(saved)
            with litter_warning(entry.path):
                if table.writable(entry.format).delete(self.store, entry):
                    deleted.append(entry.path)
        return deleted

    def _scan(self) -> Listing:
        listing = scanning.scan(self.store, self.path, self._pattern.fullmatch)
        self.ownership.note_look(listing)
        return listing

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

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> list[str]:
        listing, deleted = Listing(self._run.path), []
        if self._listing is not None:  # Only rank 0 has scanned.
            listing = self._listing.with_saved(saved)
            deleted = self._run.prune(listing, self.step, self._restored_ids)
        if self._run.options and self._run.options.io_device:
            self._run.share(rendezvous, lambda: listing.without(deleted))
        return deleted
