"""Creating an optimizer's own variables, and reading and writing them in every execution mode."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keepstep.manifest.dtypes import Array
from keepstep.optim.tensorflow import private


def create_scalar(
    name: str, value: float, dtype: tf.DType, strategy: tf.distribute.Strategy | None
) -> tf.Variable:
    """Create a hyperparameter or a step count, in the current strategy or else in `strategy`."""
    with tf.init_scope(), _scope(strategy):
        first = tf.VariableAggregation.ONLY_FIRST_REPLICA
        return _create(name, lambda: tf.constant(value, dtype), dtype=dtype, aggregation=first)


def create_slot(variable: tf.Variable, name: str, value: float) -> tf.Variable:
    """Create a slot that is filled with `value`, and has the strategy and devices of `variable`."""
    with tf.init_scope(), _scope(private.strategy_of(variable)):
        extended = tf.distribute.get_strategy().extended
        if not extended.variable_created_in_scope(variable):
            raise ValueError(
                f"{variable.name} was created outside the scope of the strategy that now trains "
                "it. Create the model inside `with strategy.scope():`."
            )
        shape, dtype = variable.shape, variable.dtype.base_dtype
        with extended.colocate_vars_with(variable):
            return _create(
                f"{private.name_of(variable)}/{name}",
                lambda: tf.fill(shape, tf.constant(value, dtype)),
                dtype=dtype,
            )


def _create(name: str, initializer: Callable[[], tf.Tensor], **options: object) -> tf.Variable:
    variable = tf.Variable(initializer, trainable=False, name=name, **options)
    private.announce(variable)
    return variable


@contextlib.contextmanager
def _scope(strategy: tf.distribute.Strategy | None) -> Iterator[None]:
    enters = strategy is not None and not tf.distribute.has_strategy()
    with strategy.scope() if strategy is not None and enters else contextlib.nullcontext():
        yield


def read(variables: Sequence[tf.Variable | tf.Tensor]) -> list[Array]:
    """Return the values of variables or tensors as new NumPy arrays."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            return [np.array(variable.numpy()) for variable in variables]
    return list(map(np.array, _session(variables).run(variables))) if variables else []


def write(variables: Sequence[tf.Variable], values: Sequence[npt.ArrayLike]) -> None:
    """Assign values to variables. In graph mode this happens at once, and adds no op."""
    for variable, value in zip(variables, values, strict=True):
        if private.in_graph_mode(variable):
            is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
            for copy in variable.values if is_mirrored else [variable]:
                # An initializer op assigns its second input, so the value is fed as that input.
                _session([copy]).run(copy.initializer, {copy.initializer.inputs[1]: value})
        else:
            variable.assign(value)


def _session(variables: Sequence[tf.Variable]) -> tf.compat.v1.Session:
    session = tf.compat.v1.get_default_session() or private.keras_session(variables)
    if session is None:
        raise RuntimeError(
            f"In graph mode, {variables[0].name} has a value only in a session. Make this call "
            "inside `with session.as_default():`."
        )
    return session
