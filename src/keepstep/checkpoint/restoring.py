"""The way of a restore: store, format, manifest, match, verify, apply."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from keepstep import job, pending
from keepstep.checkpoint import opening
from keepstep.checkpoint.fetch import StoredFetch
from keepstep.errors import NotFoundError, listed, warn
from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph.walking import walking
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT
from keepstep.match import checks
from keepstep.match.apply import verify
from keepstep.match.plan import make_checked
from keepstep.match.rules import Rules
from keepstep.match.state import Pass
from keepstep.options import CheckpointOptions
from keepstep.pending import Restoration
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store

_NO_SHARED_DISK = (
    "Rank 0 has opened it. For hosts that share no disk, pass "
    "options=CheckpointOptions(io_device='/job:localhost')."
)


def open_stored(path: Location, options: CheckpointOptions | None = None) -> OpenCheckpoint:
    """Open the checkpoint at a path, or the latest of the run folder there, in this process."""
    stored = _open(*locate(path, options), lambda _: (0, 1))
    report_ranks(stored)
    return stored


def open_listing(path: Location, options: CheckpointOptions | None = None) -> OpenCheckpoint:
    """As `open_stored`, but reading no more than it takes to list the arrays."""
    return _open(*locate(path, options), lambda _: (0, 1), complete=False)


def _open(
    store: Store, path: str, rank_view: Callable[[int], tuple[int, int]], *, complete: bool = True
) -> OpenCheckpoint:
    """`rank_view` gives the rank and the number of ranks to read as, from the number that saved."""
    with walking():
        stored = opening.open_path(store, path)
        try:
            if complete:
                stored.complete()
            stored.view_as_rank(*rank_view(len(stored.body.ranks) or 1))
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
) -> Iterator[StoredFetch | None]:
    """A block in which to restore. If `together`, an error on any rank is raised on all.

    The files are closed if the block fails. There are none if the path is `None`.
    """
    everyone = job.all_ranks(options)
    world = everyone if together and not (options and options.local) else World()

    def rank_view(saved: int) -> tuple[int, int]:
        if rank is not None and not 0 <= rank < saved:
            raise NotFoundError(f"{path} has no rank {rank}. It was saved by {saved}.")
        if rank is not None:
            return rank, saved
        return (
            (everyone.rank, everyone.size) if world.size > 1 or saved == everyone.size else (0, 1)
        )

    with job.meet(world, options) as rendezvous, ExitStack() as stack:
        stored = _open_on_all(rendezvous, stack, path, options, rank_view)
        if stored is None:
            yield None
        else:
            fetch = fetch_for(stored, rules, options)
            fetch.rendezvous = rendezvous
            try:
                yield fetch
            except BaseException:
                stored.close()
                raise
            finally:
                fetch.rendezvous = None
        rendezvous.agree("ending a restore")


def _open_on_all(
    rendezvous: Rendezvous,
    stack: ExitStack,
    path: Location | None,
    options: CheckpointOptions | None,
    rank_view: Callable[[int], tuple[int, int]],
) -> OpenCheckpoint | None:
    """Rank 0 chooses the checkpoint, so that a save in between cannot set the ranks apart."""
    first: list[OpenCheckpoint] = []

    def choose() -> tuple[str, str, str] | None:
        if path is None:
            return None
        store, given = locate(path, options)
        first.append(
            _open(stack.enter_context(job.reach(rendezvous, store, options)), given, rank_view)
        )
        folder, name = store.split(first[0].path)
        return first[0].path, name if folder == given else "", first[0].head.save_id

    chosen = rendezvous.decide("beginning a restore", choose)
    if rendezvous.rank == 0:
        return first[0] if first else None
    if job.relays(rendezvous.rank, options):
        store, own = locate(chosen[0], options) if chosen else (None, "")
    elif (path is None) != (chosen is None):
        raise NotFoundError(f"Only some ranks were given a checkpoint. {_NO_SHARED_DISK}")
    else:
        store, own = (None, "") if path is None else locate(path, options)
        own = store.join(own, chosen[1]) if store and chosen and chosen[1] else own
    if store is None or chosen is None:
        return None
    try:
        stored = _open(stack.enter_context(job.reach(rendezvous, store, options)), own, rank_view)
    except NotFoundError as error:
        raise NotFoundError(f"{error} {_NO_SHARED_DISK}") from None
    if stored.head.save_id != chosen[2]:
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
        warn(" ".join(notes))


def fetch_for(
    stored: OpenCheckpoint, rules: Rules, options: CheckpointOptions | None, *, owned: bool = True
) -> StoredFetch:
    """Access to a checkpoint's bytes, as a restore needs it."""
    return StoredFetch(stored, rules.transform, options.progress if options else None, owned=owned)


def restore(
    root: Any, fetch: StoredFetch, rules: Rules, *, verify_pending: bool = False
) -> Restoration:
    """Restore into live objects, and go on delivering to those that appear later."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    pending.catch_up()
    _, opened = _start(restoration, root, verify_pending)
    pending.track(restoration, opened)
    return restoration


def restore_once(root: Any, fetch: StoredFetch, rules: Rules) -> tuple[Any, Restoration]:
    """Restore into objects that gain no parts later. Gives the root or its replacement."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    result, _ = _start(restoration, root, False)
    restoration.close()
    return result, restoration


def report_restored(stored: OpenCheckpoint, restoration: Restoration) -> None:
    """`report_ranks`, for just what a restore has used."""
    if stored.rank_view is not None:
        unused = [found.path for found in restoration.ledger.claims.unclaimed(restoration.graph)]
        report_ranks(stored, lambda path: not any(paths.is_under(path, top) for top in unused))


def _start(restoration: Restoration, root: Any, verify_pending: bool) -> tuple[Any, Any]:
    try:
        with restoration.matching(Pass()) as matcher:
            m = matcher.state
            with walking():
                result = matcher.visit(root, m.locate("", ROOT), "")
                m.finish()
                checks.check(m, restoration.source, root)
                checks.note_hollow(m)
            also = m.claims.unclaimed_arrays(m.graph) if verify_pending else []
            restoration.apply(m, verify(m.plan, m.graph.arrays, m.fetch, also))
            with walking():
                return make_checked(result), m.containers
    except BaseException:
        restoration.close()
        raise
