"""Keras's learning-rate schedules. Like Keras, they compute in float32.

A schedule is called with the number of steps taken so far. It returns a `float` for a number or a
PyTorch tensor, and an array for one of JAX or TensorFlow, also while it is traced.
"""

import dataclasses
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Schedule(ABC):
    """The base class of the schedules that can be saved. Any function of the step also works."""

    name: str | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for key, value in self._fields().items():
            if key != "name":  # Plain numbers and tuples can be hashed, and written as JSON.
                plain = np.asarray(value).tolist()
                parts = plain if isinstance(plain, list) else [plain]
                if value is not None and not all(isinstance(p, int | float) for p in parts):
                    raise TypeError(f"{type(self).__name__} needs numbers as {key}: {value!r}.")
                object.__setattr__(self, key, tuple(plain) if parts is plain else plain)
        if not getattr(self, "decay_steps", 1) > 0:
            raise ValueError(f"decay_steps must be above 0 in {self}.")

    def __call__(self, step: Any) -> Any:
        """The value after `step` steps."""
        if (tf := sys.modules.get("tensorflow")) is not None and tf.is_tensor(step):
            return self._value(_tensorflow_namespace(tf), tf.cast(step, tf.float32))
        xp = step.__array_namespace__() if hasattr(step, "__array_namespace__") else np
        if xp is np:
            with np.errstate(under="ignore"):
                return float(self._value(np, np.float32(float(step))))
        return self._value(xp, step.astype(xp.float32))

    @abstractmethod
    def _value(self, xp: ModuleType, step: Any) -> Any:
        """Compute the schedule's value at a float32 `step`. `xp` is NumPy, or works like it."""

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that recreate this schedule, here or in Keras."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in self._fields().items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Create a schedule from its config, or from that of Keras's class of the same name."""
        return cls(**config)


def _tensorflow_namespace(tf: ModuleType) -> Any:
    """Return the NumPy functions that the schedules use, for TensorFlow's tensors."""
    return SimpleNamespace(
        **{name: getattr(tf.math, name) for name in ("ceil", "cos", "floor", "maximum", "minimum")},
        float32=np.float32,
        where=tf.where,
        asarray=tf.constant,
        sum=tf.math.count_nonzero,
    )


@dataclass(frozen=True)
class _Decay(Schedule):
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def _periods(self, xp: ModuleType, step: Any) -> Any:
        periods = step / xp.float32(self.decay_steps)
        return xp.floor(periods) if self.staircase else periods


class InverseTimeDecay(_Decay):
    """`initial_learning_rate / (1 + decay_rate * step / decay_steps)`.

    With `staircase`, `step / decay_steps` is rounded down.

    Examples:
        >>> schedule = keepstep.optim.InverseTimeDecay(1.0, decay_steps=10, decay_rate=1.0)
        >>> [schedule(step) for step in (0, 10, 30)]
        [1.0, 0.5, 0.25]
    """

    def _value(self, xp: ModuleType, step: Any) -> Any:
        divisor = xp.float32(1) + xp.float32(self.decay_rate) * self._periods(xp, step)
        return xp.float32(self.initial_learning_rate) / divisor


class ExponentialDecay(_Decay):
    """`initial_learning_rate * decay_rate ** (step / decay_steps)`.

    With `staircase`, `step / decay_steps` is rounded down.

    Examples:
        >>> schedule = keepstep.optim.ExponentialDecay(1.0, decay_steps=10, decay_rate=0.5)
        >>> [schedule(step) for step in (0, 10, 20)]
        [1.0, 0.5, 0.25]
    """

    def _value(self, xp: ModuleType, step: Any) -> Any:
        factor = xp.float32(self.decay_rate) ** self._periods(xp, step)
        return xp.float32(self.initial_learning_rate) * factor


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """Falls to `end_learning_rate` as `(1 - step / decay_steps) ** power`, and stays there.

    With `cycle`, `decay_steps` instead grows to its next multiple each time that it is passed.

    Examples:
        >>> schedule = keepstep.optim.PolynomialDecay(1.0, decay_steps=10, end_learning_rate=0.5)
        >>> [schedule(step) for step in (0, 5, 20)]
        [1.0, 0.75, 0.5]
    """

    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False

    def _value(self, xp: ModuleType, step: Any) -> Any:
        one, span = xp.float32(1), xp.float32(self.decay_steps)
        if self.cycle:
            span = span * xp.maximum(xp.ceil(step / span), one)
        left = (one - xp.minimum(step, span) / span) ** xp.float32(self.power)
        end = xp.float32(self.end_learning_rate)
        return (xp.float32(self.initial_learning_rate) - end) * left + end


