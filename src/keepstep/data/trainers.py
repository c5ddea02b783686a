"""How a `ResumableLoader` cooperates with the trainer that iterates over it.

A trainer does not announce itself to a loader, and the user need not import keepstep's integration
with that trainer. So the loader imports the integration's `LoaderHooks` itself, as soon as the
program has imported the trainer. All knowledge of a trainer's internals is in those hooks.
"""

import contextlib
import itertools
import sys
import time
from importlib import import_module
from types import FrameType
from typing import NamedTuple

from keepstep.ranks.channel import Channel, pause
from keepstep.ranks.world import World
from keepstep.runtime.warnings import WarningScope

# For each trainer's package, the module that defines its `LOADER_HOOKS`.
_TRAINERS = {
    "lightning.pytorch": "keepstep.integrations.lightning.private",
    "pytorch_lightning": "keepstep.integrations.lightning.private",
    "accelerate": "keepstep.integrations.accelerate.private",
}
_WAIT_SECONDS = 10.0
_comparisons = itertools.count()


class TrainerLoop(NamedTuple):
    """The position of a trainer's loop when it asks a loader's iterator for its first batch.

    Attributes:
        is_training: True for the training loop, and false for an evaluation loop.
        epoch: The trainer's current epoch.
        batches_done: How many batches of this epoch the trainer has trained on.
        has_one_loader: Whether this is the only training loader. If there are several, the
            trainer may cycle through one of them more than once in an epoch.
        lost_position: If the trainer has just resumed, and cannot tell which batches of several
            loaders it has had, a sentence about how to avoid that.
    """

    is_training: bool
    epoch: int = 0
    batches_done: int = 0
    has_one_loader: bool = True
    lost_position: str = ""


class LoaderHooks:
    """What a loader asks of a trainer. An integration overrides the methods that apply to it.

    In each method, `caller` is the nearest stack frame outside keepstep.
    """

    def calling_loop(self, caller: FrameType | None) -> TrainerLoop | None:
        """Return the trainer's position if its own loop is starting to iterate over the loader."""
        return None

    def shards_loaders(self) -> bool:
        """Return whether the program relies on this trainer to shard its loaders across ranks."""
        return False

    def on_dataset_access(self, caller: FrameType | None, warnings: WarningScope) -> None:
        """Warn if the trainer is reading `loader.dataset` to build a replacement for the loader."""


def calling_loop() -> TrainerLoop | None:
    """Return the position of the trainer whose loop is calling the loader, if there is one."""
    caller = _first_caller()
    return next(filter(None, (hooks.calling_loop(caller) for hooks in _imported_hooks())), None)


def any_shards_loaders() -> bool:
    """Return whether the program relies on any trainer to shard its loaders across ranks."""
    return any(hooks.shards_loaders() for hooks in _imported_hooks())


def on_dataset_access(warnings: WarningScope) -> None:
    """Call `LoaderHooks.on_dataset_access` for each trainer that has been imported."""
    for hooks in _imported_hooks():
        hooks.on_dataset_access(_first_caller(), warnings)


def _imported_hooks() -> list[LoaderHooks]:
    modules = (module for package, module in _TRAINERS.items() if sys.modules.get(package))
    return [import_module(module).LOADER_HOOKS for module in dict.fromkeys(modules)]


def _first_caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("keepstep."):
        frame = frame.f_back
    return frame


def warn_of_duplicate_batches(
    world: World, fingerprint: int | None, warnings: WarningScope
) -> None:
    """Warn if the next rank's first batch has the same fingerprint as this rank's.

    This waits only a few seconds for the other rank.
    """
    if world.key_value_store is None or fingerprint is None:
        return
    channel = Channel(world, "first-batch", _WAIT_SECONDS)
    kind, own, theirs = str(next(_comparisons)), str(fingerprint).encode(), b""
    other, began = (world.rank + 1) % world.size, time.monotonic()
    with contextlib.suppress(ConnectionError, TimeoutError):  # The next save reports these.
        channel.put({channel.key(kind, world.rank): own})
        while not theirs and time.monotonic() - began < _WAIT_SECONDS:
            pause(began, world.size)
            [theirs] = channel.get([channel.key(kind, other)])
    if theirs == own:
        warnings.warn(
            "duplicate-batches",
            f"Ranks {world.rank} and {other} get the same batches, since a trainer cannot shard "
            "what is inside a ResumableLoader. Wrap the loader after it is prepared, as in "
            "ResumableLoader(accelerator.prepare(loader)), or give it a DistributedSampler.",
        )
