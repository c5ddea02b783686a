"""The JAX rules among optax's own tools."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from keepstep.optim import jax as optim_jax


def descend(transform, params, steps=3):
    @jax.jit
    def one_step(params, state):
        updates, state = transform.update(jax.tree.map(lambda p: 3 * p, params), state, params)
        return optax.apply_updates(params, updates), state

    state = first = transform.init(params)
    for _ in range(steps):
        params, state = one_step(params, state)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    return params, state


@pytest.mark.parametrize("make", [optim_jax.adam, optim_jax.sgd, optim_jax.rmsprop])
def test_hyperparameters_can_be_injected(make):
    params = {"w": jnp.array([1.0, 2.0])}
    injected, _ = descend(optax.inject_hyperparams(make)(0.1, 0.5), params)
    np.testing.assert_allclose(injected["w"], descend(make(0.1, 0.5), params)[0]["w"], atol=1e-6)


def test_it_chains_and_takes_an_optax_schedule():
    sgd = optim_jax.sgd(optax.linear_schedule(1.0, 0.0, 4))
    params, state = descend(optax.chain(optax.clip(1.0), sgd), [jnp.array(9.0)])
    assert params[0] == 9 - 1 - 0.75 - 0.5
    assert state[1] == optim_jax.SGDState(3, None)


def test_half_precision_keeps_its_dtype_and_a_zero_gradient_does_no_harm():
    params, state = descend(optim_jax.adam(0.125), (jnp.array([0.0, 2.0], jnp.float16), None))
    assert params[0].dtype == state.v[0].dtype == jnp.float16
    np.testing.assert_allclose(params[0], [0, 1.625], atol=5e-3)
