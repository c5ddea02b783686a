"""JAX's arrays on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.adapters.jax.arrays import ARRAYS
from tests.loop.support import assert_resumes_from_each_save

pytestmark = pytest.mark.gpu
OPTIMIZER = optax.adamw(0.01)


@pytest.fixture(autouse=True)
def _jax_has_the_gpu():
    assert jax.default_backend() == "gpu", 'Install JAX for CUDA: pip install "jax[cuda13]"'


@partial(jax.jit, donate_argnums=(0, 1, 2))
def step(weights, state, key):
    key, used = jax.random.split(key)
    x = jax.random.normal(used, (8, 512), jnp.bfloat16)
    gradients = jax.grad(lambda w: jnp.square(x @ w).mean())(weights)
    updates, state = OPTIMIZER.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, key


def script(new_run):
    weights = jax.random.normal(jax.random.key(0), (512, 512))
    run = new_run(weights=weights, state=OPTIMIZER.init(weights), key=jax.random.key(1))
    for _ in run.steps(5):
        run.weights, run.state, run.key = step(run.weights, run.state, run.key)
        run.log(mean=run.weights.mean())
    return run


def test_a_loop_that_donates_its_arrays_resumes_exactly(tmp_path):
    assert_resumes_from_each_save(script, tmp_path)


@pytest.mark.parametrize("memory", ["device", "pinned_host"])
@pytest.mark.parametrize("how", [{}, {"blocking": False}, {"overlap": True}], ids=str)
def test_an_array_returns_to_its_memory_under_the_transfer_guard(memory, how, run):
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind=memory)
    values = np.random.default_rng(0).random((3000, 3000), "float32")
    ckpt = Checkpoint(x=jax.device_put(values, place), small=jax.device_put(values[0], place))
    with jax.transfer_guard("disallow"), CheckpointManager(ckpt, run, **how) as manager:
        manager.save(1)
        manager.wait()
        ckpt.x = jax.device_put(np.zeros_like(values), place)
        ckpt.restore(run)
    assert ckpt.x.sharding == place
    np.testing.assert_array_equal(ckpt.x, values)
    np.testing.assert_array_equal(keepstep.load(run)["small"], values[0])


def test_an_offloaded_array_is_read_without_a_copy():
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    array = jax.device_put(np.ones(1 << 20, "float32"), place)
    [payload] = ARRAYS.payloads([array])
    assert np.frombuffer(payload, "u1").ctypes.data == array.unsafe_buffer_pointer()
