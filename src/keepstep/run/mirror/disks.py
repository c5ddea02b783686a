"""A run folder of which each node has its own: finding that out, and what the disks hold."""

import contextlib
import os
from collections import ChainMap, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from keepstep import job
from keepstep.catalog import lineage
from keepstep.catalog.lineage import AttemptRecord
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.native import names
from keepstep.manifest.schema import Lineage
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import World
from keepstep.run.tier import Tier
from keepstep.runtime import log
from keepstep.runtime.errors import listed
from keepstep.storage.local import LocalStore
from keepstep.storage.store import write_whole

_PROBE = ".keepstep-rank-"


class Disks:
    """A local tier as the ranks of a job see it. They share one disk, unless found otherwise.

    Args:
        tier: The folder.
        may_differ: Whether the run has a mirror, without which all ranks must share the folder.

    Attributes:
        holdings: What the disks held at the last survey.
    """

    def __init__(self, tier: Tier, *, may_differ: bool) -> None:
        self.tier, self.holdings = tier, Holdings([])
        is_local = isinstance(tier.store, LocalStore) and not job.is_relayed(tier.options)
        self._may_differ = may_differ and is_local
        self._own: Disk | None = None
        self._world = World()

    @property
    def leads(self) -> bool:
        """Whether this rank commits and prunes on its disk. It can be asked after the job's end."""
        return self.own(self._world.rank, self._world.size).leads

    def own(self, rank: int, size: int) -> Disk:
        """The disk of this process, given its place in the job."""
        return self._own or Disk.shared(rank, size)

    def find(self) -> None:
        """On all ranks: find out which share a disk, unless that is known for this world size."""
        world = job.world_of(self.tier.options)
        if world.size != self._world.size:
            if self._may_differ:
                with job.meet(self.tier.options) as rendezvous:
                    self._own = _find(self.tier, rendezvous)
            self._world = world

    def survey(self, rendezvous: Rendezvous) -> "Holdings":
        """On all ranks, after `find`: what all disks hold, with the paths as this rank has them."""
        own = _look(self.tier) if self.leads else None
        found = rendezvous.round("listing a run", own, lambda sent: Answer(_merge(sent)))[0]
        holdings: Holdings = msgspec.convert(found, Holdings) if rendezvous.rank else found
        self.holdings = replace(holdings, entries=self.tier.respelled(holdings.entries))
        return self.holdings

    def copyable(self, restored: RunEntry | None) -> list[RunEntry]:
        """The valid checkpoints whose manifest is on rank 0's disk, which a copy starts from."""
        whole = [e for e in self.holdings.entries if e.save_id not in self.holdings.incomplete]
        valid = self.tier.with_damage(Listing(self.tier.path, whole)).own
        return [entry for entry in valid if self._has_manifest(entry, restored)]

    def report_lost_parts(self, own: Lineage, restored: RunEntry) -> None:
        """Log the run's newer checkpoints that could not be restored, for lack of a disk."""
        lost = [
            entry.name
            for entry in self.holdings.entries
            if entry.save_id in self.holdings.incomplete
            and entry.head is not None
            and entry.head.order > lineage.head_of(restored).order
            and (entry.head.lineage is None or entry.head.lineage.run == own.run)
        ]
        if lost and self._world.rank == 0:
            log.notice(
                f"Going on from {restored.name}, since parts of {listed(lost)} were on disks that "
                "this job does not have, and had not reached the mirror"
            )

    def _has_manifest(self, entry: RunEntry, restored: RunEntry | None) -> bool:
        holders = self.holdings.holders.get(entry.save_id)
        if holders is None:
            return entry.format == NATIVE
        if restored is not None and not restored.tier and restored.name == entry.name:
            # Restoring it has put its manifest on each disk that has a part of it.
            return restored.save_id == entry.save_id and 0 in holders.values()
        return holders[names.MANIFEST] == 0


