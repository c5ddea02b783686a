"""What a caller asks of a save: where it goes, and what is stored beside the state."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.plan import VerifiedLinks
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import Head, Lineage
from keepstep.options import CheckpointOptions
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.saving.divergence import DivergenceWatch
from keepstep.saving.inspecting import Inspector
from keepstep.saving.overlapping import Overlap
from keepstep.saving.report import MirrorStatus, SaveReport
from keepstep.storage.store import Store


class Tidied(NamedTuple):
    """What a destination has to report: the checkpoints that it has deleted, and its mirror."""

    deleted: tuple[str, ...] = ()
    mirror: MirrorStatus | None = None


class Prepared(NamedTuple):
    """What a save learns from its folder before it writes.

    Attributes:
        listing: The folder.
        earlier: The checkpoints there that the save may build on, oldest first.
    """

    listing: Listing
    earlier: list[RunEntry]


class Destination:
    """The path of one save, and the care that its folder needs. This one is a lone path.

    Attributes:
        needs_weights_checksum: After `settle`, whether the head has to identify the weights.
    """

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.needs_weights_checksum, self._has_order = False, True

    def disk(self, rendezvous: Rendezvous) -> Disk:
        """The disk that the path is on for this rank. The rank that leads it looks after it."""
        return Disk.shared(rendezvous.rank, rendezvous.size)

    def settle(self, rendezvous: Rendezvous, format: Format) -> None:
        """On all ranks, before anything is captured: fix the path, or raise if it is refused."""
        self._has_order = format.keeps_runs  # Other formats store no head.
        if self.disk(rendezvous).leads:
            format.check_target(self.store, self.path)

    def prepare(self) -> Prepared:
        """On a leader, before writing: scan the folder above the path."""
        if not self._has_order:
            return Prepared(Listing(self.store.split(self.path)[0]), [])
        return Prepared(scanning.scan_beside(self.store, self.path), [])

    def conclude(self, head: Head, format: Format) -> Head:
        """On rank 0, once the save's id and contents are known: the head to store.

        Raises:
            OSError: The save must not be kept. With `EBUSY`, it may be kept at another path.
        """
        return head

    def move(self, rendezvous: Rendezvous) -> bool:
        """On all ranks, after `EBUSY`: take another path. Returns `False` if there is none."""
        return False

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        """On all ranks, once the save is durable."""
        return Tidied()


@dataclass(frozen=True)
class SaveRequest:
    """Everything about one save, except the objects to be saved.

    Attributes:
        counted: Whether it is one of a series that `save_counter` counts.
        restored_order: The order of the checkpoint that the objects were restored from.
        lineage: The run that it belongs to, unless the destination decides that.
        linked_runs: As in `Head`.
        links: Set for an incremental save.
        overlap: Set if a background save may go on copying after the call.
        divergence: Knows what the state held before.
        harmless: The paths whose NaN is no sign of divergence.
        session: In TensorFlow's graph mode, the session, if it is not the default one.
        inspectors: Look at the live objects, and may warn.
        on_commit: Is called as soon as the checkpoint exists, before anything else can fail.
        listeners: Are given the report, on the thread that has written the save.
        called_at: When the user asked for it, by `time.perf_counter`.
    """

    destination: Destination
    options: CheckpointOptions | None = None
    metadata: Mapping[Any, Any] | None = None
    save_counter: int = 0
    counted: bool = False
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    restored_order: int = 0
    lineage: Lineage | None = None
    linked_runs: Sequence[str] = ()
    links: VerifiedLinks | None = None
    overlap: Overlap | None = None
    divergence: DivergenceWatch = field(default_factory=DivergenceWatch)
    harmless: Patterns = field(default_factory=Patterns)
    session: object = None
    inspectors: tuple[Inspector, ...] = ()
    on_commit: Callable[[], None] | None = None
    listeners: tuple[Callable[[SaveReport], None], ...] = ()
    called_at: float = field(default_factory=time.perf_counter)

    @property
    def path(self) -> str:
        """Where the checkpoint is to be."""
        return self.destination.path

    @property
    def format(self) -> Format:
        """The format to write."""
        return table.writable(self.options.format if self.options else NATIVE)
