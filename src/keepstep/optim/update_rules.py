"""The update rules, written once for PyTorch, JAX and TensorFlow.

A rule updates `slots` by augmented assignment, which PyTorch does in place and the others by
creating new arrays. It returns the amount to subtract from the weight. `xp` is `torch`, `jax.numpy`
or `tensorflow`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

Values = dict[str, Any]
# Turns a hyperparameter into a number to compute with. With `True`, a Python number is first
# rounded to float32, as TensorFlow does to most of them even for float64 weights.
Cast = Callable[[Any, bool], Any]


def single(number: float) -> float:
    """Round a number to float32 precision."""
    return float(np.float32(number))


class Rule(ABC):
    """An optimizer's update rule, in the variants `"legacy"`, `"current"` and `"tf1"`."""

    name: str
    # Every slot that it may have, in the order in which Keras lists them.
    all_slots: tuple[str, ...]

    @abstractmethod
    def slots(self, settings: Values) -> dict[str, float]:
        """Return the slots that these hyperparameters need, each with its initial value."""

    @abstractmethod
    def factors(self, settings: Values, step: Any, cast: Cast) -> Values:
        """Compute the scalars that `apply` needs, such as the bias-corrected learning rate.

        `settings` holds the hyperparameters' values after `step` steps.
        """

    @abstractmethod
    def apply(
        self, xp: ModuleType, settings: Values, factors: Values, slots: Values, grad: Any
    ) -> Any:
        """Update the slots, and return the amount to subtract from the weight.

        Only the flags and the variant are read from `settings`. All numbers come from `factors`.
        """

    def moves_only_given_rows(self, settings: Values) -> bool:
        """Whether a sparse gradient leaves the weights and slots of all other rows unchanged.

        If not, it is applied as a dense gradient that is 0 in those rows.
        """
        return False


def _learning_rate(settings: Values, step: Any, cast: Cast) -> Any:
    return cast(settings["learning_rate"], True) / (1 + cast(settings["decay"], True) * step)


def _with_complement(settings: Values, name: str, cast: Cast) -> Values:
    """Return a decay factor, and 1 minus it. The `"current"` variant subtracts before rounding."""
    factor = cast(settings[name], settings["variant"] != "current")
    return {name: factor, f"1 - {name}": 1 - factor}


def _has_momentum(settings: Values) -> bool:
    # A momentum that can change, such as a schedule, needs its slot even while it is 0.
    return not isinstance(settings["momentum"], int | float) or settings["momentum"] > 0


class AdamRule(Rule):
    """Adam and AMSGrad. Epsilon is added to the square root of `v` before bias correction."""

    name = "Adam"
    all_slots = ("m", "v", "vhat")

    def slots(self, settings: Values) -> dict[str, float]:
        return dict.fromkeys(self.all_slots[: 3 if settings["amsgrad"] else 2], 0.0)

    def factors(self, settings: Values, step: Any, cast: Cast) -> Values:
        variant = settings["variant"]
        first, second = (1 - cast(settings[b], True) ** (step + 1) for b in ("beta_1", "beta_2"))
        return {
            "lr": _learning_rate(settings, step, cast) * second**0.5 / first,
            **_with_complement(settings, "beta_1", cast),
            **_with_complement(settings, "beta_2", cast),
            "epsilon": cast(settings["epsilon"], variant == "tf1"),
        }

    def apply(
        self, xp: ModuleType, settings: Values, factors: Values, slots: Values, grad: Any
    ) -> Any:
        slots["m"] += (grad - slots["m"]) * factors["1 - beta_1"]
        slots["v"] += (grad * grad - slots["v"]) * factors["1 - beta_2"]
        if "vhat" in slots:
            slots["vhat"] = xp.maximum(slots["vhat"], slots["v"])
        root = xp.sqrt(slots.get("vhat", slots["v"]))
        root += factors["epsilon"]
        return slots["m"] * factors["lr"] / root


