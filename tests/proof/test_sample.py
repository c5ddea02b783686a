"""What a probe samples: little, the same in each process, and something of everything."""

import gc
import os
import random
import weakref
from collections import deque

import jax
import jax.numpy as jnp
import keras
import msgspec
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint
from keepstep.adapters.jax import arrays as jax_arrays
from keepstep.adapters.tensorflow import tensors as tf_tensors
from keepstep.graph import sample
from tests.support.compare import assert_same
from tests.support.processes import JAX, run_python

SHAPES = [(), (3,), (16,), (31,), (7, 9, 11), (100, 100)]


def take(**objects):
    return sample.take(Checkpoint(**objects))


def moved(before, after):
    return [path for path, value in after.leaves().items() if before.leaves().get(path) != value]


def assorted(dtype):
    rng = np.random.default_rng(0)
    return {f"a{n}": np.asarray(rng.random(s) * 9 // 1).astype(dtype) for n, s in enumerate(SHAPES)}


def step(model, optimizer):
    model(torch.ones(2, 8)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda: deque((np.zeros(4), index, 0.5) for index in range(50_000)),
        lambda: list(range(100_000)),
        lambda: {f"k{index}": np.zeros(3) for index in range(20_000)},
        lambda: [[[[0.5] * 40 for _ in range(40)] for _ in range(40)] for _ in range(4)],
        lambda: np.zeros(10_000_000, np.int8),
    ],
    ids=["deque", "list", "dict", "nested", "array"],
)
def test_a_sample_of_a_huge_container_is_small(make):
    assert 0 < len(take(data=make()).leaves()) < 2000


def test_the_length_of_a_long_container_is_compared():
    before = take(data=(data := deque([0] * 1000)))
    data.append(0)
    assert "data/[length]" in moved(before, take(data=data))


def test_processes_with_other_string_hashes_take_equal_samples():
    script = """
        import msgspec, numpy as np, keepstep
        from keepstep.graph import sample
        weights = {name: np.arange(99.0) + int(name) for name in set(map(str, range(300)))}
        ckpt = keepstep.Checkpoint(weights=weights, rng=np.random.default_rng(1), seen={"a", "b"})
        print(msgspec.json.encode(sample.take(ckpt), order="sorted").decode())
    """
    first, second = (
        run_python(script, env=os.environ | {"PYTHONHASHSEED": n}).stdout for n in "12"
    )
    assert first == second
    assert msgspec.json.decode(first, type=sample.Sample).arrays


def test_every_top_level_object_is_covered():
    large = nn.Sequential(*(nn.Sequential(nn.ReLU(), nn.Linear(2, 2)) for _ in range(500)))
    small = {f"small{index}": nn.Linear(2, 2) for index in range(40)}
    found = take(large=large, **small, step=3, rate=0.5, rng=torch.Generator())
    expected = {"large", *small, "step", "rate", "rng"}
    assert {path.partition("/")[0] for path in found.leaves()} == expected


@pytest.mark.parametrize("has_all", [True, False])
@pytest.mark.parametrize("trained", [0, 37, 199])
def test_a_trained_layer_is_found_among_frozen_ones(trained, has_all):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))).requires_grad_(False)
    model[trained].requires_grad_(True)
    optimizer = torch.optim.SGD((model if has_all else model[trained]).parameters(), 0.1)
    before = take(model=model, optimizer=optimizer)
    model[trained](torch.ones(8)).sum().backward()
    optimizer.step()
    assert moved(before, take(model=model, optimizer=optimizer))


@pytest.mark.parametrize("layout", ["flat", "nested"])
def test_a_trained_array_is_found_among_frozen_ones_with_optax(layout):
    one = jnp.ones(4)
    if layout == "flat":
        params = {f"w{index}": one for index in range(300)} | {"w150_head": one}
    else:
        layer = {f"part{index}": {"kernel": one, "bias": one} for index in range(30)}
        params = {"encoder": {f"layer{index}": layer for index in range(40)}, "head": one}
    labels = jax.tree_util.tree_map_with_path(lambda path, _: str("head" in str(path)), params)
    tx = optax.multi_transform({"True": optax.adam(0.1), "False": optax.set_to_zero()}, labels)
    found = take(params=params, state=tx.init(params))
    assert [path for path in found.arrays if path.startswith("state/") and "head" in path]


def test_a_keras_optimizers_state_is_sampled():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])
    optimizer, weights = keras.optimizers.Adam(), model.trainable_variables
    optimizer.build(weights)
    before = take(model=model, optimizer=optimizer)
    optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    after = take(model=model, optimizer=optimizer)
    changed = set(moved(before, after))
    assert {path.partition("/")[0] for path in changed & set(after.arrays)} == {
        "model",
        "optimizer",
    }
    assert changed & set(after.discrete)


def test_a_tensorflow_optimizers_slots_are_sampled():
    weight, optimizer = tf.Variable(tf.ones(20)), tf.compat.v1.train.AdamOptimizer()
    samples = []
    for _ in range(2):
        optimizer.apply_gradients([(tf.ones(20), weight)])
        samples.append(take(weight=weight, optimizer=optimizer))
    assert {"weight", "optimizer/state/weight/m"} <= set(moved(*samples))


