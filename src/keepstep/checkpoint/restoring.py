"""The way of a restore: store, format, manifest, match, verify, apply."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from keepstep.checkpoint import opening, worlds
from keepstep.checkpoint.fetch import StoredFetch
from keepstep.errors import NotFoundError, listed, warn
from keepstep.formats.stored import Stored
from keepstep.graph import pending
from keepstep.graph.restoration import Restoration
from keepstep.graph.rules import Rules
from keepstep.graph.walking import walking
from keepstep.manifest import paths
from keepstep.options import CheckpointOptions
from keepstep.ranks.meeting import Meeting
from keepstep.ranks.world import World
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store

_NO_SHARED_DISK = (
    "Rank 0 has opened it. For hosts that share no disk, pass "
    "options=CheckpointOptions(io_device='/job:localhost')."
)


def open_stored(path: Location, options: CheckpointOptions | None = None) -> Stored:
    """Open the checkpoint at a path, or the latest of the run folder there, in this process."""
    stored = _open(*locate(path, options), lambda _: (0, 1))
    report_ranks(stored)
    return stored


def open_listing(path: Location, options: CheckpointOptions | None = None) -> Stored:
    """As `open_stored`, but reading no more than it takes to list the arrays."""
    return _open(*locate(path, options), lambda _: (0, 1), complete=False)


def _open(
    store: Store, path: str, seat: Callable[[int], tuple[int, int]], *, complete: bool = True
) -> Stored:
    """`seat` gives the rank and the number of ranks to read as, from the number that saved."""
    with walking():
        stored = opening.open_path(store, path)
        try:
            if complete:
                stored.complete()
            stored.take_seat(*seat(len(stored.body.ranks) or 1))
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
    job = worlds.job(options)
    world = job if together and not (options and options.local) else World()

    def seat(saved: int) -> tuple[int, int]:
        if rank is not None and not 0 <= rank < saved:
            raise NotFoundError(f"{path} has no rank {rank}. It was saved by {saved}.")
        if rank is not None:
            return rank, saved
        return (job.rank, job.size) if world.size > 1 or saved == job.size else (0, 1)

    with worlds.meet(world, options) as meeting, ExitStack() as stack:
        stored = _open_on_all(meeting, stack, path, options, seat)
        if stored is None:
            yield None
        else:
            fetch = fetch_for(stored, rules, options)
            fetch.meeting = meeting
            try:
                yield fetch
            except BaseException:
                stored.close()
                raise
            finally:
                fetch.meeting = None
        meeting.agree("ending a restore")


def _open_on_all(
    meeting: Meeting,
    stack: ExitStack,
    path: Location | None,
    options: CheckpointOptions | None,
    seat: Callable[[int], tuple[int, int]],
) -> Stored | None:
    """Rank 0 chooses the checkpoint, so that a save in between cannot set the ranks apart."""
    first: list[Stored] = []

    def choose() -> tuple[str, str, str] | None:
        if path is None:
            return None
        store, given = locate(path, options)
        first.append(_open(stack.enter_context(worlds.reach(meeting, store, options)), given, seat))
        folder, name = store.split(first[0].path)
        return first[0].path, name if folder == given else "", first[0].head.save_id

    chosen = meeting.decide("beginning a restore", choose)
    if meeting.rank == 0:
        return first[0] if first else None
    if worlds.relays(meeting.rank, options):
        store, own = locate(chosen[0], options) if chosen else (None, "")
    elif (path is None) != (chosen is None):
        raise NotFoundError(f"Only some ranks were given a checkpoint. {_NO_SHARED_DISK}")
    else:
        store, own = (None, "") if path is None else locate(path, options)
        own = store.join(own, chosen[1]) if store and chosen and chosen[1] else own
    if store is None or chosen is None:
        return None
    try:
        stored = _open(stack.enter_context(worlds.reach(meeting, store, options)), own, seat)
    except NotFoundError as error:
        raise NotFoundError(f"{error} {_NO_SHARED_DISK}") from None
    if stored.head.save_id != chosen[2]:
        stored.close()
        raise NotFoundError(
            f"{own} is not the checkpoint that rank 0 has opened. To restore another one on each "
            "rank, pass options=CheckpointOptions(local=True)."
        )
    return stored


def report_ranks(stored: Stored, wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Warn of the values that a change in the number of ranks has left without their own."""
    if (seat := stored.seat) is None:
        return
    kept = list(filter(wanted, seat.unmapped))
    chosen = [path for path in seat.differing if wanted(path) and path not in kept]
    notes = [f"{stored.path} was saved by another number of ranks, {seat.saved_size}."]
    if chosen:
        notes.append(
            f"These differed between them, and are rank {seat.source}'s: {listed(chosen)}."
        )
    if kept:
        notes.append(f"These were each rank's own, and stay as they are here: {listed(kept)}.")
    if chosen or kept:
        warn(" ".join(notes))


def fetch_for(
    stored: Stored, rules: Rules, options: CheckpointOptions | None, *, owned: bool = True
) -> StoredFetch:
    """Access to a checkpoint's bytes, as a restore needs it."""
    return StoredFetch(stored, rules.transform, options.progress if options else None, owned=owned)


def restore(
    root: Any, fetch: StoredFetch, rules: Rules, *, verify_pending: bool = False
) -> Restoration:
    """Restore into live objects, and go on delivering to those that appear later."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    pending.catch_up()
    _, opened = restoration.start(root, verify_pending=verify_pending)
    pending.track(restoration, opened)
    return restoration


def restore_once(root: Any, fetch: StoredFetch, rules: Rules) -> tuple[Any, Restoration]:
    """Restore into objects that gain no parts later. Gives the root or its replacement."""
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    result, _ = restoration.start(root)
    restoration.close()
    return result, restoration


def report_restored(stored: Stored, restoration: Restoration) -> None:
    """`report_ranks`, for just what a restore has used."""
    if stored.seat is not None:
        unused = [found.path for found in restoration.ledger.claims.unclaimed(restoration.graph)]
        report_ranks(stored, lambda path: not any(paths.is_under(path, top) for top in unused))
