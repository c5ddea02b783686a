"""Reading a checkpoint whose files are on several disks, and perhaps partly only in the mirror."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from keepstep import job
from keepstep.formats.entries import RunEntry
from keepstep.formats.native import names, reader
from keepstep.formats.native.commit import Commit
from keepstep.options import CheckpointOptions
from keepstep.ranks.peers import Peers, new_occasion
from keepstep.run.mirror.disks import Disks
from keepstep.run.tier import Tier
from keepstep.runtime.errors import CorruptError
from keepstep.storage.locate import Located
from keepstep.storage.relay import RelayedRead, Server
from keepstep.storage.store import ReadFile


class GatheredStore:
    """A read-only `Store` that shows a checkpoint as if all its files were on this rank's disk.

    Args:
        run: This rank's run folder.
        entry: The checkpoint.
        holders: Maps each file's name to a rank whose disk has that file.
        peers: The connection to those ranks.
        mirrored: The same checkpoint in the mirror, if one of its disks is missing. Files that are
            not on this rank's disk are then read from the mirror.
    """

    def __init__(
        self,
        run: Tier,
        entry: RunEntry,
        holders: dict[str, int],
        peers: Peers,
        mirrored: Located | None,
    ) -> None:
        self._local, self._path = run.store, entry.path
        self._peers, self._mirrored = peers, mirrored
        self.join, self.split = run.store.join, run.store.split
        self._holders = {n: rank for n, rank in holders.items() if not names.parts_in([n])}
        self._own = set(_names_here(run, entry))

    def names(self, folder: str) -> list[str]:
        return list(self._holders) if folder == self._path else self._local.names(folder)

    def entries(self, folder: str) -> dict[str, bool]:
        return dict.fromkeys(self.names(folder), True)

    def exists(self, path: str) -> bool:
        folder, name = self.split(path)
        if folder == self._path:
            return name in self._holders
        return path == self._path or self._local.exists(path)

    def is_alias(self, path: str) -> bool:
        return False

    def survey(self, folder: str, prefixes: Sequence[str] = ()) -> "GatheredStore":
        return self

    def open(self, path: str) -> ReadFile:
        folder, name = self.split(path)
        if folder != self._path or name in self._own:
            return self._local.open(path)
        if (mirrored := self._mirrored) is not None:
            return mirrored.store.open(mirrored.store.join(mirrored, name))
        if name not in self._holders:
            raise FileNotFoundError(errno.ENOENT, "No disk has it", path)
        return RelayedRead(partial(self._peers.ask, self._holders[name]), path)

    def _only_reads(self, *_: object) -> NoReturn:
        raise PermissionError("A checkpoint on several disks can only be read here.")

    make_folder = sync_folder = remove_folder = _only_reads
    permissions = with_permissions = writable = delete_all = _only_reads
    create = link = replacement = delete = mark = put = seize = _only_reads


@contextlib.contextmanager
def gathered(
    disks: Disks, entry: RunEntry, holders: dict[str, int], mirrored: Located | None
) -> Iterator[Located]:
    """On all ranks: yield a location at which each rank can read the whole checkpoint.

    During the block, ranks serve their own disk's files to the others, unless `mirrored` is given.
    `holders` and `mirrored` are as for `GatheredStore`.
    """
    run = disks.tier
    options = run.options or CheckpointOptions()
    world, timeout = job.world_of(options), options.timeout
    occasion = job.decide(options, "gathering a checkpoint", lambda: new_occasion(world, timeout))
    peers = Peers(world, timeout, occasion)
    store, server = GatheredStore(run, entry, holders, peers, mirrored), Server(run.store)

    def answer(request: list[Any]) -> object:
        action, path, *rest = request  # The folder may have a different path on each rank.
        return server([action, run.store.join(entry.path, run.store.split(path)[1]), *rest])

    with contextlib.ExitStack() as stack:
        stack.callback(server.close)
        if world.rank in holders.values() and mirrored is None:
            stack.enter_context(peers.serving(answer))
        yield Located(store, entry.path)
        with job.new_rendezvous(options) as rendezvous:
            if disks.leads:
                _finish_commit(run, entry, store)
            rendezvous.agree("ending a gathering")


def _names_here(run: Tier, entry: RunEntry) -> list[str]:
    """Return the names of a checkpoint's files on this rank's disk.

    The manifest is included only if it is this save's. The result is empty if this disk's part was
    not completely written.
    """
    try:
        own = names.by_save(run.store.names(entry.path)).get(entry.save_id, [])
    except FileNotFoundError:
        return []
    with contextlib.suppress(FileNotFoundError, CorruptError):
        if reader.read_head(run.store, entry.path).save_id == entry.save_id:
            return [*own, names.MANIFEST]
    return own if names.parts_in(own) else []


def _finish_commit(run: Tier, entry: RunEntry, store: GatheredStore) -> None:
    """Write the manifest to this disk, if its node died before doing so.

    Without a manifest, the checkpoint's files on this disk would be removed as leftover files.
    """
    own = _names_here(run, entry)
    if own and names.MANIFEST not in own:
        manifest, _, _ = reader.read_manifest(store, entry.path)
        commit = Commit(run.store, entry.path, entry.save_id)
        try:
            run.store.delete(commit.file(names.temp_manifest(entry.save_id)))
            commit.prepare(manifest, [])
            commit.publish()
        except BaseException:
            commit.abandon()
            raise
        commit.finish()
