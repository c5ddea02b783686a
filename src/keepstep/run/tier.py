"""`Tier`: a run folder or its mirror, with the code that lists, pins and prunes its checkpoints.

`retention.py` explains pins, and `catalog/lineage.py` explains when a checkpoint is superseded.
"""

import errno
import os
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import msgspec

from keepstep import job
from keepstep.catalog import history, lineage, scanning
from keepstep.catalog.lineage import AttemptRecord
from keepstep.catalog.listing import Listing
from keepstep.catalog.lookalikes import lookalikes
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.leases import warn_if_cleanup_fails
from keepstep.formats.write_plan import VerifiedLinks
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions
from keepstep.policies import Best
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.retention import Retention, Verdict
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import current_scope
from keepstep.storage.locate import Location, locate


class Tier:
    """Manages the entries called `<name>-<step>` in a folder, and touches nothing else there.

    Attributes:
        shared: The listing that rank 0 last sent to all ranks.
        links: The files here that incremental saves have verified, and may link.
        first_step: The step at which a run could first save, if its loop has said so.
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
        self.store, self.path = locate(directory, options, is_written=True)
        self.name, self.retention, self.options = name, retention, options
        self.shared, self.links = Listing(self.path), VerifiedLinks()
        self.first_step: int | None = None
        self._pattern = re.compile(re.escape(name) + lineage.NAME_ENDING)
        self._damaged: dict[tuple[str, str], str] = {}
        # A mirror's tier warns on another thread, so the tier keeps its manager's `harmless=`.
        self._warnings = current_scope().fresh()

    def path_for(self, step: int, tag: str = "") -> str:
        """The path for a step. A `tag` of six hex digits selects an alternative name."""
        return self.store.join(self.path, f"{self.name}{tag and '-alt'}{tag}-{step}")

    def holds(self, path: str) -> bool:
        """Whether a path is an entry of this folder, or a symlink to one."""
        folders = os.path.dirname(path), os.path.dirname(os.path.realpath(path))
        return os.path.realpath(self.path) in map(os.path.realpath, folders)

    def is_own_name(self, name: str) -> bool:
        """Whether a name has the form of this manager's checkpoint names."""
        return self._pattern.fullmatch(name) is not None

    def listing(self) -> Listing:
        """Scan the folder, and mark the checkpoints that are known to be damaged.

        A rank that does its I/O through rank 0 cannot scan, and gets `shared` instead.
        """
        is_relayed = job.relays(job.world_of(self.options).rank, self.options)
        return self.with_damage(self.shared if is_relayed else self.scan())

    def scan(self) -> Listing:
        """List the folder on this rank, without adding what `record_damage` has recorded."""
        return scanning.scan(self.store, self.path, self.is_own_name)

    def scan_for_save(self) -> Listing:
        """List the folder for a save. An unreadable entry does not make this raise."""
        listing = scanning.scan_for_save(self.store, self.path, self.is_own_name)
        return self.with_damage(listing)

    def share(self, rendezvous: Rendezvous, get: Callable[[], Listing]) -> Listing:
        """On all ranks: return the listing that `get` returns on rank 0, and store it as `shared`.

        Each rank gets the entries with paths under its own path for the folder.
        """

        def contents() -> tuple[list[RunEntry], Sequence[AttemptRecord]]:
            listing = get()
            return listing.checkpoints, listing.decisions

        entries, decisions = rendezvous.decide("listing a run", contents)
        if rendezvous.rank:
            entries = self.with_own_paths(msgspec.convert(entries, list[RunEntry]))
            decisions = msgspec.convert(decisions, list[AttemptRecord])
        self.shared = Listing(self.path, entries, decisions=decisions)
        return self.shared

    def with_own_paths(self, entries: Sequence[RunEntry]) -> list[RunEntry]:
        """Return another rank's entries, with their paths moved under this rank's folder."""
        return [replace(entry, path=self.store.join(self.path, entry.name)) for entry in entries]

    def with_damage(self, listing: Listing) -> Listing:
        """Return `listing` with the checkpoints passed to `record_damage` marked as damaged."""
        return listing.with_damage(self._damaged)

    def record_damage(self, entry: RunEntry, damage: str | None) -> None:
        """Remember damage that was found by reading a checkpoint's data. `None` clears it."""
        if damage is None:
            self._damaged.pop((entry.path, entry.save_id), None)
        else:
            self._damaged[entry.path, entry.save_id] = damage
            self.links.by_save = {}  # Other checkpoints may share the damaged file.

    def warn_before_new_run(self) -> None:
        """Before a run starts from scratch, warn about entries that look like checkpoints.

        Raises `ValueError` if the folder is itself a checkpoint.
        """
        if scanning.inspect(self.store, self.path).is_checkpoint:
            raise ValueError(
                f"{self.path} is a checkpoint, not a run folder. Give the manager the folder "
                "above it, or restore it with Checkpoint.restore."
            )
        found = lookalikes(self.store, self.path, self._pattern.match)
        if self.first_step is None or not self._is_killed_first_save(found, self.first_step):
            self._warn_of_lookalikes(found)

    def _is_killed_first_save(self, names: list[str], step: int) -> bool:
        """Whether these names are only an unfinished save of `step`, with no history beside it."""
        first = self.path_for(step)
        return (
            names == [self.store.split(first)[1]]
            and scanning.inspect(self.store, first).state is EntryState.UNFINISHED
            and history.FOLDER not in self.store.names(self.path)
        )

    def warn_of_other_names(self) -> None:
        """Warn about entries that look like checkpoints, except those named like this manager's.

        An entry with such a name may be a first save that is still in progress.
        """
        others = lookalikes(self.store, self.path, lambda name: False)
        self._warn_of_lookalikes([name for name in others if not self._pattern.match(name)])

    def remove_leftovers(self, listing: Listing) -> None:
        """Remove the files that killed saves have left, before a new save.

        This also writes a marker file into damaged checkpoints, and warns about unreadable entries.
        """
        for entry in listing.entries:
            if entry.state is EntryState.UNREADABLE:
                self._warnings.warn(
                    "unreadable-checkpoint",
                    f"{entry.path} cannot be read, so it is neither pruned nor counted, and may "
                    f"stop this run from being resumed. Repair it or move it away. {entry.error}",
                    once=(entry.path, entry.error),
                )
            if not entry.ours or entry.alias:
                continue
            format = table.writable(entry.format)
            with warn_if_cleanup_fails(entry.path):
                format.remove_leftovers(self.store, entry)
                if entry.state is EntryState.DAMAGED and not entry.flagged:
                    # A restore has already warned about recorded damage.
                    was_reported = (entry.path, entry.save_id) in self._damaged
                    if format.flag(self.store, entry, entry.error) and not was_reported:
                        self._warnings.warn(
                            "damaged-checkpoint", f"Flagged {entry.path}. {entry.error}"
                        )

    def may_replace(self, old: RunEntry, new: Head) -> bool:
        """Whether the save with the header `new` may replace the entry `old` at its path."""
        if not old.is_checkpoint or old.save_id == new.save_id:
            return True
        # `new` has no lineage only when a mirror copies a checkpoint that was saved without one.
        if new.lineage is None:
            return old.head is None or (old.head.lineage is None and old.head.order < new.order)
        # The old checkpoint's header is unreadable, so its run is unknown. A run that has resumed
        # has already skipped it as damaged, and may replace it.
        if old.head is None:
            return old.ours and bool(new.lineage.resumed_from)
        if not lineage.supersedes(new.lineage, old) or old.head.order > new.order:
            return False
        loses_finite = new.finite is False and old.head.finite is not False
        loses_best = self.retention.would_lose_best(old, new)
        return old.state is EntryState.DAMAGED or not (loses_finite or loses_best)

    def check_before_commit(
        self, path: str, new: Head, format: Format, old: RunEntry | None
    ) -> None:
        """Raise `EBUSY` if the save `new` must not replace what is at `path` now.

        It also raises if another process is saving there. `old` is what an earlier scan found at
        the path.
        """
        # The order matters: a concurrent writer that finishes between these two calls is then
        # detected by its checkpoint.
        has_rival = format.has_rival(self.store, path, new.save_id)
        now = format.inspect(self.store, path) or RunEntry(path, EntryState.ABSENT)
        if old is not None and now.is_checkpoint and old.save_id == now.save_id:
            now = old  # The scan's entry has the recorded damage, and the pins in any format.
        if has_rival or not self.may_replace(now, new):
            raise OSError(errno.EBUSY, "Another checkpoint or another process has this name", path)

    def prune(
        self,
        listing: Listing,
        last: RunEntry,
        needed: Set[str] = frozenset(),
        unrestorable: Set[str] = frozenset(),
    ) -> list[str]:
        """Pin or delete the checkpoints that the save `last` supersedes. Returns the deleted paths.

        Args:
            listing: The folder's listing, including `last`.
            last: The newest save.
            needed: The ids of the saves that must stay for now.
            unrestorable: The ids of the saves that can no longer be restored.
        """
        own, order = lineage.lineage_of(last), lineage.head_of(last).order
        older = (entry for entry in listing.own if lineage.head_of(entry).order <= order)
        superseded = [entry for entry in older if lineage.supersedes(own, entry)]
        entries = [entry for entry in superseded if entry.save_id not in unrestorable]
        if not entries or entries[-1].save_id != last.save_id:  # `last` is damaged or gone by now.
            return []
        verdicts = self.retention.review(entries)
        to_delete = self.retention.prunable(entries, verdicts)
        if self.retention.max_to_keep is not None:
            to_delete += [entry for entry in superseded if entry.save_id in unrestorable]
        self._update_pins(entries, verdicts)
        deleted = []
        if to_delete := [entry for entry in to_delete if entry.save_id not in needed]:
            self._check_metric_names(entries)
        for entry in to_delete:
            with warn_if_cleanup_fails(entry.path):
                if table.writable(entry.format).delete(self.store, entry):
                    deleted.append(entry.path)
        return deleted

    def pin(self, entry: RunEntry, pins: Set[str]) -> None:
        """Durably write the pin files `pins`, which record that policies keep a checkpoint."""
        for pin in sorted(pins):
            try:
                table.writable(entry.format).pin(self.store, entry.path, pin)
            except FileNotFoundError:  # The checkpoint has been deleted.
                return
            except OSError as error:
                self._warnings.warn(
                    "history-not-written",
                    f"Could not record that {entry.path} is to be kept: {error}. This manager "
                    "keeps it anyway, and a later save will try again.",
                    once="pin",
                )

    def _update_pins(self, entries: list[RunEntry], verdicts: list[Verdict]) -> None:
        changed = [(e, v.pins) for e, v in zip(entries, verdicts, strict=True) if e.pins != v.pins]
        changed = [(entry, pins) for entry, pins in changed if not entry.alias]
        for entry, pins in changed:  # A new best is pinned before the old one is released.
            self.pin(entry, pins - entry.pins)
        for entry, pins in changed:
            with warn_if_cleanup_fails(entry.path):
                for pin in entry.pins - pins:
                    format = table.writable(entry.format)
                    self.store.delete(format.pin_path(self.store, entry.path, pin))

    def _warn_of_lookalikes(self, names: list[str]) -> None:
        if names:
            self._warnings.warn(
                "unrecognized-checkpoints",
                f"Starting from scratch, although {self.path} has {listed(names)}. Those are not "
                f"keepstep's, or are not finished checkpoints called {self.name}-<step>. If they "
                "are this run's, stop it, and then wait for a copy or a mount to complete, pass "
                "their prefix as checkpoint_name=, or restore one in init_fn. Otherwise give this "
                "run a folder of its own. Files left by a first save that was killed need no "
                "action.",
                once=listed(names),
            )

    def _check_metric_names(self, entries: list[RunEntry]) -> None:
        """Warn if a `Best` policy ranks by a metric that none of the checkpoints has."""
        known = sorted({name for entry in entries for name in lineage.head_of(entry).metrics})
        for policy in self.retention.policies:
            if isinstance(policy, Best) and policy.metric not in known:
                self._warnings.warn(
                    "metric-missing",
                    f"Pruning {self.path} with none kept as best: no save has the metric "
                    f"{policy.metric!r}. The saved metrics are: {listed(known) or 'none'}.",
                    once=(policy.metric,),
                )
