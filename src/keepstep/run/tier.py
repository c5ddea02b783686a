"""One place that holds a run's checkpoints: listing, sweeping, pinning and pruning it."""

import errno
import os
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import msgspec

from keepstep import job
from keepstep.catalog import lineage, scanning
from keepstep.catalog.lineage import AttemptRecord
from keepstep.catalog.listing import Listing
from keepstep.catalog.lookalikes import lookalikes
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.leases import litter_warning
from keepstep.formats.plan import VerifiedLinks
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions
from keepstep.policies import Best
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.retention import Retention, Verdict
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import Code, warn
from keepstep.storage.locate import Location, locate


class Tier:
    """The entries called `<name>-<step>` in a folder. Nothing else there is touched.

    Attributes:
        shared: The folder as rank 0 last showed it to all ranks.
        links: What incremental saves have verified of the files here.
    """

    def __init__(
        self,
        directory: Location,
        name: str,
        retention: Retention,
        options: CheckpointOptions | None,
    ) -> None:
        if not isinstance(name, str) or not name or re.search(r"[/\\\0]", name):
            raise ValueError(f"checkpoint_name must be a plain file name, not {name!r}.")
        self.store, self.path = locate(directory, options)
        self.name, self.retention, self.options = name, retention, options
        self.shared, self.links = Listing(self.path), VerifiedLinks()
        self._pattern = re.compile(re.escape(name) + lineage.NAME_ENDING)
        self._damaged: dict[tuple[str, str], str] = {}
        self._warned: set[str] = set()

    def path_for(self, step: int, tag: str = "") -> str:
        """Where a step is saved. A `tag` of six hex digits gives it another name than the usual."""
        return self.store.join(self.path, f"{self.name}{tag and '-alt'}{tag}-{step}")

    def holds(self, path: str) -> bool:
        """Whether a path is one of this folder's entries, or leads to one."""
        folders = os.path.dirname(path), os.path.dirname(os.path.realpath(path))
        return os.path.realpath(self.path) in map(os.path.realpath, folders)

    def is_own_name(self, name: str) -> bool:
        """Whether a name is that of one of the manager's checkpoints."""
        return self._pattern.fullmatch(name) is not None

    def listing(self) -> Listing:
        """What is there now. A rank that must not touch storage has it as it was last shared."""
        is_relayed = job.relays(job.world_of(self.options).rank, self.options)
        return self.with_damage(self.shared if is_relayed else self.scan())

    def scan(self) -> Listing:
        """What this rank finds there now, without the damage that was noted."""
        return scanning.scan(self.store, self.path, self.is_own_name)

    def scan_for_save(self) -> Listing:
        """The one scan of a save, which no entry can fail."""
        listing = scanning.scan_for_save(self.store, self.path, self.is_own_name)
        return self.with_damage(listing)

    def share(self, rendezvous: Rendezvous, get: Callable[[], Listing]) -> Listing:
        """Give all ranks a listing of rank 0's, each with the paths as it spells them."""

        def contents() -> tuple[list[RunEntry], Sequence[AttemptRecord]]:
            listing = get()
            return listing.checkpoints, listing.decisions

        entries, decisions = rendezvous.decide("listing a run", contents)
        if rendezvous.rank:
            entries = self.respelled(msgspec.convert(entries, list[RunEntry]))
            decisions = msgspec.convert(decisions, list[AttemptRecord])
        self.shared = Listing(self.path, entries, decisions=decisions)
        return self.shared

    def respelled(self, entries: Sequence[RunEntry]) -> list[RunEntry]:
        """Another rank's entries, with the paths that they have on this one."""
        return [replace(entry, path=self.store.join(self.path, entry.name)) for entry in entries]

    def with_damage(self, listing: Listing) -> Listing:
        """A listing with the damage that has been noted."""
        return listing.with_damage(self._damaged)

    def note_damage(self, entry: RunEntry, fault: str | None) -> None:
        """Remember damage that only reading the data shows, or with `None` that there is none."""
        if fault is None:
            self._damaged.pop((entry.path, entry.save_id), None)
        else:
            self._damaged[entry.path, entry.save_id] = fault
            self.links.by_save = {}  # Other checkpoints may share the damaged file.

    def warn_before_fresh_start(self) -> None:
        """Point out what may be the checkpoints of this run, though none can be resumed from."""
        if scanning.inspect(self.store, self.path).is_checkpoint:
            raise ValueError(
                f"{self.path} is a checkpoint, not a run folder. Give the manager the folder "
                "above it, or restore it with Checkpoint.restore."
            )
        self._warn_of_lookalikes(lookalikes(self.store, self.path, self._pattern.match))

    def warn_of_other_names(self) -> None:
        """Likewise for a mere question, which may be asked while the first save is under way."""
        others = lookalikes(self.store, self.path, lambda name: False)
        self._warn_of_lookalikes([name for name in others if not self._pattern.match(name)])

    def sweep(self, listing: Listing) -> None:
        """Remove what dead writers left, flag damage, and say what cannot be looked at."""
        for entry in listing.entries:
            if entry.state is EntryState.UNREADABLE:
                self.warn_once(
                    "unreadable-checkpoint",
                    f"{entry.path} cannot be read, so it is neither pruned nor counted, and may "
                    f"stop this run from being resumed. Repair it or move it away. {entry.fault}",
                )
            if not entry.ours or entry.alias:
                continue
            format = table.writable(entry.format)
            with litter_warning(entry.path):
                format.sweep(self.store, entry)
                if entry.state is EntryState.DAMAGED and not entry.flagged:
                    was_reported = (entry.path, entry.save_id) in self._damaged  # By a restore.
                    if format.flag(self.store, entry, entry.fault) and not was_reported:
                        warn("damaged-checkpoint", f"Flagged {entry.path}. {entry.fault}")

    def may_replace(self, old: RunEntry, new: Head) -> bool:
        """Whether a save may take the place of what is at a path."""
        if not old.is_checkpoint or old.save_id == new.save_id:
            return True
        if new.lineage is None:  # An earlier release saved it, and a mirror is catching up.
            return old.head is None or (old.head.lineage is None and old.head.order < new.order)
        if old.head is None:  # Nothing tells whose it was, but a run that resumed has passed it.
            return old.ours and bool(new.lineage.resumed_from)
        if not lineage.supersedes(new.lineage, old) or old.head.order > new.order:
            return False
        loses_finite = new.finite is False and old.head.finite is not False
        loses_best = self.retention.would_lose_best(old, new)
        return old.state is EntryState.DAMAGED or not (loses_finite or loses_best)

    def check_before_commit(
        self, path: str, new: Head, format: Format, old: RunEntry | None
    ) -> None:
        """Raise `EBUSY` unless a save may be published. `old` is what a scan found at its path."""
        # In this order: a rival that has just finished is then seen by its checkpoint.
        has_rival = format.has_rival(self.store, path, new.save_id)
        now = format.inspect(self.store, path) or RunEntry(path, EntryState.ABSENT)
        if old is not None and now.is_checkpoint and old.save_id == now.save_id:
            now = old  # It has the damage that was noted, and the pins in any format.
        if has_rival or not self.may_replace(now, new):
            raise OSError(errno.EBUSY, "Another checkpoint or another process has this name", path)

    def prune(
        self,
        listing: Listing,
        last: RunEntry,
        needed: Set[str] = frozenset(),
        useless: Set[str] = frozenset(),
    ) -> list[str]:
        """Pin or delete the checkpoints that the save `last` supersedes. Returns the deleted paths.

        Args:
            listing: The folder, with that save in it.
            last: That save.
            needed: The ids of the saves that must stay for now.
            useless: The ids of those that cannot be restored any more.
        """
        own, order = lineage.lineage_of(last), lineage.head_of(last).order
        older = (entry for entry in listing.own if lineage.head_of(entry).order <= order)
        superseded = [entry for entry in older if lineage.supersedes(own, entry)]
        entries = [entry for entry in superseded if entry.save_id not in useless]
        if not entries or entries[-1].save_id != last.save_id:  # It is damaged or gone by now.
            return []
        verdicts = self.retention.review(entries)
        doomed = self.retention.prunable(entries, verdicts)
        if self.retention.max_to_keep is not None:
            doomed += [entry for entry in superseded if entry.save_id in useless]
        self._update_pins(entries, verdicts)
        deleted = []
        if doomed := [entry for entry in doomed if entry.save_id not in needed]:
            self._check_metric_names(entries)
        for entry in doomed:
            with litter_warning(entry.path):
                if table.writable(entry.format).delete(self.store, entry):
                    deleted.append(entry.path)
        return deleted

    def pin(self, entry: RunEntry, pins: Set[str]) -> None:
        """Durably record that policies keep a checkpoint."""
        for pin in sorted(pins):
            try:
                table.writable(entry.format).pin(self.store, entry.path, pin)
            except FileNotFoundError:  # The checkpoint has been deleted.
                return
            except OSError as error:
                self.warn_once(
                    "history-not-written",
                    f"Could not record that {entry.path} is to be kept: {error}. This manager "
                    "keeps it anyway, and a later save will try again.",
                    cause="pin",
                )

    def warn_once(self, code: Code, message: str, cause: str | None = None) -> None:
        """Warn, unless this tier has done so with the same `cause`, or else the same message."""
        if (cause or message) not in self._warned:
            self._warned.add(cause or message)
            warn(code, message)

    def _update_pins(self, entries: list[RunEntry], verdicts: list[Verdict]) -> None:
        changed = [(e, v.pins) for e, v in zip(entries, verdicts, strict=True) if e.pins != v.pins]
        changed = [(entry, pins) for entry, pins in changed if not entry.alias]
        for entry, pins in changed:  # A new best is pinned before the old one is released.
            self.pin(entry, pins - entry.pins)
        for entry, pins in changed:
            with litter_warning(entry.path):
                for pin in entry.pins - pins:
                    format = table.writable(entry.format)
                    self.store.delete(format.pin_path(self.store, entry.path, pin))

    def _warn_of_lookalikes(self, names: list[str]) -> None:
        if names:
            self.warn_once(
                "unrecognized-checkpoints",
                f"Starting afresh, though {self.path} has {listed(names)}: not keepstep's, or not "
                f"finished checkpoints called {self.name}-<step>. If they are this run's, stop "
                "it: wait for a copy or a mount to complete, pass their prefix as "
                "checkpoint_name=, or restore one in init_fn. If not, give this run a folder of "
                "its own. What a first save that was killed has left needs nothing done.",
            )

    def _check_metric_names(self, entries: list[RunEntry]) -> None:
        known = sorted({name for entry in entries for name in lineage.head_of(entry).metrics})
        for policy in self.retention.policies:
            if isinstance(policy, Best) and policy.metric not in known:
                self.warn_once(
                    "metric-missing",
                    f"Pruning {self.path} with none kept as best: no save has the metric "
                    f"{policy.metric!r}. The saved metrics are: {listed(known) or 'none'}.",
                    cause=f"metric {policy.metric}",
                )