class SGDRule(Rule):
    """Gradient descent. Keras's momentum includes the learning rate, and TF1's does not."""

    name = "SGD"
    all_slots = ("momentum",)

    def slots(self, settings: Values) -> dict[str, float]:
        return {"momentum": 0.0} if _has_momentum(settings) else {}

    def factors(self, settings: Values, step: Any, cast: Cast) -> Values:
        return {
            "lr": _learning_rate(settings, step, cast),
            "momentum": cast(settings["momentum"], True),
        }

    def apply(
        self, xp: ModuleType, settings: Values, factors: Values, slots: Values, grad: Any
    ) -> Any:
        if not slots:
            return grad * factors["lr"]
        slots["momentum"] *= factors["momentum"]
        if settings["variant"] == "tf1":
            slots["momentum"] += grad
            if settings["nesterov"]:
                return (grad + slots["momentum"] * factors["momentum"]) * factors["lr"]
            return slots["momentum"] * factors["lr"]
        scaled = grad * factors["lr"]
        slots["momentum"] -= scaled
        if settings["nesterov"]:
            return scaled - slots["momentum"] * factors["momentum"]
        return -slots["momentum"]

    def moves_only_given_rows(self, settings: Values) -> bool:
        return settings["variant"] != "current" or not _has_momentum(settings)


class RMSpropRule(Rule):
    """RMSprop. Epsilon is inside the square root, except in legacy Keras without momentum."""

    name = "RMSprop"
    all_slots = ("rms", "momentum", "mg")

    def slots(self, settings: Values) -> dict[str, float]:
        tf1 = settings["variant"] == "tf1"
        slots = {"rms": float(tf1)}
        if tf1 or _has_momentum(settings):
            slots["momentum"] = 0.0
        if settings["centered"]:
            slots["mg"] = 0.0
        return slots

    def factors(self, settings: Values, step: Any, cast: Cast) -> Values:
        variant = settings["variant"]
        return {
            "lr": _learning_rate(settings, step, cast),
            **_with_complement(settings, "rho", cast),
            "momentum": cast(settings["momentum"], variant != "current"),
            "epsilon": cast(settings["epsilon"], variant == "tf1"),
        }

    def apply(
        self, xp: ModuleType, settings: Values, factors: Values, slots: Values, grad: Any
    ) -> Any:
        slots["rms"] *= factors["rho"]
        slots["rms"] += grad * grad * factors["1 - rho"]
        spread = slots["rms"]
        if "mg" in slots:
            slots["mg"] *= factors["rho"]
            slots["mg"] += grad * factors["1 - rho"]
            spread = spread - slots["mg"] * slots["mg"]
        step = grad * factors["lr"]
        if "momentum" not in slots and settings["variant"] == "legacy":
            step /= xp.sqrt(spread) + factors["epsilon"]
        else:
            step /= xp.sqrt(spread + factors["epsilon"])
        if "momentum" not in slots:
            return step
        slots["momentum"] *= factors["momentum"]
        slots["momentum"] += step
        return slots["momentum"]

    def moves_only_given_rows(self, settings: Values) -> bool:
        return settings["variant"] != "current" and "momentum" in self.slots(settings)


def default_epsilon(rule: Rule, variant: str) -> float:
    """Return the default epsilon: Keras's, or the TF1 optimizer's for the `"tf1"` variant."""
    if variant != "tf1":
        return 1e-7
    return 1e-8 if isinstance(rule, AdamRule) else 1e-10


def is_stateless(rule: Rule, settings: Values) -> bool:
    """Whether an optimizer stands for TF1's plain gradient descent, which has no variables."""
    has_decay = not isinstance(settings["decay"], float) or settings["decay"] > 0
    uses_count = callable(settings["learning_rate"]) or has_decay
    return settings["variant"] == "tf1" and not rule.slots(settings) and not uses_count


ADAM, SGD, RMSPROP = AdamRule(), SGDRule(), RMSpropRule()
