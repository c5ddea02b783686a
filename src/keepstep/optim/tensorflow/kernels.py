"""Faster ways to apply the update rules, mostly with TensorFlow's fused kernels.

Each function takes an update of a float32 or float64 variable. It returns `None` if it has nothing
faster for these settings. The kernels compute `1 - beta` after rounding `beta`, so they do not
follow the `"current"` variant of Adam and RMSprop.
"""

from collections.abc import Callable

import tensorflow as tf

from keepstep.optim import update_rules
from keepstep.optim.tensorflow import updates
from keepstep.optim.tensorflow.updates import Ops, Update
from keepstep.optim.update_rules import Values

Kernel = Callable[..., tf.Operation | None]

_ops = tf.raw_ops


def adam(settings: Values, update: Update) -> Ops | None:
    """Take Adam's step. A sparse gradient is made dense, since every row moves anyway."""
    if settings["variant"] == "current":
        return None
    kernel = _ops.ResourceApplyAdamWithAmsgrad if "vhat" in update.slots else _ops.ResourceApplyAdam
    factors = update.factors
    if "0" not in factors:  # All updates of a step share the factors.
        factors["0"] = tf.constant(0.0, update.variable.dtype)
    return [
        kernel(
            var=update.variable.handle,
            **{name: slot.handle for name, slot in update.slots.items()},
            # The learning rate already includes the bias corrections.
            lr=factors["lr"],
            beta1_power=factors["0"],
            beta2_power=factors["0"],
            beta1=factors["beta_1"],
            beta2=factors["beta_2"],
            epsilon=factors["epsilon"],
            grad=updates.densified(update).grad,
            use_locking=True,
        )
    ]


def sgd(settings: Values, update: Update) -> Ops | None:
    """Take the step of gradient descent, with or without momentum."""
    handle, lr = update.variable.handle, update.factors["lr"]
    if not update.slots and update.rows is not None:  # Repeated rows need no summing here.
        return [updates.subtract_from_rows(update, update.grad * lr)]
    if not update.slots:
        descend = _ops.ResourceApplyGradientDescent
        return [descend(var=handle, alpha=lr, delta=update.grad, use_locking=True)]
    if not update_rules.SGD.moves_only_given_rows(settings):
        update = updates.densified(update)
    kernels = _ops.ResourceApplyKerasMomentum, _ops.ResourceSparseApplyKerasMomentum
    if settings["variant"] == "tf1":
        kernels = _ops.ResourceApplyMomentum, _ops.ResourceSparseApplyMomentum
    own = {"accum": update.slots["momentum"].handle, "use_nesterov": settings["nesterov"]}
    return _with_momentum(kernels, update, own)


def rmsprop(settings: Values, update: Update) -> Ops | None:
    """Take RMSprop's step. There are kernels only for the rule with momentum."""
    slots, factors = update.slots, update.factors
    if "momentum" not in slots:
        return None if update.rows is None else _rmsprop_on_rows(settings, update)
    if settings["variant"] == "current":
        return None
    kernels = _ops.ResourceApplyRMSProp, _ops.ResourceSparseApplyRMSProp
    own = {"ms": slots["rms"].handle, "mom": slots["momentum"].handle}
    if "mg" in slots:
        kernels = _ops.ResourceApplyCenteredRMSProp, _ops.ResourceSparseApplyCenteredRMSProp
        own["mg"] = slots["mg"].handle
    return _with_momentum(kernels, update, own | {key: factors[key] for key in ("rho", "epsilon")})


def _with_momentum(kernels: tuple[Kernel, Kernel], update: Update, own: Values) -> Ops:
    """Run the first of two `kernels` for a dense update, or the second for a sparse one."""
    if update.rows is not None:
        update = updates.deduplicated(update)
        own = own | {"indices": update.rows}
    shared = {key: update.factors[key] for key in ("lr", "momentum")}
    kernel = kernels[update.rows is not None]
    return [kernel(var=update.variable.handle, grad=update.grad, use_locking=True, **shared, **own)]


def _rmsprop_on_rows(settings: Values, update: Update) -> Ops:
    """Without momentum, the rows that have no gradient do not move. Only their slots decay."""
    update = updates.deduplicated(update)
    old = {name: slot.value() for name, slot in update.slots.items()}
    rows = {name: tf.gather(value, update.rows) for name, value in old.items()}
    step, rows = updates.compute(update_rules.RMSPROP, settings, update, rows)
    where, done = tf.expand_dims(update.rows, 1), [updates.subtract_from_rows(update, step)]
    for name, slot in update.slots.items():
        new = tf.tensor_scatter_nd_update(old[name] * update.factors["rho"], where, rows[name])
        done.append(slot.assign(new, read_value=False))
    return done
