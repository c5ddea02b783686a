"""A write in TensorFlow's format says what TensorFlow will not get from it, and only that."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep
from keepstep import Checkpoint, CheckpointManager, KeepstepWarning
from tests.support import codes
from tests.support.versions import has
from tests.support.warns import warns

OPTIONS = keepstep.CheckpointOptions("tensorflow")
STOCK = [
    (library, name)
    for library in (keras, tf_keras)
    for name, cls in vars(library.optimizers).items()
    if isinstance(cls, type)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap")
    and (name != "Muon" or has("keras", "3.12"))  # Before, it cannot step on TensorFlow.
]


@pytest.mark.parametrize(("library", "name"), STOCK)
def test_the_warning_comes_exactly_where_tensorflow_lacks_slots(library, name, path):
    def trained(gradient):
        layer, optimizer = library.layers.Dense(2), getattr(library.optimizers, name)()
        layer.build((None, 3))
        optimizer.apply_gradients([(tf.ones(w.shape) * gradient, w) for w in layer.weights])
        return {"layer": layer, "optimizer": optimizer}

    old, new = trained(1.0), trained(3.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KeepstepWarning)
        Checkpoint(**old).write(path, OPTIONS)
    tf.train.Checkpoint(**new).read(str(path)).expect_partial()
    pairs = zip(old["optimizer"].variables, new["optimizer"].variables, strict=True)
    is_whole = all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs)
    named = [codes.matches(one.message, "needs-keepstep", "optimizer/state") for one in caught]
    assert named == [True] * (not is_whole)


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (lambda: [1.0, 2.0], "x"),
        (lambda: "a name", "x"),
        (lambda: {"w": tf.Variable(1.0), "n": 3}, "x/n"),
        (lambda: Checkpoint(step=3), "x/step"),
        (lambda: keras.layers.StringLookup(vocabulary=["a"]), "x/vocabulary"),
    ],
)
@pytest.mark.parametrize("blocking", [True, False])
def test_a_run_is_told_once_and_keepstep_still_gets_it(make, lost, blocking, run):
    manager = CheckpointManager(Checkpoint(x=make()), run, options=OPTIONS, blocking=blocking)
    with warns("needs-keepstep", lost):
        manager.save()
    manager.save()
    manager.close()
    Checkpoint(x=make()).restore(run).assert_consumed()


def test_what_tensorflow_gets_draws_no_warning(path):
    ckpt = Checkpoint(step=3, nothing=None, empty=[], items=[tf.Variable("a"), tf.Variable(1.0)])
    ckpt.data, ckpt.dropout = iter(tf.data.Dataset.range(3)), keras.layers.Dropout(0.1)
    assert tf.train.list_variables(ckpt.write(path, OPTIONS))
