"""A `Trainer`'s progress, as one object that a checkpoint tracks."""

import json
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from keepstep.integrations.transformers.callbacks import CallbackStates

if TYPE_CHECKING:
    from transformers import TrainerState

# The fields of a `TrainerState` that training changes. The others derive from the arguments.
_RUN_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


@dataclass
class EpochPosition:
    """The epoch that a run is in, and how much of that epoch is left.

    Attributes:
        epoch: The number of the current epoch.
        out_of_batches: Whether the epoch has no batches left to train on.
        ended: Whether the epoch's end has been handled, including its callbacks and evaluation.
    """

    epoch: int = 0
    out_of_batches: bool = False
    ended: bool = False


class Progress:
    """A `TrainerState`, the position in the epoch, and the states of the callbacks.

    Attributes:
        callbacks: Reads and writes the callbacks' states.
        position: The epoch that the run is in.
        unlogged: The sum of the losses since the last log entry, and the step of that entry.
        steps_per_epoch: How many optimizer steps an epoch has.
        has_other_epochs: Whether the restored run had another number of steps in an epoch.
        exported: The `stateful_callbacks` of the restored checkpoint.
        callback_states: The callbacks' states in the restored checkpoint.
    """

    def __init__(
        self, state: "TrainerState", callbacks: CallbackStates, steps_per_epoch: int
    ) -> None:
        self._state, self.callbacks = state, callbacks
        self.steps_per_epoch, self.has_other_epochs = steps_per_epoch, False
        self.position, self.unlogged = EpochPosition(), (0.0, 0)
        self.exported: dict[str, Any] = {}
        self.callback_states: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in _RUN_FIELDS} | {
            # Stored as JSON text, because a long run has very many entries.
            "log_history": json.dumps(self._state.log_history, default=str),
            "stateful_callbacks": json.dumps(self._state.stateful_callbacks, default=str),
            "train_batch_size": self._state.train_batch_size,
            "steps_per_epoch": self.steps_per_epoch,
            "place": asdict(self.position),
            "unlogged": self.unlogged,
            "callbacks": self.callbacks.get(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in _RUN_FIELDS:
            setattr(self._state, name, saved.get(name))
        self._state.log_history = json.loads(saved["log_history"])
        self.exported = json.loads(saved["stateful_callbacks"])
        self.position = EpochPosition(
            *(saved["place"][field.name] for field in fields(EpochPosition))
        )
        self.has_other_epochs = saved.get("steps_per_epoch") not in (None, self.steps_per_epoch)
        self.unlogged, self.callback_states = saved["unlogged"], saved["callbacks"]
        self.restore_callbacks()

    def restore_callbacks(self) -> None:
        """Load the restored states into the callbacks."""
        self.callbacks.set(self.callback_states)

    def metrics(self) -> dict[str, float]:
        """Return the loss and the evaluation results that were logged at the current step."""
        found: dict[str, float] = {}
        for entry in reversed(self._state.log_history):
            if entry.get("step") != self._state.global_step:
                break
            found = {k: v for k, v in entry.items() if _is_metric(k, v)} | found
        return found


def _is_metric(name: str, value: object) -> bool:
    is_speed = name.endswith(("_runtime", "_per_second", "_preparation_time"))
    is_result = name == "loss" or (name.startswith("eval_") and not is_speed)
    return is_result and isinstance(value, int | float)
