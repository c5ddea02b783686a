"""A layer without weights, added, removed or moved, shifts no other layer's values."""

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint

X = np.ones((1, 3), "float32")


def stack(K, letters, built=True):
    class Custom(K.layers.Layer):
        def build(self, shape):
            pass

        def call(self, x):
            return x

    makers = {
        "W": lambda: K.layers.Dense(3),
        "a": lambda: K.layers.Activation("linear"),
        "c": Custom,
        "d": lambda: K.layers.Dropout(0.1),
        "r": lambda: K.layers.Reshape((3,)),
    }
    return K.Sequential([*[K.Input((3,))] * built, *(makers[letter]() for letter in letters)])


def assert_same_outputs(new, old):
    np.testing.assert_array_equal(new.predict_on_batch(X), old.predict_on_batch(X))


CHANGES = [("WW", "aWW"), ("WW", "WaraW"), ("aWW", "WW"), ("WWa", "aWW"), ("WW", "cWW")]
CHANGES += [("WdW", "aWadW"), ("cWW", "cWW")]


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize(("saved", "live"), CHANGES)
def test_no_argument_is_needed(K, saved, live, built, path):
    old, new = stack(K, saved), stack(K, live, built)
    status = Checkpoint(model=new).restore(Checkpoint(model=old).write(path))
    assert_same_outputs(new, old)
    status.assert_consumed()


def test_only_a_new_dropouts_own_seeds_are_missing(K, path):
    old, new = stack(K, "WdW"), stack(K, "dWdW")
    status = Checkpoint(model=new).restore(Checkpoint(model=old).write(path), partial=True)
    [missing] = status.missing
    assert "generator" in missing
    assert not status.pending
    assert_same_outputs(new, old)


def test_a_new_layer_with_weights_is_still_a_mismatch(K, path):
    Checkpoint(model=stack(K, "WW")).write(path)
    with pytest.raises(keepstep.MismatchError, match="kernel"):
        Checkpoint(model=stack(K, "aWWW")).restore(path)


def test_layers_that_are_added_after_the_restore(K, path):
    old, new = stack(K, "WW"), K.Sequential([K.Input((3,))])
    status = Checkpoint(model=new).restore(Checkpoint(model=old).write(path))
    for layer in (K.layers.Activation("linear"), K.layers.Dense(3), K.layers.Dense(3)):
        new.add(layer)
    assert_same_outputs(new, old)
    status.assert_consumed()


def test_slots_follow(K, path):
    old, new = stack(K, "WW"), stack(K, "aWaW")
    for model in (old, new):
        model.compile("adam", "mse")
    old.train_on_batch(X, X)
    Checkpoint(model=new).restore(Checkpoint(model=old).write(path))
    for model in (old, new):
        model.train_on_batch(X, X)
    assert_same_outputs(new, old)


def test_branches_that_keras_then_lists_in_another_order(K, path):
    def branches(extra):
        x = K.Input((3,))
        left, right = K.layers.Dense(3, name="left")(x), K.layers.Dense(3, name="right")(x)
        right = K.layers.Activation("linear")(right) if extra else right
        return K.Model(x, K.layers.Concatenate()([left, right]))

    old, new = branches(False), branches(True)
    assert [model.layers[1].name for model in (old, new)] == ["left", "right"]
    Checkpoint(model=new).restore(Checkpoint(model=old).write(path)).assert_consumed()
    assert_same_outputs(new, old)


@pytest.mark.parametrize("built", [True, False])
def test_from_tensorflows_files(K, built, path):
    if K.backend.backend() != "tensorflow":
        pytest.skip("TensorFlow writes only its own variables.")
    import tensorflow as tf

    old, new = stack(K, "WW"), stack(K, "aWdW", built)
    status = Checkpoint(model=new).restore(tf.train.Checkpoint(model=old).write(str(path)))
    assert_same_outputs(new, old)
    status.assert_consumed()


def test_a_plain_tree_goes_by_position(K, run):
    old, new = stack(K, "dWdW"), stack(K, "dWdW")
    tree = keepstep.load(keepstep.save(f"{run}/model", old))
    Checkpoint(new).restore(keepstep.save(f"{run}/tree", tree)).assert_consumed()
    assert_same_outputs(new, old)
