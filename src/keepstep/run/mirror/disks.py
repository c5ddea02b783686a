"""Run folders on node-local disks: detecting which ranks share a disk, and listing all disks.

A *disk* is a run folder that some of the ranks can see, typically one per node. A checkpoint that
is saved to several disks has one *part* on each, and an empty `part-...-<k>-of-<n>` file marks that
part as completely written. The first rank on each disk *leads* it: that rank lists, commits and
prunes there.
"""

import contextlib
import os
from collections import ChainMap, defaultdict
from dataclasses import dataclass, field, replace

import msgspec

from keepstep import job
from keepstep.catalog import lineage
from keepstep.catalog.lineage import AttemptRecord
from keepstep.catalog.listing import Listing
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.native import names
from keepstep.manifest.schema import Lineage
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import Disk, World
from keepstep.run.tier import Tier
from keepstep.runtime import log
from keepstep.runtime.errors import listed
from keepstep.storage.local import LocalStore
from keepstep.storage.store import write_whole

_PROBE = ".keepstep-rank-"


class Disks:
    """Tracks which ranks share the disk of a local run folder. By default, all ranks share one.

    Args:
        tier: The local run folder.
        may_differ: Whether ranks may have different disks. That requires a mirror.

    Attributes:
        holdings: What the disks held at the last call to `survey`.
    """

    def __init__(self, tier: Tier, *, may_differ: bool) -> None:
        self.tier, self.holdings = tier, Holdings([])
        is_local = isinstance(tier.store, LocalStore) and not job.is_relayed(tier.options)
        self._may_differ = may_differ and is_local
        self._own: Disk | None = None
        self._world = World()

    @property
    def leads(self) -> bool:
        """Whether this rank commits and prunes on its disk. Works after the job has shut down."""
        return self.own(self._world.rank, self._world.size).leads

    def own(self, rank: int, size: int) -> Disk:
        """Return this process's disk, given its rank and the world size."""
        return self._own or Disk.shared(rank, size)

    def find(self) -> None:
        """On all ranks: detect which ranks share a disk, again only if the world size changes."""
        world = job.world_of(self.tier.options)
        if world.size != self._world.size:
            if self._may_differ:
                with job.new_rendezvous(self.tier.options) as rendezvous:
                    self._own = _find(self.tier, rendezvous)
            self._world = world

    def survey(self, rendezvous: Rendezvous) -> "Holdings":
        """On all ranks, after `find`: list the checkpoints on all disks, and update `holdings`.

        The entries' paths are under this rank's own run folder, whichever disk has their files.
        """
        own = _list_disk(self.tier) if self.leads else None
        found = rendezvous.round("listing a run", own, lambda sent: Answer(_merge(sent)))[0]
        holdings: Holdings = msgspec.convert(found, Holdings) if rendezvous.rank else found
        self.holdings = replace(holdings, entries=self.tier.with_own_paths(holdings.entries))
        return self.holdings

    def copyable(self, restored: RunEntry | None) -> list[RunEntry]:
        """Return the valid local checkpoints that can be copied to the mirror.

        A copy needs every part, and needs the manifest to be on rank 0's disk. `restored` is the
        checkpoint that the run has just resumed from, if any.
        """
        whole = [e for e in self.holdings.entries if e.save_id not in self.holdings.incomplete]
        valid = self.tier.with_damage(Listing(self.tier.path, whole)).own
        return [entry for entry in valid if self._has_manifest(entry, restored)]

    def report_lost_parts(self, own: Lineage, restored: RunEntry) -> None:
        """Log the run's newer checkpoints that cannot be restored because a disk is missing."""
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
                f"Continuing from {restored.name}, since parts of {listed(lost)} were on disks "
                "that this job does not have, and had not reached the mirror"
            )

    def _has_manifest(self, entry: RunEntry, restored: RunEntry | None) -> bool:
        """Whether rank 0's disk has a checkpoint's manifest."""
        holders = self.holdings.holders.get(entry.save_id)
        if holders is None:
            return entry.format == NATIVE
        if restored is not None and not restored.tier and restored.name == entry.name:
            # Restoring it has put its manifest on each disk that has a part of it.
            return restored.save_id == entry.save_id and 0 in holders.values()
        return holders[names.MANIFEST] == 0


