"""Each private part of JAX that `adapters/jax/private.py` uses, as it is expected to behave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from keepstep.adapters.jax import arrays, private
from tests.support.versions import has

KEYS = [origin for origin in arrays.ORIGINS if ".key." in origin]
OLDEST_KEYS = ["jax.key.threefry2x32", "jax.key.rbg", "jax.key.unsafe_rbg"]


@pytest.mark.parametrize("origin", KEYS if has("jax", "0.10") else OLDEST_KEYS)
def test_a_keys_dtype_tells_its_algorithm_and_its_words(origin):
    key = jax.random.key(0, impl=origin.rpartition(".")[2])
    assert private.key_layout(key.dtype) == (
        jax.random.key_impl(key),
        jax.random.key_data(key).shape,
    )


def test_an_array_can_be_made_weak():
    assert jax.typeof(private.weakly_typed(jnp.float32(1))) == jax.typeof(jnp.asarray(1.0))


def test_the_mesh_that_was_set_is_found():
    assert private.current_mesh() is None
    use = jax.set_mesh if has("jax", "0.7") else jax.sharding.use_mesh
    with use(mesh := jax.make_mesh((1,), ("x",))):
        with private.without_mesh():
            assert private.current_mesh() is None
        assert private.current_mesh() == mesh


def test_real_arrays_can_be_made_while_tracing():
    def traced():
        with private.outside_traces():
            made.append(jax.device_put(np.ones(1, "float32")) + 1)

    made = []
    jax.jit(traced)()
    assert made[0].tolist() == [2]


def test_staging_is_told_from_differentiation():
    seen = [private.is_staging()]
    for transform in (jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f))):
        transform(lambda x: seen.append(private.is_staging()) or x)(1.0)
    assert seen == [False, False, True, True]
