"""Saving the state of a `Trainer`'s callbacks, and finding callbacks that affect a save."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from keepstep.integrations.common import callbacks as common
from keepstep.integrations.common.callbacks import by_name
from keepstep.integrations.common.checks import Watched
from keepstep.integrations.common.live_objects import has_state_dict
from keepstep.integrations.common.overriding import overrides
from keepstep.runtime.errors import require

trainer_callback = require("transformers.trainer_callback", "transformers")

# These loggers upload checkpoints only if an environment variable is set.
_UPLOAD_SWITCHES = {"WandbCallback": "WANDB_LOG_MODEL", "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS"}


class CallbackStates:
    """The states of the callbacks that are `ExportableState`s or have a `state_dict`.

    Other callbacks may be added or removed between runs.
    """

    def __init__(self, callbacks: Sequence[object]) -> None:
        self._named = by_name(callbacks)
        self._first_arguments = {
            name: dict(callback.state().get("args", {}))
            for name, callback in self._named.items()
            if isinstance(callback, trainer_callback.ExportableState)
        }

    def replace_callbacks(self, callbacks: Sequence[object]) -> None:
        """Switch to the callbacks that the `Trainer` has created in place of the originals."""
        self._named |= by_name(callbacks)

    def get(self) -> dict[str, Any]:
        """Return each callback's state, with only those constructor arguments that have changed."""
        states = {}
        for name, callback in self._named.items():
            if name in self._first_arguments:
                exported, first = callback.state(), self._first_arguments[name]
                changed = {k: v for k, v in exported.get("args", {}).items() if v != first.get(k)}
                states[name] = changed | exported.get("attributes", {})
            elif has_state_dict(callback):
                states[name] = callback.state_dict()
        return states

    def set(self, states: dict[str, Any]) -> None:
        """Load a result of `get`."""
        for name, state in states.items():
            if name in self._first_arguments:
                for attribute, value in state.items():
                    setattr(self._named[name], attribute, value)
            elif has_state_dict(self._named.get(name)):
                self._named[name].load_state_dict(state)


def exported_attributes(stateful_callbacks: dict[str, Any]) -> dict[str, Any]:
    """Convert `TrainerState.stateful_callbacks` to the form that `CallbackStates.set` takes."""
    states = {}
    for name, exported in stateful_callbacks.items():
        for number, one in enumerate(exported if isinstance(exported, list) else [exported]):
            states[f"{name}_{number}" if number else name] = one.get("attributes", {})
    return states


def has_stopped_early(callbacks: Sequence[Any]) -> bool:
    """Return whether an `EarlyStoppingCallback` has run out of patience."""
    return any(
        0 < callback.early_stopping_patience_counter >= callback.early_stopping_patience
        for callback in callbacks
        if isinstance(callback, trainer_callback.EarlyStoppingCallback)
    )


def any_reads_checkpoints(callbacks: Sequence[object]) -> bool:
    """Return whether a callback's `on_save` may read the checkpoint, and so needs it finished."""
    for callback in callbacks:
        switch = _UPLOAD_SWITCHES.get(type(callback).__name__)
        is_off = switch and os.environ.get(switch, "").lower() in ("", "false", "0", "end")
        if overrides(type(callback), trainer_callback.TrainerCallback, "on_save") and not is_off:
            return True
    return False


def watched(trainer: Any) -> list[Watched]:
    """Return the trainer and the user's callbacks, for the untracked-state check."""
    callbacks = trainer.callback_handler.callbacks
    return [Watched(weakref.ref(trainer), "trainer", "trainer"), *common.watched(callbacks)]


def is_unsaved(callback: object) -> bool:
    """Return whether a callback saves no state, and is not one of transformers' own."""
    is_saved = isinstance(callback, trainer_callback.ExportableState) or has_state_dict(callback)
    return not (is_saved or common.is_stock(callback))


def have_start_hooks(callbacks: Sequence[object]) -> bool:
    """Return whether anything that runs at an epoch's start could change saved state."""
    return any(common.has_own_hook(callback, "on_epoch_begin") for callback in callbacks)
