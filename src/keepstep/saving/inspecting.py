"""Checks that look at the live objects during a save, and warn once the save is under way."""

from typing import Protocol

from keepstep.graph.adapter import OptimizerAdapter
from keepstep.graph.capture import Capture
from keepstep.runtime.warnings import Code, warn


class Inspector(Protocol):
    """It tells apart from looking, so that a warning that is made an error costs no checkpoint."""

    def look(self, capture: Capture) -> None:
        """Look at the objects, straight after the walk. No reference to them may be kept."""

    def tell(self) -> None:
        """Warn of what was found."""


class GradientCheck:
    """Warns once of a save between two optimizer steps that leaves the gradients out."""

    def __init__(self) -> None:
        self._message, self._told = "", False
        self._code: Code = "untracked-gradients"

    def look(self, capture: Capture) -> None:
        if self._told:
            return
        for adapter, obj, path, _ in capture.holders:
            if isinstance(adapter, OptimizerAdapter):
                gradient = adapter.unused_gradient(obj)
                is_saved = capture.has(gradient) or capture.index_of(gradient) is not None
                if gradient is not None and not is_saved:
                    self._code, self._message = "untracked-gradients", _untracked(path)
                adapter.watch_steps(obj)
            elif adapter.hides_gradients(obj):
                self._code, self._message = "unreachable-gradients", _hidden(path)

    def tell(self) -> None:
        if self._message and not self._told:
            self._told = True
            warn(self._code, self._message)


def _untracked(path: str) -> str:
    return (
        f"The parameters of {path or 'the optimizer'} have gradients that no step has used yet, "
        "and a resumed run would lack them. Track keepstep.Gradients(model) too, or save after a "
        "step. If no step is to use them, call zero_grad() before saving."
    )


def _hidden(path: str) -> str:
    return (
        "This save comes between two accumulated batches, whose gradients FSDP keeps out of reach "
        f"at {path or 'the root'}, so a resumed run would lack them. Save after an optimizer step, "
        "or sync the gradients at each batch, as with accelerate's sync_each_batch=True."
    )
