"""Validating hyperparameters, and evaluating them at a step."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal

from keepstep.optim import schedules

Variant = Literal["legacy", "current", "tf1"]
# A number, a 0-d array, a function of no arguments, or a schedule: a function of the step.
Hyper = Any

_VARIANTS = ("legacy", "current", "tf1")
# Each numeric setting is at least 0, and below its bound here.
_BOUNDS = {
    **dict.fromkeys(("learning_rate", "decay", "epsilon"), math.inf),
    **dict.fromkeys(("beta_1", "beta_2"), 1.0),
    **dict.fromkeys(("momentum", "rho"), math.nextafter(1.0, 2.0)),
}


def checked(name: str, value: Any) -> Any:
    """Validate a hyperparameter and normalise it. A serialised schedule is deserialised."""
    if name == "variant":
        if value not in _VARIANTS:
            raise ValueError(f"variant must be one of {_VARIANTS}, not {value!r}.")
        return value
    if name not in _BOUNDS:
        return bool(value)
    if isinstance(value, Mapping):
        return schedules.deserialize(value)
    if isinstance(value, Real):
        if not 0 <= float(value) < _BOUNDS[name]:
            most = {math.inf: "finite", 1.0: "below 1"}.get(_BOUNDS[name], "at most 1")
            raise ValueError(f"{name} must be at least 0 and {most}, not {value!r}.")
        return float(value)
    if not callable(value) and math.prod(getattr(value, "shape", (0,))) != 1:
        raise TypeError(
            f"{name} must be a number, a scalar tensor, a function or a schedule, not {value!r}."
        )
    return value


def takes_step(function: Callable[..., object]) -> bool:
    """Whether a callable is a schedule, as opposed to a function of no arguments."""
    if isinstance(function, schedules.Schedule):
        return True
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


def evaluate(value: Hyper, step: object) -> Any:
    """Return a hyperparameter's value after `step` steps, by calling it if it is a function."""
    if not callable(value):
        return value
    return value(step) if takes_step(value) else value()
