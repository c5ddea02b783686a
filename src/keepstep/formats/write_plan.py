"""The interface between a save and a format: the format creates a plan, and the plan a writer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from keepstep.formats.finite import Findings
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Body, Head
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import Disk
from keepstep.storage.progress_bar import ProgressListener
from keepstep.storage.store import Store

MAX_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Verification:
    """Records that a file's bytes matched their checksums.

    Attributes:
        at: The time of the verification, in seconds since the epoch.
        modified: On a disk, the file's modification time. If that changes, the file is read again.
    """

    at: float
    modified: int | None


@dataclass(frozen=True)
class LinkCheck:
    """Records when a linked file was last verified, and which of its tensors are not finite.

    Attributes:
        saves_since: The number of saves that have linked the file since then.
        not_finite: The result of `FileScan.found` for the file.
    """

    verified: Verification
    saves_since: int
    not_finite: dict[int, int]


@dataclass
class VerifiedLinks:
    """What one incremental save passes on to the next.

    Attributes:
        by_save: The record of each linked file, by save id and then by the file's name.
        layout: The format's own record of how that save divided the arrays among files.
    """

    by_save: dict[str, dict[str, LinkCheck]] = field(default_factory=dict)
    layout: object = None


@dataclass(frozen=True)
class WriteJob:
    """Where to write a plan, and what to store together with its arrays.

    Attributes:
        head: The manifest header. The writer fills in its `save_id` and `data_size`.
        conclude: A writer that scans for NaN calls this on rank 0 before it commits, with the
            completed header and the findings of all ranks. It returns the header to store, or
            raises.
        needs_weights_checksum: Whether the writer must also fill in the header's
            `weights_checksum`.
        counted: Whether the save belongs to a series that is numbered by `save_counter`.
        links: The earlier verification results if the save is incremental, and otherwise `None`.
        previous: On rank 0, the checkpoint whose unchanged files an incremental save may link.
        disk: The disk that this rank writes to.
        max_shard_bytes: As in `CheckpointOptions`.
    """

    store: Store
    path: str
    head: Head
    rendezvous: Rendezvous
    progress: ProgressListener
    conclude: Callable[[Head, Findings], Head] = lambda head, _: head
    needs_weights_checksum: bool = False
    counted: bool = False
    links: VerifiedLinks | None = None
    previous: str | None = None
    disk: Disk = field(default_factory=Disk)
    max_shard_bytes: int = MAX_SHARD_BYTES


@dataclass(frozen=True)
class ArrayData:
    """The bytes of a plan's arrays, either in live memory or in a copy.

    Attributes:
        payloads: One payload for each of the plan's `arrays`.
        images: If the bytes are a copy, one contiguous buffer for each of the plan's `files`.
    """

    payloads: list[Payload]
    images: list[memoryview] | None = None


@dataclass(frozen=True)
class Committed:
    """The result of a durable save: its manifest header, and how many array bytes were written.

    The count includes all ranks.
    """

    head: Head
    bytes_written: int


class Writer(Protocol):
    """Executes a plan once. Until `commit`, readers see the previous contents of the path."""

    def write(self, data: ArrayData) -> None:
        """Write the arrays, and make their files' contents durable."""

    def commit(self) -> Committed:
        """Durably publish the written files as the checkpoint at the path."""

    def close(self) -> None:
        """Remove the files of the replaced save, or those of this save if it failed."""


@dataclass(frozen=True, kw_only=True)
class WritePlan(ABC):
    """What one process writes for a graph. A plan is immutable and refers to no live memory.

    Attributes:
        body: The graph to save.
        arrays: The arrays that this process writes. With several ranks, each shard counts as one
            array.
        sizes: The size of each of those arrays in bytes.
        files: For each data file, the positions in `arrays` of its contents, in file order.
        left_out: The paths of the values that the format cannot hold.
        only_for_keepstep: The paths of the values that are stored, but that only keepstep can read
            back.
    """

    body: Body
    arrays: list[ArrayInfo]
    sizes: list[int]
    files: list[list[int]]
    left_out: Sequence[str] = ()
    only_for_keepstep: Sequence[str] = ()

    def again(self, body: Body, payloads: list[Payload]) -> "WritePlan | None":
        """Return this plan updated for a later save, or `None` if that save needs a new plan.

        A single process can reuse a plan for as long as its arrays' descriptions stay the same.
        """
        return None

    def select(self, captured: list[Payload]) -> list[Payload]:
        """Given the payloads of all captured arrays, return one payload for each of `arrays`."""
        return captured

    def source(self, position: int) -> int:
        """Return the index of the captured array that `arrays[position]` is, or is a shard of."""
        return position

    def saved_index(self, captured: int) -> int:
        """Return the index that a captured array has in the finished checkpoint."""
        return captured

    @abstractmethod
    def writer(self, job: WriteJob) -> Writer:
        """Create a writer for this plan. Nothing is written until its `write` is called.

        The writer must be closed, since creating it may already make a read-only folder writable.
        """
