"""What keepstep asks of a format. Every method has a default that says "not mine"."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from keepstep.formats.entries import OnError, RunEntry
from keepstep.formats.opened import OpenCheckpoint
from keepstep.formats.plan import WritePlan
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Head
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import ReadFile, Store, write_whole


class Detected(NamedTuple):
    """A checkpoint whose format is known, and which has not been read yet.

    Attributes:
        one_file: Whether the file at `path` is all of it.
        is_step: Whether, with a number in its name, it is one step of another library's run.
        any_prefix: Whether that also holds if the text before the number is not a usual one.
    """

    format: str
    path: str
    open: Callable[[], OpenCheckpoint]
    one_file: bool = False
    is_step: bool = False
    any_prefix: bool = False


class Probe(NamedTuple):
    """An open file whose format is to be told, and its first bytes."""

    store: Store
    file: ReadFile
    start: bytes


class Format:
    """One way to lay a checkpoint out: as a file, a folder, or files that share a prefix.

    Attributes:
        name: As in `CheckpointOptions(format=...)` and `Reader.format`.
        title: What messages call it. It is empty if the format is only recognised, to say so.
        suffixes: The endings of a name by which `keepstep convert` chooses to write it.
        other_suffixes: Further endings that its files often have.
        default_name: What it is called when it is written into a folder. It is empty if the
            checkpoint is itself a folder.
        folder_markers: The names of files that users give in place of the folder they are in.
        model_marker: The name of a file that makes its folder a finished model, even if
            another tool's checkpoints lie beside it.
        writable: Whether `plan` works.
        keeps_runs: Whether it holds a run's whole state and a head, as a manager needs.
        incremental: Whether a save can link the unchanged files of the one before.
        native: Whether it stores keepstep's graph as it is, so that it can serve pending values.
    """

    name = title = default_name = model_marker = ""
    suffixes: tuple[str, ...] = ()
    other_suffixes: tuple[str, ...] = ()
    folder_markers: tuple[str, ...] = ()
    writable = keeps_runs = incremental = native = False

    # Telling what a path is. A method may raise if it finds a wreck of its own format.

    def detect_path(self, store: Store, path: str) -> Detected | None:
        """The checkpoint that a path names, before anything else there is looked at."""
        return None

    def detect_member(self, store: Store, path: str) -> Detected | None:
        """The checkpoint of which a file is one part."""
        return None

    def detect_file(self, probe: Probe) -> Detected | None:
        """The checkpoint that a file is, going by its contents."""
        return None

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        """The checkpoint that a folder with these entries holds."""
        return None

    # Saying why, when no format has detected anything. These raise if they know.

    def explain_file(self, probe: Probe) -> None:
        """Raise an error that says what a file is."""

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        """Raise an error that says what a folder is."""

    def explain_absence(self, store: Store, path: str) -> None:
        """Raise an error that says why nothing is at a path."""

    # Run folders, for a format that `keeps_runs`.

    def inspect(self, store: Store, path: str) -> RunEntry | None:
        """What is at a path, without reading any array."""
        return None

    def list_run(
        self, store: Store, run: str, names: list[str], on_error: OnError
    ) -> list[RunEntry]:
        """The checkpoints that go by other paths than a folder's entries do, oldest first.

        Each entry is given to `inspect` too. Only a format whose files share a prefix needs this.
        """
        return []

    def with_heads(self, entries: Mapping[str, bool]) -> list[str]:
        """Of a folder's `Store.entries`, those that may have a head, going by name and kind."""
        return []

    def has_head(self, store: Store, path: str) -> bool:
        """Whether an entry of a folder has the file that would hold its head."""
        return False

    def read_head(self, store: Store, path: str) -> Head | None:
        """The head that keepstep wrote into one entry of a folder, read as cheaply as can be."""
        return None

    def sweep(self, store: Store, entry: RunEntry) -> None:
        """Remove what dead writers have left of an entry."""

    def flag(self, store: Store, entry: RunEntry, fault: str) -> bool:
        """Record in an entry that it is damaged. Returns `False` if the format has no way to."""
        return False

    def pin_path(self, store: Store, path: str, pin: str) -> str:
        """Where the pin of some name lies for the checkpoint at a path."""
        return store.join(path, pin)

    def pin(self, store: Store, path: str, pin: str) -> None:
        """Durably give the checkpoint at a path a pin."""
        file = self.pin_path(store, path, pin)
        with contextlib.suppress(FileExistsError):
            write_whole(store, file, b"")
        store.sync_folder(store.split(file)[0])

    def has_rival(self, store: Store, path: str, save_id: str) -> bool:
        """Whether a save that is under way should leave its path to another process's work."""
        return False

    def delete(self, store: Store, entry: RunEntry) -> bool:
        """Delete an entry, safely against a crash. Returns `False` if a writer is at work on it."""
        raise UnsupportedError(f"keepstep cannot delete {entry.path}. Remove its files yourself.")

    # Writing, for a format that is `writable`.

    def check_target(self, store: Store, path: str) -> None:
        """Raise `FileExistsError` if a save to a path would replace something unrelated."""

    def plan(
        self, body: Body, payloads: list[Payload], rendezvous: Rendezvous, name: str
    ) -> WritePlan:
        """Plan a save. All ranks call this together.

        Args:
            body: The captured graph.
            payloads: Its arrays' bytes. They may be looked at, but the plan must not keep them.
            rendezvous: The other ranks.
            name: The last part of the save's path, by which ranks check that they are in step.
        """
        raise UnsupportedError(f"keepstep reads the {self.name} format, and does not write it.")
