"""Describes an entry of a run folder, using only its file names and its manifest header."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from keepstep.formats.leases import UNKNOWN_ID
from keepstep.manifest.schema import FORMAT_VERSION, Head

NATIVE = "keepstep"
# The pattern for the name of a pin, which is an empty file that protects a checkpoint from pruning.
PIN = "keep-(?:milestone|best-[0-9a-f]{8})"


class EntryState(Enum):
    """The state of one entry of a run folder."""

    ABSENT = "absent"
    UNRELATED = "unrelated"  # The format does not recognize it as a checkpoint.
    UNFINISHED = "unfinished"
    COMMITTED = "committed"
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # Inspecting it failed, so it may be in any of the other states.


@dataclass(frozen=True)
class RunEntry:
    """A checkpoint or another entry in a run folder, described without reading any arrays.

    Attributes:
        head: The manifest header, with the step, time and metrics. A damaged checkpoint has one
            only if the damage is in its data files.
        error: Why the entry is damaged or unreadable.
        flagged: Whether the entry contains a file that marks it as damaged.
        has_leftovers: Whether the entry contains files from a save that did not finish.
        format: The name of the entry's format, or empty if it is unknown.
        ours: Whether keepstep wrote the entry. Other entries have no sequence number, and are never
            pruned.
        listed: Whether another tool wrote the entry and lists it in its own index of the run, such
            as TensorFlow's `checkpoint` file.
        alias: Whether the path is a symlink.
        tier: The index of the entry's storage tier, in a listing of all tiers. A mirror is tier 1.
        pins: The names of the entry's pins, which record that a retention policy keeps it. See
            `PIN`.
    """

    path: str
    state: EntryState
    save_id: str = UNKNOWN_ID
    head: Head | None = None
    error: str = ""
    flagged: bool = False
    has_leftovers: bool = False
    format: str = NATIVE
    ours: bool = True
    listed: bool = False
    alias: bool = False
    tier: int = 0
    pins: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        """The last component of the path."""
        return os.path.basename(self.path)

    @property
    def is_checkpoint(self) -> bool:
        """Whether the entry is a finished save, either intact or damaged."""
        return self.state in (EntryState.COMMITTED, EntryState.DAMAGED)


def blank_head(step: int | None = None, time: float = 0.0) -> Head:
    """Return a placeholder manifest header for a checkpoint whose format stores none."""
    return Head(FORMAT_VERSION, UNKNOWN_ID, 0, time, step, 0, {}, 0)


# A handler that receives the path of an unreadable entry and the error. It either re-raises the
# error or returns a placeholder entry.
OnError = Callable[[str, Exception], RunEntry]
