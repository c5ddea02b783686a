"""Running the saves to one destination one after another, whatever interrupts them."""

import threading
from collections.abc import Callable
from functools import partial

from keepstep import job
from keepstep.errors import UnsupportedError
from keepstep.ranks.world import World
from keepstep.saving.copying import Copy, StagedCopy
from keepstep.saving.pipeline import Save
from keepstep.saving.request import SaveRequest
from keepstep.storage import background
from keepstep.storage.background import BackgroundSave
from keepstep.storage.buffers import Scratch


class SaveQueue:
    """Runs saves one at a time, and keeps the staging buffer between background ones."""

    def __init__(self) -> None:
        self._staging = Scratch()
        self._last_background: BackgroundSave | None = None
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
        if collect:
            last.collect()
        else:
            last.wait()

    def free(self) -> None:
        """Give the staging buffer back."""
        self._staging = Scratch()

    def save(self, root: object, request: SaveRequest, *, blocking: bool = True) -> None:
        """Save what is under `root` now. Errors in the objects or the path are raised here."""
        save: Save | None
        if self._last_background is not None and self._last_background.runs_here:
            save = self._run_nested(root, request)  # The lock's holder may be waiting for us.
        else:
            with self._outer:
                if self._inner.locked():
                    save = self._run_nested(root, request)
                else:
                    with self._inner:
                        run = self._run_blocking if blocking else self._run_in_background
                        save = run(root, request)
        if save is not None:
            save.announce()
            _warn_of_carried(save)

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
        save = Save(request, Copy(), shows_progress=True)
        with job.meet(request.options) as rendezvous:
            save.begin(root, rendezvous)
            save.finish(rendezvous)
        return save

    def _run_in_background(self, root: object, request: SaveRequest) -> None:
        self._wait_for_turn(request)
        # The buffer comes back only after a whole copy. An interrupted one may not have stopped.
        staging, self._staging = self._staging, Scratch()
        save = Save(request, StagedCopy(staging), shows_progress=False)
        world = job.world_of(request.options)
        with job.meet(request.options, world) as rendezvous:
            save.begin(root, rendezvous)
            self._staging = staging
            channel = rendezvous.decide("handing a save over", job.take_channel)
            save.release_caller()
            work = partial(_finish_apart, save, world, channel)
            # It is queued before it starts, so that no later save can overtake it.
            self._last_background = BackgroundSave(request.path, work)
            self._last_background.start()
        _warn_of_carried(save)

    def _wait_for_turn(self, request: SaveRequest) -> None:
        self.wait()
        background.wait_for(request.path)


def _finish_apart(save: Save, world: World, channel: str) -> Callable[[], None]:
    """Finish a save on a channel that nothing else uses meanwhile."""
    try:
        with job.meet(save.request.options, world, channel) as rendezvous:
            save.finish(rendezvous)
    finally:
        job.free_channel(channel)
    return save.announce


def _warn_of_carried(save: Save) -> None:
    for restoration, graft in save.carried:
        restoration.warn_once(carried=graft.complete)
