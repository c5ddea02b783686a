"""JAX snapshots: functions with parameters, Flax and Equinox."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import keepstep
from tests.support import measuring
from tests.support.snapshots import poll_while_publishing, reloaded
from tests.support.warns import warns

pytestmark = pytest.mark.slow

ROWS = [np.random.default_rng(0).normal(size=(n, 4)).astype("float32") for n in (1, 7)]
X = ROWS[0]


def zeros(batch_size):
    return jnp.zeros((batch_size, 3)), jnp.ones((batch_size, 3))


class LinenCore(linen.Module):
    @linen.compact
    def __call__(self, x, state):
        return linen.OptimizedLSTMCell(3)(state, x)[::-1]

    def initial_state(self, batch_size):
        return zeros(batch_size)


class NnxCore(nnx.Module):
    def __init__(self):
        self.cell = nnx.OptimizedLSTMCell(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, x, state):
        return self.cell(state, x)[::-1]

    def initial_state(self, batch_size):
        return zeros(batch_size)


class NnxWrapper(nnx.Module):
    def __init__(self, core, function):
        self.core, self.function = core, function

    def __call__(self, x, state):
        output, state = self.core(x, state)
        return self.function(output), state


class EquinoxCore(eqx.Module):
    cell: eqx.nn.LSTMCell

    def __call__(self, x, state):
        state = self.cell(x, state)
        return state[0], state

    def initial_state(self, batch_size):
        return zeros(batch_size)


def dense(params, x):
    return {"y": jnp.tanh(x @ params["w"]), "nothing": None}


@functools.cache
def cases():
    """By name: what to save, its example inputs, its parameters, and it as a function of those."""
    key, core = jax.random.key(0), NnxCore()
    keepstep.create_variables(core, [jax.ShapeDtypeStruct((4,), jnp.float32)])
    wrapper = NnxWrapper(core, jnp.sin)
    graph, state, rest = nnx.split(wrapper, nnx.Param, ...)
    model, params = LinenCore(), {"w": jax.random.normal(key, (4, 2))}
    variables = model.init(key, X, zeros(1))
    single = EquinoxCore(eqx.nn.LSTMCell(4, 3, key=key))
    return {
        "function": ((dense, params), (X[None],), params, lambda p: functools.partial(dense, p)),
        "linen": ((model.apply, variables), (X,), variables, model.bind),
        "nnx": (wrapper, None, state, lambda s: nnx.merge(graph, s, rest)),
        "equinox": (single, (X,), single, jax.vmap),
    }


def inputs(name):
    return [np.stack([x] * 3) for x in ROWS] if name == "function" else ROWS


NAMES = ["function", "linen", "nnx", "equinox"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    for name, (network, example, _, _) in cases().items():
        keepstep.save_snapshot(folder / name, network, example)
    return folder


@pytest.fixture(scope="module")
def elsewhere(folder):
    return measuring.in_new_process(folder, measuring.in_jax, {n: inputs(n) for n in NAMES})


@pytest.mark.parametrize("name", NAMES)
def test_a_new_process_gets_the_originals_outputs_states_and_gradients(elsewhere, name):
    (results, imported), (_, _, params, build) = elsewhere, cases()[name]
    if name == "linen":
        build = functools.partial(functools.partial, LinenCore().apply)
    for x, found in zip(inputs(name), results[name], strict=True):
        expected = measuring.in_jax(build, x, None if name == "function" else zeros, params)
        measuring.assert_close(found, expected)
    assert not {"flax", "equinox", "torch"} & imported


def test_it_is_a_pytree_to_train_to_checkpoint_and_to_save_again(folder, tmp_path):
    loaded, x = keepstep.load_snapshot(folder / "function"), X[None]
    grads = jax.jit(jax.grad(lambda network: network(x)["y"].sum()))(loaded)
    tuned = jax.tree.map(lambda weight, grad: weight - 0.1 * grad, loaded, grads)
    assert tuned(x)["y"].sum() < loaded(x)["y"].sum()
    ckpt = keepstep.Checkpoint(net=loaded)
    ckpt.restore(keepstep.save(tmp_path / "ckpt", {"net": tuned})).assert_consumed()
    again = reloaded(tmp_path / "again", ckpt.net, (x,))
    np.testing.assert_array_equal(again(x)["y"], tuned(x)["y"])
    with pytest.raises(keepstep.MismatchError, match=r"x: float32\[batch, length, 4\]\), but"):
        loaded(X)


def test_keys_state_and_a_loop_without_gradients_are_kept(path):
    def forward(variables, x, key):
        y = x * variables["params"] + jax.random.normal(key) + jax.random.normal(variables["key"])
        return jax.lax.while_loop(lambda y: y.sum() < 50, lambda y: y + 1, y)

    variables, key = {"params": jnp.ones(4), "key": jax.random.key(1)}, jax.random.key(2)
    loaded = reloaded(path, (forward, variables), (X, jax.random.key(0)))
    np.testing.assert_allclose(loaded(ROWS[1], key), forward(variables, ROWS[1], key), rtol=1e-6)
    assert (len(loaded.variables), len(loaded.trainable_variables)) == (2, 1)


def test_a_snapshotter_takes_new_parameters_without_a_trace(tmp_path):
    calls = []

    def forward(params, x):
        return calls.append(0) or x @ params

    networks = {"net": (forward, jnp.ones((4, 1)))}
    snapshotter = keepstep.Snapshotter(networks, directory=tmp_path, example_inputs=(X,))
    snapshotter.save()
    calls.clear()
    networks["net"] = forward, jnp.full((4, 1), 2.0)
    snapshotter.save(force=True)
    assert not calls
    assert keepstep.load_snapshot(tmp_path / "net")([[1, 1, 1, 1]]) == 8


def test_state_that_a_call_changes_is_warned_of(path):
    network = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with warns("snapshot-fixed-state", "mean", "var"):
        keepstep.save_snapshot(path, network, (X,))
    assert not network.mean[...].any()


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        ((lambda p, x: x @ p + (x.shape[0] == 1), np.ones((4, 1))), "at batch size 1.*branch"),
        ((lambda p, x: x @ p + (x.shape[0] > 5), np.ones((4, 1))), "'batch' > '5' is inconclusive"),
        (linen.Dense(2), r"that is \(module, variables\)"),
        (lambda x: x, r"a pair \(function, params\)"),
    ],
)
def test_what_cannot_be_kept_faithfully_is_refused_with_the_reason(path, network, reason):
    with pytest.raises(keepstep.UnsupportedError, match=reason):
        keepstep.save_snapshot(path, network, (X,))


def test_a_reader_that_polls_while_the_snapshot_is_replaced_always_gets_a_whole_one(tmp_path):
    def forward(params, x):
        return x @ params[0] + params[1]

    poll_while_publishing(tmp_path, lambda v: (forward, [jnp.full((4, 4), v), jnp.full(4, v)]))
