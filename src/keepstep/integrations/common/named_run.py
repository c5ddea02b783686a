"""A run whose checkpoints the trainer names and deletes itself, as Lightning does.

A job *supersedes* the checkpoints of its run that it has saved itself, or that existed when it
resumed. It may overwrite or delete those, but not the checkpoints of another job.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

import keepstep
from keepstep import job
from keepstep.catalog import lineage, scanning
from keepstep.catalog.listing import Listing
from keepstep.checkpoint.functional import save_tree
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.native.checkpoint_copy import CopyJob, KnownFiles, copy_checkpoint
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.integrations.common.resume_checks import RunCheckpoint
from keepstep.integrations.common.storage import SavedTree, Storage
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions, alone
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import Disk
from keepstep.run.attempt import Attempt
from keepstep.runtime import log
from keepstep.runtime.errors import CorruptError, NotFoundError
from keepstep.runtime.warnings import warn
from keepstep.saving.request import Destination, Prepared, Tidied
from keepstep.storage.locate import Located, locate
from keepstep.storage.progress_bar import ProgressListener

Loaded = TypeVar("Loaded")


class NamedRun:
    """Saves a run's checkpoints at paths that the trainer chooses, without a manager.

    The saves start a new run, unless `continue_from` is called first.
    """

    def __init__(self, options: CheckpointOptions | None) -> None:
        self._options, self._attempt = alone(options), Attempt()
        self._latest_folder: str | None = None

    def take_latest(self) -> RunCheckpoint | None:
        """Return the run folder's checkpoint that was saved or continued since the last call."""
        folder, self._latest_folder, head = self._latest_folder, None, self._attempt.last
        if folder is None or head is None:
            return None
        return RunCheckpoint(folder, head, self._attempt.lineage)

    def continue_from(self, path: str, folders: Iterable[str]) -> None:
        """Continue the run of the checkpoint at `path`.

        Later saves supersede that run's checkpoints beside `path` and in `folders`.
        """
        restored = scanning.inspect(*locate(path, self._options))
        if restored.head is None or not restored.ours:
            return
        listing = _scan_series(path, [os.path.dirname(restored.path), *folders], self._options)
        if all(entry.save_id != restored.save_id for entry in listing.entries):
            listing = listing.with_saved(restored)
        for run_id, entries in listing.runs.items():
            if any(entry.save_id == restored.save_id for entry in entries):
                self._attempt.resume(listing, listing.of_run(run_id), restored.head)
                self._latest_folder = os.path.dirname(restored.path)

    def save(
        self,
        path: str,
        tree: object,
        options: CheckpointOptions | None,
        *,
        step: int | None,
        metrics: Mapping[str, float],
        is_in_run_folder: bool,
    ) -> None:
        """Save `tree` at exactly `path`, and return when the checkpoint is durable.

        Args:
            path: Where to save. Another job's checkpoint there is first copied to another name.
            tree: The objects to save.
            options: The options of this save, which also determine the ranks that take part.
            step: The step to record in the manifest.
            metrics: The metrics to record in the manifest.
            is_in_run_folder: Whether the trainer manages the folder of `path`. Only then is the
                run's history written there.
        """
        located = Located(*locate(path, self._options, is_written=True))
        destination = _NamedDestination(located, self._attempt, is_in_run_folder)
        earlier = self._attempt.last
        save_tree(destination, tree, options, step=step, metrics=metrics)
        is_recorded = is_in_run_folder and self._attempt.last is not earlier
        self._latest_folder = os.path.dirname(located) if is_recorded else None

    def delete(self, path: str) -> None:
        """Delete the symlink or checkpoint at `path`, unless another run or job has saved it."""
        store, target = locate(path, self._options, is_written=True)
        if os.path.isfile(target):  # The trainer has written this file, which may be truncated.
            store.delete(target)
            return
        with contextlib.suppress(NotFoundError):
            if store.is_alias(target) or self._may_delete(scanning.inspect(store, target)):
                keepstep.delete(target, options=self._options)

    def _may_delete(self, existing: RunEntry) -> bool:
        return not self._attempt.is_settled or not _must_stay(existing, self._attempt)