@dataclass(frozen=True)
class PiecewiseConstantDecay(Schedule):
    """`values[i]` up to and including step `boundaries[i]`, and the last value from then on.

    Examples:
        >>> schedule = keepstep.optim.PiecewiseConstantDecay(boundaries=[10], values=[1.0, 0.5])
        >>> [schedule(step) for step in (0, 10, 11)]
        [1.0, 1.0, 0.5]
    """

    boundaries: Sequence[float]
    values: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"There are {len(self.boundaries)} boundaries and {len(self.values)} values. "
                "Give one value more than there are boundaries."
            )
        if any(first > second for first, second in pairwise(self.boundaries)):
            raise ValueError(f"The boundaries must be in rising order: {list(self.boundaries)}.")

    def _value(self, xp: ModuleType, step: Any) -> Any:
        passed = xp.sum(step > xp.asarray(self.boundaries, dtype=xp.float32))
        return xp.asarray(self.values, dtype=xp.float32)[passed]


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Falls along half a cosine, over `decay_steps`, to the fraction `alpha` of its peak.

    With a `warmup_target`, that is the peak, and the learning rate first rises to it linearly from
    `initial_learning_rate`, over `warmup_steps`.

    Examples:
        >>> schedule = keepstep.optim.CosineDecay(1.0, decay_steps=10, alpha=0.25)
        >>> [schedule(step) for step in (0, 10, 20)]
        [1.0, 0.25, 0.25]
    """

    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    warmup_target: float | None = None
    warmup_steps: float = 0

    def _value(self, xp: ModuleType, step: Any) -> Any:
        first, span = xp.float32(self.initial_learning_rate), xp.float32(self.decay_steps)
        peak, warmup = first, xp.float32(0)
        if self.warmup_target is not None:
            peak, warmup = xp.float32(self.warmup_target), xp.float32(self.warmup_steps)
        angle = xp.float32(math.pi) * (xp.minimum(step - warmup, span) / span)
        cosine = xp.float32(0.5) * (xp.float32(1) + xp.cos(angle))
        falling = peak * (xp.float32(1 - self.alpha) * cosine + xp.float32(self.alpha))
        if self.warmup_target is None or not self.warmup_steps:
            return falling
        return xp.where(step < warmup, (peak - first) * (step / warmup) + first, falling)


_STOCK: dict[str, type[Schedule]] = {
    cls.__name__: cls
    for cls in (
        InverseTimeDecay,
        ExponentialDecay,
        PolynomialDecay,
        PiecewiseConstantDecay,
        CosineDecay,
    )
}


def is_stock(value: object) -> bool:
    """Whether a value is one of this module's schedules, which can be stored as plain data."""
    return type(value) in _STOCK.values()


def has_counterpart(value: object) -> bool:
    """Whether a value is one of Keras's schedules that this module has too."""
    cls = type(value)
    return cls.__name__ in _STOCK and cls.__module__.startswith(("keras.", "tf_keras."))


def serialize(schedule: Schedule) -> dict[str, Any]:
    """A schedule as plain data, in Keras's form.

    Examples:
        >>> keepstep.optim.schedules.serialize(keepstep.optim.CosineDecay(1.0, 10))["class_name"]
        'CosineDecay'
    """
    return {"class_name": type(schedule).__name__, "config": schedule.get_config()}


def deserialize(data: Mapping[str, Any]) -> Schedule:
    """Create a schedule from the data that `serialize`, or Keras, returned.

    Raises:
        ValueError: The data names no schedule of this module.

    Examples:
        >>> from keepstep.optim.schedules import CosineDecay, deserialize, serialize
        >>> deserialize(serialize(CosineDecay(1.0, 10))) == CosineDecay(1.0, 10)
        True
    """
    name = data.get("class_name")
    if name not in _STOCK or "config" not in data:
        raise ValueError(
            f"{name!r} is not a stored schedule. Those are {', '.join(_STOCK)}. Pass any other "
            "as a function of the step."
        )
    return _STOCK[name].from_config(data["config"])
