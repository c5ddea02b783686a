"""The order of file operations that makes saves and deletions safe against any crash.

A *marker* is a file that shows that a save is being written or deleted. A *lease* is a file whose
name records when a copy or a deletion began.

A folder with a manifest is a checkpoint. A folder with a marker and no manifest is unfinished work.
Data files with neither mean damage. Each sync below ensures that a power cut cannot make one of
these states look like another.
"""

import contextlib
import errno
import time

from keepstep.formats import leases
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import warn_if_cleanup_fails
from keepstep.formats.native import folders, names, reader
from keepstep.formats.native.kept_permissions import KeptPermissions
from keepstep.runtime.errors import CorruptError, UnsupportedError, listed
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Marker, Store, write_out, write_whole

# A network file system may be slow to show a file that another host has created. NFS caches the
# absence of a name for up to a minute.
_LONGEST_WAIT, _BETWEEN_CHECKS = 75.0, 0.3


def check_target(store: Store, path: str) -> None:
    """Raise `FileExistsError` if the path holds anything but a checkpoint or its leftover files."""
    if folders.inspect(store, path).state is EntryState.UNRELATED:
        try:
            what = f"a folder with other things in it ({listed(names.foreign(store.names(path)))})"
        except NotADirectoryError:
            what = "a file, or lies under one"
        raise FileExistsError(
            errno.EEXIST, f"Not saving here, since it is {what}. Choose a new path", path
        )


