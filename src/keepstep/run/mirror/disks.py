"""A run folder of which each node has its own: finding that out, and what the disks hold."""

import contextlib
import os
from collections import ChainMap, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.native import names
from keepstep.ranks.disks import Disk
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.run.folder import RunFolder
from keepstep.storage.store import write_whole

_PROBE = ".keepstep-rank-"


def find(run: RunFolder, rendezvous: Rendezvous) -> Disk:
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
    """

    entries: list[RunEntry]
    holders: dict[str, dict[str, int]] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)


@dataclass
class _OnDisk:
    """One disk's checkpoints, and by folder and save id the names of the files there."""

    entries: list[RunEntry]
    files: dict[str, dict[str, list[str]]]


def survey(run: RunFolder, rendezvous: Rendezvous, disk: Disk) -> Holdings:
    """What all disks hold, with the paths as this rank spells them."""
    own = _look(run) if disk.leads else None
    found = rendezvous.round("listing a run", own, lambda sent: Answer(_merge(sent)))[0]
    holdings: Holdings = msgspec.convert(found, Holdings) if rendezvous.rank else found
    entries = [replace(e, path=run.store.join(run.path, e.name)) for e in holdings.entries]
    return replace(holdings, entries=entries)


def _look(run: RunFolder) -> _OnDisk:
    listing, files = run.scan(), {}
    for entry in listing.entries:
        if entry.ours:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                files[entry.name] = names.by_save(run.store.names(entry.path))
    return _OnDisk(listing.checkpoints, files)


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
    holdings = Holdings([])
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