def test_no_modules_state_dict_is_called():
    calls = []

    class Custom(nn.Linear):
        def state_dict(self, *args, **keywords):
            calls.append(self)
            return super().state_dict(*args, **keywords)

    hooked = nn.Linear(2, 2)
    hooked.register_state_dict_pre_hook(lambda *args: calls.append(args))
    ckpt = Checkpoint(custom=Custom(2, 2), hooked=hooked)
    calls.clear()
    assert {"custom/weight", "hooked/weight"} <= set(sample.take(ckpt).arrays)
    assert not calls


def test_nothing_is_changed():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer, rng = torch.optim.Adam(model.parameters()), keepstep.RandomState()
    take(model=model, optimizer=optimizer)
    assert not optimizer.state
    step(model, optimizer)
    before = torch.get_rng_state(), random.getstate(), [p.clone() for p in model.parameters()]
    take(model=model, optimizer=optimizer, rng=rng)
    after = torch.get_rng_state(), random.getstate(), [p.clone() for p in model.parameters()]
    assert_same(after, before)


def test_nothing_is_kept_alive():
    arrays = [torch.ones(99), torch.ones(9, 9).T, np.ones(99), jnp.ones(99) + 1]
    references = list(map(weakref.ref, arrays))
    gc.disable()  # A cycle would keep a device's memory until the next collection.
    try:
        found = sample.take(ckpt := Checkpoint(arrays=arrays))
        jax.jit(lambda x: x + 1, donate_argnums=0)(arrays[-1])
        assert arrays[-1].is_deleted()
        ckpt.arrays.clear(), arrays.clear()
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    assert len(found.arrays) == 4


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
def test_the_layout_in_memory_does_not_change_a_sample(dtype):
    values = assorted(dtype)
    fortran = {name: np.array(array, order="F") for name, array in values.items()}
    assert take(**fortran) == take(**values)
    assert take(**{name: torch.from_numpy(a) for name, a in fortran.items()}) == take(**values)


def counted(monkeypatch, module):
    """Return a list that gets an item for each call of a module's `_gather`."""
    calls, gather = [], module._gather
    monkeypatch.setattr(module, "_gather", lambda some: calls.append(len(some)) or gather(some))
    return calls


def mixed():
    dtypes = "float32", "bfloat16", "bool", "int32", "uint8"
    return {f"{dtype}_{name}": a for dtype in dtypes for name, a in assorted(dtype).items()}


def test_jax_gathers_what_the_host_reads_in_one_transfer(monkeypatch):
    state = jax.tree.map(jnp.asarray, mixed())
    state |= {"key": jax.random.key(1), "keys": jax.random.split(jax.random.key(2), 40)}
    expected, calls = take(**state), counted(monkeypatch, jax_arrays)
    monkeypatch.setattr(jax_arrays, "_is_on_host", lambda _: False)
    assert take(**state).leaves() == expected.leaves()
    assert calls == [len(expected.leaves())] == [len(state)]


@pytest.mark.slow
def test_jax_gathers_from_the_first_shard_under_a_mesh():
    script = """
        import jax, numpy as np, keepstep
        jax.config.update("jax_num_cpu_devices", 2)
        from jax.sharding import PartitionSpec as Spec
        from keepstep.adapters.jax import arrays
        from keepstep.graph import sample

        values, mesh = np.arange(800, dtype="f4").reshape(20, 40), jax.make_mesh((2,), ("x",))
        specs = {"rows": ("x",), "columns": (None, "x"), "copies": ()}
        parts = {"rows": values[:10], "columns": values[:, :20].copy(), "copies": values}
        with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
            ckpt = keepstep.Checkpoint(**{
                name: jax.device_put(values, jax.NamedSharding(mesh, Spec(*s)))
                for name, s in specs.items()
            })
            on_host = sample.take(ckpt).leaves()
            arrays._is_on_host = lambda _: False
            first = sample.take(keepstep.Checkpoint(**parts)).leaves()
            print(sample.take(ckpt).leaves() == on_host == first)
    """
    assert run_python(script, preload=JAX).stdout.split() == ["True"]


@pytest.mark.parametrize(
    "make",
    [tf.constant, tf.Variable, lambda a: keras.Variable(a, dtype=a.dtype.name, trainable=False)],
    ids=["tensor", "variable", "keras"],
)
def test_tensorflow_gathers_what_the_host_reads_in_one_transfer(make, monkeypatch):
    state = {name: make(array) for name, array in mixed().items()}
    expected, calls = take(**mixed()), counted(monkeypatch, tf_tensors)
    assert take(**state).leaves() == expected.leaves()
    monkeypatch.setattr(tf_tensors.TensorAdapter, "on_host", lambda *_: False)
    assert take(**state).leaves() == expected.leaves()
    assert calls == [len(state)]
