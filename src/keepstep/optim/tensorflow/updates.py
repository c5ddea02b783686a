"""Applying an update rule to one variable with ordinary ops: densely, or to some rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keepstep.optim.tensorflow import private
from keepstep.optim.update_rules import Rule, Values
from keepstep.runtime.patching import keep_from_autograph

# The ops of an update. With eager execution they have already run, and are `None`.
Ops = list[tf.Operation | None]


class Update(NamedTuple):
    """One variable's part of a step.

    Attributes:
        grad: The gradient. If there are `rows`, it has only those, and they may repeat.
        factors: The rule's scalars, in the variable's `compute_dtype`.
    """

    variable: tf.Variable
    grad: tf.Tensor
    rows: tf.Tensor | None
    slots: dict[str, tf.Variable]
    factors: Values


def compute_dtype(variable: tf.Variable) -> tf.DType:
    """Return the dtype in which a variable's update is computed, which is at least float32.

    In 16 bits, 0.999 is not far enough from 1, and the square of a small gradient is 0.
    """
    return tf.float64 if variable.dtype == tf.float64 else tf.float32


def densified(update: Update) -> Update:
    """Return an update whose gradient has all rows. Those that it lacked are 0."""
    if update.rows is None:
        return update
    grad = tf.math.unsorted_segment_sum(update.grad, update.rows, update.variable.shape[0])
    return update._replace(grad=grad, rows=None)


def deduplicated(update: Update) -> Update:
    """Return a sparse update that has each row once, with the sum of its gradients."""
    rows, positions = tf.unique(update.rows)
    grad = tf.math.unsorted_segment_sum(update.grad, positions, tf.size(rows))
    return update._replace(grad=grad, rows=rows)


def apply(rule: Rule, settings: Values, update: Update) -> Ops:
    """Update a variable and its slots, for any dtype and variant."""
    if update.rows is not None and rule.moves_only_given_rows(settings):
        return _apply_to_rows(rule, settings, deduplicated(update))
    variable, slots = update.variable, update.slots
    values = {name: slot.value() for name, slot in slots.items()}
    step, values = compute(rule, settings, densified(update), values)
    assigned = [slot.assign(values[name], read_value=False) for name, slot in slots.items()]
    return [*assigned, variable.assign_sub(step, read_value=False)]


def _apply_to_rows(rule: Rule, settings: Values, update: Update) -> Ops:
    rows, slots = update.rows, update.slots
    values = {name: slot.sparse_read(rows) for name, slot in slots.items()}
    step, values = compute(rule, settings, update, values)
    assigned = [
        tf.raw_ops.ResourceScatterUpdate(resource=slot.handle, indices=rows, updates=values[name])
        for name, slot in slots.items()
    ]
    return [*assigned, subtract_from_rows(update, step)]


def compute(
    rule: Rule, settings: Values, update: Update, values: Values
) -> tuple[tf.Tensor, Values]:
    """Return the amount to subtract from the variable and the slots' new `values`, in its dtype."""
    dtype, wide = update.variable.dtype, compute_dtype(update.variable)
    if dtype == wide:
        return rule.apply(tf, settings, update.factors, values, update.grad), values
    values = {name: tf.cast(value, wide) for name, value in values.items()}
    step = rule.apply(tf, settings, update.factors, values, tf.cast(update.grad, wide))
    return tf.cast(step, dtype), {name: tf.cast(value, dtype) for name, value in values.items()}


def subtract_from_rows(update: Update, step: tf.Tensor) -> tf.Operation | None:
    """Subtract `step` from the update's rows of its variable."""
    handle = update.variable.handle
    return tf.raw_ops.ResourceScatterSub(resource=handle, indices=update.rows, updates=step)


def constrain(variable: tf.Variable, constraint: Callable[..., object] | None, done: Ops) -> Ops:
    """Apply a variable's constraint, if it has one, after the ops of its update."""
    if constraint is None:
        return done
    with tf.control_dependencies(_pending(done)):
        return [variable.assign(constraint(variable.read_value()), read_value=False)]


def on_all_devices(
    update: Callable[[tf.Variable, Any, int], Ops],
    weights: list[tf.Variable],
    grads: list[Any],
    count: tf.Variable,
) -> Any:
    """Call `update(copy, grad, index)` for every copy of each weight, and then add 1 to `count`."""

    def grouped(variable: tf.Variable, grad: object, index: int) -> object:
        return tf.group(_pending(update(variable, grad, index)))

    def step(strategy: tf.distribute.Strategy | None, grads: list[Any]) -> object:
        done: Ops = []
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            if strategy is not None:
                with strategy.extended.colocate_vars_with(weight):
                    done.append(
                        strategy.extended.update(weight, grouped, (grad, index), group=False)
                    )
            else:
                with private.colocated_with(weight):
                    done += update(weight, grad, index)
        with tf.control_dependencies(_pending(tf.nest.flatten(done)) if is_graph else None):
            return count.assign_add(1, read_value=not is_graph)

    keep_from_autograph(grouped)
    keep_from_autograph(step)
    is_graph = not tf.executing_eagerly()
    if not tf.distribute.has_strategy():
        return step(None, grads)
    if private.needs_merge_call():
        return tf.distribute.get_replica_context().merge_call(step, (grads,))
    return step(tf.distribute.get_strategy(), grads)


def _pending(done: Ops) -> list[tf.Operation]:
    return [op for op in done if op is not None]
