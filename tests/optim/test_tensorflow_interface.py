"""`keepstep.optim.tensorflow` has the API of Keras 2's legacy optimizers, in every mode."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from keepstep import optim
from keepstep.optim.tensorflow import SGD, Adam, RMSprop
from tests.support.processes import run_python

v1, legacy, schedules = tf.compat.v1, tf_keras.optimizers.legacy, tf_keras.optimizers.schedules
START = np.random.default_rng(0).normal(size=(4, 3))
RULES = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.5}),
]
each_rule = pytest.mark.parametrize(("name", "arguments"), RULES, ids=str)


def both(name, *args, **arguments):
    return [getattr(library, name)(*args, **arguments) for library in (optim.tensorflow, legacy)]


def traced(step, **options):
    @tf.function(**options)
    def without_result():  # A function cannot return an op.
        step()

    return without_result


def trained(optimizer, mode="eager", dtype="float32", **options):
    """Take three steps on one weight with a dense gradient, and one with a sparse gradient."""

    def build():
        dense, table = (tf.Variable(START, dtype=dtype, **more) for more in (options, {}))

        def loss():
            return tf.reduce_sum(dense**2) + tf.reduce_sum(tf.gather(table, [2, 0, 2]) ** 2)

        return [dense, table], lambda: optimizer.minimize(loss, [dense, table])

    if mode == "graph":
        with tf.Graph().as_default(), v1.Session() as session:
            weights, step = build()
            op = step()
            session.run(v1.global_variables_initializer())
            for _ in range(3):
                session.run(op)
            return [*session.run(weights), *optimizer.get_weights()]
    weights, step = build()
    step = step if mode == "eager" else traced(step, jit_compile=mode == "xla")
    for _ in range(3):
        step()
    return [*(weight.numpy() for weight in weights), *optimizer.get_weights()]


def assert_close(found, expected, tolerance=1e-6):
    for value, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float64(value), reference, rtol=tolerance, atol=tolerance)


@each_rule
@pytest.mark.parametrize("mode", ["eager", "function", "graph"])
def test_weights_and_slots_equal_those_of_keras(name, arguments, mode):
    ours, theirs = both(name, 0.1, decay=0.5, **arguments)
    assert_close(trained(ours, mode), trained(theirs, mode))
    assert [v.name for v in ours.variables()] == [v.name for v in theirs.variables()]
    assert ours.get_slot_names() == theirs.get_slot_names()


@each_rule
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 4e-2)])
def test_16_bit_weights_follow_the_float32_result(name, arguments, dtype, tolerance):
    ours, theirs = both(name, 0.1, **arguments)
    found = trained(ours, "function", dtype)
    assert {array.dtype.name for array in (*found[:2], *found[3:])} == {dtype}
    assert_close(found, trained(theirs), tolerance)


def test_adam_compiles_with_xla():
    assert_close(trained(Adam(0.1), "xla"), trained(legacy.Adam(0.1)), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"clipvalue": 0.5},
        {"clipnorm": 0.5},
        {"global_clipnorm": 0.5},
        {"clipvalue": 1.0, "clipnorm": 2.0},
        {"gradient_transformers": [lambda pairs: pairs[:1]]},
        {"gradient_aggregator": lambda pairs: [(tf.ones_like(v), v) for _, v in pairs]},
    ],
    ids=" ".join,
)
def test_gradients_are_clipped_and_transformed_as_in_keras(options):
    ours, theirs = both("SGD", 0.1, **options)
    found = trained(ours)
    assert_close(found, trained(theirs))
    assert not np.allclose(found[1], trained(SGD(0.1))[1])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_constraint_is_applied_after_the_update(mode):
    ours, theirs = (trained(one, mode, constraint=tf.nn.relu) for one in both("Adam", 0.5))
    assert_close(ours, theirs)
    assert ours[0].min() == 0


@pytest.mark.parametrize("mode", ["eager", "function", "graph"])
@pytest.mark.parametrize("library", [optim, schedules, keras.optimizers.schedules])
def test_a_schedule_of_any_library_is_followed(library, mode):
    ours = SGD(library.PiecewiseConstantDecay([0, 1], [0.1, 0.3, 0.2]))
    theirs = legacy.SGD(schedules.PiecewiseConstantDecay([0, 1], [0.1, 0.3, 0.2]))
    assert_close(trained(ours, mode), trained(theirs, mode))


def test_a_traced_step_sees_new_hyperparameters():
    weight, given, optimizer = tf.Variable(0.0), tf.Variable(1.0), SGD(1.0)
    step = traced(lambda: optimizer.apply_gradients([(-1.0, weight)]))
    step()
    optimizer.lr = 10.0
    step()
    optimizer.learning_rate.assign(100.0)
    step()
    assert (float(weight), optimizer.get_config()["learning_rate"]) == (111, 100)
    for optimizer.lr in (given, lambda: 2.0, lambda step: step, 3.0):
        optimizer.apply_gradients([(-1.0, weight)])
    assert float(weight) == 111 + 1 + 2 + 5 + 3
    assert isinstance(optimizer.lr, tf.Variable)


def test_momentum_that_is_turned_on_later_gets_its_slot():
    weight, optimizer = tf.Variable(0.0), SGD(1.0)
    optimizer.apply_gradients([(-1.0, weight)])
    optimizer.momentum = 0.5
    for _ in range(2):
        optimizer.apply_gradients([(-1.0, weight)])
    assert (float(weight), optimizer.get_slot_names()) == (3.5, ["momentum"])


def test_a_learning_rate_may_be_fed_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        rate, weight = v1.placeholder(tf.float32), tf.Variable(1.0)
        op = SGD(rate).minimize(weight * 2)
        session.run(v1.global_variables_initializer())
        session.run(op, {rate: 0.25})
        assert session.run(weight) == 0.5


def test_iterations_takes_a_number_or_a_variable():
    weight, count, optimizer = tf.Variable(0.0), tf.Variable(7), SGD(lambda step: step)
    optimizer.iterations = count
    optimizer.apply_gradients([(-1.0, weight)])
    optimizer.iterations = 100
    optimizer.apply_gradients([(-1.0, weight)])
    assert (float(weight), int(count)) == (107, 101)
    assert optimizer.variables()[0] is count
    with pytest.raises(RuntimeError, match="before the first step"):
        optimizer.iterations = tf.Variable(0)


def test_minimize_takes_a_tape_or_finds_the_variables():
    first, second, frozen = tf.Variable(1.0), tf.Variable(1.0), tf.Variable(1.0, trainable=False)
    with tf.GradientTape() as tape:
        loss = first * second
    SGD(0.25).minimize(loss, {"a": [first]}, grad_loss=tf.constant(2.0), tape=tape)
    SGD(0.25).minimize(lambda: first * second * frozen)
    assert [float(v) for v in (first, second, frozen)] == [0.25, 0.875, 1]


def test_keras_3_variables_are_trained():
    layer, optimizer = keras.layers.Dense(1, kernel_initializer="ones"), Adam(0.5)
    optimizer.minimize(lambda: layer(tf.ones((1, 1))), lambda: layer.trainable_weights)
    traced(lambda: optimizer.minimize(lambda: layer(tf.ones((1, 1))), layer.weights))()
    assert_close(layer.get_weights(), [[[0]], [-1]], 1e-4)
    assert_close([optimizer.get_slot(layer.bias, "m")], [[0.19]])


@each_rule
def test_config_and_weights_pass_to_keras_and_back(name, arguments):
    rate = schedules.ExponentialDecay(0.1, 2, 0.5)
    for old, other in zip(
        both(name, rate, clipnorm=3.0, **arguments), both(name)[::-1], strict=True
    ):
        weights = [tf.Variable(START), tf.Variable(START)]
        old.apply_gradients([(tf.constant(START), weights[0])])
        config = json.loads(json.dumps(old.get_config(), default=float))
        new = type(other).from_config(config)
        new.apply_gradients([(tf.zeros_like(START), weights[1])])
        new.set_weights(old.get_weights())
        weights[1].assign(weights[0])
        for optimizer, weight in zip((old, new), weights, strict=True):
            optimizer.apply_gradients([(tf.constant(START), weight)])
        assert_close([weights[0]], [weights[1]])


def test_a_config_keeps_its_numbers_its_variant_and_a_schedule_that_keepstep_lacks():
    config = Adam(0.1, variant="tf1", global_clipnorm=2).get_config()
    assert (config["learning_rate"], config["epsilon"], config["variant"]) == (0.1, 1e-8, "tf1")
    assert Adam.from_config(config).get_config() == config
    assert Adam.from_config(keras.optimizers.Adam(clipnorm=2).get_config()).variant == "current"
    config = legacy.SGD(schedules.CosineDecayRestarts(0.1, 5)).get_config()
    with pytest.raises(ValueError, match="'CosineDecayRestarts' is not a stored schedule"):
        SGD.from_config(config)
    ours = SGD.from_config(config, vars(schedules))
    assert SGD.from_config(ours.get_config()).lr.first_decay_steps == 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_the_copied_weights(duplicate):
    pairs = [(tf.Variable(1.0), Adam(0.1))]
    pairs[0][1].apply_gradients([(1.0, pairs[0][0])])
    pairs.append(duplicate(pairs[0]))
    for weight, optimizer in pairs:
        optimizer.apply_gradients([(5.0, weight)])
    assert len({(float(w), int(o.iterations), len(o.variables())) for w, o in pairs}) == 1
    assert type(pairs[1][1]) is Adam


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda w: Adam(beta_1=1.0), ValueError, "beta_1 must be"),
        (lambda w: Adam(clipnorm=-1), ValueError, "clipnorm must be at least 0"),
        (lambda w: Adam(clipnorm=1, global_clipnorm=1), ValueError, "not both"),
        (lambda w: Adam(weight_decay=0.1), TypeError, "weight_decay"),
        (lambda w: Adam().apply_gradients([(None, w)]), ValueError, "None of the 1 variables"),
        (lambda w: Adam().apply_gradients([(w, w * 1)]), TypeError, r"\(gradient, variable\)"),
        (lambda w: SGD().apply_gradients([(w, w), (1.0, w)]), ValueError, r"has shape \(2,\)"),
        (lambda w: SGD().apply_gradients([(1, tf.Variable(1))]), TypeError, "is int32"),
        (lambda w: Adam().minimize(w * 2, [w]), ValueError, "pass the tape="),
        (lambda w: Adam().get_slot(w, "m"), KeyError, "none until its first step"),
        (lambda w: Adam().set_weights([0, w, w]), ValueError, r"Call build\(var_list\) first"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(call, error, text):
    weight = tf.Variable([1.0, 2.0])
    with pytest.raises(error, match=text):
        call(weight)
    assert weight.numpy().tolist() == [1, 2]


def test_weights_of_a_wrong_shape_change_nothing():
    optimizer = RMSprop(name=None)
    optimizer.build([tf.Variable([1.0, 2.0])])
    with pytest.raises(ValueError, match=r"shape \[3\] for .*rms:0, which has shape \[2\]"):
        optimizer.set_weights([5, np.ones(3)])
    assert int(optimizer.iterations) == 0


def fitted(optimizer, *callbacks):
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential([layers.Embedding(4, 3, input_length=1), layers.Dense(3)])
    model.compile(optimizer, "mse")
    options = {"epochs": 2, "batch_size": 2, "shuffle": False, "verbose": 0}
    model.fit(np.arange(4)[:, None], START[:, None], callbacks=list(callbacks), **options)
    return model


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_keras_2_compiles_and_fits_with_them(policy):
    halving = tf_keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        ours, theirs = (fitted(optimizer, halving) for optimizer in both("Adam", 0.1))
    finally:
        tf_keras.mixed_precision.set_global_policy(None)
    assert type(getattr(ours.optimizer, "inner_optimizer", ours.optimizer)) is Adam
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-5)
    assert_close([ours.optimizer.lr, ours.optimizer.beta_1], [0.025, 0.9])


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize("name", ["model.h5", "model.keras", "saved_model"])
def test_keras_2_saves_and_loads_a_model_that_was_compiled_with_them(name, tmp_path):
    loaded = []
    for index, optimizer in enumerate(both("Adam", 0.1)):
        fitted(optimizer).save(path := tmp_path / f"{index}{name}")
        model = tf_keras.models.load_model(path)
        model.train_on_batch(np.arange(4)[:, None], START[:, None])
        loaded.append(model.get_weights())
    assert_close(*loaded, 1e-5)


@pytest.mark.slow
def test_they_need_only_tensorflow_and_suit_a_keras_2_that_is_imported_later():
    run_python("""
        import sys
        import tensorflow as tf
        from keepstep.optim.tensorflow import Adam

        weight, optimizer = tf.Variable(1.0), Adam(0.5)
        optimizer.minimize(lambda: weight, [weight])
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            in_graph = Adam()
            op = in_graph.minimize(tf.Variable(1.0) * 2)
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(op)
            assert in_graph.get_weights()[0] == 1
        assert not {"tf_keras", "torch"} & sys.modules.keys()
        import tf_keras

        assert tf_keras.optimizers.get(optimizer) is optimizer
    """)
