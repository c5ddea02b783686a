"""Copying a checkpoint, or all checkpoints of a run that may still be saving and pruning."""

import errno
from typing import NamedTuple

from keepstep import job
from keepstep.catalog import finding, history, scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.native import folders, reader
from keepstep.formats.native.checkpoint_copy import CopyJob, KnownFiles, copy_checkpoint
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.options import alone
from keepstep.ranks.world import Disk
from keepstep.runtime.errors import CorruptError, NotFoundError, UnsupportedError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Located, Location, locate
from keepstep.storage.progress_bar import ProgressBar
from keepstep.storage.store import ATTEMPTS, Store


class Copied(NamedTuple):
    """The result of copying one checkpoint.

    Attributes:
        bytes_written: The bytes copied, or `None` if the target already had the checkpoint.
        fault: The error message, if the checkpoint is damaged and could not be copied.
    """

    source: str
    target: str
    bytes_written: int | None = None
    fault: str = ""


def copy(source: Location, target: Location, *, force: bool, progress: bool | None) -> list[Copied]:
    """Copy a checkpoint to a path, or the checkpoints of a run into a folder, newest first.

    Nothing in the target is deleted, and other checkpoints are replaced only with `force`.
    """
    store, path = locate(source)
    copier = _Copier(store, *locate(target, is_written=True), force, progress)
    for _ in range(ATTEMPTS):
        found = finding.identify(store, path)
        if isinstance(found, Listing):
            done = copier.copy_run(found)
        else:
            done = copier.copy_alone(scanning.inspect(store, found.path))
        if done:  # Otherwise all that was listed has been pruned or replaced since.
            return done
    raise NotFoundError(f"{path} is pruned faster than it can be copied. Keep more checkpoints.")


class _Copier:
    """Copies checkpoints from the store `source` to the path `target` in `store`."""

    def __init__(
        self, source: Store, store: Store, target: str, force: bool, progress: bool | None
    ) -> None:
        self._source, self._store, self._target = source, store, target
        self._force, self._progress, self._known = force, progress, KnownFiles()

    def copy_alone(self, entry: RunEntry) -> list[Copied]:
        """Copy one checkpoint to the target path. The result is empty if it has been pruned."""
        if not _is_native(entry):
            raise _not_native([entry.path])
        self._check(entry, self._target)
        return self._copy(entry, self._target, None)

    def copy_run(self, listing: Listing) -> list[Copied]:
        """Copy a run's checkpoints, newest first, with their pins and the run's history files."""
        store = self._store
        if scanning.inspect(store, self._target).is_checkpoint:
            cause = "It is a checkpoint, and the source is a run. Name a folder for the run"
            raise FileExistsError(errno.EEXIST, cause, self._target)
        own = [entry for entry in reversed(listing.checkpoints) if _is_native(entry)]
        if others := [entry.path for entry in listing.checkpoints if not _is_native(entry)]:
            if not own:
                raise _not_native(others)
            warn("left-out", str(_not_native(others)))
        for entry in own:
            self._check(entry, store.join(self._target, entry.name))
        there = [e.name for e in scanning.scan(store, self._target).own if _is_native(e)]
        done: list[Copied] = []
        for entry in own:
            path = store.join(self._target, entry.name)
            for copied in self._copy(entry, path, there[-1] if there else None):
                done.append(copied)
                if not copied.fault:
                    there.append(entry.name)
                    for pin in entry.pins - scanning.inspect(store, path).pins:
                        table.writable(NATIVE).pin(store, path, pin)
        history.copy(self._source, listing.path, store, self._target)
        history.copy_log_files(self._source, listing.path, store, self._target)
        return done

    def _check(self, entry: RunEntry, path: str) -> None:
        """Raise if `entry` cannot be copied to `path`, as when another checkpoint is there."""
        table.writable(NATIVE).check_target(self._store, path)
        there = scanning.inspect(self._store, path)
        is_same = there.state is EntryState.COMMITTED and there.save_id == entry.save_id
        if there.is_checkpoint and not is_same and not self._force:
            cause = "It holds another checkpoint, or a damaged one. Pass --force to replace it"
            raise FileExistsError(errno.EEXIST, cause, path)

    def _copy(self, entry: RunEntry, path: str, beside: str | None) -> list[Copied]:
        """Copy one checkpoint. The result is empty if the checkpoint has been pruned meanwhile.

        `beside` names another checkpoint in the target folder, whose identical files are linked
        instead of copied.
        """
        if entry.head is None or entry.state is EntryState.DAMAGED:
            return [Copied(entry.path, path, fault=entry.error)]
        there, kept = scanning.inspect(self._store, path), None
        if there.is_checkpoint and there.save_id == entry.save_id:
            if there.state is EntryState.COMMITTED:
                return [Copied(entry.path, path)]
            kept = self._empty(there)
        if others := folders.other_files(self._source, entry.path):
            warn(
                "left-out",
                f"Left out, since they are not keepstep's: {listed(others)} in {entry.path}.",
            )
        source, target = Located(self._source, entry.path), Located(self._store, path)
        bar = ProgressBar(f"Copying {entry.name}", entry.head.data_size, self._progress)
        try:
            with bar, job.new_rendezvous(alone(None)) as rendezvous:
                # Opening it distinguishes a checkpoint that is split over several disks from a
                # damaged one.
                reader.open_checkpoint(self._source, entry.path).close()
                how = rendezvous, bar, Disk(), beside, self._known
                copy = CopyJob(source, target, entry.save_id, *how, kept=kept)
                return [Copied(entry.path, path, copy_checkpoint(copy))]
        except NotFoundError:
            return []
        except CorruptError as error:
            return [Copied(entry.path, path, fault=str(error))]

    def _empty(self, damaged: RunEntry) -> KeptPermissions:
        """Delete a damaged copy's files to make way for a new copy. Returns their permissions."""
        store, path = self._store, damaged.path
        of_folder, kept = store.permissions([path]), KeptPermissions.of(store, path)
        with store.writable(path):
            table.writable(NATIVE).delete(store, damaged)
        store.make_folder(path, of_folder)
        return kept


def _is_native(entry: RunEntry) -> bool:
    return entry.is_checkpoint and entry.ours and entry.format == NATIVE


def _not_native(paths: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"Only keepstep's own format can be copied, and not {listed(paths, 3)}. Use `keepstep "
        "convert` for that."
    )
