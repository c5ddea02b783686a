"""The arguments of one save: its destination, and what is stored beside the state."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.catalog import scanning
from keepstep.catalog.listing import Listing
from keepstep.checks.base import Check
from keepstep.formats import table
from keepstep.formats.entries import NATIVE, RunEntry
from keepstep.formats.format import Format
from keepstep.formats.write_plan import VerifiedLinks
from keepstep.graph.capture import Capture
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.schema import Head, Lineage
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import Disk
from keepstep.saving.divergence import DivergenceTracker
from keepstep.saving.overlapping import Overlap
from keepstep.saving.report import MirrorStatus, SaveReport
from keepstep.storage.store import Store

ENDING = "ending a save"


class Tidied(NamedTuple):
    """The outcome of `Destination.tidy`: the deleted checkpoints, and the mirror's status."""

    deleted: tuple[str, ...] = ()
    mirror: MirrorStatus | None = None


class Prepared(NamedTuple):
    """The outcome of `Destination.prepare`, which scans the folder before a save writes.

    Attributes:
        listing: The contents of the folder.
        earlier: The checkpoints in the folder that the save may build on, oldest first. An
            incremental save links their files, and the NaN verdict can compare with them.
    """

    listing: Listing
    earlier: list[RunEntry]


class Destination:
    """The path of one save, with hooks for managing the folder around that path.

    This base class saves to a standalone path. A manager's subclass also chooses the name and
    prunes.

    Attributes:
        needs_weights_checksum: Whether the manifest header needs a checksum that identifies the
            weights. `settle` sets it.
    """

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.needs_weights_checksum, self._has_order = False, True

    def disk(self, rendezvous: Rendezvous) -> Disk:
        """Return the disk that this rank writes to. Its first rank manages the folder there."""
        return Disk.shared(rendezvous.rank, rendezvous.size)

    def settle(self, rendezvous: Rendezvous, format: Format) -> None:
        """Decide the path, or raise if it cannot be used. All ranks call this before capture."""
        self._has_order = format.keeps_runs  # Other formats store no manifest header.
        if self.disk(rendezvous).leads:
            format.check_target(self.store, self.path)

    def prepare(self) -> Prepared:
        """Scan the parent folder. The first rank on each disk calls this before writing."""
        if not self._has_order:
            return Prepared(Listing(self.store.split(self.path)[0]), [])
        return Prepared(scanning.scan_beside(self.store, self.path), [])

    def conclude(self, head: Head, format: Format) -> Head:
        """Return the manifest header to store. Rank 0 calls this just before the commit.

        Raises:
            OSError: The save must not be committed. `EBUSY` means that another path may work.
        """
        return head

    def move(self, rendezvous: Rendezvous) -> bool:
        """Switch to another path after `EBUSY`, on all ranks. Returns whether there is one."""
        return False

    def tidy(self, rendezvous: Rendezvous, saved: RunEntry) -> Tidied:
        """Clean up the folder. All ranks call this once the save is durable."""
        return Tidied()

    def end(
        self, rendezvous: Rendezvous, seconds: float, report: Callable[[], SaveReport] | None
    ) -> None:
        """Run the save's last round. All ranks call this.

        Args:
            rendezvous: The ranks of the save.
            seconds: How long this rank has worked on the save, without waiting for the others.
            report: Returns the report so far. It is `None` if the save was dropped.
        """
        rendezvous.agree(ENDING)


@dataclass(frozen=True)
class SaveRequest:
    """All arguments of one save, except the objects to be saved.

    Attributes:
        counted: Whether the save increments `save_counter`, as `Checkpoint.save` and a manager do.
        restored_order: The sequence number of the checkpoint that the objects were restored from.
            The save gets a higher one.
        lineage: The run that the save belongs to, unless the destination decides that.
        linked_runs: The ids of the runs to which other managers save the same objects.
        links: The earlier files that have been verified, and may be linked. Only an incremental
            save sets it.
        overlap: Set if a background save may continue to copy after the call has returned.
        divergence: Knows which arrays held NaN before this save.
        harmless: The paths in which NaN does not count as divergence.
        session: In TensorFlow's graph mode, the session, if it is not the default one.
        checks: The checks that inspect the live objects, and may warn.
        annotators: Each adds to the captured graph before it is written. The script's initial
            settings and the global RNG states are stored this way.
        on_commit: Called as soon as the checkpoint exists, before anything else can fail.
        listeners: Called with the report, on the thread that has written the save.
        called_at: When the user asked for the save, by `time.perf_counter`.
    """

    destination: Destination
    options: CheckpointOptions | None = None
    metadata: Mapping[Any, object] | None = None
    save_counter: int = 0
    counted: bool = False
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    restored_order: int = 0
    lineage: Lineage | None = None
    linked_runs: Sequence[str] = ()
    links: VerifiedLinks | None = None
    overlap: Overlap | None = None
    divergence: DivergenceTracker = field(default_factory=DivergenceTracker)
    harmless: Patterns = field(default_factory=Patterns)
    session: object = None
    checks: Sequence[Check] = ()
    annotators: Sequence[Callable[[Capture], None]] = ()
    on_commit: Callable[[], None] | None = None
    listeners: tuple[Callable[[SaveReport], None], ...] = ()
    called_at: float = field(default_factory=time.perf_counter)

    @property
    def path(self) -> str:
        """The path that the checkpoint will have."""
        return self.destination.path

    @property
    def format(self) -> Format:
        """The format to write."""
        return table.writable(self.options.format if self.options else NATIVE)
