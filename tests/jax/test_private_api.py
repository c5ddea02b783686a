"""Each private part of JAX that `adapters/jax/private.py` uses, as it is expected to behave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from keepstep.adapters.jax import arrays, private


@pytest.mark.parametrize("origin", [origin for origin in arrays.ORIGINS if ".key." in origin])
def test_a_keys_dtype_tells_its_algorithm_and_its_words(origin):
    key = jax.random.key(0, impl=origin.rpartition(".")[2])
    assert private.key_layout(key.dtype) == (
        jax.random.key_impl(key),
        jax.random.key_data(key).shape,
    )


def test_an_array_can_be_made_weak():
    assert jax.typeof(private.weakly_typed(jnp.float32(1))) == jax.typeof(jnp.asarray(1.0))


def test_the_mesh_that_was_set_is_found():
    assert private.current_mesh().empty
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("x",))):
        assert private.current_mesh() == mesh


def test_real_arrays_can_be_made_while_tracing():
    def traced():
        with private.outside_traces():
            made.append(jax.device_put(np.ones(1, "float32")) + 1)

    made = []
    jax.jit(traced)()
    assert made[0].tolist() == [2]
