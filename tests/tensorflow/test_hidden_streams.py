"""A run that draws from TensorFlow's own streams is told so, and an exact one is not."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep
from keepstep import Checkpoint, CheckpointManager, RandomState
from tests.support import codes


@pytest.fixture(autouse=True)
def _unseeded_afterwards():
    yield
    tf.random.set_seed(None)


class Net(tf.Module):
    def __init__(self, noise):
        self.noise, self.weight = noise, None
        self.generator, self.dropout = (
            tf.random.Generator.from_seed(1),
            tf_keras.layers.Dropout(0.5),
        )

    def step(self):
        if self.weight is None:
            self.weight = tf.Variable(tf.random.normal([32]))
        self.weight.assign_add(self.noise(self))


NOISES = {
    "none": lambda net: tf.ones([32]),
    "generator": lambda net: net.generator.normal([32]),
    "normal": lambda net: tf.random.normal([32]),
    "nested": lambda net: tf.cond(
        tf.reduce_sum(net.weight) > 0,
        lambda: tf.random.uniform([32]),
        lambda: tf.random.normal([32]),
    ),
    "dropout": lambda net: tf.nn.dropout(tf.ones([32]), 0.5),
    "layer": lambda net: net.dropout(tf.ones([32]), training=True),
}


def train(folder, noise, is_traced, steps, seeds_each_step=False, **arguments):
    tf.random.set_seed(0)
    ckpt = Checkpoint(net=Net(NOISES[noise]), rng=RandomState(), step=0)
    if seeds_each_step:  # Or the first step after a restart would draw once more, to make it.
        ckpt.net.weight = tf.Variable(tf.zeros([32]))
    step = tf.function(ckpt.net.step) if is_traced else ckpt.net.step
    manager = CheckpointManager(ckpt, folder, **arguments)
    manager.restore_or_initialize()
    while ckpt.step < steps:
        if seeds_each_step:
            tf.random.set_seed(ckpt.step)
        step()
        ckpt.step += 1
        manager.save(ckpt.step)
    return ckpt.net.weight.numpy()


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("noise", NOISES)
def test_a_run_is_warned_once_if_and_only_if_its_resume_differs(noise, is_traced, run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", keepstep.KeepstepWarning)
        unbroken = train(run / "a", noise, is_traced, 4)
    train(run / "b", noise, is_traced, 2, harmless="rng")
    resumed = train(run / "b", noise, is_traced, 4, harmless="rng")
    told = [codes.matches(warning.message, "untracked-rng", "TensorFlow") for warning in caught]
    assert told == ([] if np.array_equal(resumed, unbroken) else [True])
    assert bool(told) == (noise not in ("none", "generator"))


def test_a_run_that_seeds_each_step_is_exact_and_not_warned(run):
    def go(folder, steps):
        return train(folder, "normal", False, steps, seeds_each_step=True)

    go(run / "b", 2)
    np.testing.assert_array_equal(go(run / "b", 4), go(run / "a", 4))


@pytest.mark.parametrize("noise", ["dropout", "generator"])
def test_the_warning_does_not_depend_on_a_tracked_random_state(noise, run):
    tf.random.set_seed(0)
    manager = CheckpointManager(Checkpoint(net=(net := Net(NOISES[noise]))), run)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(3):
            net.step()
            manager.save(step)
    assert [one.code for one in codes.ours(caught)] == ["untracked-rng"] * (noise == "dropout")
