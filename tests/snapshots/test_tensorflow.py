"""TensorFlow snapshots: Sonnet, TensorFlow Probability and both Keras versions."""

import functools
import warnings

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

import keepstep
from keepstep.snapshots.tensorflow import private
from tests.support import measuring
from tests.support.snapshots import poll_while_publishing, reloaded

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # It uses distutils.
    from tensorflow_probability import distributions as tfd

pytestmark = pytest.mark.slow

SPEC = tf.TensorSpec([4])
ROWS = [np.random.default_rng(0).normal(size=(n, 4)).astype("float32") for n in (1, 7)]
X = tf.constant(ROWS[0])


class Lambda(tf.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.fc = function, snt.Linear(4)
        self.fc(X)
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, *args):
        return self.function(self, *args)


@functools.cache
def cases():
    """By name: the network, and what has its variables."""
    head = Lambda(lambda net, x: tfd.MultivariateNormalDiag(net.fc(x), tf.nn.softplus(x)))
    gaussian = snt.Sequential([snt.Linear(4), snt.LayerNorm(-1, True, True), tf.tanh, head])
    core = snt.LSTM(3)
    models = [
        k.Sequential([k.layers.Dense(3), k.layers.BatchNormalization(), k.layers.Dropout(0.5)])
        for k in (keras, tf_keras)
    ]
    for lazy in (gaussian, core, *models):
        keepstep.create_variables(lazy, [SPEC])
    wrapped = snt.DeepRNN([core, lambda y: 2 * y])
    return {
        "gaussian": (gaussian, gaussian),
        "core": (core, core),
        "wrapped": (wrapped, wrapped),
        "function": (lambda x, state: core(tf.tanh(x), state), core),
        "keras": (models[0], models[0]),
        "tf_keras": (models[1], models[1]),
    }


NAMES = ["gaussian", "core", "wrapped", "function", "keras", "tf_keras"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    networks = {name: case[0] for name, case in cases().items()}
    keepstep.Snapshotter(networks, directory=folder, example_inputs={"gaussian": (X,)}).save()
    return folder


@pytest.fixture(scope="module")
def elsewhere(folder):
    return measuring.in_new_process(folder, measuring.in_tensorflow, dict.fromkeys(NAMES, ROWS))


def expected(name, x):
    network, owner = cases()[name]
    initial_state = getattr(owner, "initial_state", None)
    return measuring.in_tensorflow(network, x, initial_state, owner.trainable_variables)


@pytest.mark.parametrize("name", NAMES)
def test_a_new_process_gets_the_originals_outputs_states_and_gradients(elsewhere, name):
    results, imported = elsewhere
    for x, found in zip(ROWS, results[name], strict=True):
        measuring.assert_close(found, expected(name, x))
    assert not {"sonnet", "torch"} & imported


@pytest.mark.parametrize("name", NAMES[:3])
def test_tensorflows_own_loader_opens_it_too(folder, name):
    loaded = tf.saved_model.load(str(folder / name))
    found = measuring.in_tensorflow(loaded, ROWS[1], getattr(loaded, "initial_state", None))
    measuring.assert_close(found, expected(name, ROWS[1]))
    with keepstep.load_checkpoint(folder / name) as reader:
        reader.verify()
        assert reader.metadata == {"snapshot": 1, "framework": "tensorflow"}


def test_it_trains_in_a_function_and_is_checkpointed(folder, path):
    first, second = (keepstep.load_snapshot(folder / "keras") for _ in range(2))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(first(x) ** 2)
        variables = first.trainable_variables
        for variable, grad in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(0.01 * grad)
        return loss

    assert step(X) > step(X)
    keepstep.Checkpoint(net=second).restore(keepstep.save(path, {"net": first})).assert_consumed()
    np.testing.assert_array_equal(second(X), first(X))
    with pytest.raises(keepstep.MismatchError, match=r"float32\[batch, 4\]\), but .*\[1, 3\]"):
        first(X[:, :3])


def test_later_saves_reach_both_loaders_without_a_trace(tmp_path):
    calls = []
    network = Lambda(lambda net, x, flag: calls.append(0) or {"y": net.fc(x["a"])})
    network.value = lambda x: tf.reduce_sum(network.fc(x), 1)
    snapshotter = keepstep.Snapshotter(
        {"net": network},
        directory=tmp_path,
        example_inputs=({"a": X}, True),
        methods={"net": {"value": (X,)}},
    )
    snapshotter.save()
    network.fc.b.assign_add(tf.ones(4))
    calls.clear()
    snapshotter.save(force=True)
    assert not calls
    for load in (keepstep.load_snapshot, tf.saved_model.load):
        loaded = load(str(tmp_path / "net"))
        np.testing.assert_allclose(loaded({"a": X})["y"], network.fc(X), atol=1e-6)
        np.testing.assert_allclose(loaded.value(X), network.value(X), atol=1e-6)


def test_saving_leaves_variables_and_random_streams_as_they_were(path):
    def forward(net, x):
        noise = tf.random.normal(tf.shape(x)) + net.generator.normal(tf.shape(x))
        return net.norm(net.fc(x) + noise, is_training=True)

    generator = tf.random.Generator.from_seed(0)
    network = Lambda(forward, norm=snt.BatchNorm(True, True), generator=generator)
    network(X)
    before = [variable.numpy() for variable in (*network.variables, generator.state)]
    try:
        tf.random.set_seed(1)
        first = tf.random.normal([3])
        tf.random.set_seed(1)
        keepstep.save_snapshot(path, network, (X,))
        np.testing.assert_array_equal(tf.random.normal([3]), first)
    finally:
        tf.random.set_seed(None)
    np.testing.assert_equal([v.numpy() for v in (*network.variables, generator.state)], before)


def test_custom_gradients_and_vocabularies_are_kept(path, tmp_path):
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda grad: -grad

    (tmp_path / "words").write_text("a\nb\n")
    source = tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(source, 3)
    network = Lambda(lambda n, x: reverse(n.fc(tf.one_hot(n.table.lookup(x), 4))), table=table)
    keepstep.save_snapshot(path, network, (tf.constant(["a"]),))
    (tmp_path / "words").unlink()
    words = np.array([b"b", b"?", b"a"])
    for loaded in (keepstep.load_snapshot(path), tf.saved_model.load(str(path))):
        measuring.assert_close(*(measuring.in_tensorflow(net, words) for net in (loaded, network)))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, x: net.fc(x) + (1.0 if x.shape[0] == 1 else 0.0), "at batch size 1.*branch"),
        (lambda net, x: net.fc(x) * (2.0 if x.shape[0] > 5 else 1.0), "cannot be traced.*NoneType"),
        (lambda net, x: tf.numpy_function(np.sin, [x], tf.float32), "operator PyFunc"),
        (lambda net, x: net.late(x), "not built.*create_variables"),
    ],
)
def test_what_cannot_be_kept_faithfully_is_refused_with_the_reason(path, forward, reason):
    with pytest.raises(keepstep.UnsupportedError, match=reason):
        reloaded(path, Lambda(forward, late=snt.Linear(2)), (X,))
    assert not path.exists()


