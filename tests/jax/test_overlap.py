"""JAX's arrays cannot change, so an overlapped save waits for nothing unless they are donated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support.processes import JAX, run_python
from tests.support.warns import warns

SIZE = 100_000
donating = jax.jit(lambda weights: weights + 1, donate_argnums=0)


@pytest.fixture
def as_on_a_device(monkeypatch):
    monkeypatch.setattr("keepstep.adapters.jax.arrays._is_on_host", lambda _: False)


def test_on_the_cpu_a_donated_array_is_still_saved(run, held_copy):
    ckpt = Checkpoint(weights=jnp.arange(SIZE) + 0)
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        ckpt.weights = donating(ckpt.weights).block_until_ready()
        held_copy.set()
    assert np.array_equal(keepstep.load(run, select="weights"), np.arange(SIZE))


@pytest.mark.usefixtures("as_on_a_device")
@pytest.mark.parametrize("step", ["keeps", "waits and donates"])
def test_on_a_device_steps_go_on_during_the_copy(step, run, held_copy):
    ckpt = Checkpoint(weights=jnp.arange(SIZE) + 0)
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        if step == "keeps":
            ckpt.weights += 1
        held_copy.set()
        if step != "keeps":
            manager.wait_for_copy()
            ckpt.weights = donating(ckpt.weights)
    assert np.array_equal(keepstep.load(run, select="weights"), np.arange(SIZE))


@pytest.mark.usefixtures("as_on_a_device")
def test_on_a_device_a_donation_drops_that_save_and_later_ones_copy_first(run, held_copy):
    ckpt = Checkpoint(weights=jnp.arange(SIZE) + 0)
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        ckpt.weights = donating(ckpt.weights)
        with warns("overlapped-save-dropped", "ckpt-1", "weights", "donated"):
            held_copy.set(), manager.wait()
        held_copy.clear()
        path = manager.save(2)
        ckpt.weights = donating(ckpt.weights)
    assert manager.checkpoints == [path]
    assert np.array_equal(keepstep.load(run, select="weights"), np.arange(SIZE) + 1)


@pytest.mark.slow
def test_the_branch_for_devices_works_under_a_mesh_and_leaves_no_host_copies(path):
    script = """
        import sys, jax, numpy as np, keepstep
        jax.config.update("jax_num_cpu_devices", 2)
        from keepstep.adapters.jax import arrays

        arrays._is_on_host = lambda _: False
        fetched, asarray = [], np.asarray
        mesh = jax.make_mesh((2,), ("x",))
        values = {"large": np.arange(10 << 20, dtype="i4"), "small": np.arange(8, dtype="i4")}
        with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
            tree = jax.device_put(values, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
            shards = [shard.data for array in tree.values() for shard in array.addressable_shards]
            live = {shard.unsafe_buffer_pointer() for shard in shards}

            def noting(array, *args, **keywords):
                if isinstance(array, jax.Array):
                    fetched.append(array.unsafe_buffer_pointer())
                return asarray(array, *args, **keywords)

            np.asarray = noting
            for blocking in (True, False):
                (ckpt := keepstep.Checkpoint(tree)).write(sys.argv[1], blocking=blocking)
                ckpt.wait()
            np.asarray = asarray
            back = keepstep.load(sys.argv[1], like=tree)
        # JAX keeps a host copy for as long as its array, so none may be of a live one.
        assert fetched and not live & set(fetched)
        for name, expected in values.items():
            assert np.array_equal(back[name], expected)
            assert back[name].sharding == tree[name].sharding
    """
    run_python(script, path, preload=JAX)
