"""The order of file operations that makes a save, and a deletion, safe against any crash.

A manifest means a checkpoint. A marker without one means unfinished work. Data with neither
means damage. Each sync below is there so that a power cut cannot make one look like another.
"""

import contextlib
import errno
import time

from keepstep.formats import leases
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import litter_warning
from keepstep.formats.native import folders, names, reader
from keepstep.formats.native.replaced import KeptPermissions
from keepstep.runtime.errors import CorruptError, UnsupportedError, listed
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Marker, Store, write_out, write_whole

# A network file system may take a while to show what another host has made. NFS remembers for up
# to a minute that a name was not there.
_LONGEST_WAIT, _BETWEEN_LOOKS = 75.0, 0.3


def check_target(store: Store, path: str) -> None:
    """Refuse a place that holds anything but a checkpoint, or the remains of one."""
    if folders.inspect(store, path).state is EntryState.UNRELATED:
        try:
            what = f"a folder with other things in it ({listed(names.foreign(store.names(path)))})"
        except NotADirectoryError:
            what = "a file, or lies under one"
        raise FileExistsError(
            errno.EEXIST, f"Not saving here, since it is {what}. Choose a new path", path
        )


class Commit:
    """One save into one folder, from its marker to its manifest.

    Args:
        store: Where the folder is.
        path: The folder.
        save_id: The id of a save that exists elsewhere. If a dead writer has left its marker
            here, that is taken over.
        kept: The permissions for its files. By default, those of the checkpoint that it replaces.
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
        """The path of a file in the folder."""
        return self.store.join(self.path, name)

    def close(self, *, scattered: bool) -> None:
        """Clear up, unless the ranks are `scattered`, so that some may still be writing here."""
        if scattered:
            self.abandon()  # Their files must not come to lie there without a marker.
        else:
            self.finish()

    def begin_copy(self) -> bool:
        """Date the marker from now, and remove what an earlier copy of the same save has left.

        Returns `False`, and removes nothing, if the folder has that save already.
        """
        self._lease_id = leases.new_id()
        lease = names.copy_lease(self.save_id, self._lease_id)
        write_whole(self.store, self.file(lease), b"")
        # Without a lock the other copy may be alive. It then fails, since its lease is gone.
        left = self._own_names()
        for other in names.leases(left, "copying-").keys() - {lease}:
            self.store.delete(self.file(other))
        with contextlib.suppress(FileNotFoundError, CorruptError):
            if reader.read_head(self.store, self.path).save_id == self.save_id:
                return False
        if isinstance(self.store, LocalStore):  # An upload replaces them in one step.
            for name in sorted(set(left) - {*names.leases(left), names.marker(self.save_id)}):
                self.store.delete(self.file(name))
        return True

    def prepare(self, manifest: bytes, files: list[str]) -> None:
        """Write the manifest, out of sight. `files` must have durable contents."""
        self._files = files
        write_out(self._manifest.create(len(manifest)), manifest)
        self.store.sync_folder(self.path)  # No manifest may outlive a crash that its files do not.

    def publish(self) -> None:
        """Make the save the folder's checkpoint."""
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
        """Remove the save that was replaced, or else this one, and then the marker."""
        try:
            with self._writable, litter_warning(self.path):
                self._manifest.discard()
                if self._lease_id == self.save_id or self._end_copy():
                    tidy(self.store, self.path, {self.save_id: self._marker}, synced=self._durable)
        finally:
            self._marker.release()

    def abandon(self) -> None:
        """Leave the marker, and all else, for a later save to sweep."""
        self._marker.release()
        with self._writable:
            self._manifest.discard()

    def _begin(self) -> Marker:
        path = self.file(names.marker(self.save_id))
        try:
            marker = leases.set_marker(self.store, path)
        except FileExistsError:
            if not self.store.exists(path):  # A file is where a folder should be.
                raise
            if (seized := self.store.seize(path)) is None:
                cause = "Another process is writing the same checkpoint here. Try again after it"
                raise OSError(errno.EBUSY, cause, self.path) from None
            marker = seized
        try:
            self.store.sync_folder(self.path)  # No data may outlive a crash without its marker.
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
        """Give the lease up. Returns `False` if another copy has taken the marker over."""
        others = set(names.leases(self._own_names(), "copying-").values()) - {self._lease_id}
        self.store.delete(self.file(names.copy_lease(self.save_id, self._lease_id)))
        return self._marker.locked or not others

    def _check_still_ours(self, files: list[str]) -> set[str]:
        """Raise if this save has lost its marker or a file. Returns the names in the folder."""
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
    """Whether another process is at work in a save's folder, and takes precedence."""
    saves = names.by_save(store.names(path))
    began = _dated_by(save_id, saves.pop(save_id, []))
    markers = {
        store.join(path, names.marker(other_id)): _dated_by(other_id, own)
        for other_id, own in saves.items()
        if names.marker(other_id) in own
    }
    return leases.has_rival(store, markers, began)


