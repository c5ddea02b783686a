"""Loading a saved optimizer's step count, hyperparameters and state into a live optimizer."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from keepstep import MismatchError, UnsupportedError, optim
from keepstep.migrate.layer_discovery import SavedArray
from keepstep.migrate.migration_report import Report
from keepstep.migrate.saved_optimizers import SavedOptimizer

if TYPE_CHECKING:
    import torch

StateByParameter = dict["torch.Tensor", dict[str, "torch.Tensor"]]

# For each algorithm, the known names of each slot. The name in `keepstep.optim` comes first.
_SLOTS = {
    "adam": (("m", "momentums"), ("v", "velocities"), ("vhat", "velocity_hats")),
    "sgd": (("momentum", "momentums"),),
    "rmsprop": (("rms", "velocities"), ("momentum", "momentums"), ("mg", "average_gradients")),
}
_SETTINGS = {
    "adam": ("learning_rate", "beta_1", "beta_2", "epsilon", "amsgrad"),
    "sgd": ("learning_rate", "momentum", "nesterov"),
    "rmsprop": ("learning_rate", "rho", "momentum", "epsilon", "centered"),
}
# Boolean settings that can be inferred from whether a slot exists.
_SWITCHES = {"amsgrad": "vhat", "centered": "mg"}


class Target(ABC):
    """A live optimizer and the values to load into it. Nothing changes before `install`."""

    def __init__(self, optimizer: Any, algorithm: str, saved: SavedOptimizer) -> None:
        self.optimizer, self.algorithm, self.saved = optimizer, algorithm, saved
        if saved.algorithm not in ("", algorithm, type(optimizer).__name__.lower()):
            raise self._misfit(f"it is {saved.algorithm}")
        if saved.unlinked:
            raise self._misfit("its weights share names, so its slots cannot be told apart")
        self._names = {name: names[0] for names in _SLOTS[algorithm] for name in names}
        self.held = {self._names.get(name) for slots in saved.slots.values() for name in slots}
        self.live = self.read()
        stored = {key: slot in self.held for key, slot in _SWITCHES.items() if saved.slots}
        self.settings = {
            key: value
            for key, value in (stored | saved.settings).items()
            if key in _SETTINGS[algorithm] or (key == "decay" and value)
            # A schedule or a function is code, which a restore keeps.
            if not callable(self.live.get(key))
        }
        self.step = saved.steps(float(np.float32(self._number("beta_2"))))
        if self.step is None and algorithm == "adam":
            raise self._misfit("it has no step count, which Adam needs")

    @abstractmethod
    def read(self) -> dict[str, Any]:
        """Return the hyperparameters of the first parameter group, under Keras's names."""

    @abstractmethod
    def install(self, slots: StateByParameter) -> None:
        """Set the step count, the settings, and each parameter's slots."""

    def scale(self, slot: str) -> float:
        """Return the factor that converts a saved slot to the live optimizer's convention."""
        return 1.0

    def wanted(self) -> set[str]:
        """Return the names of the slots that each weight needs under the loaded settings."""
        settings = self.live | self.settings
        slots = {"adam": {"m", "v"}, "sgd": set[str](), "rmsprop": {"rms"}}[self.algorithm]
        slots |= {slot for key, slot in _SWITCHES.items() if settings.get(key)}
        return slots | ({"momentum"} if settings.get("momentum") else set())

    def slots_for(self, weight: SavedArray) -> dict[str, SavedArray]:
        """Return a weight's saved slots by `keepstep.optim`'s names. A frozen weight has none."""
        stored = self.saved.slots.get(weight.array, {})
        slots = {self._names[name]: slot for name, slot in stored.items() if name in self._names}
        wanted = self.wanted()
        # TensorFlow 1's RMSprop and Keras 2.11's SGD have this slot even if momentum is off.
        idle = (self.algorithm, self.saved.variant) == ("rmsprop", "tf1")
        idle |= self.algorithm == "sgd" and self.saved.keras_2
        if idle and "momentum" in slots.keys() - wanted:
            del slots["momentum"]
        trained = stored or (self.step and not self.saved.slots)
        if trained and slots.keys() != wanted:
            raise self._misfit(
                f"it has the slots {sorted(stored)} for {weight.path}, and the live settings "
                f"need {sorted(wanted)}"
            )
        return slots

    def describe(self, report: Report) -> None:
        """Record in the report what the optimizer does and does not get from the checkpoint."""
        report.step, report.settings = self.step or 0, dict(self.settings)
        for key in _SETTINGS[self.algorithm]:
            if key not in self.settings:
                report.not_held[f"optimizer.{key}"] = f"it is {self.live[key]!r}"
        if self.step is None:
            report.not_held["optimizer.iterations"] = "it starts from 0"
        for key, value in self.saved.extras.items():
            report.unused.append(f"{self.saved.path}: {key}={value!r}")

    def _number(self, key: str) -> float:
        """Return a hyperparameter's value after loading, or 0 if it is absent or a function."""
        value = (self.live | self.settings).get(key, 0.0)
        return 0.0 if callable(value) else float(value)

    def _misfit(self, why: str) -> MismatchError:
        return MismatchError(
            f"The saved optimizer does not fit the live {type(self.optimizer).__name__}: {why}. "
            "Nothing has changed. Build the live one as the saved one was, or leave it out."
        )


