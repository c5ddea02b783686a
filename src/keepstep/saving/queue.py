"""Running the saves to one destination one after another, whatever interrupts them."""

import threading
from collections.abc import Callable
from functools import partial

from keepstep import job
from keepstep.formats.plan import WritePlan
from keepstep.graph import registry
from keepstep.ranks.world import World
from keepstep.runtime import background, nesting
from keepstep.runtime.background import BackgroundSave
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import warn, warnings_raised_last
from keepstep.saving.copying import Copy, StagedCopy, Staging
from keepstep.saving.overlapping import OverlappedCopy
from keepstep.saving.pipeline import Save
from keepstep.saving.request import SaveRequest

# How often a save is tried, if signal handlers go on saving the same objects meanwhile.
_ATTEMPTS = 3


class SaveQueue:
    """Runs saves one at a time, and keeps the plan and the staging buffer between them."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._last_background: BackgroundSave | None = None
        self._last_notice = ""
        self._plan: WritePlan | None = None
        self._overlapped: OverlappedCopy | None = None
        self._unhooks: list[Callable[[], None]] = []
        # Other threads wait for the outer lock. A signal handler gets it, as it runs on the thread
        # that has it, and then sees from the inner one that it has interrupted a save.
        self._outer, self._inner = threading.RLock(), threading.Lock()

    @property
    def busy(self) -> bool:
        """Whether a background save is still being written."""
        return self._last_background is not None and not self._last_background.done

    def wait(self, *, collect: bool = True) -> None:
        """Wait for the background save, and if `collect`, raise its error."""
        if (last := self._last_background) is None:
            return
        last.wait()
        if last.done:
            self._overlapped = None
            while self._unhooks:
                self._unhooks.pop()()
        if collect:
            last.collect()

    def wait_for_copy(self) -> None:
        """Wait until the background save needs the live arrays no more."""
        last, copy = self._last_background, self._overlapped
        if last is not None and copy is not None and not (last.done or last.runs_here):
            last.keep_going()
            copy.wait()

    def free(self) -> None:
        """Give the staging buffer back."""
        self._staging, self._plan = Staging(), None

    @warnings_raised_last()
    def save(self, root: object, request: SaveRequest, *, blocking: bool = True) -> None:
        """Save what is under `root` now. Errors in the objects or the path are raised here."""
        nesting.disturb(root)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                save = self._run(root, request, blocking)
                break
            except nesting.DisturbedError:
                if not attempts_left or job.world_of(request.options).size > 1:
                    raise
        if save is not None:
            save.announce()
            self._warn(save)
        for inspector in request.inspectors:
            inspector.tell()
        registry.tell()

    def _run(self, root: object, request: SaveRequest, blocking: bool) -> Save | None:
        """Returns the save, if it has been finished."""
        if self._last_background is not None and self._last_background.runs_here:
            return self._run_nested(root, request)  # The lock's holder may be waiting for us.
        with self._outer:
            if self._inner.locked():
                return self._run_nested(root, request)
            with self._inner:
                run = self._run_blocking if blocking else self._run_in_background
                return run(root, request)

    def _run_nested(self, root: object, request: SaveRequest) -> Save:
        """Save from within another save. That has the staging buffer, so this one blocks."""
        if job.world_of(request.options).size > 1:
            raise UnsupportedError(
                f"The save to {request.path} was asked for in the middle of another, as by a "
                "signal handler, where the other ranks cannot follow. Pass signals= to the "
                "manager, or set a flag in the handler and save from the training loop."
            )
        return self._run_blocking(root, request)

    def _run_blocking(self, root: object, request: SaveRequest) -> Save:
        self._wait_for_turn(request)
        reading = nesting.Reading(id(root), request.path)
        save = Save(request, Copy(), reading, self._plan, shows_progress=True)
        with job.meet(request.options) as rendezvous, nesting.doing(reading):
            save.begin(root, rendezvous)
            self._plan = save.plan
            save.finish(rendezvous)
        return save

    def _run_in_background(self, root: object, request: SaveRequest) -> None:
        self._wait_for_turn(request)
        # The buffer comes back only after a whole copy. An interrupted one may not have stopped.
        staging, self._staging = self._staging, Staging()
        reading = nesting.Reading(id(root), request.path)
        overlaps = request.overlap is not None and request.overlap.is_on
        copy = OverlappedCopy(staging) if overlaps else StagedCopy(staging)
        save = Save(request, copy, reading, self._plan, shows_progress=False)
        world = job.world_of(request.options)
        with job.meet(request.options, world) as rendezvous:
            with nesting.doing(reading):
                save.begin(root, rendezvous)
            self._staging, self._plan = staging, save.plan
            reading.check()
            channel = rendezvous.decide("handing a save over", job.take_channel)
            save.release_caller()
            work = partial(_finish_apart, save, copy, world, channel)
            # It is queued before it starts, so that no later save can overtake it.
            self._last_background = BackgroundSave(request.path, work)
            if isinstance(copy, OverlappedCopy):
                self._overlapped = copy
                self._unhooks += [hook(self.wait_for_copy) for hook in copy.before_steps]
            self._last_background.start()
        self._warn(save)

    def _warn(self, save: Save) -> None:
        for restoration, graft in save.carried:
            restoration.warn_once(carried=graft.complete)
        if save.notice not in ("", self._last_notice):
            self._last_notice = save.notice
            warn("needs-keepstep", save.notice)

    def _wait_for_turn(self, request: SaveRequest) -> None:
        self.wait()
        background.wait_for(request.path)


def _finish_apart(save: Save, copy: Copy, world: World, channel: str) -> Callable[[], None]:
    """Finish a save on a channel that nothing else uses meanwhile."""
    try:
        with job.meet(save.request.options, world, channel) as rendezvous:
            save.finish(rendezvous)
    finally:
        copy.close()
        job.free_channel(channel)
    return save.announce