class Commit:
    """The file operations of one save into one folder, from its marker to its manifest.

    Args:
        store: The store that holds the folder.
        path: The folder.
        save_id: When copying, the id of the existing save. If a dead writer has left a marker with
            this id in the folder, the marker is taken over.
        kept: The permissions for the new files. The default is those of the checkpoint that is
            being replaced.
    """

    def __init__(
        self,
        store: Store,
        path: str,
        save_id: str | None = None,
        kept: KeptPermissions | None = None,
    ) -> None:
        self.save_id = self._lease_id = save_id or leases.new_id()
        self.kept = kept or KeptPermissions.of(store, path, self.save_id)
        self.store, self.path = store.with_permissions(self.kept.manifest), path
        temp = self.file(names.temp_manifest(self.save_id))
        self._manifest = self.store.replacement(self.file(names.MANIFEST), temp)
        with contextlib.ExitStack() as stack:
            if self.kept.manifest is not None:
                stack.enter_context(store.writable(path))
            self._marker, self._durable = self._begin(), False
            self._writable = stack.pop_all()
        self._files: list[str] = []

    def file(self, name: str) -> str:
        """Return the path of a file in the folder."""
        return self.store.join(self.path, name)

    def close(self, *, scattered: bool) -> None:
        """Call `finish`, or `abandon` if `scattered`, which means that ranks may still write."""
        if scattered:
            self.abandon()  # Their files must not end up in a folder without a marker.
        else:
            self.finish()

    def begin_copy(self) -> bool:
        """Start a new lease, and remove the files left by an earlier copy of the same save.

        Returns `False`, and removes no data, if the folder already holds that save.
        """
        self._lease_id = leases.new_id()
        lease = names.copy_lease(self.save_id, self._lease_id)
        write_whole(self.store, self.file(lease), b"")
        # Without locks, the other copy may still be running. It will fail once its lease is gone.
        left = self._own_names()
        for other in names.leases(left, "copying-").keys() - {lease}:
            self.store.delete(self.file(other))
        with contextlib.suppress(FileNotFoundError, CorruptError):
            if reader.read_head(self.store, self.path).save_id == self.save_id:
                return False
        if isinstance(self.store, LocalStore):  # In a bucket, an upload replaces them atomically.
            for name in sorted(set(left) - {*names.leases(left), names.marker(self.save_id)}):
                self.store.delete(self.file(name))
        return True

    def prepare(self, manifest: bytes, files: list[str]) -> None:
        """Write the manifest without publishing it. The contents of `files` must be durable."""
        self._files = files
        write_out(self._manifest.create(len(manifest)), manifest)
        # The manifest must not survive a crash unless its files do too.
        self.store.sync_folder(self.path)

    def publish(self) -> None:
        """Atomically make this save the folder's checkpoint."""
        present = self._check_still_ours(self._files)
        ours = [name for own in names.by_save(list(present)).values() for name in own]
        if deletions := names.leases(ours, "deleting-"):
            markers = {self.file(name): lease_id for name, lease_id in deletions.items()}
            leases.wait_for_deletions(self.store, markers, self.path)
            self._check_still_ours(self._files)
        self._manifest.publish()
        self.store.sync_folder(self.path)
        self._durable = True

    def finish(self) -> None:
        """Remove the replaced save, or this one if it was not published, and then the marker."""
        try:
            with self._writable, warn_if_cleanup_fails(self.path):
                self._manifest.discard()
                if self._lease_id == self.save_id or self._end_copy():
                    remove_leftovers(
                        self.store, self.path, {self.save_id: self._marker}, synced=self._durable
                    )
        finally:
            self._marker.release()

    def abandon(self) -> None:
        """Release the marker, and leave it and the data files for a later save to remove."""
        self._marker.release()
        with self._writable:
            self._manifest.discard()

    def _begin(self) -> Marker:
        path = self.file(names.marker(self.save_id))
        try:
            marker = leases.set_marker(self.store, path)
        except FileExistsError:
            if not self.store.exists(path):  # A file is in the place of one of the folders.
                raise
            if (seized := self.store.seize(path)) is None:
                cause = "Another process is writing the same checkpoint here. Try again after it"
                raise OSError(errno.EBUSY, cause, self.path) from None
            marker = seized
        try:
            self.store.sync_folder(self.path)  # Data must not survive a crash without its marker.
        except BaseException:
            marker.release()
            raise
        return marker

    def _own_names(self) -> list[str]:
        try:
            return names.by_save(self.store.names(self.path)).get(self.save_id, [])
        except FileNotFoundError:
            return []

    def _end_copy(self) -> bool:
        """Delete this copy's lease. Returns `False` if another copy has taken over the marker."""
        others = set(names.leases(self._own_names(), "copying-").values()) - {self._lease_id}
        self.store.delete(self.file(names.copy_lease(self.save_id, self._lease_id)))
        return self._marker.locked or not others

    def _check_still_ours(self, files: list[str]) -> set[str]:
        """Raise if the lease has expired or a file is gone. Returns the names in the folder."""
        expired = leases.has_expired(self._marker, self._lease_id)
        if self._lease_id != self.save_id:
            files = [*files, names.copy_lease(self.save_id, self._lease_id)]
        try:
            present = set(self.store.names(self.path))
        except FileNotFoundError:
            present = set()
        if expired or not present.issuperset((names.marker(self.save_id), *files)):
            raise OSError(
                errno.ESTALE,
                "The save outlasted its lease, or another process removed its files. Save again",
                self.path,
            )
        return present


def has_rival(store: Store, path: str, save_id: str) -> bool:
    """Return whether another process is using the folder, and takes precedence over `save_id`."""
    saves = names.by_save(store.names(path))
    began = _dated_by(save_id, saves.pop(save_id, []))
    markers = {
        store.join(path, names.marker(other_id)): _dated_by(other_id, own)
        for other_id, own in saves.items()
        if names.marker(other_id) in own
    }
    return leases.has_rival(store, markers, began)


def _dated_by(save_id: str, own: list[str]) -> str:
    """Return the id whose timestamp shows when the latest work on a save began.

    A copy or a deletion has its own lease, which may be much newer than the save.
    """
    return max([save_id, *names.leases(own).values()])


def sees_marker(store: Store, path: str, save_id: str, timeout: float) -> bool:
    """Wait until another rank's marker is visible. Returns `False` well before `timeout` ends."""
    deadline = time.monotonic() + min(_LONGEST_WAIT, timeout / 4)
    while not store.exists(store.join(path, names.marker(save_id))):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_BETWEEN_CHECKS)
    return True


