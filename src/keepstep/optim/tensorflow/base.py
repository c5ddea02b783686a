"""The base class of the optimizers, which has the API of Keras 2's legacy optimizers.

A *slot* is one variable of a weight's optimizer state, such as Adam's `m`.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keepstep.manifest.dtypes import Array
from keepstep.optim import frameworks, keras_config, update_rules
from keepstep.optim.tensorflow import gradients, private, updates, variables
from keepstep.optim.tensorflow.hyperparams import Hyperparameters
from keepstep.optim.tensorflow.private import Pairs
from keepstep.optim.tensorflow.updates import Ops, Update
from keepstep.optim.update_rules import Values
from keepstep.runtime.patching import keep_from_autograph

Transformer = Callable[[Pairs], Iterable[tuple[Any, Any]]]


class Setting:
    """A descriptor for a hyperparameter. Reading a number gives its variable, as in Keras 2."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: "Optimizer | None", owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer._get(self._name)

    def __set__(self, optimizer: "Optimizer", value: object) -> None:
        optimizer._set(self._name, value)


class Optimizer(private.OptimizerProtocols):
    """The base of `Adam`, `SGD` and `RMSprop` for TensorFlow.

    Its variables are created when they are first used, so it can be constructed outside the graph
    or the strategy's scope in which it will work. Each hyperparameter is also an attribute.

    Args:
        lr: Another name for `learning_rate`, which takes precedence.
        decay: Divides the learning rate by `1 + decay * iterations`. This is not weight decay.
        variant: Whose rule to follow: `"legacy"`, `"current"` or `"tf1"`.
        clipvalue: The largest absolute value of an element of a gradient.
        clipnorm: The largest norm of each gradient.
        global_clipnorm: The largest norm of all gradients together.
        gradient_aggregator: Combines the replicas' pairs of a gradient and a variable. By default
            it sums the gradients.
        gradient_transformers: Functions from such pairs to new pairs, applied after clipping.

    Examples:
        >>> import tensorflow as tf
        >>> weight, optimizer = tf.Variable(1.0, name="w"), keepstep.optim.tensorflow.Adam(0.1)
        >>> count = optimizer.minimize(lambda: weight**2, [weight])
        >>> [variable.name for variable in optimizer.variables()]
        ['Adam/iter:0', 'Adam/w/m:0', 'Adam/w/v:0']
    """

    rule: ClassVar[update_rules.Rule]
    _shortcut: ClassVar[Callable[[Values, Update], Ops | None]]

    lr = learning_rate = Setting("learning_rate")
    decay = Setting("decay")

    def __init__(
        self,
        name: str,
        settings: Values,
        *,
        lr: object = None,
        decay: object = 0.0,
        variant: str = "legacy",
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        gradient_aggregator: Transformer | None = None,
        gradient_transformers: Iterable[Transformer] | None = None,
    ) -> None:
        super().__init__()
        settings = settings | {"decay": decay, "variant": variant}
        if lr is not None:
            settings["learning_rate"] = lr
        if settings.get("epsilon", 0.0) is None:
            settings["epsilon"] = update_rules.default_epsilon(self.rule, variant)
        frameworks.check_learning_rate(settings["learning_rate"], self.rule.name, "tensorflow")
        self.name, self._settings = name or self.rule.name, Hyperparameters(settings)
        self.clipvalue, self.clipnorm, self.global_clipnorm = clipvalue, clipnorm, global_clipnorm
        self._check_clipping()
        self.gradient_aggregator = gradient_aggregator
        self.gradient_transformers = list(gradient_transformers or ())
        self._strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._iterations: tf.Variable | None = None
        self._is_built = False
        self._slots: dict[Hashable, tuple[tf.Variable, dict[str, tf.Variable]]] = {}
        # Keras lists the slots in the order of their creation.
        self._slot_list: list[tf.Variable] = []
        for key in self._hyperparameter_names():
            self._track(self._settings.current[key], key)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_strategy": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # The copy of a variable has a new key.
        self._slots = {private.key_of(pair[0]): pair for pair in self._slots.values()}

    @property
    def variant(self) -> str:
        """Whose rule the optimizer follows: `"legacy"`, `"current"` or `"tf1"`."""
        return str(self._settings.current["variant"])

    @property
    def iterations(self) -> tf.Variable:
        """The number of steps taken. Assign a number to set it, or a variable to count in that."""
        if self._iterations is None:
            self.iterations = variables.create_scalar("iter", 0, tf.int64, self._strategy)
        return self._iterations

    @iterations.setter
    def iterations(self, count: tf.Variable | int) -> None:
        if not isinstance(count, tf.Variable):
            variables.write([self.iterations], [count])
        elif self._is_built and count is not self._iterations:
            raise RuntimeError(
                f"{self.name} already counts its steps in its own variable. Assign another one "
                "before the first step, or assign a number."
            )
        else:
            self._iterations = count
            self._track(count, "iter")

    def minimize(
        self,
        loss: Any,
        var_list: Any = None,
        grad_loss: object = None,
        name: str | None = None,
        tape: tf.GradientTape | None = None,
    ) -> Any:
        """Take one step to minimise the sum of a loss. The result is that of `apply_gradients`.

        Args:
            loss: A function of no arguments that computes the loss. With `tape`, or in a graph, it
                can be the loss itself.
            var_list: Variables, or a function that returns them, which is called after the loss.
                By default, all trainable variables that the loss uses.
            grad_loss: The gradient with respect to the loss, if it is not 1.
            name: The name scope of the update's ops.
            tape: The tape that has recorded the loss.
        """
        return self.apply_gradients(self.compute_gradients(loss, var_list, grad_loss, tape), name)

    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        grad_loss: object = None,
        tape: tf.GradientTape | None = None,
    ) -> Pairs:
        """Return the pairs of a gradient and a variable that `minimize` would apply."""
        with tf.name_scope(f"{self.name}/gradients"):
            return gradients.of_loss(loss, var_list, grad_loss, tape, self._flatten)

    def get_gradients(self, loss: tf.Tensor, params: object) -> list[Any]:
        """In graph mode, return a loss's gradients. It is an error if a variable has none."""
        pairs = self.compute_gradients(loss, params)
        if unused := [variable.name for grad, variable in pairs if grad is None]:
            raise ValueError(
                f"{unused[0]} has no gradient. Check that the loss depends on it, and only through "
                "differentiable ops."
            )
        return [grad for grad, _ in pairs]

    def get_updates(self, loss: tf.Tensor, params: object) -> list[tf.Operation]:
        """In graph mode, return a list of the ops that take one step."""
        pairs = zip(self.get_gradients(loss, params), self._flatten(params), strict=True)
        return [self.apply_gradients(pairs)]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Take one step for these variables. In a graph, return the op that does so.

        Args:
            grads_and_vars: Pairs of a gradient, which may be sparse or `None`, and a variable.
            name: The name scope of the update's ops.
            experimental_aggregate_gradients: Whether to sum the gradients over the replicas first.
        """
        given = [(grad, self._unwrap(variable), variable) for grad, variable in grads_and_vars]
        pairs = [(gradients.fitted(g, own), v) for g, own, v in given if g is not None]
        if given and not pairs:
            raise ValueError(
                f"None of the {len(given)} variables has a gradient. Check that the loss depends "
                "on them, and that it was computed while the tape was recording."
            )
        if tf.distribute.in_cross_replica_context():
            raise RuntimeError(
                "apply_gradients was called in a strategy's scope, but not on its replicas. Call "
                "it in a function that you pass to strategy.run."
            )
        if not pairs:
            return tf.no_op()
        with tf.name_scope(self.name):
            self.build([own for grad, own, _ in given if grad is not None])
            if experimental_aggregate_gradients:
                pairs = self._aggregated(pairs)
            self._check_clipping()
            pairs = gradients.clipped(pairs, self.clipvalue, self.clipnorm, self.global_clipnorm)
            for transform in self.gradient_transformers:
                pairs = list(transform(pairs))
            with tf.name_scope(name) if name else contextlib.nullcontext():
                return self._step(pairs)

    def build(self, var_list: Any) -> None:
        """Create the optimizer's variables and these variables' slots now, without a step."""
        weights = list(map(self._unwrap, self._flatten(var_list)))
        self._iterations, self._is_built = self.iterations, True  # Reading it creates it.
        self._create_hyperparameters()
        for name in self._wanted_slots():
            for weight in weights:
                self._create_slot(weight, name)

    def get_slot_names(self) -> list[str]:
        """Return the names of the slots created so far, such as `["m", "v"]`."""
        created = {name for _, slots in self._slots.values() for name in slots}
        return [name for name in self.rule.all_slots if name in created]

    def get_slot(self, var: Any, slot_name: str) -> tf.Variable:
        """Return one of a variable's slots, which its first step or `build` creates."""
        if private.is_sharded(var):
            shards = [self.get_slot(shard, slot_name) for shard in var.variables]
            return private.sharded_variable(shards, f"{var.name}/{slot_name}")
        # TensorFlow's checkpoints ask for the slot of every object, and expect `KeyError`.
        variable = _tensorflow_variable(var)
        key = None if variable is None else private.key_of(variable)
        slots = self._slots[key][1] if key in self._slots else {}
        if slot_name not in slots:
            there = f"has {', '.join(slots)}" if slots else "has none until its first step"
            raise KeyError(
                f"{self.name} has no slot {slot_name!r} for this variable, which {there}."
            )
        return slots[slot_name]

    def slots_by_weight(self) -> list[tuple[tf.Variable, dict[str, tf.Variable]]]:
        """Return each variable that has slots, with its slots by name."""
        return [(weight, dict(slots)) for weight, slots in self._slots.values()]

    def is_stateless(self) -> bool:
        """Whether this is TF1's plain gradient descent, whose steps depend on no variable."""
        return update_rules.is_stateless(self.rule, self._settings.for_rule())

    def variables(self) -> list[tf.Variable]:
        """Return the step count and then the slots, as far as they have been created."""
        return ([] if self._iterations is None else [self._iterations]) + self._slot_list

    @property
    def weights(self) -> list[tf.Variable]:
        """The same list as `variables()`."""
        return self.variables()

    def get_weights(self) -> list[Array]:
        """Return the values of `variables()` as NumPy arrays."""
        return variables.read(self.variables())

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Set `variables()` from a list of arrays, such as one from Keras's `get_weights`.

        Raises:
            ValueError: The list does not fit. Nothing has changed.
        """
        targets = self.variables()
        if len(weights) != len(targets):
            raise ValueError(
                f"set_weights got {len(weights)} arrays, but the optimizer was expecting "
                f"{len(targets)}. Call build(var_list) first, with the variables that they are for."
            )
        arrays = [
            np.asarray(w, t.dtype.as_numpy_dtype) for w, t in zip(weights, targets, strict=True)
        ]
        for array, target in zip(arrays, targets, strict=True):
            if array.shape != tuple(target.shape):
                raise ValueError(
                    f"set_weights got shape {list(array.shape)} for {target.name}, which has shape "
                    f"{target.shape.as_list()}. List the arrays in the order of variables()."
                )
        variables.write(targets, arrays)

    def get_config(self) -> dict[str, Any]:
        """Return the settings as plain data. For the `"legacy"` variant, Keras 2 accepts them."""
        self._deliver_saved_values()
        config = {"name": self.name} | self._settings.config()
        if self.variant == "legacy":
            del config["variant"]
        limits = {key: getattr(self, key) for key in keras_config.CLIPPING}
        return config | {key: limit for key, limit in limits.items() if limit is not None}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> Self:
        """Create an optimizer from its config, or from that of Keras's class of the same name.

        `custom_objects` has the classes of any schedules that keepstep lacks, by name.
        """
        arguments, classes = keras_config.arguments(config, keras_config.CLIPPING), custom_objects
        for key, value in arguments.items():
            if classes and isinstance(value, Mapping) and value.get("class_name") in classes:
                arguments[key] = classes[value["class_name"]].from_config(value["config"])
        return cls(**arguments)

    def _get(self, name: str) -> object:
        if name in self._hyperparameter_names():
            self._create_hyperparameters()
        return self._settings.current[name]

    def _set(self, name: str, value: object) -> None:
        self._deliver_saved_values()  # Otherwise a pending value would later overwrite this one.
        self._settings.assign(name, value)
        if name in self._hyperparameter_names():
            self._track(self._settings.current[name], name)

    def _deliver_saved_values(self) -> None:
        """Create the hyperparameters' variables, unless they would need a session."""
        if tf.compat.v1.executing_eagerly_outside_functions():
            self._create_hyperparameters()

    def _create_hyperparameters(self) -> None:
        def create(name: str, value: float) -> tf.Variable:
            variable = variables.create_scalar(name, value, tf.float32, self._strategy)
            self._track(variable, name)
            return variable

        self._settings.create_variables(create)

    def _hyperparameter_names(self) -> list[str]:
        return self._settings.variable_names()

    def _wanted_slots(self) -> dict[str, float]:
        return self.rule.slots(self._settings.for_rule())

    def _create_slot(self, variable: Any, name: str) -> None:
        if private.is_sharded(variable):
            for shard in variable.variables:
                self._create_slot(shard, name)
            return
        weight = self._unwrap(variable)
        _, slots = self._slots.setdefault(private.key_of(weight), (weight, {}))
        if name not in slots:
            slots[name] = variables.create_slot(weight, name, self._wanted_slots()[name])
            self._slot_list.append(slots[name])
            self._on_new_slot(weight, name, slots[name])

    def _flatten(self, var_list: object) -> list[Any]:
        """Return the variables in a nested structure. A `ShardedVariable` gives its shards."""
        found = []
        for item in tf.nest.flatten(var_list):
            if isinstance(item, Iterator):
                found += self._flatten(list(item))
            elif private.is_sharded(item):
                found += item.variables
            else:
                self._unwrap(item)
                found.append(item)
        return found

    def _unwrap(self, variable: object) -> tf.Variable:
        """Return the `tf.Variable` to update for what the user has passed, or raise `TypeError`."""
        if (found := _tensorflow_variable(variable)) is None:
            frameworks.check(variable, self.rule.name, "tensorflow")
            raise TypeError(
                f"{self.name} updates a tf.Variable, and got a {type(variable).__name__}. The "
                "pairs are (gradient, variable)."
            )
        if not found.dtype.is_floating:
            raise TypeError(
                f"{self.name} takes real floating-point variables, and {found.name} is "
                f"{found.dtype.name}."
            )
        return found

    def _aggregated(self, pairs: Pairs) -> Pairs:
        if self.gradient_aggregator is not None:
            return list(self.gradient_aggregator(pairs))
        if not tf.distribute.has_strategy():
            return pairs
        sums = gradients.summed([(grad, self._unwrap(variable)) for grad, variable in pairs])
        return [(total, variable) for total, (_, variable) in zip(sums, pairs, strict=True)]

    def _check_clipping(self) -> None:
        for key in keras_config.CLIPPING:
            if isinstance(limit := getattr(self, key), Real) and not float(limit) >= 0:
                raise ValueError(f"{key} must be at least 0, not {limit!r}.")
        if self.clipnorm is not None and self.global_clipnorm is not None:
            raise ValueError("Set clipnorm or global_clipnorm, not both.")

    def _step(self, pairs: Pairs) -> Any:
        """Update the variables on all their devices, and then count the step."""
        settings, count, wanted = self._settings.for_rule(), self.iterations, self._wanted_slots()
        weights = [self._unwrap(variable) for _, variable in pairs]
        factors: dict[tf.DType, Values] = {}
        for dtype in dict.fromkeys(map(updates.compute_dtype, weights)):
            factors[dtype] = self._settings.factors(self.rule, count, dtype)

        def update(variable: tf.Variable, grad: Any, index: int) -> Ops:
            weight, dtype = weights[index], updates.compute_dtype(weights[index])
            slots = {name: self._slots[private.key_of(weight)][1][name] for name in wanted}
            sparse = isinstance(grad, tf.IndexedSlices)
            values, rows = (grad.values, grad.indices) if sparse else (grad, None)
            one = Update(variable, values, rows, slots, factors[dtype])
            done = type(self)._shortcut(settings, one) if weight.dtype == dtype else None
            done = done or updates.apply(self.rule, settings, one)
            return updates.constrain(variable, pairs[index][1].constraint, done)

        return updates.on_all_devices(update, weights, [grad for grad, _ in pairs], count)


def _tensorflow_variable(variable: object) -> tf.Variable | None:
    """Return the `tf.Variable` behind a variable of TensorFlow or Keras, or else `None`."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "value", None) if hasattr(variable, "regularizer") else None
    return private.whole_variable(variable) if isinstance(variable, tf.Variable) else None


# AutoGraph would take seconds to convert these, and their control flow depends on no tensor.
for _method in vars(Optimizer).values():
    if isinstance(_method, FunctionType):
        keep_from_autograph(_method)
