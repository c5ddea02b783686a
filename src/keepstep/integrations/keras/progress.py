"""The progress of `fit`, and all of its other state that is not part of the model."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keepstep import RandomState
from keepstep.integrations.common import live_objects
from keepstep.integrations.common.live_objects import has_state_dict
from keepstep.integrations.common.start_hooks import StartHooks

# For each of Keras's own stateful callbacks, the attributes that hold its counters.
_COUNTERS = {
    "EarlyStopping": ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "OrbaxCheckpoint": (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
        "_total_batches_seen",
    ),
}


@dataclass
class Progress:
    """The state of `fit`, which the checkpoint tracks beside the model under the name `fit`.

    Attributes:
        epoch: How many epochs are finished.
        batch: How many batches of the current epoch are finished.
        step: How many batches are finished, over all epochs.
        start_hooks: What the other callbacks saw at the start of this epoch.
        pending: A restored state that has not been applied to `fit` yet.
        has_ended_fit: Whether a `fit` that ends at that state has returned since the restore.
    """

    model: Any
    start_hooks: StartHooks
    epoch: int = 0
    batch: int = 0
    step: int = 0
    logs: Any = None
    other_callbacks: list[Any] = field(default_factory=list)
    rng_states_at_start: dict[str, Any] = field(default_factory=dict)
    pending: dict[str, Any] | None = None
    has_ended_fit: bool = False

    def state_dict(self) -> dict[str, Any]:
        """Return the position, RNG state, callbacks' counters and the epoch's running metrics."""
        if self.pending is not None:
            return self.pending
        state = {"epoch": self.epoch, "batch": self.batch, "step": self.step}
        within = {}
        if self.batch:
            within = {
                "generators_at_start": self.rng_states_at_start,
                "epoch_start": self.start_hooks.to_text(),
                "metrics": [np.asarray(variable.numpy()) for variable in self.metric_variables()],
                "logs": {
                    name: np.asarray(value).tolist() for name, value in _to_numpy(self.logs).items()
                },
            }
        return state | {"generators": rng_states(), "callbacks": self.callback_states()} | within

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the position. The rest stays pending, because `fit` resets it when it begins."""
        self.epoch, self.batch, self.step = state["epoch"], state["batch"], state["step"]
        self.pending, self.has_ended_fit = state, False

    def metric_variables(self) -> list[Any]:
        """Return the variables of those of the model's metrics that have been built."""
        return [variable for metric in self.model.metrics for variable in metric.variables]

    def stateful(self) -> dict[str, Any]:
        """Return the other callbacks that have state, under names such as `EarlyStopping-0`."""
        found, seen = {}, Counter[str]()
        for callback in self.other_callbacks:
            if kind := _kind_of(callback):
                found[f"{kind}-{seen[kind]}"] = callback
                seen[kind] += 1
        return found

    def callback_states(self) -> dict[str, object]:
        """Return the states of the other callbacks."""
        return {name: _state_of(callback) for name, callback in self.stateful().items()}

    def resume_callbacks(self, saved: dict[str, Any]) -> None:
        """Load the saved states into the other callbacks."""
        for name, callback in self.stateful().items():
            if name in saved and has_state_dict(callback):
                callback.load_state_dict(saved[name])
            elif name in saved:
                vars(callback).update(saved[name])


def _kind_of(callback: object) -> str | None:
    if has_state_dict(callback):
        return type(callback).__name__
    return next((cls.__name__ for cls in type(callback).__mro__ if cls.__name__ in _COUNTERS), None)


def _state_of(callback: Any) -> object:
    if has_state_dict(callback):
        return callback.state_dict()
    return {
        name: _to_numpy(getattr(callback, name, None))
        for name in _COUNTERS[str(_kind_of(callback))]
    }


def _to_numpy(value: Any) -> Any:
    """Convert the backend's arrays in a tree to NumPy, so that any other backend can load them."""
    if isinstance(value, dict):
        return {key: _to_numpy(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_numpy, value))
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return np.asarray(value) if hasattr(value, "shape") and not np.isscalar(value) else value


def rng_states() -> dict[str, Any]:
    """Return the state of each global RNG, by name."""
    states: dict[str, Any] = _to_numpy(RandomState().state_dict())
    return states


def changed_rngs(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """Return the names of the global RNGs that differ between two results of `rng_states`."""
    return {name for name in after if live_objects.differ(after[name], before.get(name))}


def set_rng_states(states: dict[str, Any]) -> None:
    """Load a result of `rng_states`, skipping frameworks that this process has not imported."""
    RandomState().load_state_dict(
        {name: state for name, state in states.items() if name == "python" or name in sys.modules}
    )
