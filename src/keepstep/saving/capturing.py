"""The first phase of a save: turning live objects and pending values into a graph."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keepstep import pending
from keepstep.adapters.python.configs import ConfigAdapter
from keepstep.checks.base import Check
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph import live, registry
from keepstep.graph.capture import Capture, Met
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body
from keepstep.pending import CarryOver, Restoration
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.restoring.fetch import CheckpointFetch
from keepstep.runtime import nesting
from keepstep.runtime.errors import KeepstepError, UnsupportedError, listed

# The wait for a restore's lock is limited, because a signal handler can wait for a background save
# while the code that it interrupted holds that lock.
_LOCK_SECONDS = 1.0


class Carried(NamedTuple):
    """The values of one restore that still have no live object, and that a save stores again."""

    restoration: Restoration
    graft: CarryOver

    def move(
        self, open_saved: Callable[[], OpenCheckpoint | None], index: Callable[[int], int]
    ) -> None:
        """Make the restore read its pending values from the new checkpoint from now on.

        The old checkpoint can then be deleted. If that is not possible, the values are still read
        from the old files, which stay open.

        Args:
            open_saved: Opens the new checkpoint.
            index: Maps the index of a captured array to its index in the new checkpoint.
        """
        restoration, graft = self
        if not (graft.complete and graft.can_repoint):
            return
        if not restoration.lock.acquire(timeout=_LOCK_SECONDS):
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, KeepstepError):
            stack.callback(restoration.lock.release)
            restoration.carry_overs.discard(graft)
            holds_files = restoration.open and not restoration.expects_partial
            # While `carry_overs` is not empty, another save may be reading the old files.
            if holds_files and not restoration.carry_overs and (saved := open_saved()) is not None:
                assert isinstance(restoration.fetch, CheckpointFetch)
                restoration.fetch.repoint(saved, {a: index(b) for a, b in graft.moved.items()})


class Captured(NamedTuple):
    """A graph and the bytes of its arrays. A save also accepts this in place of live objects.

    Attributes:
        on_loss: Called with the paths that the format cannot hold. Without it, such paths are an
            error.
        carried: The pending values that the graph includes.
        live: The live arrays, by their index in the graph. Pending arrays come later in the graph,
            and have no entry here.
    """

    body: Body
    payloads: list[Payload]
    on_loss: Callable[[Sequence[str]], None] | None = None
    carried: Sequence[Carried] = ()
    live: Sequence[Met] = ()


def capture(
    root: object,
    rendezvous: Rendezvous,
    metadata: Mapping[Any, object] | None,
    checks: Sequence[Check] = (),
    annotators: Sequence[Callable[[Capture], None]] = (),
    *,
    as_columns: bool = False,
) -> Captured:
    """Walk the objects under `root`, and run the checks on them. No array is copied.

    `metadata`, `checks` and `annotators` are as in `SaveRequest`. `as_columns` says whether the
    format can hold long sequences as columns.
    """
    if isinstance(root, Captured):
        return root
    anchored = pending.deliver_before_save(root)
    # Pending values may have to be added to these containers, item by item.
    matched = {id(one.obj) for _, containers in anchored for one in containers}
    walk, carried = Capture(columns_except=matched if as_columns else None), []
    walk.walk(root, None if metadata is None else _validated_metadata(metadata))
    nesting.check_not_restoring(walk.ids)
    registry.after_capture(walk, rendezvous.size > 1)
    for annotate in annotators:
        annotate(walk)
    read_only = ReadOnlyCapture(walk)
    for check in checks:
        check.inspect(read_only)
    for restoration, containers in reversed(anchored):  # The newest restore's values win.
        with restoration.lock:
            if restoration.open and not restoration.expects_partial:
                graft = CarryOver(
                    walk, restoration.graph, restoration.fetch, restoration.ledger, containers
                )
                graft.add(as_columns=as_columns)
                if graft.has_values:
                    restoration.carry_overs.add(graft)
                    carried.append(Carried(restoration, graft))
    if walk.collective:
        _agree_to_read(walk.collective, rendezvous)
    return Captured(walk.body(), walk.payloads, carried=carried, live=walk.live)


def _agree_to_read(paths: list[str], rendezvous: Rendezvous) -> None:
    """Wait until all ranks are about to read the same arrays, each of which runs a collective.

    Without this, a rank whose walk has failed would leave the others in a collective for ever.
    """
    if rendezvous.size == 1:
        raise UnsupportedError(
            f"Cannot save {listed(paths)} on one worker, since the value is a sum or a mean over "
            "all workers. Make the same call on every worker, without local=True."
        )

    def compare(sent: list[list[str]]) -> Answer:
        for rank, theirs in enumerate(sent):
            if theirs != paths:
                raise UnsupportedError(
                    "Every worker must track the same sync-on-read variables in the same order. "
                    f"Rank 0 has {listed(paths)}, and rank {rank} has {listed(theirs)}."
                )
        return Answer()

    rendezvous.round("reading sync-on-read variables", paths, compare)


def _validated_metadata(metadata: object) -> dict[object, object]:
    adapter = registry.adapter_for_class(type(metadata))
    values = adapter.children(metadata) if isinstance(adapter, ConfigAdapter) else metadata
    if not isinstance(values, Mapping):
        raise TypeError(f"metadata must be a dict or a config, not a {type(metadata).__name__}.")
    values = dict(values)
    if live.holds(values, "metadata"):
        raise UnsupportedError(
            "metadata may hold only plain values. Call .item() or .tolist() on its arrays, or "
            "track them in the checkpoint itself."
        )
    return values