def _find(run: Tier, rendezvous: Rendezvous) -> Disk:
    """Find out which ranks see the same folder: each leaves a file there, and looks for others'."""
    store, rank = run.store, rendezvous.rank
    prefix = _PROBE + rendezvous.decide(
        "looking for shared disks", lambda: f"{os.urandom(6).hex()}-"
    )
    store.survey(run.path)  # It raises for a link to nothing.
    store.make_folder(run.path)
    write_whole(store, probe := store.join(run.path, f"{prefix}{rank}"), b"")
    try:
        rendezvous.agree("marking disks")
        probes = [name for name in store.names(run.path) if name.startswith(_PROBE)]
        seen = [int(name.removeprefix(prefix)) for name in probes if name.startswith(prefix)]
        disk = Disk(*rendezvous.round("comparing disks", min(seen, default=rank), _group)[1])
    finally:
        store.delete(probe)
    for name in probes:
        if disk.leads and not name.startswith(prefix):  # A job that was killed has left it.
            store.delete(store.join(run.path, name))
    return disk


def _group(first_seen: list[int]) -> Answer:
    ranks_of: dict[int, list[int]] = defaultdict(list)
    for rank, first in enumerate(first_seen):
        ranks_of[first].append(rank)
    disks = {
        rank: Disk(number, len(ranks_of), position, len(ranks))
        for number, ranks in enumerate(ranks_of.values())
        for position, rank in enumerate(ranks)
    }
    return Answer(None, [disks[rank] for rank in range(len(first_seen))])


@dataclass
class Holdings:
    """What the disks of a job hold between them.

    Attributes:
        entries: The checkpoints, each once.
        holders: By save id and then by name, a rank whose disk has the file. It is there for the
            checkpoints of which rank 0's disk is not all that is needed.
        incomplete: The ids of the saves of which some disk's part is gone.
        decisions: Those of all disks' histories, since rank 0 may have had any of them.
    """

    entries: list[RunEntry]
    holders: dict[str, dict[str, int]] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)
    decisions: list[AttemptRecord] = field(default_factory=list)


@dataclass
class _OnDisk:
    """One disk's checkpoints, and by folder and save id the names of the files there."""

    entries: list[RunEntry]
    files: dict[str, dict[str, list[str]]]
    decisions: list[AttemptRecord]


def _look(run: Tier) -> _OnDisk:
    listing, files = run.scan(), {}
    for entry in listing.entries:
        if entry.ours:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                files[entry.name] = names.by_save(run.store.names(entry.path))
    return _OnDisk(listing.checkpoints, files, list(listing.decisions))


def _merge(sent: list[Any]) -> Holdings:
    disks: dict[int, _OnDisk] = {
        rank: msgspec.convert(one, _OnDisk) if rank else one
        for rank, one in enumerate(sent)
        if one is not None
    }
    copies: dict[tuple[str, str], dict[int, RunEntry]] = defaultdict(dict)
    for rank, disk in disks.items():
        for entry in disk.entries:
            copies[entry.name, entry.save_id][rank] = entry
    holdings = Holdings([], decisions=[one for disk in disks.values() for one in disk.decisions])
    for (name, save_id), by_rank in copies.items():
        first = min(by_rank)
        damaged = [entry for entry in by_rank.values() if entry.state is EntryState.DAMAGED]
        holdings.entries.append(entry := [*damaged, by_rank[first]][0])
        # A disk that died before its manifest was in place has all its other files.
        files = {rank: disk.files.get(name, {}).get(save_id, []) for rank, disk in disks.items()}
        parts = {rank: names.parts_in(own) for rank, own in files.items()}
        is_whole = not all(names.lacks_parts(parts[rank]) for rank in by_rank)
        if not entry.ours or (is_whole and len(disks) == 1):
            continue
        finished = [rank for rank in disks if rank in by_rank or parts[rank]]
        holders = {file: rank for rank in reversed(finished) for file in files[rank]}
        holdings.holders[save_id] = holders | {names.MANIFEST: first}
        if not is_whole and names.lacks_parts(dict(ChainMap(*parts.values()))):
            holdings.incomplete.append(save_id)
    return holdings
