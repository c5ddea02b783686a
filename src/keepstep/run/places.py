"""Where a manager finds checkpoints to restore: in its run folder, and perhaps in a mirror."""

import contextlib
from collections.abc import Iterator

from keepstep import job
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import RunEntry
from keepstep.run.folder import RunFolder
from keepstep.saving.report import MirrorStatus


class Places:
    """The places of a run without a mirror.

    Any rank may call `listing` by itself. All ranks have to call the other methods together.

    Attributes:
        run: The manager's own folder.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        if job.is_relayed(run.options):
            run.scan_on_first_rank()

    @property
    def status(self) -> MirrorStatus | None:
        """How far the mirror is behind, if there is one."""
        return None

    def listing(self) -> Listing:
        """The checkpoints that this rank knows of."""
        return self.run.listing()

    def scan(self, *, afresh: bool = True) -> Listing:
        """The checkpoints to choose from. If not `afresh`, a slow place may be as last seen."""
        return self.run.scan_on_first_rank()

    def folder_of(self, entry: RunEntry) -> RunFolder:
        """The folder that a checkpoint of the last scan is in."""
        return self.run

    @contextlib.contextmanager
    def reach(self, entry: RunEntry) -> Iterator[str]:
        """A block in which a checkpoint of the last scan can be restored from the path it gives."""
        yield entry.path

    def warn_before_fresh_start(self) -> None:
        """On rank 0, point out what may be the checkpoints of this run after all."""
        self.run.warn_before_fresh_start()

    def note_resume(self, restored: RunEntry | None) -> int:
        """Note where the run goes on from. Returns an order that later saves must be above."""
        return 0

    def prepare_save(self) -> None:
        """Find out what a save has to know."""

    def finish(self, *, urgent: bool = False) -> None:
        """Wait until the last save is in all places, or raise."""
