"""One process of a JAX job on virtual CPU devices: `jax_job PATH PORT INDEX COUNT DEVICES SAVE`."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import keepstep

path, (port, index, count, devices, saving) = sys.argv[1], map(int, sys.argv[2:])
jax.config.update("jax_num_cpu_devices", devices)
if count > 1:
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
mesh = jax.make_mesh((count, devices), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
SPECS = {"rows": P("x"), "columns": P(None, "y"), "both": P("x", "y"), "all": P()}
FULL = np.arange(144, dtype="float32").reshape(12, 12)
adam = optax.adam(0.1)


def placed(values, spec):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), values.__getitem__)


def make(scale):
    params = {name: placed(FULL * scale, spec) for name, spec in SPECS.items()}
    keys = jax.random.wrap_key_data(
        placed(np.arange(24, dtype="uint32").reshape(12, 2) * scale, P("x"))
    )
    return {"params": params, "slots": adam.init(params), "keys": keys}


@jax.jit
def step(state):
    updates, slots = adam.update(state["params"], state["slots"])
    return state | {"params": optax.apply_updates(state["params"], updates), "slots": slots}


def local(tree):
    arrays = [jax.random.key_data(a) if "key" in str(a.dtype) else a for a in jax.tree.leaves(tree)]
    return [(s.index, np.asarray(s.data).tobytes()) for a in arrays for s in a.addressable_shards]


expected = step(make(1))
ckpt = keepstep.Checkpoint(state=expected, own=keepstep.PerRank(index))
if saving:
    with keepstep.CheckpointManager(ckpt, path, blocking=False) as manager:
        manager.save(1)
        step(expected)
    assert keepstep.load(path, select="own") == {"value": index}

fresh = keepstep.Checkpoint(state=make(0))
before = [(a.sharding, a.committed) for a in jax.tree.leaves(fresh.state)]
fresh.restore(path).expect_partial()
assert [(a.sharding, a.committed) for a in jax.tree.leaves(fresh.state)] == before
assert local(step(fresh.state)) == local(step(expected))
abstract = jax.tree.map(
    lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), expected
)
assert local(keepstep.load(path, like=abstract, select="state")) == local(expected)
print("restored")
