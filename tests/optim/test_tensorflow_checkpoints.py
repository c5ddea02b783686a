"""A run continues exactly with `keepstep.optim.tensorflow`, whichever library saved it."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import keepstep
from keepstep import optim
from keepstep.integrations.keras import CheckpointManagerCallback
from keepstep.optim.tensorflow import SGD, Adam, RMSprop

v1, legacy = tf.compat.v1, tf_keras.optimizers.legacy
RULES = {"Adam": {"amsgrad": True}, "SGD": {"momentum": 0.9}, "RMSprop": {"centered": True}}
# The library that saves, the format, and the library that restores.
ROUTES = {
    "keepstep": (keepstep, {}, keepstep),
    "tensorflow": (tf.train, {}, tf.train),
    "from tensorflow": (tf.train, {}, keepstep),
    "to tensorflow": (
        keepstep,
        {"options": keepstep.CheckpointOptions(format="tensorflow")},
        tf.train,
    ),
}


def job(library, optimizer, start, *, traced=False):
    weights = [tf.Variable([start, 2.0]), tf.Variable([[3.0], [start]])]

    def step():
        optimizer.minimize(lambda: tf.reduce_sum(weights[0] ** 2 * weights[1]), weights)

    checkpoint = library.Checkpoint(weights=weights, optimizer=optimizer)
    return checkpoint, tf.function(step) if traced else step


def values(checkpoint):
    return np.concatenate([weight.numpy().ravel() for weight in checkpoint.weights])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", RULES)
def test_each_continues_the_others_checkpoint(name, route, path):
    saving, options, restoring = ROUTES[route]
    ours, theirs = getattr(optim.tensorflow, name), getattr(legacy, name)
    pairs = (ours, ours), (theirs, ours), (ours, theirs)
    for (first, second), traced in itertools.product(pairs, (False, True)):
        old, step = job(saving, first(0.05, decay=0.5, **RULES[name]), 1.0)
        step(), step()
        saved = old.write(str(path), **options)
        step(), step()
        new, step = job(restoring, second(0.7, decay=0.5, **RULES[name]), 5.0, traced=traced)
        status = new.read(saved)
        step(), step()
        status.assert_consumed()
        assert int(new.optimizer.iterations) == 4
        np.testing.assert_allclose(
            values(new), values(old), atol=0 if first is second else 1e-6, rtol=0
        )


@pytest.mark.parametrize("library", [keepstep, tf.train])
def test_slots_are_restored_when_they_are_created_in_graph_mode(library, path):
    found = []
    for saved in (None, f"{path}-1"):
        with tf.Graph().as_default(), v1.Session() as session:
            weight, optimizer = tf.Variable([1.0, 2.0]), Adam(0.1)
            checkpoint = library.Checkpoint(weight=weight, optimizer=optimizer)
            status = checkpoint.restore(saved)
            op = optimizer.minimize(weight**3)
            status.initialize_or_restore(session)
            if saved is None:
                session.run(op)
                checkpoint.save(str(path))
            session.run(op)
            found.append([*session.run(weight), *np.hstack(optimizer.get_weights())])
    assert found[0] == found[1]


def test_a_learning_rate_that_is_set_after_a_restore_stays(path):
    old, step = job(keepstep, Adam(0.5, beta_1=0.25), 1.0)
    step()
    new, step = job(keepstep, Adam(), 1.0)
    new.restore(old.write(path))
    new.optimizer.lr = 0.125
    step()
    assert (float(new.optimizer.lr), float(new.optimizer.beta_1)) == (0.125, 0.25)


def test_a_checkpoint_from_before_the_first_step_resets_the_optimizer(path):
    checkpoint, step = job(keepstep, Adam(0.1), 1.0)
    checkpoint.write(path)
    step()
    first = values(checkpoint)
    step()
    checkpoint.restore(path)
    step()
    assert values(checkpoint).tolist() == first.tolist()


def test_a_counter_of_ones_own_is_saved_and_continues_kerass_checkpoint(path):
    def start(make, tracked):
        checkpoint, step = job(keepstep, make(0.1), 1.0)
        checkpoint.optimizer.iterations = count = tf.Variable(0, dtype=tf.int64)
        if tracked:
            checkpoint.global_step = count
        return checkpoint, step

    for make, tracked in (Adam, False), (legacy.Adam, True):
        (old, step), (new, new_step) = start(make, tracked), start(Adam, tracked)
        step()
        new.restore(old.write(path))
        step(), new_step()
        np.testing.assert_allclose(values(new), values(old), atol=1e-6)


@pytest.mark.parametrize("other", [Adam, lambda: SGD(momentum=0.9, variant="tf1")])
def test_state_that_means_something_else_is_refused(other, path):
    old, step = job(keepstep, SGD(momentum=0.9), 1.0)
    step()
    with pytest.raises(keepstep.MismatchError, match="optimizer"):
        job(keepstep, other(), 1.0)[0].restore(old.write(path))


@pytest.mark.parametrize("variant", ["legacy", "current", "tf1"])
def test_a_run_moves_to_pytorch_with_its_variant(variant, path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    optimizer, layer = RMSprop(0.1, momentum=0.5, variant=variant), torch.nn.Linear(1, 1)
    optimizer.minimize(lambda: model(tf.ones((1, 1))), model.weights)
    moved = optim.RMSprop(layer.parameters(), variant=variant)
    keepstep.save(path, {"model": model, "optimizer": optimizer})
    keepstep.migrate.to_torch(path, layer, optimizer=moved)
    assert (moved.variant, moved.momentum, int(moved.iterations)) == (variant, 0.5, 1)


def test_a_loss_scale_optimizer_around_one_is_restored(path):
    wrap = tf_keras.mixed_precision.LossScaleOptimizer
    for library in keepstep, tf.train:
        old, step = job(library, wrap(legacy.Adam(0.1)), 1.0)
        new, new_step = job(library, wrap(Adam()), 5.0)
        step()
        status = new.read(old.write(f"{path}-{library is keepstep}"))
        step(), new_step()
        status.assert_consumed()
        np.testing.assert_allclose(values(new), values(old), atol=1e-6)


def test_the_slots_of_keras_3_weights_follow_them(path):
    def start():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)])
        return keepstep.Checkpoint(model=model, optimizer=Adam(0.1))

    def step(ckpt, order):
        ckpt.optimizer.minimize(lambda: ckpt.model(tf.eye(2)) ** 2, ckpt.model.weights[::order])
        return [array.tolist() for array in ckpt.model.get_weights()]

    old, new = start(), start()
    step(old, 1)
    status = new.restore(old.write(path))
    assert step(new, -1) == step(old, 1)
    status.assert_consumed()


def test_a_managed_run_resumes_exactly_and_without_a_warning(run):
    def train(until):
        checkpoint, step = job(keepstep, Adam(optim.CosineDecay(0.1, 9)), 1.0, traced=True)
        when = keepstep.policies.EverySteps(4)
        with keepstep.CheckpointManager(checkpoint, run, when=when) as manager:
            manager.restore_or_initialize()
            for number in range(int(checkpoint.optimizer.iterations), until):
                step()
                manager.save(number + 1)
        return values(checkpoint).tolist(), manager.resume_check.verdict

    assert train(7)[0] == (resumed := train(7))[0]
    assert resumed[1] == "exact"


def test_fit_resumes_exactly(tmp_path):
    def fit(folder, epochs):
        tf_keras.utils.set_random_seed(0)
        model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(4,))])
        model.compile(Adam(0.1), "mse")
        callback = CheckpointManagerCallback(model, tmp_path / folder)
        options = {"epochs": epochs, "initial_epoch": callback.initial_epoch, "shuffle": False}
        model.fit(np.eye(4), np.ones((4, 2)), 2, callbacks=[callback], verbose=0, **options)
        return [array.tolist() for array in model.get_weights()]

    fit("broken", 2)
    assert fit("broken", 4) == fit("whole", 4)


@pytest.mark.parametrize("library", [optim, optim.tensorflow])
def test_only_tf1s_plain_gradient_descent_gives_a_saver_no_variables(library):
    def count(**arguments):
        optimizer = library.SGD(**arguments)
        optimizer.iterations = 3
        return len(keepstep.get_optimizer_variables(optimizer))

    assert count(variant="tf1") == 0
    assert count() == count(variant="tf1", decay=0.1) == 1
    assert count(variant="tf1", learning_rate=optim.CosineDecay(0.1, 9)) == 1
    changed = library.SGD(variant="tf1")
    changed.decay, changed.iterations = 0.1, 3
    assert len(keepstep.get_optimizer_variables(changed)) == 1
