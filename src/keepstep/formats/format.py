"""The base class of checkpoint formats. By default, each method recognizes and supports nothing."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from keepstep.formats.entries import OnError, RunEntry
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import WritePlan
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Head
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import ReadFile, Store, write_whole


class Detected(NamedTuple):
    """A checkpoint whose format has been detected, but which has not been opened yet.

    Attributes:
        one_file: Whether the file at `path` is the whole checkpoint.
        is_step: Whether it counts as one step of another library's run, provided that its name is a
            number, or ends in a word such as `step` and a number.
        any_prefix: Whether any name of the form `<text>_<number>` counts too, as with Orbax's
            `step_prefix`.
    """

    format: str
    path: str
    open: Callable[[], OpenCheckpoint]
    one_file: bool = False
    is_step: bool = False
    any_prefix: bool = False


class Probe(NamedTuple):
    """An open file whose format is being detected, and the file's first bytes."""

    store: Store
    file: ReadFile
    start: bytes


class Format:
    """A checkpoint format. A checkpoint may be a file, a folder, or files that share a prefix.

    Attributes:
        name: The name that `CheckpointOptions(format=...)` and `Reader.format` use.
        title: The name in messages that list the readable formats, or empty to omit the format
            there.
        suffixes: The file suffixes from which `keepstep convert` infers this format.
        other_suffixes: Other suffixes that the format's files often have.
        default_name: The file name to use when the user's target is a folder. It is empty if a
            checkpoint in this format is itself a folder.
        folder_markers: The names of files that users may pass instead of the containing folder.
        model_marker: The name of a file which shows that its folder is an exported model, even if
            the folder also contains checkpoints.
        writable: Whether the format implements `plan`.
        keeps_runs: Whether the format stores a run's whole state and a manifest header, which a
            manager requires.
        native: Whether the format stores keepstep's graph unchanged. Pending values can then be
            read from the new checkpoint, and a save can link the unchanged files of the previous
            one.
    """

    name = title = default_name = model_marker = ""
    suffixes: tuple[str, ...] = ()
    other_suffixes: tuple[str, ...] = ()
    folder_markers: tuple[str, ...] = ()
    writable = keeps_runs = native = False

    # Detection. A method may raise an error if it finds a damaged checkpoint of its own format.

    def detect_path(self, store: Store, path: str) -> Detected | None:
        """Detect a checkpoint at exactly this path, such as a prefix. This is tried first."""
        return None

    def detect_member(self, store: Store, path: str) -> Detected | None:
        """Detect the checkpoint that a file belongs to."""
        return None

    def detect_file(self, probe: Probe) -> Detected | None:
        """Detect a checkpoint from the contents of a file."""
        return None

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        """Detect the checkpoint in a folder, given the names of the folder's entries."""
        return None

    # Diagnosis, after no format has detected a checkpoint. These raise only if they know the cause.

    def explain_file(self, probe: Probe) -> None:
        """Raise an error that explains what a file is."""

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        """Raise an error that explains what a folder is."""

    def explain_absence(self, store: Store, path: str) -> None:
        """Raise an error that explains why a path does not exist."""

    # Other libraries' run folders.

    def indexed_steps(self, store: Store, run: str, names: list[str]) -> list[RunEntry]:
        """List a run's checkpoints, if a file of the format's library says which is the latest.

        They may have any names. A restart tries the last one first.
        """
        return []

    # Run folders. Only a format with `keeps_runs` implements these.

    def inspect(self, store: Store, path: str) -> RunEntry | None:
        """Describe the entry at a path without reading any array."""
        return None

    def list_run(
        self, store: Store, run: str, names: list[str], on_error: OnError
    ) -> list[RunEntry]:
        """List the checkpoints whose paths are not entries of the run folder, oldest first.

        Only a format whose files share a prefix needs this method. The folder's ordinary entries
        are passed to `inspect` instead.
        """
        return []

    def names_with_header(self, entries: Mapping[str, bool]) -> list[str]:
        """Return the names in a run folder that may have a manifest header, without any I/O.

        `entries` maps each name to whether it may be a folder, as `Store.entries` does.
        """
        return []

    def has_head(self, store: Store, path: str) -> bool:
        """Return whether a folder's entry has the file that would hold its manifest header."""
        return False

    def read_head(self, store: Store, path: str) -> Head | None:
        """Read only the manifest header of a folder's entry, if keepstep wrote one."""
        return None

    def remove_leftovers(self, store: Store, entry: RunEntry) -> None:
        """Remove the files that dead writers have left in an entry."""

    def flag(self, store: Store, entry: RunEntry, error: str) -> bool:
        """Mark an entry as damaged in storage. Returns `False` if the format cannot do so."""
        return False

    def pin_path(self, store: Store, path: str, pin: str) -> str:
        """Return the path of a pin, which is an empty file that prevents pruning of `path`."""
        return store.join(path, pin)

    def pin(self, store: Store, path: str, pin: str) -> None:
        """Durably create the named pin file for the checkpoint at `path`."""
        file = self.pin_path(store, path, pin)
        with contextlib.suppress(FileExistsError):
            write_whole(store, file, b"")
        store.sync_folder(store.split(file)[0])

    def has_rival(self, store: Store, path: str, save_id: str) -> bool:
        """Return whether another process is using `path` and takes precedence over this save."""
        return False

    def delete(self, store: Store, entry: RunEntry) -> bool:
        """Delete an entry in a crash-safe way. Returns `False` if a writer is still using it."""
        raise UnsupportedError(f"keepstep cannot delete {entry.path}. Remove its files yourself.")

    # Writing. Only a `writable` format implements these.

    def check_target(self, store: Store, path: str) -> None:
        """Raise `FileExistsError` if saving to `path` would replace something unrelated."""

    def plan(
        self, body: Body, payloads: list[Payload], rendezvous: Rendezvous, name: str
    ) -> WritePlan:
        """Plan a save. All ranks call this together.

        Args:
            body: The captured graph.
            payloads: The bytes of the graph's arrays. The plan may read them but must not keep
                them.
            rendezvous: The connection to the other ranks.
            name: The last component of the save's path. Ranks compare it to check that they are
                making the same save.
        """
        raise UnsupportedError(f"keepstep reads the {self.name} format, and does not write it.")
