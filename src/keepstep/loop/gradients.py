"""Saving the gradients that a loop has accumulated, in only those checkpoints that need them."""

from typing import Any, NamedTuple

from keepstep.checkpoint.checkpoint import Checkpoint
from keepstep.graph import settings
from keepstep.graph.adapter import HidesGradients, WatchesGradients
from keepstep.state.gradients import Gradients

NAME = "loop_gradients"


class Accumulated(NamedTuple):
    """Whether there are gradients that no optimizer step has used, and if they can be saved."""

    exist: bool
    are_hidden: bool


def inspect(checkpoint: Checkpoint) -> Accumulated:
    """Look for accumulated gradients, unless the script tracks `Gradients` itself."""
    found = list(settings.objects(checkpoint))
    tracked = [obj for _, _, obj in found]
    exist = _parameters(checkpoint) and any(
        isinstance(adapter, WatchesGradients) and adapter.unused_gradient(obj, tracked) is not None
        for _, adapter, obj in found
    )
    are_hidden = any(isinstance(a, HidesGradients) and a.hides_gradients(o) for _, a, o in found)
    return Accumulated(bool(exist), are_hidden)


def track(checkpoint: Checkpoint) -> None:
    """Track the gradients. If a restore has left any pending, this delivers them."""
    if NAME not in vars(checkpoint) and (parameters := _parameters(checkpoint)):
        setattr(checkpoint, NAME, Gradients(parameters))


def untrack(checkpoint: Checkpoint) -> None:
    """Stop tracking the gradients."""
    vars(checkpoint).pop(NAME, None)


def clear(checkpoint: Checkpoint) -> None:
    """Drop the gradients, which a half-finished step or replayed code may have left."""
    for parameter in _parameters(checkpoint):
        parameter.grad = None


def _parameters(checkpoint: Checkpoint) -> list[Any]:
    """Return the tracked optimizers' parameters, or none if the script tracks `Gradients`."""
    found: dict[int, Any] = {}
    for path, adapter, obj in settings.objects(checkpoint):
        if isinstance(obj, Gradients) and path != NAME:
            return []
        if isinstance(adapter, WatchesGradients):
            found |= {id(param): param for param in adapter.gradient_holders(obj)}
    return list(found.values())
