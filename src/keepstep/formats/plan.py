"""How a save and a format work together: the format makes a plan, and then a writer for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from keepstep.formats.finite import Findings
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Body, Head
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import Store

MAX_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class LinkCheck:
    """When the bytes of a linked file were last verified, and what is known of its values.

    Attributes:
        at: The time, in seconds since the epoch.
        saves_since: How many saves have linked it since then.
        not_finite: As from `FileScan.found`.
    """

    at: float
    saves_since: int
    not_finite: dict[int, int]


@dataclass
class VerifiedLinks:
    """What one incremental save leaves for the next.

    Attributes:
        by_save: By the id of a save, and then by the checksum of its header, each linked file.
    """

    by_save: dict[str, dict[str, LinkCheck]] = field(default_factory=dict)


@dataclass(frozen=True)
class WriteJob:
    """Where a plan is written, and what is stored beside its arrays.

    Attributes:
        head: The head, but for its `save_id` and `data_size`, which the writer fills in.
        conclude: A writer that looks for NaN calls this on rank 0 before it commits, with the
            filled-in head and what all ranks found. It returns the head to store, or raises.
        needs_weights_checksum: Whether the writer fills in the head's `weights_checksum` too.
        counted: Whether the save is one of a series that `save_counter` counts.
        links: Set if the save is incremental.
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
    """The bytes of a plan's arrays: in live memory, or in a copy of that.

    Attributes:
        payloads: One for each of the plan's `arrays`.
        images: If they are a copy, the arrays of each of the plan's `files`, end to end.
    """

    payloads: list[Payload]
    images: list[memoryview] | None = None


@dataclass(frozen=True)
class Committed:
    """A save that has become durable, and how many bytes of arrays all ranks wrote for it."""

    head: Head
    bytes_written: int


class Writer(Protocol):
    """Carries out a plan, once. Until `commit`, readers see what was at the path before."""

    def write(self, data: ArrayData) -> None:
        """Write the arrays, and make their files' contents durable."""

    def commit(self) -> Committed:
        """Make what was written the checkpoint at the path, durably."""

    def close(self) -> None:
        """Remove what is not needed: the save that was replaced, or this one if it failed."""


@dataclass(frozen=True, kw_only=True)
class WritePlan(ABC):
    """What one process writes for a graph. It never changes, and refers to no live memory.

    Attributes:
        body: The graph to save.
        arrays: The arrays that this process writes. On several ranks, a shard counts as one.
        sizes: The size of each of those, in bytes.
        files: For each data file, the positions in `arrays` of what it holds, in order.
        left_out: The paths of the values that the format cannot hold.
        only_for_keepstep: The paths of those that it holds, and that its own tool will not find.
    """

    body: Body
    arrays: list[ArrayInfo]
    sizes: list[int]
    files: list[list[int]]
    left_out: Sequence[str] = ()
    only_for_keepstep: Sequence[str] = ()

    def again(self, body: Body, payloads: list[Payload]) -> "WritePlan | None":
        """This plan for a later graph of one process, if that can be told to fit it cheaply."""
        return None

    def select(self, captured: list[Payload]) -> list[Payload]:
        """From the payloads of all captured arrays, one for each of `arrays`."""
        return captured

    def source(self, position: int) -> int:
        """The index of the captured array that one of `arrays` is, or is a shard of."""
        return position

    def saved_index(self, captured: int) -> int:
        """The index that a captured array has in the finished checkpoint."""
        return captured

    @abstractmethod
    def writer(self, job: WriteJob) -> Writer:
        """A writer for this plan. Making it touches no file."""
