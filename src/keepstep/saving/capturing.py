"""The first phase of a save: from live objects to a graph, with any pending values."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keepstep import pending
from keepstep.adapters.python.configs import ConfigAdapter
from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph import live, registry
from keepstep.graph.capture import Capture, Met
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body
from keepstep.pending import PendingGraft, Restoration
from keepstep.restoring.fetch import StoredFetch
from keepstep.runtime import nesting
from keepstep.runtime.errors import KeepstepError, UnsupportedError
from keepstep.saving.inspecting import Inspector

# A signal handler can wait for a background save while the code it interrupted holds the lock.
_LOCK_SECONDS = 1.0


class Carried(NamedTuple):
    """The pending values of one restore, which a save stores again."""

    restoration: Restoration
    graft: PendingGraft

    def move(
        self, open_saved: Callable[[], OpenCheckpoint | None], index: Callable[[int], int]
    ) -> None:
        """Read the values from the new checkpoint from now on, so that the old one can go.

        If that cannot be done they stay where they are, in files that are still open.

        Args:
            open_saved: Opens the new checkpoint.
            index: For a captured array, its index there.
        """
        restoration, graft = self
        if not (graft.complete and graft.movable):
            return
        if not restoration.lock.acquire(timeout=_LOCK_SECONDS):
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, KeepstepError):
            stack.callback(restoration.lock.release)
            restoration.grafts.discard(graft)
            holds_files = restoration.open and not restoration.quiet
            # Another save may be reading them.
            if holds_files and not restoration.grafts and (saved := open_saved()) is not None:
                assert isinstance(restoration.fetch, StoredFetch)
                restoration.fetch.repoint(saved, {a: index(b) for a, b in graft.moved.items()})


class Captured(NamedTuple):
    """A graph and the bytes of its arrays. It can also be saved in place of live objects.

    Attributes:
        on_loss: Is told the paths that the format cannot hold, which are otherwise an error.
        live: For the first arrays of the graph, or for all, the live ones.
    """

    body: Body
    payloads: list[Payload]
    on_loss: Callable[[Sequence[str]], None] | None = None
    carried: Sequence[Carried] = ()
    live: Sequence[Met] = ()


def capture(
    root: object, metadata: Mapping[Any, Any] | None, inspectors: Sequence[Inspector] = ()
) -> Captured:
    """Walk the objects under a root. No array is copied."""
    if isinstance(root, Captured):
        return root
    anchored = pending.deliver_before_save(root)
    walk, carried = Capture(), []
    walk.walk(root, None if metadata is None else _checked(metadata))
    nesting.check_not_restoring(walk.ids)
    for inspector in inspectors:
        inspector.look(walk)
    for restoration, containers in reversed(anchored):  # The newest restore's values win.
        with restoration.lock:
            if restoration.open and not restoration.quiet:
                graft = PendingGraft(
                    walk, restoration.graph, restoration.fetch, restoration.ledger, containers
                )
                graft.add()
                if graft.involved:
                    restoration.grafts.add(graft)
                    carried.append(Carried(restoration, graft))
    return Captured(walk.body(), walk.payloads, carried=carried, live=walk.live)


def _checked(metadata: Mapping[Any, Any]) -> dict[Any, Any]:
    adapter = registry.adapter_for_class(type(metadata))
    notes = adapter.children(metadata) if isinstance(adapter, ConfigAdapter) else metadata
    if not isinstance(notes, Mapping):
        raise TypeError(f"metadata must be a dict or a config, not a {type(metadata).__name__}.")
    notes = dict(notes)
    if live.holds(notes, "metadata"):
        raise UnsupportedError(
            "metadata may hold only plain values. Call .item() or .tolist() on its arrays, or "
            "track them in the checkpoint itself."
        )
    return notes