def _dated_by(save_id: str, own: list[str]) -> str:
    """The id that tells when the work on a save began. A copy or a deletion may be much later."""
    return max([save_id, *names.leases(own).values()])


def sees_marker(store: Store, path: str, save_id: str, timeout: float) -> bool:
    """Whether a marker that another rank has set comes into sight, well within a job's timeout."""
    deadline = time.monotonic() + min(_LONGEST_WAIT, timeout / 4)
    while not store.exists(store.join(path, names.marker(save_id))):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_BETWEEN_LOOKS)
    return True


def tidy(
    store: Store, path: str, held: dict[str, Marker] | None = None, *, synced: bool = False
) -> None:
    """Remove the files of every save that is neither the checkpoint nor being written.

    `held` are markers that the caller holds, of saves that it has done with. `synced` says
    that it has synced the folder since it last changed it.
    """
    try:
        listing = store.names(path)
    except FileNotFoundError:
        return
    saves = names.by_save(listing)
    with contextlib.ExitStack() as stack:
        marked = dict(held or {})
        busy = set()
        for save_id in saves.keys() - marked.keys():
            dated_by = _dated_by(save_id, saves[save_id])
            try:
                marker = leases.seize_abandoned(
                    store, store.join(path, names.marker(save_id)), dated_by
                )
            except FileNotFoundError:
                continue
            if marker is None:
                busy.add(save_id)
            else:
                stack.callback(marker.release)
                marked[save_id] = marker
        # Only now the manifest: a save that has no writer can no longer be published.
        try:
            dead = saves.keys() - busy - {reader.read_head(store, path).save_id}
        except FileNotFoundError:
            dead = saves.keys() & marked.keys()  # Data without a marker is damage, and stays.
            stack.callback(store.remove_folder, path)
            for pin in names.pins(listing) if dead == saves.keys() else ():
                store.delete(store.join(path, pin))
        except (CorruptError, UnsupportedError):
            dead = {id_ for id_ in held or () if id_ in saves}
            marked = dict(held or {})
        if dead or marked.keys() - ((held or {}).keys() if synced else set()):
            # A writer may have died between its last rename or removal and the sync.
            store.sync_folder(path)
            for save_id in sorted(dead):
                # Listed again, in case the writer made more before it died.
                for name in names.by_save(store.names(path)).get(save_id, ()):
                    if name != names.marker(save_id):
                        store.delete(store.join(path, name))
            store.sync_folder(path)  # No data may outlive its marker.
        for save_id in sorted(marked):
            for name in names.leases(saves.get(save_id, [])) if save_id not in dead else ():
                store.delete(store.join(path, name))
            store.delete(store.join(path, names.marker(save_id)))
            marked[save_id].release()  # NFS keeps a trace of a deleted file while it is open.


def delete(store: Store, folder: RunEntry) -> bool:
    """Remove a checkpoint. Returns `False` if another process is at work on its folder."""
    path, save_id = folder.path, folder.save_id
    if folder.littered:
        tidy(store, path)
    try:
        marker = store.mark(store.join(path, names.marker(save_id)))
    except FileExistsError:
        return False
    except FileNotFoundError:  # The folder is gone, or a sweeper took the marker.
        return not store.exists(store.join(path, names.MANIFEST))
    try:
        store.sync_folder(path)  # Or a crash could leave data with no manifest and no marker.
        lease = store.join(path, names.deletion_lease(save_id, leases.new_id()))
        with leases.holding(store, lease):
            listing = store.names(path)
            is_as_listed = names.pins(listing) <= folder.pins
            if alone := is_as_listed and names.by_save(listing).keys() == {save_id}:
                store.delete(store.join(path, names.MANIFEST))
        tidy(store, path, {save_id: marker})
    finally:
        marker.release()
    return alone


def flag(store: Store, folder: RunEntry, fault: str) -> None:
    """Note in a damaged checkpoint's folder that it is damaged, and why."""
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        text = f"{fault}\nDelete this file once the checkpoint is repaired.\n"
        path = store.join(folder.path, names.flag(folder.save_id))
        write_whole(store, path, text.encode(errors="backslashreplace"))