def _find(run: Tier, rendezvous: Rendezvous) -> Disk:
    """Detect which ranks share a folder. Each rank writes a probe file and lists the others'."""
    store, rank = run.store, rendezvous.rank
    prefix = _PROBE + rendezvous.decide(
        "looking for shared disks", lambda: f"{os.urandom(6).hex()}-"
    )
    store.survey(run.path)  # This raises an error for a dangling symlink.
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
        if disk.leads and not name.startswith(prefix):  # Left by a job that was killed.
            store.delete(store.join(run.path, name))
    return disk


def _group(first_seen: list[int]) -> Answer:
    """Group the ranks into disks, given the lowest rank whose probe file each rank has seen."""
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
    """The checkpoints on all disks of a job, and which rank can read each of their files.

    Attributes:
        entries: The checkpoints. One that is on several disks is listed once.
        holders: Maps a save id and then a file name to a rank whose disk has that file. A
            checkpoint is left out if the job has a single disk and that disk has all its files.
        incomplete: The ids of the saves that have a part on a disk which this job does not have.
        decisions: The rollbacks and choices between runs that any disk has recorded. Only rank 0
            records them, but it may have run on any of the disks.
    """

    entries: list[RunEntry]
    holders: dict[str, dict[str, int]] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)
    decisions: list[AttemptRecord] = field(default_factory=list)


@dataclass
class _OnDisk:
    """What one disk holds. `files[checkpoint name][save id]` lists the names of a save's files."""

    entries: list[RunEntry]
    files: dict[str, dict[str, list[str]]]
    decisions: list[AttemptRecord]


def _list_disk(run: Tier) -> _OnDisk:
    listing, files = run.scan(), {}
    for entry in listing.entries:
        if entry.ours:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                files[entry.name] = names.by_save(run.store.names(entry.path))
    return _OnDisk(listing.checkpoints, files, list(listing.decisions))


def _merge(sent: list[object]) -> Holdings:
    """Combine the listings of all disks into one, in which each checkpoint appears once.

    `sent` has one message per rank: an `_OnDisk` from the first rank on each disk, and `None` from
    the others. Messages from ranks other than 0 arrive as plain msgpack values.
    """
    disks = {
        rank: one if isinstance(one, _OnDisk) else msgspec.convert(one, _OnDisk)
        for rank, one in enumerate(sent)
        if one is not None
    }
    copies: dict[tuple[str, str], dict[int, RunEntry]] = defaultdict(dict)
    for rank, disk in disks.items():
        for entry in disk.entries:
            copies[entry.name, entry.save_id][rank] = entry
    holdings = Holdings([], decisions=[one for disk in disks.values() for one in disk.decisions])
    for by_rank in copies.values():
        _add_checkpoint(holdings, disks, by_rank)
    return holdings


def _add_checkpoint(
    holdings: Holdings, disks: dict[int, _OnDisk], by_rank: dict[int, RunEntry]
) -> None:
    """Add a checkpoint to `holdings`, with who can read its files and whether a part is lost.

    `disks` has every disk's listing, and `by_rank` has this checkpoint's entry from each disk that
    lists it. Both are keyed by the disk's first rank. If any disk reports the checkpoint as
    damaged, it counts as damaged.
    """
    first = min(by_rank)
    damaged = [entry for entry in by_rank.values() if entry.state is EntryState.DAMAGED]
    holdings.entries.append(entry := [*damaged, by_rank[first]][0])
    name, save_id = entry.name, entry.save_id
    # A node may have died just before writing its manifest. Its disk then does not list the
    # checkpoint, but has all of its other files, so look at the files of every disk.
    files = {rank: disk.files.get(name, {}).get(save_id, []) for rank, disk in disks.items()}
    parts = {rank: names.parts_in(own) for rank, own in files.items()}
    is_whole = not all(names.lacks_parts(parts[rank]) for rank in by_rank)
    if not entry.ours or (is_whole and len(disks) == 1):
        return
    finished = [rank for rank in disks if rank in by_rank or parts[rank]]
    holders = {file: rank for rank in reversed(finished) for file in files[rank]}
    holdings.holders[save_id] = holders | {names.MANIFEST: first}
    if not is_whole and names.lacks_parts(dict(ChainMap(*parts.values()))):
        holdings.incomplete.append(save_id)
