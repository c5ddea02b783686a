"""What a format says of one entry of a run folder, from its names and its head alone."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from keepstep.formats.leases import UNKNOWN_ID
from keepstep.manifest.schema import FORMAT_VERSION, Head

NATIVE = "keepstep"
# A pin is an empty file that keeps a checkpoint from being pruned. This matches its name.
PIN = "keep-(?:milestone|best-[0-9a-f]{8})"


class EntryState(Enum):
    """What is at a path."""

    ABSENT = "absent"
    UNRELATED = "unrelated"  # Something that is no checkpoint, as far as the format can tell.
    UNFINISHED = "unfinished"
    COMMITTED = "committed"
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # Looking at it failed, so it may be any of the others.


@dataclass(frozen=True)
class RunEntry:
    """A checkpoint, or something in its place. Its arrays have not been read.

    Attributes:
        head: Its step, time and metrics. A damaged one has a head only if its data is at fault.
        fault: Why it is damaged or unreadable.
        flagged: Whether a file in it says that it is damaged.
        littered: Whether it holds files of a save that did not finish.
        format: The name of its format, if that can be told.
        ours: Whether keepstep wrote it. If not, it has no order and is never pruned.
        listed: Whether another tool's own list of the run has it, whatever it is called.
        alias: Whether its path is a link to somewhere else.
        tier: In a listing of all of a run's storage tiers, the one that it is in. A mirror is 1.
        pins: The names of the empty files which record that a policy keeps it. See `PIN`.
    """

    path: str
    state: EntryState
    save_id: str = UNKNOWN_ID
    head: Head | None = None
    fault: str = ""
    flagged: bool = False
    littered: bool = False
    format: str = NATIVE
    ours: bool = True
    listed: bool = False
    alias: bool = False
    tier: int = 0
    pins: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        """The last part of its path."""
        return os.path.basename(self.path)

    @property
    def is_checkpoint(self) -> bool:
        """Whether it is a finished save, sound or not."""
        return self.state in (EntryState.COMMITTED, EntryState.DAMAGED)


def blank_head(step: int | None = None, time: float = 0.0) -> Head:
    """The head of a checkpoint whose format has none."""
    return Head(FORMAT_VERSION, UNKNOWN_ID, 0, time, step, 0, {}, 0)


# Is given the path of an entry that cannot be looked at, and the error. It raises that again, or
# returns an entry to stand in.
OnError = Callable[[str, Exception], RunEntry]
