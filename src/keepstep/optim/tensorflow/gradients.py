"""Computing gradients, summing them over replicas, and clipping them."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keepstep.optim.tensorflow import private
from keepstep.optim.tensorflow.private import Pairs
from keepstep.runtime.patching import keep_from_autograph


def of_loss(
    loss: Any,
    var_list: Any,
    grad_loss: object,
    tape: tf.GradientTape | None,
    flatten: Callable[[object], list[Any]],
) -> Pairs:
    """Return the gradients of a loss's sum. The arguments are those of `minimize`.

    `flatten` turns a `var_list` into a validated list of variables.
    """
    if callable(loss):
        with tape or tf.GradientTape() as tape:
            if var_list is not None and not callable(var_list):
                tape.watch([v for v in flatten(var_list) if isinstance(v, tf.Variable)])
            loss = loss()
    if callable(var_list):
        var_list = var_list()
    if tape is not None:
        variables = flatten(tape.watched_variables() if var_list is None else var_list)
        return list(zip(tape.gradient(loss, variables, grad_loss), variables, strict=True))
    if tf.executing_eagerly():
        flatten(var_list or [])  # Another framework's variables are the likelier mistake.
        raise ValueError(
            "The loss has already been computed, so its gradients are unknown. Pass a function "
            "that computes it, or pass the tape= that recorded it."
        )
    variables = flatten(tf.compat.v1.trainable_variables() if var_list is None else var_list)
    return list(zip(tf.gradients(loss, variables, grad_loss), variables, strict=True))


def fitted(grad: Any, variable: tf.Variable) -> tf.Tensor | tf.IndexedSlices:
    """Convert a gradient to its variable's dtype, and raise `ValueError` if its shape is wrong."""
    dtype, shape = variable.dtype, variable.shape
    if isinstance(grad, tf.IndexedSlices):
        values = _converted(grad.values, dtype)
        if shape.rank and values.shape[1:].is_compatible_with(shape[1:]):
            return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
    elif (values := _converted(grad, dtype)).shape.is_compatible_with(shape):
        return values
    raise ValueError(
        f"{variable.name} has shape {shape}, and its gradient {values.shape}. The pairs are "
        "(gradient, variable)."
    )


def _converted(value: object, dtype: tf.DType) -> tf.Tensor:
    tensor = (
        value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value, dtype_hint=dtype)
    )
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def summed(grads_and_vars: Pairs) -> list[Any]:
    """Return the sum of each gradient over the replicas of the current strategy."""
    context, total = tf.distribute.get_replica_context(), tf.distribute.ReduceOp.SUM
    grads, variables = zip(*grads_and_vars, strict=True)

    def reduce(strategy: tf.distribute.Strategy, grads: list[object]) -> object:
        return strategy.extended.batch_reduce_to(total, list(zip(grads, variables, strict=True)))

    keep_from_autograph(reduce)
    if private.needs_merge_call():
        return list(context.merge_call(reduce, (list(grads),)))
    return list(context.all_reduce(total, list(grads)))


def clipped(
    grads_and_vars: Pairs, value: float | None, norm: float | None, global_norm: float | None
) -> Pairs:
    """Clip each element to `value`, then each gradient to `norm`, or all to `global_norm`."""
    grads = [grad for grad, _ in grads_and_vars]
    if value is not None:
        grads = [tf.clip_by_value(grad, -value, value) for grad in grads]
    if norm is not None:
        grads = [tf.clip_by_norm(grad, norm) for grad in grads]
    if global_norm is not None:
        grads = tf.clip_by_global_norm(grads, global_norm)[0]
    return [(grad, variable) for grad, (_, variable) in zip(grads, grads_and_vars, strict=True)]
