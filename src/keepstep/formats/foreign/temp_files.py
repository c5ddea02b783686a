"""Writes files under hidden names, and moves them into place once they are complete."""

import contextlib
import os
import re
from collections.abc import Iterator

from keepstep.formats import leases
from keepstep.formats.foreign.file_streams import Output
from keepstep.manifest.codec import checksum
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import Marker, Replacement, Store, WriteFile, names_beginning

_PREFIX = ".keepstep-"
_HIDDEN = re.compile(
    rf"{re.escape(_PREFIX)}({leases.ID_PATTERN})(-[0-9]+\.tmp|\.lock|-\w+\.\w+ing)"
)
SAVING, DELETING = "saving", "deleting"


class TempFiles:
    """The hidden files of one save, all in one folder. Call `begin` first and `close` last.

    In between, the save holds a marker file, so that later saves can detect whether it has died.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self.store, self._folder, self.save_id = store, folder, leases.new_id()
        self._files: dict[str, Replacement] = {}
        self._marker: Marker | None = None
        self._claims = contextlib.ExitStack()

    def begin(self) -> None:
        """Create the marker, and remove the hidden files that dead writers have left."""
        self._marker = leases.set_marker(self.store, self._hidden(self.save_id, ".lock"))
        with leases.warn_if_cleanup_fails(self._folder):
            self._remove_leftovers()

    def claim(self, path: str, activity: str) -> None:
        """Create a marker file that tells other processes what this one is doing to `path`.

        `activity` is `SAVING` or `DELETING`. The marker is held until `close`.
        """
        marker = self._hidden(self.save_id, _claim_ending(self.store, path, activity))
        self._claims.enter_context(leases.holding(self.store, marker))

    def close(self) -> None:
        """Remove the marker, and the files that have not been published."""
        if self._marker is None:
            return
        with leases.warn_if_cleanup_fails(self._folder), contextlib.ExitStack() as stack:
            stack.callback(self._marker.release)
            self._claims.close()
            for file in self._files.values():
                file.discard()
            self.store.delete(self._hidden(self.save_id, ".lock"))

    @property
    def paths(self) -> list[str]:
        """The final paths of the files, in the order in which the files were created."""
        return list(self._files)

    def create(self, path: str, size: int) -> WriteFile:
        """Create a hidden file that will be published at `path`."""
        hidden = self._hidden(self.save_id, f"-{len(self._files)}.tmp")
        return self._files.setdefault(path, self.store.replacement(path, hidden)).create(size)

    @contextlib.contextmanager
    def output(
        self, path: str, size: int, progress: ProgressListener | None = None
    ) -> Iterator[Output]:
        """Yield a stream for the file that will be at `path`. It is durable when the block ends."""
        with contextlib.closing(self.create(path, size)) as file:
            output = Output(file, progress)
            yield output
            assert output.tell() == size
            output.finish()

    def put(self, path: str, data: bytes) -> None:
        """Write a small file that will be published at `path`."""
        with self.output(path, len(data)) as output:
            output.write(data)

    def publish(self, *paths: str) -> None:
        """Durably move files into place, and create their folders if necessary."""
        folders = sorted({self.store.split(path)[0] for path in paths})
        for folder in folders:
            if folder != self._folder:
                self.store.make_folder(folder)
        for path in paths:
            self._files[path].publish()
        for folder in folders:
            self.store.sync_folder(folder)

    def _hidden(self, save_id: str, ending: str) -> str:
        return self.store.join(self._folder, f"{_PREFIX}{save_id}{ending}")

    def _remove_leftovers(self) -> None:
        found = _hidden_files(self.store, self._folder)
        for save_id in {match[1] for match in found} - {self.save_id}:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(FileNotFoundError):
                    lock = self._hidden(save_id, ".lock")
                    if (marker := leases.seize_abandoned(self.store, lock, save_id)) is None:
                        continue
                    stack.callback(marker.release)
                for ending in sorted(match[2] for match in found if match[1] == save_id):
                    self.store.delete(self._hidden(save_id, ending))


def claims(store: Store, path: str, activity: str, own_id: str) -> dict[str, str]:
    """Find the marker files by which other processes show that they save or delete `path`.

    `activity` is `SAVING` or `DELETING`. The result maps each marker's path to its save id, and
    omits the save `own_id`.
    """
    folder, ending = store.split(path)[0], _claim_ending(store, path, activity)
    found = _hidden_files(store, folder)
    return {store.join(folder, m[0]): m[1] for m in found if m[2] == ending and m[1] != own_id}


def _hidden_files(store: Store, folder: str) -> list[re.Match[str]]:
    return list(filter(None, map(_HIDDEN.fullmatch, names_beginning(store, folder, _PREFIX))))


def _claim_ending(store: Store, path: str, activity: str) -> str:
    return f"-{checksum(os.fsencode(store.split(path)[1]))[:12]}.{activity}"
