"""An optimizer's hyperparameters, which become variables when they are first used."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keepstep.optim import keras_config
from keepstep.optim.hyperparams import checked, evaluate
from keepstep.optim.tensorflow import variables
from keepstep.optim.update_rules import Rule, Values

# The settings that are variables in Keras 2. Its checkpoints have them under these names.
_VARIABLES = ("beta_1", "beta_2", "decay", "learning_rate", "momentum", "rho")


class Hyperparameters:
    """Holds an optimizer's settings, and evaluates them for a step.

    Attributes:
        current: Each setting by name. A number is replaced by its variable once that exists.
    """

    def __init__(self, settings: Values) -> None:
        self.current = {name: _checked(name, value) for name, value in settings.items()}
        self._first = dict(self.current)
        # The settings that have always been 0. A variable's value is unknown while tracing.
        self._zeros = {name for name, value in self.current.items() if _is_zero(value)}

    def variable_names(self) -> list[str]:
        """Return the names of the settings that a checkpoint holds, unless they are functions."""
        return [name for name in _VARIABLES if name in self.current]

    def create_variables(self, create: Callable[[str, float], tf.Variable]) -> None:
        """Replace each number that should be a variable by `create(name, number)`."""
        for name in _VARIABLES:
            if type(self.current.get(name)) is float:
                self.current[name] = create(name, self.current[name])

    def assign(self, name: str, value: object) -> None:
        """Set a setting. A number goes into its variable, so that traced functions see it."""
        new, old = _checked(name, value), self.current[name]
        if not _is_zero(new):
            self._zeros.discard(name)
        if isinstance(old, tf.Variable) and not (callable(new) or isinstance(new, tf.Variable)):
            variables.write([old], [new])
        else:
            self.current[name] = new

    def for_rule(self) -> Values:
        """Return the settings from which a rule chooses its slots and its formula."""
        return self.current | dict.fromkeys(self._zeros, 0.0)

    def config(self) -> Values:
        """Return the settings as plain data, as Keras 2's `get_config` does."""
        tensors = {name: value for name, value in self.current.items() if tf.is_tensor(value)}
        found = dict(zip(tensors, variables.read(list(tensors.values())), strict=True))
        for name, value in found.items():
            if type(first := self._first[name]) is float and value == np.float32(first):
                found[name] = np.array(first)  # It has not changed, so show it without rounding.
        return {name: keras_config.stored(v) for name, v in (self.current | found).items()}

    def factors(self, rule: Rule, count: tf.Variable, dtype: tf.DType) -> Values:
        """Return the rule's scalars for the step after `count` steps, as tensors of `dtype`."""
        step = tf.cast(count, dtype)
        values = {name: evaluate(value, step) for name, value in self.current.items()}
        names = {id(value): name for name, value in values.items()}

        def cast(value: Any, rounded: bool) -> tf.Tensor:
            if not tf.is_tensor(value):
                number = np.float32(value) if rounded else value
                return tf.constant(number, dtype if rounded else tf.float64, ())
            tensor = value.value() if isinstance(value, tf.Variable) else value
            if tensor.shape.rank != 0:
                tensor = tf.reshape(tensor, ())
            if rounded:
                return _as(tensor, dtype)
            first = self._first[names[id(value)]]
            if type(first) is not float or tensor.dtype != tf.float32:
                return _as(tensor, tf.float64)
            # The variable has only 32 bits. While it is unchanged, it stands for the given number.
            unrounded = tf.constant(first, tf.float64)
            return tf.where(tf.equal(tensor, first), unrounded, _as(tensor, tf.float64))

        return {name: _as(value, dtype) for name, value in rule.factors(values, step, cast).items()}


def _as(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _is_zero(value: object) -> bool:
    return type(value) is float and value == 0


def _checked(name: str, value: Any) -> Any:
    if tf.is_tensor(value) and value.shape.num_elements() is None:  # It is fed in a session.
        return value
    return checked(
        name, value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    )
