"""The order of file operations that makes a save, and a deletion, safe against any crash.

A manifest means a checkpoint. A marker without one means unfinished work. Data with neither
means damage. Each sync below is there so that a power cut cannot make one look like another.
"""

import contextlib
import errno

from keepstep.errors import CorruptError, UnsupportedError, listed
from keepstep.formats import leases
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import litter_warning
from keepstep.formats.native import folders, names, reader
from keepstep.storage.store import Marker, Store, write_whole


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
    """One save into one folder, from its marker to its manifest."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.save_id = leases.new_id()
        self._marker, self._durable = self._begin(), False

    def file(self, name: str) -> str:
        """The path of a file in the folder."""
        return self.store.join(self.path, name)

    def publish(self, manifest: bytes, files: list[str]) -> None:
        """Make the save the folder's checkpoint. `files` must have durable contents."""
        store, temp = self.store, self.file(names.temp_manifest(self.save_id))
        write_whole(store, temp, manifest)
        store.sync_folder(self.path)  # No manifest may outlive a crash that its files do not.
        self._check_still_ours(files)
        store.replace(temp, self.file(names.MANIFEST))
        store.sync_folder(self.path)
        self._durable = True

    def finish(self) -> None:
        """Remove the save that was replaced, or else this one, and then the marker."""
        try:
            with litter_warning(self.path):
                tidy(self.store, self.path, {self.save_id: self._marker}, synced=self._durable)
        finally:
            self._marker.release()

    def abandon(self) -> None:
        """Leave the marker, and all else, for a later save to sweep."""
        self._marker.release()

    def _begin(self) -> Marker:
        marker = leases.set_marker(self.store, self.file(names.marker(self.save_id)))
        try:
            self.store.sync_folder(self.path)  # No data may outlive a crash without its marker.
        except BaseException:
            marker.release()
            raise
        return marker

    def _check_still_ours(self, files: list[str]) -> None:
        expired = leases.has_expired(self._marker, self.save_id)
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


def tidy(
    store: Store, path: str, held: dict[str, Marker] | None = None, *, synced: bool = False
) -> None:
    """Remove the files of every save that is neither the checkpoint nor being written.

    `held` are markers that the caller holds, of saves that it has done with. `synced` says
    that it has synced the folder since it last changed it.
    """
    try:
        saves = names.by_save(store.names(path))
    except FileNotFoundError:
        return
    with contextlib.ExitStack() as stack:
        marked = dict(held or {})
        busy = set()
        for save_id in saves.keys() - marked.keys():
            try:
                marker = leases.seize_abandoned(
                    store, store.join(path, names.marker(save_id)), save_id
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
        alone = names.by_save(store.names(path)).keys() == {save_id}
        if alone:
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