@dataclass(frozen=True)
class Fallback:
    """Finds a run's latest usable checkpoint, where the trainer would go by a name or a file's age.

    Args:
        storage: Where the checkpoints are.
        is_resumable: Returns whether a checkpoint holds training state, and not only weights.
        has_own_checkpoints: Returns whether a folder has checkpoints in the trainer's own format.
    """

    storage: Storage
    is_resumable: Callable[[SavedTree], bool]
    has_own_checkpoints: Callable[[str], bool]

    def newest(self, name: str, folders: list[str]) -> str | None:
        """Return the newest resumable checkpoint in `folders` that is named like `name`, if any."""
        if not folders:
            return None
        found = self._newest_in(self._scan(os.path.join(folders[0], name), folders))
        return None if found is None else found.path

    def load_latest(
        self,
        path: str,
        load: Callable[[str], Loaded],
        other_folders: Iterable[str],
        *,
        is_users_choice: bool,
    ) -> tuple[str, Loaded] | None:
        """Load the run's latest checkpoint, given a `path` that should be it, such as `last.ckpt`.

        Another checkpoint is loaded if `path` is damaged or unfinished, or if it was saved by
        another run or by a job that has since been replaced.

        Args:
            path: An absolute path, such as that of `last.ckpt`.
            load: Loads the checkpoint at a path.
            other_folders: The run's other folders, which are searched too.
            is_users_choice: Whether the user passed `path`, and so has chosen its run.

        Returns:
            The path that was loaded and what `load` returned, or `None` if the run was killed
            during its first save.
        """
        store, target = locate(path, self.storage.options)
        if not (store.exists(target) or store.is_alias(target)):
            return path, load(path)
        folder, requested = store.split(target)[0], scanning.inspect(store, target)
        listing = self._scan(target, [folder, *other_folders])
        for run_id, entries in listing.runs.items() if is_users_choice else ():
            if any(entry.save_id == requested.save_id for entry in entries):
                listing = listing.of_run(run_id)
        if (replacement := self._replacement_for(requested, listing)) is not None:
            path = target = replacement.path
        try:
            return path, load(path)
        except (CorruptError, NotFoundError) as error:
            others = [entry.path for entry in listing.candidates() if entry.path != target]
            if (found := self._load_first_intact(others, load)) is not None:
                warn(
                    "damaged-checkpoint",
                    f"Resuming from {found[0]}, since {target} cannot be used. {error}",
                )
                return found
            is_unfinished = isinstance(error, NotFoundError) and not store.is_alias(target)
            if others or self.has_own_checkpoints(folder) or not is_unfinished:
                raise
            return None

    def _load_first_intact(
        self, paths: list[str], load: Callable[[str], Loaded]
    ) -> tuple[str, Loaded] | None:
        for path in paths:
            try:
                if self._can_resume_from(path):
                    return path, load(path)
            except CorruptError as damage:
                warn("damaged-checkpoint", f"Skipping {path}. {damage}")
        return None

    def _scan(self, path: str, folders: list[str]) -> Listing:
        """List the checkpoints in `folders` that are named like `path`.

        If they belong to several runs, any run that has saved only weights is left out.
        """
        listing = _scan_series(path, folders, self.storage.options)
        for entries in listing.runs.values() if len(listing.runs) > 1 else ():
            valid = [entry for entry in reversed(entries) if entry.state is EntryState.COMMITTED]
            with contextlib.suppress(CorruptError, NotFoundError):
                if valid and not any(self._can_resume_from(entry.path) for entry in valid):
                    listing = listing.without({entry.path for entry in entries})
        return listing

    def _newest_in(self, listing: Listing) -> RunEntry | None:
        valid = (entry for entry in listing.candidates() if entry.state is EntryState.COMMITTED)
        return next((entry for entry in valid if self._can_resume_from(entry.path)), None)

    def _replacement_for(self, requested: RunEntry, listing: Listing) -> RunEntry | None:
        """Return the checkpoint to load instead of `requested`, or `None` to load `requested`.

        It is replaced if another run saved it, or a job that the latest checkpoint does not
        supersede.
        """
        if requested.head is None or not requested.ours:
            return None
        if all(entry.save_id != requested.save_id for entry in listing.entries):
            return None  # The path is a symlink whose target is outside the run's folders.
        if (latest := self._newest_in(listing)) is None:
            return None
        scanning.warn_of_fork(listing, latest)
        own, other = (lineage.head_of(entry).lineage for entry in (latest, requested))
        if own == other or (own is not None and lineage.supersedes(own, requested)):
            return None
        return latest

    def _can_resume_from(self, path: str) -> bool:
        with self.storage.open(path) as saved:
            return self.is_resumable(saved)


