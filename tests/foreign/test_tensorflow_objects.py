"""Training moves between real TensorFlow's checkpoints and keepstep's, in both directions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep
from tests.specimens import CATALOGUE, Run, of_keras, of_tensorflow
from tests.support.command import keepstep_command
from tests.support.compare import assert_same
from tests.support.warns import warns

pytestmark = pytest.mark.slow

TENSORFLOW = keepstep.CheckpointOptions("tensorflow")


def keras_2(optimizer):
    def make(seed, width):
        tf_keras.utils.set_random_seed(seed)
        given, layers = tf_keras.Input((3,)), tf_keras.layers
        hidden = layers.BatchNormalization()(layers.Dense(3)(layers.Dense(3)(given)) * 2)
        return of_tensorflow.run_of(tf_keras.Model(given, layers.Dense(2)(hidden)), optimizer())

    return make


class Attending(keras.Model):
    def __init__(self):
        super().__init__()
        self.attention, self._head = keras.layers.MultiHeadAttention(1, 2), keras.layers.Dense(2)
        self.seen = keras.metrics.Sum()

    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="random_normal")

    def call(self, x):
        return self.gain * self._head(self.attention(x[:, None], x[:, None])[:, 0])


def keras_3(model, optimizer):
    def make(seed, width):
        keras.utils.set_random_seed(seed)
        run = of_keras.compiled(made := model(), optimizer())
        made.run_eagerly = True

        def read():
            return [variable.numpy() for variable in (*made.weights, *made.optimizer.variables)]

        return Run(run.ckpt, run.step, read)

    return make


def with_operations():
    given, layers = keras.Input((3,)), keras.layers
    hidden = layers.Dropout(1e-9)(keras.ops.sin(layers.Dense(3)(given * 2)))
    return keras.Model(given, layers.Dense(2)(layers.BatchNormalization()(hidden)))


def stacked():
    return keras.Sequential(
        [keras.layers.Dense(3), keras.layers.Dropout(1e-9), keras.layers.Dense(2)]
    )


RUNS = {
    **{
        name: CATALOGUE[name]
        for name in (
            "tf_module_legacy_adam",
            "tf_template_v1_adam",
            "sonnet",
            "tf_keras_mixed_precision",
        )
    },
    "keras 2, sgd without slots": keras_2(lambda: tf_keras.optimizers.legacy.SGD(0.1, decay=0.5)),
    "keras 2, slots in lists": keras_2(lambda: tf_keras.optimizers.Adam(amsgrad=True)),
    "keras 2, no variables": keras_2(lambda: tf.compat.v1.train.GradientDescentOptimizer(0.1)),
    "keras 3, functional": keras_3(with_operations, lambda: keras.optimizers.Adam(use_ema=True)),
    "keras 3, sequential": keras_3(
        stacked, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 4.0)
    ),
    "keras 3, subclassed": keras_3(Attending, lambda: keras.optimizers.Nadam()),
}


def theirs(run):
    return tf.train.Checkpoint(**vars(run.ckpt))


@pytest.fixture(scope="module", params=RUNS)
def unbroken(request, tmp_path_factory):
    """A run that both libraries have saved at step 2, and its values at step 3."""
    folder, make = tmp_path_factory.mktemp("unbroken"), RUNS[request.param]
    run = make(0, 4).train(0, 2)
    run.by_tensorflow = theirs(run).save(str(folder / "theirs/ckpt"))
    run.by_keepstep = run.ckpt.save(folder / "ours/ckpt", options=TENSORFLOW)
    run.native = run.ckpt.write(folder / "native")
    run.at_2, run.at_3, run.fresh = run.values(), run.train(2, 3).values(), lambda: make(1, 4)
    return run


def test_a_new_run_continues_from_what_tensorflow_saved(unbroken):
    run = unbroken.fresh()
    status = run.ckpt.restore(unbroken.by_tensorflow)
    assert_same(run.train(2, 3).values(), unbroken.at_3)
    status.assert_consumed()
    assert run.ckpt.save_counter == 1


def test_tensorflow_consumes_what_keepstep_wrote_and_training_continues(unbroken):
    run = unbroken.fresh().train(0, 1)
    checkpoint = theirs(run)
    checkpoint.restore(unbroken.by_keepstep).assert_consumed()
    assert checkpoint.save_counter == 1
    assert_same(run.train(2, 3).values(), unbroken.at_3)


def test_every_conversion_between_the_two_formats_restores_in_both_libraries(unbroken, tmp_path):
    keepstep_command("convert", unbroken.by_tensorflow, tmp_path / "native")
    keepstep_command("convert", tmp_path / "native", tmp_path / "back", "--to", "tensorflow")
    keepstep_command("convert", unbroken.native, tmp_path / "there", "--to", "tensorflow")
    restores = [
        *((unbroken.ckpt.restore, tmp_path / name) for name in ("native", "back", "there")),
        (theirs(unbroken).read, str(tmp_path / "back")),
        (theirs(unbroken).restore, str(tmp_path / "there")),
    ]
    for restore, path in restores:
        unbroken.train(2, 3)
        restore(path).assert_consumed()
        assert_same(unbroken.values(), unbroken.at_2)


@pytest.mark.parametrize("name", ["keras 2, slots in lists", "keras 3, sequential"])
def test_a_save_straight_after_the_restore_carries_all_that_is_not_built_yet(name, tmp_path):
    old = RUNS[name](0, 4).train(0, 2)
    path = theirs(old).write(str(tmp_path / "theirs"))
    between, new = RUNS[name](1, 4), RUNS[name](2, 4)
    between.ckpt.restore(path)
    with warns("unclaimed-values"):
        between.ckpt.write(tmp_path / "ours")
    status = new.ckpt.restore(tmp_path / "ours")
    assert_same(new.train(2, 3).values(), old.train(2, 3).values())
    status.assert_consumed()


def test_slots_go_by_position_where_names_cannot_tell_the_weights_apart(tmp_path):
    def stepped(start):
        weights, adam = [tf.Variable([start]), tf.Variable([start + 1])], tf_keras.optimizers.Adam()
        adam.apply_gradients(zip([w * 1 for w in weights], weights, strict=True))
        return {"weights": weights, "adam": adam}

    old, new = stepped(1.0), stepped(5.0)
    path = tf.train.Checkpoint(**old).write(str(tmp_path / "ckpt"))
    keepstep.Checkpoint(**new).restore(path).assert_consumed()
    assert_same(*([v.numpy() for v in run["adam"].variables] for run in (new, old)))


def resources(words):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    table.insert(words, tf.range(1, len(words) + 1, dtype=tf.int64))
    iterator = iter(tf.data.Dataset.range(50).shuffle(10, seed=1))
    for _ in words:
        next(iterator)
    return {
        "table": table,
        "iterator": iterator,
        "word": tf.Variable(words[0]),
        "words": tf.Variable([words], shape=[1, None]),
        "lengths": tf.Variable(list(map(len, words)), shape=[None]),
    }


@pytest.mark.parametrize("route", ["theirs to ours", "ours to theirs", "converted"])
def test_iterators_tables_and_strings_move_too(route, tmp_path):
    old, new, path = resources(["é", "b\0", ""]), resources(["x"]), str(tmp_path / "ckpt")
    if route == "ours to theirs":
        keepstep.Checkpoint(**old).write(path, options=TENSORFLOW)
    else:
        tf.train.Checkpoint(**old).write(path)
    if route == "converted":
        keepstep_command("convert", path, path, "--to", "tensorflow", "--force")
    library = keepstep if route == "theirs to ours" else tf.train
    library.Checkpoint(**new).restore(path).assert_consumed()
    assert list(map(int, new["iterator"])) == list(map(int, old["iterator"]))
    assert new["table"].lookup(tf.constant(["b\0", "x"])).numpy().tolist() == [2, 0]
    for name in ("word", "words", "lengths"):
        assert np.array(new[name].numpy()).tolist() == np.array(old[name].numpy()).tolist()


def test_a_saved_models_variables_restore_into_the_model_that_it_was_made_from(tmp_path):
    old, new = (RUNS["keras 2, slots in lists"](seed, 4).ckpt.model for seed in (0, 1))
    tf.saved_model.save(old, str(tmp_path))
    for typed in (tmp_path, tmp_path / "saved_model.pb", tmp_path / "variables"):
        keepstep.Checkpoint(new).restore(typed).assert_consumed()
    assert_same(new.get_weights(), old.get_weights())


def test_slots_that_tensorflow_only_lists_are_loaded_and_never_taken_for_restored(tmp_path):
    old, new = (keras_3(stacked, keras.optimizers.Adafactor)(n, 4).train(0, 1) for n in (0, 1))
    path = theirs(old).write(str(tmp_path / "ckpt"))
    listed = keepstep.load(path, select="model/optimizer/_variables")
    assert_same(listed, [np.array(variable) for variable in old.ckpt.model.optimizer.variables])
    with pytest.raises(keepstep.MismatchError, match=r"live slots \['c', 'r', 'v'\], saved \[\]"):
        new.ckpt.restore(path)


def test_the_step_count_of_another_backend_is_written_as_tensorflow_has_it(tmp_path):
    old, new = (keras_3(stacked, keras.optimizers.SGD)(n, 4).train(0, 2 - n) for n in (0, 1))
    with keras.name_scope("as_on_jax"):
        old.ckpt.model.optimizer._iterations = keras.Variable(2, dtype="int32", trainable=False)
    theirs(new).restore(old.ckpt.write(tmp_path / "ckpt", options=TENSORFLOW))
    assert new.ckpt.model.optimizer.iterations.numpy() == 2


def test_a_layer_that_tensorflow_missed_is_an_error_and_rename_reaches_its_weights(path):
    class Listing(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.layers.Dense(2)]

        def call(self, x):
            return self.blocks[0](x)

    old, new = (keras_3(Listing, keras.optimizers.Adam)(n, 4).train(0, 1) for n in (0, 1))
    theirs(old).write(str(path))
    with pytest.raises(keepstep.MismatchError, match="model/blocks/0/kernel"):
        new.ckpt.restore(path)
    listed = "model/optimizer/_trainable_variables"
    rename = {"model/blocks/0/kernel": f"{listed}/0", "model/blocks/0/bias": f"{listed}/1"}
    new.ckpt.restore(path, rename=rename).assert_consumed()
    assert_same(new.values(), old.values())
