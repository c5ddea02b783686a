"""The check for a run whose steps advance while none of its tracked weights change."""

from keepstep.checks.base import Check
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.runtime.warnings import warn

# An optimizer may skip a few steps, and a gradient scaler skips more while it finds its scale.
_LEAST_STEPS, _LEAST_STEPS_WITH_SCALER = 6, 32


class UnchangedWeightsCheck(Check):
    """Warns once if a manager's first saves all have the same checksum of their weights.

    Attributes:
        is_watching: Whether saves must compute that checksum. It ends once the weights change.
    """

    per_manager = True

    def __init__(self) -> None:
        self.is_watching = True
        self._least_steps = _LEAST_STEPS
        self._first: tuple[str, int, int] | None = None

    def inspect(self, capture: ReadOnlyCapture) -> None:
        if self.is_watching:
            self.is_watching = capture.has_trainable_arrays()
            if any("Scaler" in type(one.obj).__name__ for one in capture.stateful_objects):
                self._least_steps = _LEAST_STEPS_WITH_SCALER

    def record_save(self, checksum: str, step: int, steps_seen: int) -> None:
        """Record a durable save, and how many different steps the manager had seen by then."""
        if not (self.is_watching and checksum):
            return
        first_checksum, first_step, seen_then = self._first = self._first or (
            checksum,
            step,
            steps_seen,
        )
        if checksum != first_checksum:
            self.is_watching = False
        elif step > first_step and steps_seen - seen_then >= self._least_steps:
            self.is_watching = False
            warn(
                "weights-unchanged",
                f"No tracked weight has changed from step {first_step} to step {step}, so the "
                "checkpoints do not hold the training. If the loop replaces its state, as in "
                "state = train_step(state), write run.state = train_step(run.state), or with a "
                "manager ckpt.state = state before each save. If the model has been created again, "
                "as by a notebook's cell, create the Run or the Checkpoint again too.",
            )
