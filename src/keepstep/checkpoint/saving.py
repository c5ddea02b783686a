"""The way of a save: objects, capture, staging if in the background, format, store."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from keepstep import job, pending
from keepstep.adapters.sessions import within
from keepstep.checkpoint import background, catalog, exporting
from keepstep.checkpoint.background import Flight
from keepstep.checkpoint.exporting import Export
from keepstep.checkpoint.fetch import StoredFetch
from keepstep.errors import KeepstepError, UnsupportedError, listed, printable
from keepstep.formats.native import commit, reader, sharing, together, writer
from keepstep.formats.native.incremental import Baseline
from keepstep.formats.native.sharing import Share
from keepstep.graph import live
from keepstep.graph.capture import Capture
from keepstep.graph.walking import walking
from keepstep.manifest import boxes
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.schema import FORMAT_VERSION, Body, Head
from keepstep.options import CheckpointOptions
from keepstep.pending import PendingGraft, Restoration
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import ProgressBar
from keepstep.storage.store import Store

_Carried = list[tuple[Restoration, PendingGraft]]


@dataclass
class Request:
    """One save, but for the objects.

    Attributes:
        check: Raises if the path must not be saved to. Only rank 0 calls it.
        around: Gives a block in which to write. It runs on the saving thread of every rank.
        counted: Whether it is one of a series that `save_counter` counts.
    """

    store: Store
    path: str
    options: CheckpointOptions | None = None
    metadata: Mapping[Any, Any] | None = None
    save_counter: int = 0
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    baseline: Baseline | None = None
    around: Callable[[Rendezvous], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    check: Callable[[], None] = lambda: None
    counted: bool = False
    session: Any = None

    @property
    def format(self) -> str:
        """The format to write."""
        return self.options.format if self.options else "keepstep"


class Captured(NamedTuple):
    """A graph and the bytes of its arrays, to save in place of live objects.

    Attributes:
        on_loss: Is told the paths that the format cannot hold, which are otherwise an error.
    """

    body: Body
    payloads: list[Payload]
    on_loss: Callable[[list[str]], None] | None = None


class SaveQueue:
    """Runs saves one at a time, and keeps the staging buffer between background ones."""

    def __init__(self) -> None:
        self._staging = Scratch()
        self._flight: Flight | None = None
        self._lock = threading.RLock()

    @property
    def busy(self) -> bool:
        """Whether a background save is still being written."""
        return self._flight is not None and not self._flight.done

    def wait(self, *, collect: bool = True) -> None:
        """Wait for the background save, and if `collect`, raise its error."""
        if (flight := self._flight) is not None:
            (flight.collect if collect else flight.wait)()

    def free(self) -> None:
        """Give the staging buffer back."""
        self._staging.free()

    def save(self, root: Any, request: Request, *, blocking: bool = True) -> None:
        """Save what is under `root` now. Errors in the objects or the path are raised here."""
        with self._lock:
            self.wait()
            background.wait_for(request.path)
            world = job.world_of(request.options)
            with job.meet(world, request.options) as rendezvous:
                if rendezvous.rank == 0:
                    _check_target(request)
                with walking(), within(request.session):
                    captured, carried = _capture(root, request.metadata)
                    draft = _draft(rendezvous, captured, request)
                    if not blocking:
                        (draft.draft if isinstance(draft, Share) else draft).stage(self._staging)
                work = partial(_write, request, draft, _head(request), carried, blocking)
                if blocking:
                    work(rendezvous)
                else:
                    channel = rendezvous.decide("handing a save over", job.take_channel)
                    self._flight = Flight(
                        request.path, partial(_apart, work, world, request.options, channel)
                    )
        for restoration, graft in carried:
            restoration.warn_once(carried=graft.complete)


def _apart(
    work: Callable[[Rendezvous], None],
    world: World,
    options: CheckpointOptions | None,
    channel: str,
) -> None:
    """Write in the background, on a channel that nothing else uses meanwhile."""
    try:
        with job.meet(world, options, channel) as rendezvous:
            work(rendezvous)
    finally:
        job.free_channel(channel)


def _check_target(request: Request) -> None:
    request.check()
    if request.format == "keepstep":
        commit.check_target(request.store, request.path)
    else:
        exporting.check_target(request.store, request.path, request.format)


def _draft(
    rendezvous: Rendezvous, captured: Captured, request: Request
) -> writer.Draft | Export | Share:
    body, payloads, _ = captured
    if rendezvous.size > 1 and request.format == "keepstep":
        label = f"saving {printable(request.store.split(request.path)[1])}"
        return sharing.share(rendezvous, label, body, payloads)
    if rendezvous.size > 1:
        raise UnsupportedError(
            f"Only one process can write the {request.format} format. Do so on one rank, with "
            "CheckpointOptions(local=True); or save in keepstep's format, and convert that."
        )
    if partly := [
        info.key
        for info, payload in zip(body.arrays, payloads, strict=True)
        if type(payload) is Sharded and not payload.covers(boxes.whole(info.shape))
    ]:
        raise UnsupportedError(
            f"This process holds only shards of {listed(partly)}. Save on all ranks together."
        )
    if request.format == "keepstep":
        return writer.Draft.of(body, payloads)
    export = Export(request.format, body, payloads)
    if captured.on_loss is None:
        export.refuse_loss()
    elif export.left_out:
        captured.on_loss(export.left_out)
    return export


def _capture(root: Any, metadata: Mapping[Any, Any] | None) -> tuple[Captured, _Carried]:
    if type(root) is Captured:
        return root, []
    scans = pending.deliver_before_save(root)
    capture, carried = Capture(), []
    capture.walk(root, None if metadata is None else _checked(metadata))
    for restoration, containers in reversed(scans):  # The newest restore's values win.
        if restoration.open and not restoration.quiet:
            graft = PendingGraft(
                capture, restoration.graph, restoration.fetch, restoration.ledger, containers
            )
            graft.add()
            if graft.involved:
                carried.append((restoration, graft))
    return Captured(capture.body(), capture.payloads), carried


def _checked(metadata: Mapping[Any, Any]) -> dict[Any, Any]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    notes = dict(metadata)
    if live.holds(notes, "metadata"):
        raise UnsupportedError(
            "metadata may hold only plain values. Call .item() or .tolist() on its arrays, or "
            "track them in the checkpoint itself."
        )
    return notes


def _head(request: Request) -> Head:
    metrics = {k: v if math.isfinite(v) else str(v) for k, v in request.metrics.items()}
    return Head(FORMAT_VERSION, "", 0, time.time(), request.step, request.save_counter, metrics, 0)


def _write(
    request: Request,
    draft: writer.Draft | Export | Share,
    head: Head,
    carried: _Carried,
    show: bool,
    rendezvous: Rendezvous,
) -> None:
    path, options, baseline = request.path, request.options, request.baseline
    size = sum((draft.draft if isinstance(draft, Share) else draft).sizes)
    wanted = (options.progress if options else None) if show and rendezvous.rank == 0 else False
    with request.around(rendezvous), job.reach(rendezvous, request.store, options) as store:
        if rendezvous.rank == 0:
            head.order = catalog.next_order(store, store.split(path)[0])
        if options and options.io_device:  # The others may spell it for a disk of their own.
            path = rendezvous.decide("placing a save", lambda: request.path)
        with ProgressBar(f"Saving {path}", size, wanted) as progress, _explained(path):
            if isinstance(draft, Export):
                draft.write(store, path, head, progress, request.counted)
                return  # What is pending stays in the files that it came from, which are open.
            if isinstance(draft, Share):
                together.write(rendezvous, store, path, draft, head, progress, baseline)
            else:
                writer.write(store, path, draft, head, progress, baseline)
        for restoration, graft in carried:
            if graft.complete and graft.movable and not job.relays(rendezvous.rank, options):
                moved = graft.moved
                if isinstance(draft, Share):
                    moved = {old: draft.index[new] for old, new in moved.items()}
                _repoint(restoration, moved, request, head.save_id)
    rendezvous.agree("ending a save")


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, KeepstepError):
            error.add_note(f"The save to {path!r} failed. Earlier checkpoints are unharmed.")
        raise


def _repoint(
    restoration: Restoration, moved: dict[int, int], request: Request, save_id: str
) -> None:
    """Let pending values be read from the new save, so that the old one can really go."""
    # If this fails they stay where they are, in files that are still open.
    with restoration.lock, contextlib.suppress(OSError, KeepstepError):
        if restoration.open and isinstance(restoration.fetch, StoredFetch):
            stored = reader.open_checkpoint(request.store, request.path)
            if stored.head.save_id == save_id and all(source.file for source in stored.sources):
                restoration.fetch.repoint(stored, moved)
            else:
                stored.close()
