"""Keras's Adam, SGD and RMSprop as optax transformations.

Each hyperparameter may be a number, an array or a schedule, including optax's schedules. The
optimizer state holds the step count and, under Keras's name for each slot, a pytree shaped like the
parameters. A slot that the hyperparameters do not need is `None`.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from keepstep.optim import frameworks, update_rules
from keepstep.optim.hyperparams import Hyper, Variant, checked, evaluate

try:
    import jax
    import jax.numpy as jnp
    import optax
except ImportError as error:
    raise ImportError(
        f"keepstep.optim.jax needs JAX and optax ({error}). Install keepstep[jax]."
    ) from error

__all__ = ["AdamState", "RMSpropState", "SGDState", "adam", "rmsprop", "sgd"]


class AdamState(NamedTuple):
    """The state of `adam`: the step `count`, and the slots `m`, `v` and, with `amsgrad`, `vhat`.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.adam(0.1), np.ones(1, "float32")
        >>> int(optimizer.init(params).count)
        0
    """

    count: Any
    m: Any = None
    v: Any = None
    vhat: Any = None


class SGDState(NamedTuple):
    """The state of `sgd`: the `count` of steps, and the slot `momentum`.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.sgd(0.1, momentum=0.9), np.ones(1, "float32")
        >>> int(optimizer.init(params).count)
        0
    """

    count: Any
    momentum: Any = None


class RMSpropState(NamedTuple):
    """The state of `rmsprop`: the step `count`, and the slots `rms`, `momentum` and `mg`.

    `mg` is used only if the optimizer is centered.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.rmsprop(0.1, rho=0.75), np.ones(1, "float32")
        >>> int(optimizer.init(params).count)
        0
    """

    count: Any
    rms: Any = None
    momentum: Any = None
    mg: Any = None


def adam(
    learning_rate: Hyper = 0.001,
    beta_1: Hyper = 0.9,
    beta_2: Hyper = 0.999,
    epsilon: Hyper = None,
    amsgrad: bool = False,
    *,
    decay: Hyper = 0.0,
    variant: Variant = "legacy",
) -> optax.GradientTransformation:
    """Keras's Adam. The arguments are those of `keepstep.optim.Adam`.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.adam(0.1), np.ones(1, "float32")
        >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
        >>> round(float(updates[0]), 4)
        -0.1
    """
    own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
    return _transformation(update_rules.ADAM, AdamState, learning_rate, decay, variant, own)


def sgd(
    learning_rate: Hyper = 0.01,
    momentum: Hyper = 0.0,
    nesterov: bool = False,
    *,
    decay: Hyper = 0.0,
    variant: Variant = "legacy",
) -> optax.GradientTransformation:
    """Keras's SGD. The arguments are those of `keepstep.optim.SGD`.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.sgd(0.1, momentum=0.9), np.ones(1, "float32")
        >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
        >>> round(float(updates[0]), 4)
        -0.2
    """
    own = {"momentum": momentum, "nesterov": nesterov}
    return _transformation(update_rules.SGD, SGDState, learning_rate, decay, variant, own)


def rmsprop(
    learning_rate: Hyper = 0.001,
    rho: Hyper = 0.9,
    momentum: Hyper = 0.0,
    epsilon: Hyper = None,
    centered: bool = False,
    *,
    decay: Hyper = 0.0,
    variant: Variant = "legacy",
) -> optax.GradientTransformation:
    """Keras's RMSprop. The arguments are those of `keepstep.optim.RMSprop`.

    Examples:
        >>> optimizer, params = keepstep.optim.jax.rmsprop(0.1, rho=0.75), np.ones(1, "float32")
        >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
        >>> round(float(updates[0]), 4)
        -0.2
    """
    own = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
    return _transformation(update_rules.RMSPROP, RMSpropState, learning_rate, decay, variant, own)


def _transformation(
    rule: update_rules.Rule,
    state_type: Callable[..., object],
    lr: Hyper,
    decay: Hyper,
    variant: str,
    own: update_rules.Values,
) -> optax.GradientTransformation:
    """Build the optax transformation for a rule. `own` has the rule's other hyperparameters."""
    frameworks.check_learning_rate(lr, rule.name, "jax")
    given = {"learning_rate": lr, "decay": decay, "variant": variant, **own}
    if given.get("epsilon", 0.0) is None:
        given["epsilon"] = update_rules.default_epsilon(rule, variant)
    settings = {name: checked(name, value) for name, value in given.items()}
    initial = rule.slots(settings)

    def init(params: object) -> object:
        for leaf in jax.tree.leaves(params):
            frameworks.check(leaf, rule.name, "jax")
        slots = {
            name: jax.tree.map(lambda p, first=first: jnp.full_like(p, first, p.dtype), params)
            for name, first in initial.items()
        }
        return state_type(jnp.zeros((), jnp.int32), **slots)

    def update(updates: object, state: Any, params: object = None) -> tuple[object, object]:
        values = {name: evaluate(value, state.count) for name, value in settings.items()}
        tree: Any
        grads, tree = jax.tree.flatten(updates)
        columns = {name: tree.flatten_up_to(getattr(state, name)) for name in initial}
        factors: dict[object, update_rules.Values] = {}
        steps = []
        for index, grad in enumerate(grads):
            dtype = jnp.promote_types(grad.dtype, jnp.float32)
            if dtype not in factors:
                factors[dtype] = rule.factors(values, state.count.astype(dtype), _cast_to(dtype))
            slots = {name: column[index].astype(dtype) for name, column in columns.items()}
            step = rule.apply(jnp, settings, factors[dtype], slots, grad.astype(dtype))
            steps.append(-step.astype(grad.dtype))
            for name, column in columns.items():
                column[index] = slots[name].astype(column[index].dtype)
        new = {name: tree.unflatten(column) for name, column in columns.items()}
        return tree.unflatten(steps), state_type(optax.safe_increment(state.count), **new)

    return optax.GradientTransformation(init, update)


def _cast_to(dtype: jax.typing.DTypeLike) -> update_rules.Cast:
    def cast(value: jax.typing.ArrayLike, rounded: bool) -> float | jax.Array:
        if isinstance(value, Real):
            return update_rules.single(float(value)) if rounded else float(value)
        return jnp.asarray(value, dtype).reshape(())

    return cast