def _scan_series(path: str, folders: Iterable[str], options: CheckpointOptions | None) -> Listing:
    """List keepstep's checkpoints in `folders` that are in the same series as `path`.

    Names are in one series if they share the prefix before a step number, or else a suffix such as
    `.ckpt`. Symlinks are left out.
    """
    series, entries = lineage.series_of(os.path.basename(path)), dict[str, RunEntry]()
    for folder in folders:
        found = scanning.scan(*locate(folder, options), lambda n: lineage.series_of(n) == series)
        entries |= {e.path: e for e in found.checkpoints if e.ours and not e.alias}
    return Listing(os.path.dirname(path), list(entries.values()))


def _must_stay(existing: RunEntry, attempt: Attempt) -> bool:
    """Return whether `existing` is a valid checkpoint that this job has not superseded."""
    is_valid = existing.state is EntryState.COMMITTED and existing.ours
    return is_valid and not lineage.supersedes(attempt.lineage, existing)


class _NamedDestination(Destination):
    """Saves at exactly one path. Another job's checkpoint there is copied to another name first."""

    def __init__(self, path: Located, attempt: Attempt, is_in_run_folder: bool) -> None:
        super().__init__(path.store, str(path))
        self._attempt, self._is_in_run_folder = attempt, is_in_run_folder
        self._folder, self._name = self.store.split(self.path)
        self._listing = Listing(self._folder)

    def prepare(self) -> Prepared:
        series = lineage.series_of(self._name)
        with contextlib.suppress(PermissionError):
            self._listing = scanning.scan_for_save(
                self.store, self._folder, lambda name: lineage.series_of(name) == series
            )
        return Prepared(self._attempt.with_orders_seen(self._listing), [])

    def conclude(self, head: Head, format: Format) -> Head:
        existing = scanning.inspect(self.store, self.path)
        if existing.format == NATIVE and _must_stay(existing, self._attempt):
            self._copy_aside(existing)
        return structs.replace(head, lineage=self._attempt.lineage)

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        # The format cannot record which run a save belongs to.
        if lineage.head_of(saved).lineage is None:
            return Tidied()
        self._attempt.record_save(lineage.head_of(saved))
        if self._is_in_run_folder and rendezvous.rank == 0:
            with contextlib.suppress(OSError):
                self._attempt.record(self.store, self._folder)
            self._attempt.warn_of_other_runs(self._folder, self._listing.own)
        return Tidied()

    def _copy_aside(self, existing: RunEntry) -> None:
        """Copy another job's checkpoint to a name that is derived from that job.

        Two jobs that overwrite each other in turn therefore leave only one copy each.
        """
        own = lineage.head_of(existing).lineage
        tag = checksum((own.attempt if own else existing.save_id).encode())[:6]
        stem, suffix = os.path.splitext(self._name)
        aside = Located(self.store, self.store.join(self._folder, f"{stem}-alt{tag}{suffix}"))
        source, progress = Located(self.store, self.path), ProgressListener()
        self.store.make_folder(aside, self.store.permissions([self.path]))
        kept = KeptPermissions.of(self.store, self.path)
        try:
            with job.new_rendezvous(alone(None)) as rendezvous:
                how = rendezvous, progress, Disk(), None, KnownFiles()
                copy_checkpoint(CopyJob(source, aside, existing.save_id, *how, kept=kept))
        except (CorruptError, NotFoundError):
            # The checkpoint is damaged or gone, so there is nothing to keep.
            self.store.remove_folder(aside)
            return
        log.notice(f"{self.path} held another job's checkpoint, which is now at {aside}")
