"""The checkpoints of a run that has a mirror, as one listing."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from keepstep import job, log
from keepstep.catalog.listing import Listing
from keepstep.errors import CorruptError, KeepstepError, listed
from keepstep.formats.entries import NATIVE, RunEntry
from keepstep.formats.native.names import MANIFEST
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.run.folder import RunFolder
from keepstep.run.mirror import disks
from keepstep.run.mirror.gathering import gathered
from keepstep.run.mirror.mirroring import Mirroring
from keepstep.run.places import Places
from keepstep.saving.report import MirrorStatus
from keepstep.storage.local import LocalStore
from keepstep.storage.locate import Located


class MirroredPlaces(Places):
    """See `Places`. Of two copies of one save, the local one counts as the later."""

    def __init__(self, run: RunFolder, mirroring: Mirroring) -> None:
        super().__init__(run)
        run.follower = self._mirroring = mirroring
        self._mirror = mirroring.folder
        self._holdings, self._mirrored = disks.Holdings([]), Listing(self._mirror.path)
        self._ranks = 1
        if job.is_relayed(run.options):
            self.scan()

    @property
    def status(self) -> MirrorStatus:
        return self._mirroring.status

    def listing(self) -> Listing:
        local, backlog = self.run.listing(), self._mirroring.backlog
        if job.relays(rank := job.world_of(self.run.options).rank, self.run.options):
            return self._joined(local.checkpoints, self._mirrored.checkpoints)
        # A run that is under way must not wait for the mirror, or fail with it.
        if self._mirroring.has_begun:
            mirrored = self._mirrored.own if rank else backlog.mirrored
            return self._joined(local.checkpoints, mirrored)
        return self._joined(local.checkpoints, self._scan_mirror().checkpoints)

    def scan(self, *, afresh: bool = True) -> Listing:
        def in_mirror() -> Listing:
            if afresh or not self._mirroring.has_begun:
                return self._scan_mirror()
            return Listing(self._mirror.path, self._mirroring.backlog.mirrored)

        with job.meet(self.run.options) as rendezvous:
            self._holdings = disks.survey(self.run, rendezvous, self._disk(rendezvous))
            self._mirrored = self._mirror.share(rendezvous, in_mirror)
        useless = set(self._holdings.incomplete) - {e.save_id for e in self._mirrored.sound}
        local = [entry for entry in self._holdings.entries if entry.save_id not in useless]
        listing = self._joined(local, self._mirrored.checkpoints)
        if useless and not listing.checkpoints:
            parts = [entry.name for entry in self._holdings.entries]
            raise CorruptError(
                f"{self.run.path} has only parts of {listed(parts)}, whose other parts were on "
                f"disks that this job does not have, and the mirror {self._mirror.path} has "
                "nothing. Start on the same nodes, or move those folders away to start afresh."
            )
        return listing

    def folder_of(self, entry: RunEntry) -> RunFolder:
        return self._mirror if entry.mirrored else self.run

    @contextlib.contextmanager
    def reach(self, entry: RunEntry) -> Iterator[str]:
        holders = self._holdings.holders.get(entry.save_id)
        if entry.mirrored or holders is None:
            yield Located(self.folder_of(entry).store, entry.path)
            return
        whole = None
        if entry.save_id in self._holdings.incomplete:
            path = next(e.path for e in self._mirrored.sound if e.save_id == entry.save_id)
            whole = Located(self._mirror.store, path)
        with gathered(self.run, entry, holders, whole) as located:
            yield located

    def warn_before_fresh_start(self) -> None:
        self.run.warn_before_fresh_start()
        self._mirror.warn_before_fresh_start()

    def note_resume(self, restored: RunEntry | None) -> int:
        run, holdings = self.run, self._holdings
        run.incomplete = set(holdings.incomplete)
        run.steps_elsewhere = [run.step_of(entry) for entry in self._mirrored.checkpoints]
        run.steps_elsewhere += [run.step_of(entry) for entry in holdings.entries]
        every = [*holdings.entries, *self._mirrored.checkpoints]
        if restored is not None:
            if not self._mirroring.has_begun:  # Otherwise it may be this manager's own save.
                run.ownership.note_resume()
                self._mirror.ownership.note_resume()
            self._tell_of_lost_parts(restored)
        whole = [entry for entry in holdings.entries if entry.save_id not in run.incomplete]
        local = run.with_damage(Listing(run.path, whole)).own
        copyable = [e for e in local if self._can_be_copied(e, restored)]
        self._mirroring.note_resume(copyable, self._mirror.with_damage(self._mirrored).own)
        return max((entry.head.order for entry in every if entry.head), default=0)

    def prepare_save(self) -> None:
        if job.world_of(self.run.options).size != self._ranks:
            with job.meet(self.run.options) as rendezvous:
                self._disk(rendezvous)

    def finish(self, *, urgent: bool = False) -> None:
        self._mirroring.finish(urgent=urgent)

    def _disk(self, rendezvous: Rendezvous) -> Disk:
        run = self.run
        if rendezvous.size != self._ranks:
            may_differ = isinstance(run.store, LocalStore) and not job.is_relayed(run.options)
            run.disk = disks.find(run, rendezvous) if may_differ else None
            self._ranks = rendezvous.size
        return run.disk_of(rendezvous.rank, rendezvous.size)

    def _can_be_copied(self, entry: RunEntry, restored: RunEntry | None) -> bool:
        """Whether rank 0's disk has a checkpoint's manifest, which a copy starts from."""
        holders = self._holdings.holders.get(entry.save_id)
        if holders is None:
            return entry.format == NATIVE
        if restored is not None and not restored.mirrored and restored.name == entry.name:
            # Restoring it has put its manifest on each disk that has a part of it.
            return restored.save_id == entry.save_id and 0 in holders.values()
        return holders[MANIFEST] == 0

    def _scan_mirror(self) -> Listing:
        try:
            return self._mirror.scan()
        except (OSError, KeepstepError) as error:
            error.add_note(
                f"The mirror {self._mirror.path} cannot be listed, and may have the run's newest "
                "checkpoint. Nothing has changed. Start again once it can be reached."
            )
            raise

    def _joined(self, local: list[RunEntry], mirrored: list[RunEntry]) -> Listing:
        marked = [replace(entry, mirrored=True) for entry in mirrored]
        return Listing(self.run.path, [*marked, *local])

    def _tell_of_lost_parts(self, restored: RunEntry) -> None:
        after = restored.head.order if restored.head else 0
        lost = [
            entry.name
            for entry in self._holdings.entries
            if entry.save_id in self.run.incomplete and entry.head and entry.head.order > after
        ]
        if lost and job.world_of(self.run.options).rank == 0:
            log.notice(
                f"Going on from {restored.name}, since parts of {listed(lost)} were on disks that "
                "this job does not have, and had not reached the mirror"
            )
