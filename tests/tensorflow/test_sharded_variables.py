"""A `ShardedVariable` and its slots are saved whole, and restored onto any number of shards."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep
from keepstep import Checkpoint

ShardedVariable = tf.__internal__.distribute.ShardedVariable
VALUES = np.arange(21, dtype="float32").reshape(7, 3)
OPTIMIZERS = {
    "keepstep": keepstep.optim.tensorflow.Adam,
    "legacy": tf_keras.optimizers.legacy.Adam,
    "tf_keras": tf_keras.optimizers.Adam,
    "tf1": tf.compat.v1.train.AdamOptimizer,
}


def split(values, count):
    """A variable with `count` shards, or a plain one for 0."""
    if not count:
        return tf.Variable(values)
    parts = enumerate(np.array_split(values, count))
    return ShardedVariable([tf.Variable(part, name=f"table/part_{index}") for index, part in parts])


def start(make, count, values, library=keepstep):
    model = tf.Module()
    model.table, model.bias = split(values, count), tf.Variable(values[0])
    return library.Checkpoint(model=model, optimizer=make(0.1))


def step(ckpt):
    weights = ckpt.model.trainable_variables
    ckpt.optimizer.apply_gradients([(tf.cos(weight), weight) for weight in weights])
    return ckpt.model.table.numpy()


@pytest.mark.parametrize(("saved", "live"), [*itertools.product((0, 2, 9), (0, 1, 3))])
def test_the_number_of_shards_may_change(saved, live, path):
    new = Checkpoint(table=split(0 * VALUES, live))
    new.restore(Checkpoint(table=split(VALUES, saved)).write(path)).assert_consumed()
    assert np.array_equal(new.table.numpy(), VALUES)
    assert np.array_equal(keepstep.load(path)["table"], VALUES)


@pytest.mark.parametrize("blocking", [True, False])
def test_chunks_and_shards_need_not_line_up(blocking, path):
    values = np.random.default_rng(0).random((70_001, 67), "float32")  # This is two chunks.
    old, new = (Checkpoint(table=split(v, n)) for v, n in ((values, 3), (0 * values, 5)))
    old.write(path, blocking=blocking)
    old.table.assign(0 * values)
    old.wait()
    new.restore(path)
    assert np.array_equal(new.table * 1, values)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(("saved", "live"), [(2, 2), (2, 3), (3, 0), (0, 2)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_slots_follow_onto_other_shards(name, saved, live, is_built, path):
    old, new = start(OPTIMIZERS[name], saved, VALUES), start(OPTIMIZERS[name], live, 0 * VALUES)
    step(old)
    if is_built:
        step(new)
    status = new.restore(old.write(path))
    np.testing.assert_allclose(step(new), step(old), rtol=1e-6)
    status.assert_consumed()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_from_before_the_first_step_resets_sharded_slots(name, path):
    ckpt = start(OPTIMIZERS[name], 2, VALUES)
    ckpt.write(path)
    first = step(ckpt)
    step(ckpt)
    ckpt.restore(path)
    assert np.array_equal(step(ckpt), first)


@pytest.mark.parametrize(
    ("first", "second", "restoring"),
    [
        ("keepstep", "legacy", keepstep),
        ("legacy", "keepstep", keepstep),
        ("legacy", "keepstep", tf.train),
    ],
)
def test_tensorflows_own_checkpoints_reshard_too(first, second, restoring, path):
    old = start(OPTIMIZERS[first], 2, VALUES, tf.train)
    new = start(OPTIMIZERS[second], 3, 0 * VALUES, restoring)
    step(old)
    new.read(old.write(str(path)))
    np.testing.assert_allclose(step(new), step(old), rtol=1e-6)


def test_graph_mode_is_refused_with_the_remedy(path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        table = split(VALUES, 2)
        session.run([shard.initializer for shard in table.variables])
        with pytest.raises(keepstep.UnsupportedError, match="'table'.*Track its `variables`"):
            Checkpoint(table=table).write(path)
        shards = keepstep.load(keepstep.save(path, table.variables))
    assert np.array_equal(np.concatenate(shards), VALUES)


def test_another_shape_is_a_mismatch_and_a_template_is_copied(path):
    keepstep.save(path, {"table": split(VALUES, 2)})
    with pytest.raises(keepstep.MismatchError, match=r"table: live float32\[6, 3\]"):
        Checkpoint(table=split(VALUES[:6], 2)).restore(path)
    like = {"table": split(0 * VALUES, 3)}
    loaded = keepstep.load(path, like=like)["table"]
    assert (len(loaded.variables), like["table"].numpy().any()) == (3, False)
    assert np.array_equal(loaded.numpy(), VALUES)