class _Own(Target):
    """An optimizer from `keepstep.optim`, which continues as the Keras optimizer would have."""

    def __init__(self, optimizer: Any, algorithm: str, saved: SavedOptimizer) -> None:
        super().__init__(optimizer, algorithm, saved)
        self.settings["variant"] = saved.variant

    def read(self) -> dict[str, Any]:
        return {key: getattr(self.optimizer, key) for key in (*_SETTINGS[self.algorithm], "decay")}

    def install(self, slots: StateByParameter) -> None:
        if self.optimizer.binds_late:
            self.optimizer.bind([param for param in slots if param.requires_grad])
        for key, value in self.settings.items():
            setattr(self.optimizer, key, value)
        self.optimizer.iterations = self.step or 0
        _put(self.optimizer, slots)


class _Stock(Target):
    """An optimizer from `torch.optim`, whose update rule differs slightly from Keras's."""

    _KEYS = (("learning_rate", "lr"), ("epsilon", "eps"), ("rho", "alpha"))
    _SLOTS = (
        *(("m", "exp_avg"), ("v", "exp_avg_sq"), ("vhat", "max_exp_avg_sq")),
        *(("rms", "square_avg"), ("mg", "grad_avg"), ("momentum", "momentum_buffer")),
    )

    def read(self) -> dict[str, Any]:
        group, keys = self.optimizer.param_groups[0], dict(self._KEYS)
        betas = dict(zip(("beta_1", "beta_2"), group.get("betas", ()), strict=False))
        return {key: group.get(keys.get(key, key)) for key in _SETTINGS[self.algorithm]} | betas

    def scale(self, slot: str) -> float:
        # Keras includes the learning rate in its momentum, and for SGD also the sign. PyTorch
        # includes neither.
        if slot != "momentum" or (self.algorithm, self.saved.variant) == ("sgd", "tf1"):
            return 1.0
        if not (lr := self._number("learning_rate")):
            raise self._misfit("its momentum cannot be converted at a learning rate of 0")
        return (-1 if self.algorithm == "sgd" else 1) / lr

    def describe(self, report: Report) -> None:
        if decay := self.settings.pop("decay", None):
            self.saved.extras["decay"] = decay
        super().describe(report)
        report.not_held["optimizer"] = (
            "its rule is PyTorch's, so the run will drift. keepstep.optim has Keras's"
        )

    def install(self, slots: StateByParameter) -> None:
        import torch

        keys, names = dict(self._KEYS), dict(self._SLOTS)
        settings = {keys.get(key, key): value for key, value in self.settings.items()}
        first, second = settings.pop("beta_1", None), settings.pop("beta_2", None)
        states = {}
        for group in self.optimizer.param_groups:
            group.update(settings)
            if first is not None and second is not None:
                group["betas"] = first, second
            on_device = group.get("fused") or group.get("capturable")
            for param in (param for param in group["params"] if param in slots):
                states[param] = {names[name]: slot for name, slot in slots[param].items()}
                if states[param] and self.algorithm != "sgd":
                    device = param.device if on_device else "cpu"
                    states[param]["step"] = torch.tensor(float(self.step or 0), device=device)
        _put(self.optimizer, states)


def _put(optimizer: "torch.optim.Optimizer", slots: StateByParameter) -> None:
    """Set each given parameter's optimizer state. An empty dict removes that state."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if slots.get(param):
                optimizer.state[param] = slots[param]
            elif param in slots:
                optimizer.state.pop(param, None)


def target_for(optimizer: object, saved: SavedOptimizer) -> Target:
    """Check that a saved optimizer fits a live one, and return an object that can load it.

    Raises:
        UnsupportedError: The live optimizer is not Adam, SGD or RMSprop.
        MismatchError: The saved optimizer does not match the live one.
    """
    import torch

    for module, target in ((optim, _Own), (torch.optim, _Stock)):
        for name in ("Adam", "SGD", "RMSprop"):
            if isinstance(optimizer, getattr(module, name)):
                return target(optimizer, name.lower(), saved)
    raise UnsupportedError(
        f"Cannot move a run into a {type(optimizer).__name__}. Use Adam, SGD or RMSprop, from "
        "keepstep.optim or torch.optim, or leave the optimizer out."
    )