@pytest.mark.parametrize("name", ["ReadFile", "WriteFile", "EagerPyFunc", "Unheard"])
def test_an_operator_outside_the_allow_list_is_refused_at_load(folder, path, name):
    tree = keepstep.load(folder / "core")
    message = private.parse(tree["program"]["saved_model.pb"].tobytes())
    for function in message.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            node.op = name if node.op == "Tanh" else node.op
    tree["program"]["saved_model.pb"] = np.frombuffer(message.SerializeToString(), np.uint8)
    keepstep.save(path, tree, metadata={"snapshot": 1, "framework": "tensorflow"})
    with pytest.raises(keepstep.UnsupportedError, match=f"operator {name} is not among"):
        keepstep.load_snapshot(path)


def test_a_reader_that_polls_while_the_snapshot_is_replaced_always_gets_a_whole_one(tmp_path):
    network = Lambda(lambda net, x: net.fc(x))

    def filled(value):
        for variable in network.variables:
            variable.assign(tf.fill(variable.shape, value))
        return network

    poll_while_publishing(tmp_path, filled)


# A core, its input for a batch size, and the network around it.
SIGNED = {
    "a sequence": (
        lambda: snt.nets.MLP([3, 2]),
        lambda x: x,
        lambda c: snt.Sequential([c, tf.tanh]),
    ),
    "a dict": (lambda: Lambda(lambda m, d: m.fc(d["x"])), lambda x: {"x": x}, lambda c: c),
    "a core": (lambda: snt.LSTM(3), lambda x: x, lambda c: c),
    "a deep core": (lambda: snt.LSTM(3), lambda x: x, lambda c: snt.DeepRNN([c, tf.tanh])),
}


@pytest.mark.parametrize("kind", SIGNED)
def test_a_recorded_input_signature_stands_for_example_inputs(kind, path):
    make, nest, wrap = SIGNED[kind]

    def arguments(network, x):
        state = [network.initial_state(len(x))] if hasattr(network, "initial_state") else []
        return [nest(tf.constant(x)), *state]

    core = make()
    core(*arguments(core, ROWS[0]))
    # As Acme's `create_variables` leaves it.
    core._input_signature = tf.nest.map_structure(
        lambda tensor: tf.TensorSpec((None, *tensor.shape[1:]), tensor.dtype),
        arguments(core, ROWS[0]),
    )
    network = wrap(core)
    loaded = keepstep.load_snapshot(keepstep.save_snapshot(path, network))
    given = arguments(network, ROWS[1])
    found, expected = (tf.nest.flatten(net(*given)) for net in (loaded, network))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
