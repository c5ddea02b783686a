"""The state of a `Trainer`'s callbacks, and what their presence asks of a save."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from keepstep import ContainerAdapter, register_adapter
from keepstep.integrations.common import objects
from keepstep.integrations.common.hooks import overrides
from keepstep.integrations.common.objects import has_state_dict
from keepstep.runtime.errors import require

trainer_callback = require("transformers.trainer_callback", "transformers")

_STOPS = {"should_training_stop", "should_epoch_stop"}
# These loggers look at a checkpoint only if a variable of the environment tells them to.
_UPLOAD_SWITCHES = {"WandbCallback": "WANDB_LOG_MODEL", "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS"}


def by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Callbacks by their class's name, with a number after it from the second on."""
    named: dict[str, Any] = {}
    for index, callback in enumerate(callbacks):
        earlier = sum(
            type(other).__name__ == type(callback).__name__ for other in callbacks[:index]
        )
        named[type(callback).__name__ + (f"_{earlier}" if earlier else "")] = callback
    return named


class CallbackStates:
    """What callbacks export, or have a `state_dict` for. Others may come and go between runs."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._named = by_name(callbacks)
        self._first_arguments = {
            name: dict(callback.state().get("args", {}))
            for name, callback in self._named.items()
            if isinstance(callback, trainer_callback.ExportableState)
        }

    def replace_callbacks(self, callbacks: Sequence[Any]) -> None:
        """Go on with the callbacks that have taken the places of the first ones."""
        self._named |= by_name(callbacks)

    def get(self) -> dict[str, Any]:
        """The state of each. An argument counts only if the run has changed it."""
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
        """Put back what `get` gave."""
        for name, state in states.items():
            if name in self._first_arguments:
                for attribute, value in state.items():
                    setattr(self._named[name], attribute, value)
            elif has_state_dict(self._named.get(name)):
                self._named[name].load_state_dict(state)


def exported_attributes(stateful_callbacks: dict[str, Any]) -> dict[str, Any]:
    """The states in a `TrainerState`, as `CallbackStates.set` takes them."""
    states = {}
    for name, exported in stateful_callbacks.items():
        for number, one in enumerate(exported if isinstance(exported, list) else [exported]):
            states[f"{name}_{number}" if number else name] = one.get("attributes", {})
    return states


def has_stopped_early(callbacks: Sequence[Any]) -> bool:
    """Whether the patience of an `EarlyStoppingCallback` has run out."""
    return any(
        0 < callback.early_stopping_patience_counter >= callback.early_stopping_patience
        for callback in callbacks
        if isinstance(callback, trainer_callback.EarlyStoppingCallback)
    )


def any_reads_checkpoints(callbacks: Sequence[Any]) -> bool:
    """Whether an `on_save` may look at the checkpoint, which then has to be there."""
    for callback in callbacks:
        switch = _UPLOAD_SWITCHES.get(type(callback).__name__)
        is_off = switch and os.environ.get(switch, "").lower() in ("", "false", "0", "end")
        if overrides(type(callback), trainer_callback.TrainerCallback, "on_save") and not is_off:
            return True
    return False


class Watched:
    """Shows the manager's audit an object of which nothing is saved."""

    def __init__(self, obj: object) -> None:
        self.obj = obj


class _WatchedAdapter(ContainerAdapter):
    def resolve(self, obj: Any) -> tuple[ContainerAdapter, Any]:
        return self, obj.obj

    def children(self, obj: Any) -> dict[Any, Any]:
        return {}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """It has nothing to restore."""


register_adapter(Watched, _WatchedAdapter())


def watched(trainer: Any) -> dict[str, Watched]:
    """A trainer, and those of its callbacks that save no state though a run may depend on theirs.

    Most callbacks only time or record a run. Those that count can stop it, or hold arrays, modules
    or generators.
    """
    return {type(trainer).__name__: Watched(trainer)} | {
        name: Watched(callback)
        for name, callback in by_name(trainer.callback_handler.callbacks).items()
        if not (isinstance(callback, trainer_callback.ExportableState) or has_state_dict(callback))
        and not type(callback).__module__.startswith("transformers.")
        and (_can_stop(callback) or objects.holds_training_state(callback))
    }


def _can_stop(callback: object) -> bool:
    methods = inspect.getmembers(type(callback), inspect.isfunction)
    return any(_STOPS.intersection(method.__code__.co_names) for _, method in methods)
