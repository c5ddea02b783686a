"""`Tiers`: a run folder and its mirror, presented to all ranks as one listing.

Each of the two locations is a *tier*. The run folder may be spread over several nodes' disks, as
`mirror/disks.py` explains.
"""

import contextlib
import os
from collections.abc import Iterator, Set
from dataclasses import replace

from keepstep import job
from keepstep.catalog import lineage
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import RunEntry
from keepstep.manifest.codec import checksum
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.run.attempt import Attempt
from keepstep.run.mirror.config import Mirror
from keepstep.run.mirror.disks import Disks
from keepstep.run.mirror.gathering import gathered
from keepstep.run.mirror.mirroring import Mirroring
from keepstep.run.retention import step_of
from keepstep.run.tier import Tier
from keepstep.runtime import background, log
from keepstep.runtime.errors import CorruptError, KeepstepError, NotFoundError, listed
from keepstep.runtime.warnings import current_scope
from keepstep.saving.report import MirrorStatus
from keepstep.storage.locate import Located


class Tiers:
    """The run folder, and its mirror if it has one. If both hold a save, the local copy is used.

    Any rank may call `listing` independently. All ranks must call `scan`, `reach`, `record_resume`,
    `record_save` and `finish` together.

    Attributes:
        local: The tier that saves are written to.
        disks: Which ranks see the same local tier.
        mirror_id: A hash of the mirror's location. It is empty without a mirror.
        step_elsewhere: The highest step that a save's own scan of the run folder may miss, such as
            a step in the mirror. A save without a step is numbered after it.
        is_last_mirrored: Whether the mirror is to get the last save.
        paths: The path of each step that the run has saved under an alternative (`-alt`) name.
    """

    def __init__(
        self, local: Tier, mirror: Mirror | None, attempt: Attempt, *, incremental: bool
    ) -> None:
        self.local, self.options = local, local.options or CheckpointOptions()
        # `finish` also runs in an exit handler, where the manager's scope is not active.
        self._attempt, self._warnings = attempt, current_scope()
        self.disks = Disks(local, may_differ=mirror is not None)
        self._tiers, self._mirroring, self.mirror_id = [local], None, ""
        if mirror is not None:
            self._mirroring = Mirroring(self.disks, mirror, attempt, links=incremental)
            self._tiers.append(mirror_tier := self._mirroring.tier)
            self.mirror_id = checksum(os.fsencode(mirror_tier.path))[:12]
        self.step_elsewhere, self.is_last_mirrored = 0, False
        self.paths: dict[int, str] = {}
        self._last_saved: RunEntry | None = None
        self._repaired = ""
        if job.is_relayed(local.options):
            self.scan()

    def __iter__(self) -> Iterator[Tier]:
        return iter(self._tiers)

    @property
    def is_first_rank(self) -> bool:
        """Whether this process is rank 0 of those that save together."""
        return job.world_of(self.options).rank == 0

    @property
    def mirror_status(self) -> MirrorStatus | None:
        """How far the mirror is behind, or `None` if there is no mirror."""
        return None if self._mirroring is None else self._mirroring.status

    def tier_of(self, entry: RunEntry) -> Tier:
        """The tier that holds an entry of a listing."""
        return self._tiers[entry.tier]

    def tier_containing(self, path: str) -> Tier | None:
        """The tier whose folder contains a path, or `None`."""
        return next((tier for tier in self._tiers if tier.holds(path)), None)

    def listing(self) -> Listing:
        """The checkpoints in all tiers, as far as this rank knows them."""
        local = self.local.listing()
        if (mirroring := self._mirroring) is None:
            return local
        rank = job.world_of(self.options).rank
        # A running job must neither wait for the mirror nor fail because of it.
        if job.relays(rank, self.options) or (rank and mirroring.has_begun):
            return self._joined(local, mirroring.tier.shared)
        return self._joined(local, mirroring.listing(rescan=False, waits=False))

    def scan(self, *, rescan_mirror: bool = True) -> Listing:
        """List the checkpoints to restore from.

        If `rescan_mirror` is false, the mirror's last listing may be reused.
        """
        self.disks.find()
        with job.new_rendezvous(self.options) as rendezvous:
            if self._mirroring is None:
                listing = self.local.share(rendezvous, self.local.scan)
            else:
                listing = self._scan_with_mirror(rendezvous, self._mirroring, rescan_mirror)
            if not listing.checkpoints:
                self._check_that_no_rank_sees_a_run(rendezvous)
        return listing

    def with_lost_parts(self, chosen: Listing) -> Listing:
        """Return `chosen`, the listing of one run, with that run's incomplete checkpoints added.

        `scan` leaves out a checkpoint if a disk with some of its files is missing. A new attempt
        still has to count that checkpoint as seen, so that it can be pruned.
        """
        holdings, known = self.disks.holdings, {entry.save_id for entry in chosen.entries}
        runs = {_run_named_in(entry) for entries in chosen.runs.values() for entry in entries}
        parts = [e for e in holdings.entries if e.save_id in set(holdings.incomplete) - known]
        own = [entry for entry in parts if entry.head and _run_named_in(entry) in runs]
        return replace(chosen, entries=[*chosen.entries, *own])

    def eligible_runs(self, listing: Listing) -> lineage.Runs:
        """Return the runs in `listing` that a restart may resume.

        A local disk may hold another experiment's leftover checkpoints. So if the mirror has any
        run, a run that is only on the local disk is not eligible, unless the user has chosen it.

        Raises:
            KeepstepError: The mirror is empty, and the local checkpoints were saved for another
                one.
        """
        if self._mirroring is None:
            return listing.runs
        chosen = {d.lineage.run for d in listing.decisions if d.lineage.mirror == self.mirror_id}
        if mirrored := {run for run, own in listing.runs.items() if any(e.tier for e in own)}:
            return {run: own for run, own in listing.runs.items() if run in mirrored | chosen}
        lineages = {run: lineage.head_of(own[-1]).lineage for run, own in listing.runs.items()}
        unsent = {
            r for r, one in lineages.items() if one is None or one.mirror in ("", self.mirror_id)
        }
        if runs := {run: own for run, own in listing.runs.items() if run in unsent | chosen}:
            return runs
        run_id, own = list(listing.runs.items())[-1]
        raise KeepstepError(
            f"{self.local.path} has run {run_id}, at {own[-1].name}, which was saved for another "
            f"mirror than {self._mirroring.tier.path}, and that one is empty. Nothing has changed. "
            f"If you have moved the run's mirror, pass run_id={run_id!r} to restore_or_initialize. "
            "If these are another experiment's leftovers, give this run a local folder of its own, "
            f"or delete them with `keepstep rm {self.local.path} --run {run_id}`."
        )

    @contextlib.contextmanager
    def reach(self, entry: RunEntry) -> Iterator[str]:
        """On all ranks: yield a path from which a checkpoint of the last `scan` can be restored.

        If its files are on several disks, the path is valid only inside the block.
        """
        holders = self.disks.holdings.holders.get(entry.save_id)
        if entry.tier and self._mirroring is not None:
            self._mirroring.keep(entry)
        if entry.tier or holders is None:
            yield Located(self.tier_of(entry).store, entry.path)
            return
        whole = None
        if entry.save_id in self.disks.holdings.incomplete:
            mirror_tier = self._tiers[-1]
            path = next(e.path for e in mirror_tier.shared.valid if e.save_id == entry.save_id)
            whole = Located(mirror_tier.store, path)
        with gathered(self.disks, entry, holders, whole) as located:
            yield located

    def record_listing(self, listing: Listing) -> None:
        """Update `step_elsewhere` and `paths` from a listing, for naming later saves."""
        others = (entry for entry in listing.checkpoints if entry.tier or not entry.ours)
        self.step_elsewhere = max([self.step_elsewhere, *map(step_of, others)])
        local = [
            e for e in listing.own if not e.tier and lineage.supersedes(self._attempt.lineage, e)
        ]
        paths = {step_of(entry): entry.path for entry in local}
        self.paths = {
            step: path for step, path in paths.items() if path != self.local.path_for(step)
        }

    def record_repair(self, save_id: str) -> None:
        """Record that a damaged checkpoint was restored, so that it is not linked or mirrored."""
        self._repaired, self.local.links.by_save = save_id, {}

    def record_resume(self, restored: RunEntry | None) -> None:
        """After `scan`, record the restored checkpoint, or `None` for a new run.

        With a mirror, this starts to copy the local checkpoints that the mirror lacks.
        """
        if (mirroring := self._mirroring) is None:
            self.record_listing(self.local.shared)
            return
        local = Listing(self.local.path, self.disks.holdings.entries)
        self.record_listing(self._joined(local, mirroring.tier.shared))
        self.step_elsewhere = max([self.step_elsewhere, *map(step_of, local.checkpoints)])
        if restored is not None:
            self.disks.report_lost_parts(self._attempt.lineage, restored)
        copyable = [e for e in self.disks.copyable(restored) if e.save_id != self._repaired]
        mirroring.record_resume(copyable)
        background.do_at_the_end(self.finish)

    def record_save(
        self, rendezvous: Rendezvous, saved: RunEntry, listing: Listing | None
    ) -> tuple[list[str], MirrorStatus | None]:
        """Add a durable save to the mirror's backlog, and prune the run folder.

        Only the first rank on each disk passes a `listing` and prunes. The others pass `None`.

        Returns:
            The paths that were deleted, and how far the mirror is behind.
        """
        needed: Set[str] = frozenset()
        self._last_saved, status, deleted = saved, None, []
        if self._mirroring is not None:
            needed, status = self._mirroring.record_save(rendezvous, saved)
            self.is_last_mirrored = saved.save_id in needed
            background.do_at_the_end(self.finish)
        if listing is not None:
            deleted = self._prune(listing, saved, needed)
            listing = listing.without(deleted)
            self.record_listing(listing)
        if job.is_relayed(self.options):
            self.local.share(rendezvous, lambda: listing or Listing(self.local.path))
        return deleted, status

    def finish(self, *, urgent: bool = False) -> None:
        """Wait until the mirror has the last save, or raise.

        Then prune the local checkpoints that were kept only to be copied. If `urgent` is true, the
        newest checkpoint is copied first.
        """
        background.forget(self.finish)
        with self._warnings.active():
            has_copied = self._mirroring is not None and self._mirroring.finish(urgent=urgent)
            last = self._last_saved
            # After a rollback, the last save may supersede the checkpoint that the run continues
            # from, so nothing is pruned then.
            if has_copied and last and self.disks.leads and self._attempt.continues_from(last):
                for path in self._prune(self.local.scan_for_save(), last, frozenset()):
                    log.info(f"Deleted {path}")

    def _prune(self, listing: Listing, last: RunEntry, needed: Set[str]) -> list[str]:
        return self.local.prune(listing, last, needed, set(self.disks.holdings.incomplete))

    def _scan_with_mirror(
        self, rendezvous: Rendezvous, mirroring: Mirroring, rescan: bool
    ) -> Listing:
        holdings, mirror_tier = self.disks.survey(rendezvous), mirroring.tier
        mirrored = mirror_tier.share(
            rendezvous, lambda: mirroring.listing(rescan=rescan, waits=True)
        )
        unrestorable = set(holdings.incomplete) - {entry.save_id for entry in mirrored.valid}
        local = [entry for entry in holdings.entries if entry.save_id not in unrestorable]
        listing = self._joined(Listing("", local, decisions=holdings.decisions), mirrored)
        if unrestorable and not listing.checkpoints:
            parts = [entry.name for entry in holdings.entries]
            raise CorruptError(
                f"{self.local.path} has only parts of {listed(parts)}, whose other parts were on "
                f"disks that this job does not have, and the mirror {mirror_tier.path} has "
                "nothing. Start on the same nodes, or move those folders away to start from "
                "scratch."
            )
        return listing

    def _joined(self, local: Listing, mirrored: Listing) -> Listing:
        """Combine both tiers' listings into one, with the mirror's entries marked `tier=1`."""
        entries = [*(replace(entry, tier=1) for entry in mirrored.checkpoints), *local.checkpoints]
        return Listing(self.local.path, entries, decisions=[*mirrored.decisions, *local.decisions])

    def _check_that_no_rank_sees_a_run(self, rendezvous: Rendezvous) -> None:
        """Raise if rank 0 sees no run but another rank does, as when rank 0 is on a new host."""
        seen = None
        for tier in self._tiers if rendezvous.rank else ():
            with contextlib.suppress(OSError, KeepstepError):
                if os.path.isdir(tier.path) and (found := tier.scan().checkpoints):
                    seen = found[-1].path

        def refuse(paths: list[str | None]) -> Answer:
            for rank, path in enumerate(paths):
                if path is not None:
                    raise NotFoundError(
                        f"Rank 0 sees no checkpoint in {self.local.path}, but rank {rank} sees "
                        f"{path}, so the run is not new. Nothing has changed. Start rank 0 on that "
                        "host, copy the run to rank 0's, or give all ranks one shared folder."
                    )
            return Answer()

        rendezvous.round("looking for the run on all ranks", seen, refuse)


def _run_named_in(entry: RunEntry) -> str | None:
    """Return the run id in a checkpoint's manifest header, or `None` if it has no lineage."""
    own = lineage.head_of(entry).lineage
    return None if own is None else own.run
