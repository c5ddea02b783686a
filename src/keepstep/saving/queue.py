"""Running the saves to one destination in order, even if signal handlers interrupt them."""

import threading
from collections.abc import Callable
from functools import partial

from keepstep import job
from keepstep.formats.write_plan import WritePlan
from keepstep.graph import registry, sample
from keepstep.ranks.world import World
from keepstep.runtime import background, nesting
from keepstep.runtime.background import BackgroundSave
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.runtime.warnings import WarningScope, warnings_raised_last
from keepstep.saving.overlapping import OverlappedCopy
from keepstep.saving.pipeline import Save
from keepstep.saving.request import SaveRequest
from keepstep.saving.staging import Copy, StagedCopy, Staging

# How many times a save is tried if signal handlers keep saving the same objects during it.
_MAX_ATTEMPTS = 3


class SaveQueue:
    """Runs saves one at a time, and reuses the write plan and the staging buffers between them."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._last_background: BackgroundSave | None = None
        self._warnings = WarningScope()
        self._plan: WritePlan | None = None
        self._overlapped: OverlappedCopy | None = None
        self._unhooks: list[Callable[[], None]] = []
        # Other threads block on the outer lock. A signal handler runs on the thread that holds that
        # lock, so it passes, and the inner lock then shows that it has interrupted a save.
        self._outer, self._inner = threading.RLock(), threading.Lock()

    @property
    def busy(self) -> bool:
        """Whether a background save is still being written."""
        return self._last_background is not None and not self._last_background.done

    def wait(self, *, collect: bool = True) -> None:
        """Wait for the background save. If `collect` is true, also raise that save's error."""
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
        """Wait until the background save no longer needs the live arrays."""
        last, copy = self._last_background, self._overlapped
        if last is not None and copy is not None and not (last.done or last.runs_here):
            last.keep_going()
            copy.wait()

    def free(self) -> None:
        """Release the staging buffers and the cached write plan."""
        staging, self._staging, self._plan = self._staging, Staging(), None
        staging.free()

    @warnings_raised_last()
    @sample.comparing(enabled=False)  # A signal handler may save in the middle of a probe.
    def save(self, root: object, request: SaveRequest, *, blocking: bool = True) -> None:
        """Save the current state of `root`. A bad object or path raises in this call."""
        nesting.disturb(root)
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                save = self._run(root, request, blocking)
                break
            except nesting.DisturbedError:
                if not attempts_left or job.world_of(request.options).size > 1:
                    raise
        if save is not None:
            save.announce()
            self._warn(save)
        for check in request.checks:
            check.report()
        registry.issue_deferred_warnings()

    def _run(self, root: object, request: SaveRequest, blocking: bool) -> Save | None:
        """Run or start a save. Returns the save if it is finished, and otherwise `None`."""
        if self._last_background is not None and self._last_background.runs_here:
            # The thread that holds the lock may be waiting for this background save.
            return self._run_nested(root, request)
        with self._outer:
            if self._inner.locked():
                return self._run_nested(root, request)
            with self._inner:
                run = self._run_blocking if blocking else self._run_in_background
                return run(root, request)

    def _run_nested(self, root: object, request: SaveRequest) -> Save:
        """Save from inside another save. This blocks, because the outer save uses staging."""
        if job.world_of(request.options).size > 1:
            raise UnsupportedError(
                f"The save to {request.path} was requested in the middle of another, as by a "
                "signal handler, where the other ranks cannot follow. Pass signals= to the "
                "manager, or set a flag in the handler and save from the training loop."
            )
        return self._run_blocking(root, request)

    def _run_blocking(self, root: object, request: SaveRequest) -> Save:
        self._wait_for_turn(request)
        reading = nesting.Saving(id(root), request.path)
        save = Save(request, Copy(), reading, self._plan, shows_progress=True)
        with job.new_rendezvous(request.options) as rendezvous, nesting.doing(reading):
            save.begin(root, rendezvous)
            self._plan = save.plan
            save.finish(rendezvous)
        return save

    def _run_in_background(self, root: object, request: SaveRequest) -> None:
        self._wait_for_turn(request)
        # The buffers are reused only after a complete copy, because an interrupted copy may still
        # be writing to them.
        staging, self._staging = self._staging, Staging()
        reading = nesting.Saving(id(root), request.path)
        overlaps = request.overlap is not None and request.overlap.is_on
        copy = OverlappedCopy(staging) if overlaps else StagedCopy(staging)
        save = Save(request, copy, reading, self._plan, shows_progress=False)
        world = job.world_of(request.options)
        with job.new_rendezvous(request.options, world) as rendezvous:
            with nesting.doing(reading):
                save.begin(root, rendezvous)
            self._staging, self._plan = staging, save.plan
            reading.check()
            channel = rendezvous.decide("handing a save over", job.take_channel)
            save.release_caller()
            work = partial(_finish_in_background, save, copy, world, channel)
            # The save is queued before it starts, so that no later save can overtake it.
            self._last_background = BackgroundSave(request.path, work)
            if isinstance(copy, OverlappedCopy):
                self._overlapped = copy
                self._unhooks += [hook(self.wait_for_copy) for hook in copy.before_steps]
            self._last_background.start()
        self._warn(save)

    def _warn(self, save: Save) -> None:
        """Warn about restored values that are still pending, and those only keepstep can read."""
        for restoration, graft in save.carried:
            restoration.warn_of_unclaimed(carried=graft.complete)
        title, paths = save.request.format.title, save.only_for_keepstep
        message = partial(_needs_keepstep, title)
        self._warnings.warn("needs-keepstep", message, paths=paths, once=title)

    def _wait_for_turn(self, request: SaveRequest) -> None:
        """Wait for this queue's last save, and for any other background save to the same path."""
        self.wait()
        background.wait_for(request.path)


def _needs_keepstep(title: str, paths: list[str]) -> str:
    return (
        f"{title} will not restore {listed(paths)} from what is written in its format, but "
        f"keepstep will. If {title} needs those values, hold them in variables or arrays. "
        "Otherwise restore with keepstep."
    )


def _finish_in_background(save: Save, copy: Copy, world: World, channel: str) -> Callable[[], None]:
    """Write and commit a save on its background thread.

    `channel` keeps the ranks' messages apart from those of the main thread. Returns the function
    that logs the save and calls its listeners.
    """
    try:
        with job.new_rendezvous(save.request.options, world, channel) as rendezvous:
            save.finish(rendezvous)
    finally:
        copy.close()
        job.free_channel(channel)
    return save.announce
