"""The first phase of a restore: opening one checkpoint, the same on all ranks."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from keepstep import job
from keepstep.catalog import finding
from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph.walking import walking
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.restoring import views
from keepstep.restoring.fetch import StoredFetch
from keepstep.runtime import log
from keepstep.runtime.errors import NotFoundError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store
from keepstep.storage.urls import without_secrets

_NO_SHARED_DISK = (
    "Rank 0 has opened it. For hosts that share no disk, pass "
    "options=CheckpointOptions(io_device='/job:localhost')."
)


class _Reading(NamedTuple):
    """How a checkpoint is to be seen.

    Attributes:
        rank: Gives the rank and the number of ranks to read as, from the number that saved.
    """

    view: views.Viewer
    rank: Callable[[int], tuple[int, int]] = lambda _: (0, 1)


def open_stored(
    path: Location, options: CheckpointOptions | None = None, select: str = ""
) -> OpenCheckpoint:
    """Open the checkpoint at a path, or the latest of the run folder there, in this process."""
    stored = _open(*locate(path, options), _Reading(views.for_path(select)))
    report_ranks(stored)
    return stored


def open_listing(path: Location, options: CheckpointOptions | None = None) -> OpenCheckpoint:
    """As `open_stored`, but reading no more than it takes to list the arrays."""
    return _open(*locate(path, options), _Reading(views.with_all_parts), complete=False)


def _open(store: Store, path: str, read_as: _Reading, *, complete: bool = True) -> OpenCheckpoint:
    with walking():
        stored = finding.open_path(store, path)
        try:
            stored = read_as.view(stored)
            if complete:
                stored.complete()
            stored.view_as_rank(*read_as.rank(len(stored.body.ranks) or 1))
        except BaseException:
            stored.close()
            raise
    return stored


@contextmanager
def opened(
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    *,
    together: bool = True,
    rank: int | None = None,
    view: views.Viewer = views.as_it_is,
) -> Iterator[StoredFetch | None]:
    """A block in which to restore. If `together`, an error on any rank is raised on all.

    The files are closed if the block fails. There are none if the path is `None`.
    """
    began, everyone = time.perf_counter(), job.all_ranks(options)
    world = everyone if together and not (options and options.local) else World()

    def read_as(saved: int) -> tuple[int, int]:
        if rank is not None and not 0 <= rank < saved:
            raise NotFoundError(f"{path} has no rank {rank}. It was saved by {saved}.")
        if rank is not None:
            return rank, saved
        if world.size > 1 or saved == everyone.size:
            return everyone.rank, everyone.size
        return 0, 1

    with job.meet(options, world) as rendezvous, ExitStack() as stack:
        stored = _open_on_all(rendezvous, stack, path, options, _Reading(view, read_as))
        if stored is None:
            yield None
        else:
            fetch = fetch_for(stored, rules, options)
            fetch.rendezvous, fetch.ranks = rendezvous, everyone.size
            try:
                yield fetch
            except BaseException:
                stored.close()
                raise
            finally:
                fetch.rendezvous = None
        rendezvous.agree("ending a restore")
    if stored is not None:
        log.info(f"Restored {stored.path} in {time.perf_counter() - began:.2f} s")


def _open_on_all(
    rendezvous: Rendezvous,
    stack: ExitStack,
    path: Location | None,
    options: CheckpointOptions | None,
    read_as: _Reading,
) -> OpenCheckpoint | None:
    """Rank 0 chooses the checkpoint, so that a save in between cannot set the ranks apart."""
    first: list[OpenCheckpoint] = []

    def choose() -> tuple[str, str, str] | None:
        if path is None:
            return None
        store, given = locate(path, options)
        first.append(
            _open(stack.enter_context(job.reach(rendezvous, store, options)), given, read_as)
        )
        folder, name = store.split(first[0].path)
        return first[0].path, name if folder == given else "", first[0].head.save_id

    chosen = rendezvous.decide("beginning a restore", choose)
    if rendezvous.rank == 0:
        return first[0] if first else None
    relays = job.relays(rendezvous.rank, options)
    if chosen is None and path is not None:
        raise NotFoundError(
            f"This rank was given {without_secrets(path)}, and rank 0 no checkpoint, so the run "
            "would start from scratch. Give all ranks one shared folder, or start rank 0 on this "
            "host."
        )
    if not relays and path is None and chosen is not None:
        raise NotFoundError(f"Only some ranks were given a checkpoint. {_NO_SHARED_DISK}")
    if chosen is None:
        return None
    first_path, name_in_run, save_id = chosen
    store, own = locate(first_path if relays or path is None else path, options)
    if name_in_run and not relays:
        own = store.join(own, name_in_run)
    try:
        stored = _open(stack.enter_context(job.reach(rendezvous, store, options)), own, read_as)
    except NotFoundError as error:
        raise NotFoundError(f"{error} {_NO_SHARED_DISK}") from None
    if stored.head.save_id != save_id:
        stored.close()
        raise NotFoundError(
            f"{own} is not the checkpoint that rank 0 has opened. To restore another one on each "
            "rank, pass options=CheckpointOptions(local=True)."
        )
    return stored


def report_ranks(stored: OpenCheckpoint, wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Warn of the values that a change in the number of ranks has left without their own."""
    if (rank_view := stored.rank_view) is None:
        return
    kept = list(filter(wanted, rank_view.unmapped))
    chosen = [path for path in rank_view.differing if wanted(path) and path not in kept]
    notes = [f"{stored.path} was saved by another number of ranks, {rank_view.saved_size}."]
    if chosen:
        notes.append(
            f"These differed between them, and are rank {rank_view.source}'s: {listed(chosen)}."
        )
    if kept:
        notes.append(f"These were each rank's own, and stay as they are here: {listed(kept)}.")
    if chosen or kept:
        warn("world-size-changed", " ".join(notes))


def fetch_for(
    stored: OpenCheckpoint, rules: Rules, options: CheckpointOptions | None, *, owned: bool = True
) -> StoredFetch:
    """Access to a checkpoint's bytes, as a restore needs it."""
    return StoredFetch(stored, rules.transform, options.progress if options else None, owned=owned)
