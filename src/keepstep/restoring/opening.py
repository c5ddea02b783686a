"""The first phase of a restore, which opens the same checkpoint on all ranks."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from keepstep import job
from keepstep.catalog import finding
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.restoring import rank_graphs, rerooting
from keepstep.restoring.fetch import CheckpointFetch
from keepstep.runtime import log
from keepstep.runtime.errors import NotFoundError, listed
from keepstep.runtime.walking import walking
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store
from keepstep.storage.urls import without_secrets

_NO_SHARED_DISK = (
    "Rank 0 has opened it. For hosts that share no disk, pass "
    "options=CheckpointOptions(io_device='/job:localhost')."
)


class _ReadAs(NamedTuple):
    """How to present a checkpoint: from which root, and as which rank.

    Attributes:
        rank: A function from the saved world size to the rank and the world size to read as. It is
            `None` if several ranks open the checkpoint, and `_view_together` follows.
    """

    view: rerooting.Reroot
    rank: Callable[[int], tuple[int, int]] | None = lambda _: (0, 1)


def open_stored(
    path: Location, options: CheckpointOptions | None = None, select: str = ""
) -> OpenCheckpoint:
    """Open the checkpoint at a path, or a run folder's latest, in this process only."""
    stored = _open(*locate(path, options), _ReadAs(rerooting.for_path(select)))
    warn_of_world_size(stored)
    return stored


def open_listing(path: Location, options: CheckpointOptions | None = None) -> OpenCheckpoint:
    """Like `open_stored`, but read only as much as is needed to list the arrays."""
    return _open(*locate(path, options), _ReadAs(rerooting.with_all_parts), complete=False)


def _open(store: Store, path: str, read_as: _ReadAs, *, complete: bool = True) -> OpenCheckpoint:
    with walking():
        stored = finding.open_path(store, path)
        try:
            stored = read_as.view(stored)
            if complete:
                stored.complete()
            if read_as.rank is not None:
                stored.hold_tables()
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
    view: rerooting.Reroot = rerooting.unchanged_root,
) -> Iterator[CheckpointFetch | None]:
    """Open a checkpoint for a restore, and yield its `CheckpointFetch`, or `None` without a path.

    With `together`, all ranks open the checkpoint that rank 0 chooses, and an error on any rank is
    raised on all. `rank` selects which saved rank's values to read, and `view` may choose another
    root for the checkpoint. The files are closed only if the block fails, since pending values may
    need them.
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

    with job.new_rendezvous(options, world) as rendezvous, ExitStack() as stack:
        alone = rendezvous.size == 1
        how = _ReadAs(view, read_as if alone else None)
        stored = _open_on_all(rendezvous, stack, path, options, how)
        if stored is None:
            yield None
        else:
            fetch = fetch_for(stored, rules, options)
            fetch.rendezvous, fetch.ranks = rendezvous, everyone.size
            try:
                if not alone:
                    _view_together(stored, rendezvous, *read_as(len(stored.body.ranks) or 1))
                yield fetch
            except BaseException:
                stored.close()
                raise
            finally:
                fetch.rendezvous = None
        rendezvous.agree("ending a restore")
    if stored is not None:
        log.info(f"Restored {stored.path} in {time.perf_counter() - began:.2f} s")


def _view_together(stored: OpenCheckpoint, rendezvous: Rendezvous, rank: int, size: int) -> None:
    """On all ranks: switch to the graph of `rank` in a world of `size`, and share the reading."""
    with walking():
        stored.view_as_rank(rank, size, rank_graphs.representatives(stored, rendezvous))


def view_all_stages(fetch: CheckpointFetch) -> None:
    """On all ranks: offer each what any rank has saved, even on the same world size."""
    stored, rendezvous = fetch.stored, fetch.rendezvous
    assert rendezvous is not None
    if (own := stored.rank_view) is not None and own.saved_size == rendezvous.size:
        with walking():
            others = rank_graphs.representatives(stored, rendezvous, has_moved=True)
            stored.view_as_rank(own.source, own.saved_size, others, has_moved=True)


def _open_on_all(
    rendezvous: Rendezvous,
    stack: ExitStack,
    path: Location | None,
    options: CheckpointOptions | None,
    read_as: _ReadAs,
) -> OpenCheckpoint | None:
    """Open on every rank the checkpoint that rank 0 chooses, even if a newer one appears."""
    first: list[OpenCheckpoint] = []

    def choose() -> tuple[str, str, str] | None:
        if path is None:
            return None
        store, given = locate(path, options)
        first.append(
            _open(
                stack.enter_context(job.store_for_rank(rendezvous, store, options)), given, read_as
            )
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
        stored = _open(
            stack.enter_context(job.store_for_rank(rendezvous, store, options)), own, read_as
        )
    except NotFoundError as error:
        raise NotFoundError(f"{error} {_NO_SHARED_DISK}") from None
    if stored.head.save_id != save_id:
        stored.close()
        raise NotFoundError(
            f"{own} is not the checkpoint that rank 0 has opened. To restore another one on each "
            "rank, pass options=CheckpointOptions(local=True)."
        )
    return stored


def warn_of_world_size(
    stored: OpenCheckpoint, wanted: Callable[[str], bool] = lambda _: True
) -> None:
    """Warn about the values that cannot be restored exactly on another world size.

    Only the paths for which `wanted` is true are considered.
    """
    if (rank_view := stored.rank_view) is None:
        return
    kept = list(filter(wanted, rank_view.unmapped))
    chosen = [path for path in rank_view.differing if wanted(path) and path not in kept]

    def message(paths: list[str]) -> str:
        parts = [f"{stored.path} was saved with another world size, {rank_view.saved_size}."]
        if rank_view.has_moved:
            parts = [f"{stored.path} was saved with the model divided differently among the ranks."]
        if from_one := [path for path in paths if path not in kept]:
            parts.append(
                f"These values differed between ranks, and are restored from rank "
                f"{rank_view.source}: {listed(from_one)}."
            )
        if per_rank := [path for path in paths if path in kept]:
            parts.append(f"These per-rank values are not restored: {listed(per_rank)}.")
        return " ".join(parts)

    warn("world-size-changed", message, paths=chosen + kept)


def fetch_for(
    stored: OpenCheckpoint, rules: Rules, options: CheckpointOptions | None, *, owned: bool = True
) -> CheckpointFetch:
    """Return the `Fetch` for restoring from an open checkpoint."""
    return CheckpointFetch(
        stored, rules.transform, options.progress if options else None, owned=owned
    )