def remove_leftovers(
    store: Store, path: str, held: dict[str, Marker] | None = None, *, synced: bool = False
) -> None:
    """Remove the files of every save that is neither the checkpoint nor still being written.

    Args:
        store: The store that holds the folder.
        path: The checkpoint's folder.
        held: By save id, the markers that the caller holds for saves that it has finished with.
        synced: Whether the caller has synced the folder since it last changed the folder.
    """
    try:
        listing = store.names(path)
    except FileNotFoundError:
        return
    saves, held = names.by_save(listing), held or {}
    with contextlib.ExitStack() as stack:
        others = {save_id: saves[save_id] for save_id in saves.keys() - held.keys()}
        seized, busy = _seize_abandoned(store, path, others, stack)
        marked = held | seized
        # Read the manifest only now, because a save without a writer can no longer be published.
        try:
            dead = saves.keys() - busy - {reader.read_head(store, path).save_id}
        except FileNotFoundError:
            dead = saves.keys() & marked.keys()  # Data without a marker is damage, and is kept.
            stack.callback(store.remove_folder, path)
            for pin in names.pins(listing) if dead == saves.keys() else ():
                store.delete(store.join(path, pin))
        except (CorruptError, UnsupportedError):
            dead, marked = saves.keys() & held.keys(), held
        if dead or marked.keys() - (held.keys() if synced else set()):
            _delete_all_but_markers(store, path, dead)
        for save_id in sorted(marked):
            for name in names.leases(saves.get(save_id, [])) if save_id not in dead else ():
                store.delete(store.join(path, name))
            store.delete(store.join(path, names.marker(save_id)))
            marked[save_id].release()  # NFS keeps a hidden file while a deleted one is open.


def _seize_abandoned(
    store: Store, path: str, saves: dict[str, list[str]], stack: contextlib.ExitStack
) -> tuple[dict[str, Marker], set[str]]:
    """Take over the markers of dead writers, and hold them until `stack` is closed.

    Returns those markers by save id, and the ids of the saves whose writers may still be alive.
    """
    seized, busy = {}, set()
    for save_id, own in saves.items():
        marker_path = store.join(path, names.marker(save_id))
        try:
            marker = leases.seize_abandoned(store, marker_path, _dated_by(save_id, own))
        except FileNotFoundError:
            continue
        if marker is None:
            busy.add(save_id)
        else:
            stack.callback(marker.release)
            seized[save_id] = marker
    return seized, busy


def _delete_all_but_markers(store: Store, path: str, save_ids: set[str]) -> None:
    """Durably delete the files of the given saves, except for their markers."""
    # A writer may have died between its last rename or deletion and the sync that follows it.
    store.sync_folder(path)
    for save_id in sorted(save_ids):
        # List the folder again, in case the writer created more files before it died.
        own = names.by_save(store.names(path)).get(save_id, ())
        store.delete_all([store.join(path, name) for name in own if name != names.marker(save_id)])
    store.sync_folder(path)  # Data must not survive a crash without its marker.


def delete(store: Store, folder: RunEntry) -> bool:
    """Delete a checkpoint, and return whether it is gone.

    The checkpoint stays if another process is using its folder, or if it has been replaced or
    pinned since `folder` was listed.
    """
    path, save_id = folder.path, folder.save_id
    if folder.has_leftovers:
        remove_leftovers(store, path)
    try:
        marker = store.mark(store.join(path, names.marker(save_id)))
    except FileExistsError:
        return False
    # The folder is gone, or another process's cleanup removed the marker.
    except FileNotFoundError:
        return not store.exists(store.join(path, names.MANIFEST))
    try:
        # Otherwise a crash could leave data with neither a manifest nor a marker.
        store.sync_folder(path)
        lease = store.join(path, names.deletion_lease(save_id, leases.new_id()))
        with leases.holding(store, lease):
            listing = store.names(path)
            is_as_listed = names.pins(listing) <= folder.pins
            if alone := is_as_listed and names.by_save(listing).keys() == {save_id}:
                store.delete(store.join(path, names.MANIFEST))
        remove_leftovers(store, path, {save_id: marker})
    finally:
        marker.release()
    return alone


def flag(store: Store, folder: RunEntry, error: str) -> None:
    """Write a file into a checkpoint's folder that marks it as damaged and gives the reason."""
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        text = f"{error}\nDelete this file once the checkpoint is repaired.\n"
        path = store.join(folder.path, names.flag(folder.save_id))
        write_whole(store, path, text.encode(errors="backslashreplace"))
