"""JAX has no class for parameters or slots, so keepstep goes by optax's states and by names."""

import jax.numpy as jnp
import optax
import pytest

import keepstep


@pytest.mark.parametrize(
    ("spoiled", "finite"), [(None, True), ("params", False), ("nu", False), ("mask", True)]
)
def test_infinity_counts_in_parameters_and_slots_alone(path, spoiled, finite):
    def values(name):
        return {"w": jnp.full(2, jnp.inf if name == spoiled else 1.0)}

    optimizer = optax.chain(optax.scale_by_adam(), optax.contrib.reduce_on_plateau())
    adam, plateau = optimizer.init(values(""))
    assert plateau.best_value == jnp.inf
    slots = adam._replace(nu=values("nu")), plateau
    keepstep.save(path, {"params": values("params"), "slots": slots, "mask": values("mask")})
    with keepstep.load_checkpoint(path) as reader:
        assert reader.finite is finite
