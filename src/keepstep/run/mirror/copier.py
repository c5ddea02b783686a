"""One copy to the mirror, by all ranks: choosing it, making it, and pruning after it."""

import errno
import time
from collections.abc import Callable, Set
from dataclasses import replace

from keepstep import job, log
from keepstep.catalog.listing import Listing
from keepstep.errors import CorruptError, NotFoundError, listed, warn
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.native import folders
from keepstep.formats.native.copying import CopyJob, KnownFiles, copy_checkpoint
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.folder import RunDestination, RunFolder
from keepstep.run.mirror.backlog import Backlog
from keepstep.storage.locate import Located
from keepstep.storage.progress import ProgressListener

# A checkpoint's name and save id, and the name of one in the mirror to link files from.
Choice = tuple[str, str, str | None]


class Interruptible(ProgressListener):
    """Ends a copy once it is no longer worth waiting for."""

    def __init__(self, is_overtaken: Callable[[], bool]) -> None:
        self._is_overtaken = is_overtaken

    def advance(self, count: int) -> None:
        if self._is_overtaken():
            raise InterruptedError(errno.EINTR, "A newer checkpoint has to go first")


class Copier:
    """Copies from a local run folder to its mirror. Only rank 0 chooses, and keeps the backlog.

    Args:
        local: The manager's folder.
        folder: The mirror's.
        backlog: What is waiting.
        links: Whether equal files are linked.
        restored_ids: The ids of the saves that the objects have been restored from.
    """

    def __init__(
        self,
        local: RunFolder,
        folder: RunFolder,
        backlog: Backlog,
        links: bool,
        restored_ids: Set[str],
    ) -> None:
        self._local, self._folder, self._backlog = local, folder, backlog
        self._links, self._restored_ids = links, restored_ids
        self._known = KnownFiles()
        self._chosen: tuple[RunEntry, Listing] | None = None
        self._has_told_of_others = False

    def choose(self, *, newest: bool) -> Choice | None:
        """On rank 0: look at the mirror, and choose a checkpoint that is waiting, if any is."""
        folder, backlog, native = self._folder, self._backlog, table.writable(NATIVE)
        self._chosen = None
        if not backlog.wanted():
            return None
        listing = folder.scan_for_save()
        backlog.mirrored = listing.own
        folder.sweep(listing)
        if (entry := backlog.take(newest=newest)) is None:
            return None
        assert entry.head is not None
        path = folder.store.join(folder.path, entry.name)
        destination = RunDestination(folder, path, folder.step_of(entry), frozenset(), listing)
        destination.check(native)
        destination.before_commit(entry.head)
        for there in listing.checkpoints:
            if there.state is EntryState.DAMAGED and (there.path, there.save_id) == (
                path,
                entry.save_id,
            ):
                native.delete(folder.store, there)
        self._chosen = entry, listing
        earlier = [e.name for e in listing.own if e.format == NATIVE and not e.alias]
        return entry.name, entry.save_id, earlier[-1] if earlier and self._links else None

    def copy(self, rendezvous: Rendezvous, choice: Choice, progress: ProgressListener) -> None:
        """On all ranks: copy what was chosen."""
        (name, save_id, beside), began = choice, time.monotonic()
        source, target = (
            Located(run.store, run.store.join(run.path, name))
            for run in (self._local, self._folder)
        )
        copy = CopyJob(
            source,
            target,
            save_id,
            rendezvous,
            progress,
            self._disk(rendezvous),
            beside,
            self._known,
        )
        try:
            written = copy_checkpoint(copy)
        except (CorruptError, NotFoundError) as error:
            self._give_up(error)
        else:
            self._conclude(str(target), written, time.monotonic() - began)
        finally:
            self._backlog.put_back()

    def _disk(self, rendezvous: Rendezvous) -> Disk | None:
        options = self._local.options
        if job.is_relayed(options):
            return None if job.relays(rendezvous.rank, options) else Disk()
        return self._local.disk_of(rendezvous.rank, rendezvous.size)

    def _give_up(self, error: Exception) -> None:
        if self._chosen is None:
            return
        entry = self._chosen[0]
        is_still_wanted = entry in self._backlog.wanted()
        self._backlog.note_loss(entry)
        if isinstance(error, CorruptError):
            self._local.note_damage(entry, str(error))
        if is_still_wanted or isinstance(error, CorruptError):
            warn(f"{entry.path} is not mirrored, and the next save will be instead. {error}")

    def _conclude(self, path: str, written: int, seconds: float) -> None:
        if self._chosen is None:
            return
        (entry, listing), folder, backlog = self._chosen, self._folder, self._backlog
        listing = listing.with_saved(replace(entry, path=path))
        backlog.mirrored, backlog.copy_seconds = listing.own, seconds
        backlog.note_arrival(entry)
        log.info(
            f"Mirrored {entry.path} to {path}: {log.byte_count(written)} in {seconds:.2f} s; "
            f"{backlog.status(None)}"
        )
        folder.ownership.has_steps = self._local.ownership.has_steps
        deleted = folder.prune(listing, backlog.last or entry, self._restored_ids)
        backlog.mirrored = listing.without(deleted).own
        for gone in deleted:
            log.info(f"Deleted {gone}")
        self._tell_of_other_files(entry)

    def _tell_of_other_files(self, entry: RunEntry) -> None:
        others = folders.other_files(self._local.store, entry.path)
        if others and not self._has_told_of_others:
            self._has_told_of_others = True
            log.notice(
                f"The mirror gets only keepstep's files, and not {listed(others)} in "
                f"{entry.path}. Track what the run needs, or pass it as metadata"
            )
