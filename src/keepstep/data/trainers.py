"""What a loader has to know of the trainer that runs it.

Lightning tells a loader neither of its epochs nor of itself, so it is found among the callers.
The private names in here are pinned by `tests/data/test_trainers.py`.
"""

import itertools
import sys
import time
from types import FrameType
from typing import Any, NamedTuple

from keepstep.ranks.world import World
from keepstep.runtime.warnings import warn

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_TRAINING_LOOPS = ("_FitLoop", "_TrainingEpochLoop")
_WAIT_SECONDS = 10.0
_comparisons = itertools.count()


class LightningLoop(NamedTuple):
    """Where Lightning is, as it asks for the first batch of an iterator.

    Attributes:
        trains: Whether it is training, and not evaluating.
        done: How many batches of this epoch it has trained on.
        alone: Whether it has no other training loader, beside which this one might cycle.
    """

    trains: bool
    epoch: int = 0
    done: int = 0
    alone: bool = True


def lightning_loop() -> LightningLoop | None:
    """Lightning's loop, if that itself is asking, and not the user's code in one of its hooks.

    It also mends two faults in the way that Lightning resumes loaders.
    """
    frame = _first_caller()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIGHTNING):
        loop = frame.f_locals.get("self")
        if type(loop).__name__.endswith("Loop") and (trainer := getattr(loop, "trainer", None)):
            if type(loop).__name__ not in _TRAINING_LOOPS:
                return LightningLoop(trains=False)
            _load_waiting_states(trainer.fit_loop)
            progress = trainer.fit_loop.epoch_loop.batch_progress
            alone = len(trainer.fit_loop._combined_loader.flattened) == 1
            if trainer.fit_loop.restarting and type(loop).__name__ == "_FitLoop":
                # It fetches this early only where it knows no length. After a save on such an
                # epoch's last batch it would skip the next epoch, so it has to find the end again.
                progress.is_last_batch = False
            epoch = trainer.fit_loop.epoch_progress.current.processed
            return LightningLoop(True, epoch, progress.current.ready, alone)
        frame = frame.f_back
    return None


def _load_waiting_states(fit_loop: Any) -> None:
    """Lightning saves its loaders' states at an epoch's end too, but then does not load them."""
    states, fit_loop._combined_loader_states_to_load = fit_loop._combined_loader_states_to_load, []
    if states:
        fit_loop._combined_loader._load_state_dicts(states)


def warn_if_rebuilt() -> None:
    """Warn if accelerate is asking for a loader's parts, to make a bare one that skips batches."""
    frame = _first_caller()
    if frame is not None and frame.f_code.co_name == "skip_first_batches":
        warn(
            "loader-rebuilt",
            "skip_first_batches makes a new loader without the ResumableLoader around it, so the "
            "rest of this epoch may repeat or miss samples. Call loader.set_epoch(epoch) and "
            "loader.skip(n - loader.index) instead: in a Trainer, from get_resumed_dataloader.",
        )


def _first_caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("keepstep."):
        frame = frame.f_back
    return frame


def uses_accelerate() -> bool:
    """Whether the program has made an `Accelerator`."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def warn_if_ranks_agree(world: World, fingerprint: int | None) -> None:
    """Warn if the next rank has the same first batch. It is waited for, but not for long."""
    if (store := world.key_value_store) is None or fingerprint is None:
        return
    key, own = f"first-batch/{next(_comparisons)}", str(fingerprint).encode()
    store.put({f"{key}/{world.rank}": own})
    other, deadline = (world.rank + 1) % world.size, time.monotonic() + _WAIT_SECONDS
    while not (theirs := store.get([f"{key}/{other}"])[0]) and time.monotonic() < deadline:
        time.sleep(0.01)
    if theirs == own:
        warn(
            "duplicate-batches",
            f"Ranks {world.rank} and {other} get the same batches, since a trainer cannot share "
            "out what is inside a ResumableLoader. Wrap the loader after it is prepared, as in "
            "ResumableLoader(accelerator.prepare(loader)), or give it a DistributedSampler.",
        )
