"""Run identity for a trainer that names its checkpoints, and decides itself which to delete."""

import contextlib
import os
from collections.abc import Iterable

from msgspec import structs

from keepstep import job
from keepstep.catalog import lineage, scanning
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.native.copying import CopyJob, KnownFiles, copy_checkpoint
from keepstep.formats.native.replaced import KeptPermissions
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions, alone
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.attempt import Attempt
from keepstep.runtime import log
from keepstep.runtime.errors import CorruptError, NotFoundError
from keepstep.saving.request import Destination, Prepared, Tidied
from keepstep.storage.locate import Located, locate
from keepstep.storage.progress import ProgressListener


def listing_like(path: str, folders: Iterable[str], options: CheckpointOptions | None) -> Listing:
    """keepstep's checkpoints in some folders that are named like a path. Links are left out."""
    series, entries = lineage.series_of(os.path.basename(path)), dict[str, RunEntry]()
    for folder in folders:
        found = scanning.scan(*locate(folder, options), lambda n: lineage.series_of(n) == series)
        entries |= {e.path: e for e in found.checkpoints if e.ours and not e.alias}
    return Listing(os.path.dirname(path), list(entries.values()))


class NamedSaves:
    """The saves of one trainer. They begin a new run, unless `note_resume` is called."""

    def __init__(self, options: CheckpointOptions | None) -> None:
        self._options, self._attempt = alone(options), Attempt()

    def note_resume(self, path: str, folders: Iterable[str]) -> None:
        """Continue the run of a checkpoint, having seen all of that run in some folders."""
        restored = scanning.inspect(*locate(path, self._options))
        if restored.head is None or not restored.ours:
            return
        listing = listing_like(path, [os.path.dirname(restored.path), *folders], self._options)
        if all(entry.save_id != restored.save_id for entry in listing.entries):
            listing = listing.with_saved(restored)
        for run_id, entries in listing.runs.items():
            if any(entry.save_id == restored.save_id for entry in entries):
                self._attempt.resume(listing, listing.of_run(run_id), restored.head)

    def destination(self, path: str, *, is_in_run_folder: bool) -> Destination:
        """Where to save. Only a folder that the trainer manages gets a history."""
        return _NamedDestination(
            Located(*locate(path, self._options)), self._attempt, is_in_run_folder
        )

    def may_delete(self, path: str) -> bool:
        """Whether a path holds no checkpoint of another run's, or of another job's."""
        there = scanning.inspect(*locate(path, self._options))
        return not self._attempt.is_settled or not _must_stay(there, self._attempt)


def _must_stay(there: RunEntry, attempt: Attempt) -> bool:
    is_valid = there.state is EntryState.COMMITTED and there.ours
    return is_valid and not lineage.supersedes(attempt.lineage, there)


class _NamedDestination(Destination):
    """The trainer needs this very path, so another job's checkpoint there gets another name."""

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
        return Prepared(self._attempt.with_order_floor(self._listing), [])

    def conclude(self, head: Head, format: Format) -> Head:
        there = scanning.inspect(self.store, self.path)
        if there.format == NATIVE and _must_stay(there, self._attempt):
            self._copy_aside(there)
        return structs.replace(head, lineage=self._attempt.lineage)

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        if lineage.head_of(saved).lineage is None:  # Its format has no place for one.
            return Tidied()
        self._attempt.note_save(lineage.head_of(saved))
        if self._is_in_run_folder and rendezvous.rank == 0:
            with contextlib.suppress(OSError):
                self._attempt.record(self.store, self._folder)
            self._attempt.warn_of_strangers(self._folder, self._listing.own)
        return Tidied()

    def _copy_aside(self, there: RunEntry) -> None:
        """The new name follows from the writer, so two jobs that take turns leave one copy each."""
        own = lineage.head_of(there).lineage
        tag = checksum((own.attempt if own else there.save_id).encode())[:6]
        stem, suffix = os.path.splitext(self._name)
        aside = Located(self.store, self.store.join(self._folder, f"{stem}-alt{tag}{suffix}"))
        source, progress = Located(self.store, self.path), ProgressListener()
        self.store.make_folder(aside, self.store.permissions([self.path]))
        kept = KeptPermissions.of(self.store, self.path)
        try:
            with job.meet(alone(None)) as rendezvous:
                how = rendezvous, progress, Disk(), None, KnownFiles()
                copy_checkpoint(CopyJob(source, aside, there.save_id, *how, kept=kept))
        except (CorruptError, NotFoundError):  # Then there is nothing left to keep.
            self.store.remove_folder(aside)
            return
        log.notice(f"{self.path} held another job's checkpoint, which is now at {aside}")
