"""How far a `Trainer` has come, as one object to track."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from keepstep.integrations.transformers.callbacks import CallbackStates

# The fields of a `TrainerState` that the run makes. The others follow from the arguments.
_RUN_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


@dataclass
class EpochPosition:
    """Where in its epochs a run is.

    Attributes:
        epoch: The number of the current epoch.
        out_of_batches: Whether that has no batches left to train on.
        ended: Whether its end has been called, with the evaluation that belongs to it.
    """

    epoch: int = 0
    out_of_batches: bool = False
    ended: bool = False


class Progress:
    """A `TrainerState`, the place in the epoch, and the states of the callbacks.

    Attributes:
        callbacks: Gives and takes the callbacks' states.
        place: Where in its epochs the run is.
        unlogged: The sum of the losses since the last log, and that log's step.
        exported: What callbacks exported for the save that was restored.
        callback_states: Their states in that save.
    """

    def __init__(self, state: Any, callbacks: CallbackStates) -> None:
        self._state, self.callbacks = state, callbacks
        self.position, self.unlogged = EpochPosition(), (0.0, 0)
        self.exported: dict[str, Any] = {}
        self.callback_states: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in _RUN_FIELDS} | {
            # As text, since a long run has very many entries.
            "log_history": json.dumps(self._state.log_history, default=str),
            "stateful_callbacks": json.dumps(self._state.stateful_callbacks, default=str),
            "train_batch_size": self._state.train_batch_size,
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
        self.unlogged, self.callback_states = saved["unlogged"], saved["callbacks"]
        self.restore_callbacks()

    def restore_callbacks(self) -> None:
        """Give the callbacks the states that were restored."""
        self.callbacks.set(self.callback_states)

    def metrics(self) -> dict[str, float]:
        """The losses and the evaluation's results that were logged at this step."""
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
