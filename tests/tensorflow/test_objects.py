import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keepstep
from tests.specimens import of_tensorflow
from tests.support.compare import assert_same

v1, legacy = tf.compat.v1, tf_keras.optimizers.legacy


def step(optimizer, weights):
    optimizer.apply_gradients([(weight * weight + 1, weight) for weight in weights])
    return [weight.numpy() for weight in weights]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (300, 300)])
def test_variables_and_tensors_keep_their_bits(path, dtype, shape):
    value = tf.cast(np.random.randint(0, 9, shape), dtype)
    keepstep.save(path, {"variable": tf.Variable(value), "tensor": value})
    variable = tf.Variable(tf.zeros_like(value))
    ckpt, read_before = (
        keepstep.Checkpoint(variable=variable, tensor=variable.value()),
        variable.value(),
    )
    ckpt.restore(path).assert_consumed()
    for found in (variable, ckpt.tensor, keepstep.load(path, framework="tensorflow")["tensor"]):
        assert_same(found.numpy(), value.numpy())
    assert not read_before.numpy().any()


def test_strings_tables_generators_and_variables_that_change_shape(path):
    def make(word, seed):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert(tf.constant([word]), tf.constant([seed], tf.int64))
        return keepstep.Checkpoint(
            words=tf.Variable([[word, b""], [b"\0", word]]),
            log=tf.Variable([1.0] * seed, shape=[None]),
            table=table,
            rng=tf.random.Generator.from_seed(seed),
            step=tf.Variable(seed),
        )

    saved, live = make(b"\xff\0", 3), make(b"other", 1)
    live.restore(saved.write(path)).assert_consumed()
    assert live.words.numpy().tolist() == saved.words.numpy().tolist()
    assert live.log.numpy().tolist() == [1, 1, 1]
    assert live.table.lookup(tf.constant([b"\xff\0", b"other"])).numpy().tolist() == [3, -1]
    assert_same(live.rng.normal([2]).numpy(), saved.rng.normal([2]).numpy())
    keepstep.Checkpoint(step=live.step).restore(keepstep.save(path, {"step": 7}))
    assert live.step.numpy() == 7


def test_a_shuffled_iterator_goes_on_from_its_next_element(path):
    def data():
        return (
            tf.data.Dataset.range(20).shuffle(8).map(lambda x: x * 2).repeat(3).batch(3).prefetch(2)
        )

    iterator, fresh = iter(data()), iter(data())
    next(iterator), next(iterator)
    keepstep.Checkpoint(data=fresh).restore(keepstep.save(path, {"data": iterator}))
    assert [next(fresh).numpy().tolist() for _ in range(4)] == [
        next(iterator).numpy().tolist() for _ in range(4)
    ]
    with pytest.raises(keepstep.UnsupportedError, match=r"'data': a dataset has no position"):
        keepstep.save(path, {"data": data()})
    generated = tf.data.Dataset.from_generator(
        lambda: range(3), output_signature=tf.TensorSpec((), "int32")
    )
    with pytest.raises(keepstep.UnsupportedError, match="'data': TensorFlow cannot read its state"):
        keepstep.save(path, {"data": iter(generated)})


def test_the_global_generator_is_part_of_the_random_state(path):
    generator = tf.random.get_global_generator()
    ckpt = keepstep.Checkpoint(rng=keepstep.RandomState())
    ckpt.write(path)
    expected = generator.normal([3]).numpy()
    ckpt.restore(path)
    assert_same(generator.normal([3]).numpy(), expected)


@pytest.mark.parametrize(
    "make",
    [
        legacy.Adam,
        legacy.Nadam,
        tf_keras.optimizers.Adam,
        tf_keras.optimizers.Adafactor,
        v1.train.AdamOptimizer,
        v1.train.AdagradOptimizer,
    ],
)
@pytest.mark.parametrize("with_model", [True, False])
def test_slots_follow_their_weight_or_else_its_position(path, make, with_model):
    def build():
        return {
            name: tf.Variable([[start, 2.0]]) for name, start in (("a", 1.0), ("b", -3.0))
        }, make(0.1)

    (weights, optimizer), (fresh, new) = build(), build()
    step(optimizer, list(weights.values()))
    if with_model:
        saved = keepstep.save(path, {"weights": weights, "optimizer": optimizer})
        status = keepstep.Checkpoint(weights=fresh, optimizer=new).restore(saved)
    else:
        status = keepstep.Checkpoint(optimizer=new).restore(
            keepstep.save(path, {"optimizer": optimizer})
        )
        for name in weights:
            fresh[name].assign(weights[name])
    order = -1 if with_model else 1
    assert_same(
        step(new, list(fresh.values())[::order])[::order], step(optimizer, list(weights.values()))
    )
    status.assert_consumed()


@pytest.mark.parametrize("make", [legacy.Adam, tf_keras.optimizers.Adam, v1.train.AdamOptimizer])
def test_a_variable_that_only_the_optimizer_trains_is_restored(path, make):
    def build(start):
        weights, optimizer = [tf.Variable([start, 2.0]) for _ in range(2)], make(0.1)
        step(optimizer, weights)
        return keepstep.Checkpoint(weight=weights[0], optimizer=optimizer), weights

    (old, weights), (new, fresh) = build(1.0), build(-3.0)
    new.restore(old.write(path)).assert_consumed()
    assert_same(step(new.optimizer, fresh), step(old.optimizer, weights))


def test_a_hyperparameter_is_restored_when_it_is_first_read(path):
    optimizer, weight = legacy.Adam(0.1, beta_1=0.5), tf.Variable(1.0)
    step(optimizer, [weight])
    fresh = legacy.Adam()
    saved = keepstep.save(path, {"weight": weight, "optimizer": optimizer})
    keepstep.Checkpoint(weight=weight, optimizer=fresh).restore(saved)
    assert (fresh.beta_1.numpy(), fresh.iterations.numpy()) == (0.5, 1)


def test_another_optimizer_or_other_slots_are_a_mismatch(path):
    weight, adam, amsgrad = tf.Variable(1.0), legacy.Adam(), legacy.Adam(amsgrad=True)
    step(adam, [weight]), step(amsgrad, [weight])
    keepstep.save(path, {"weight": weight, "optimizer": adam})
    with pytest.raises(keepstep.MismatchError, match="live SGD, saved Adam"):
        keepstep.Checkpoint(weight=weight, optimizer=legacy.SGD()).restore(path)
    with pytest.raises(
        keepstep.MismatchError, match=r"live slots \['m', 'v', 'vhat'\], saved \['m', 'v'\]"
    ):
        keepstep.Checkpoint(weight=weight, optimizer=amsgrad).restore(path)


def test_a_late_variable_that_does_not_fit_raises_where_it_is_made(path):
    model, wider = of_tensorflow.Lazy(0, 4), of_tensorflow.Lazy(1, 5)
    model(tf.zeros((1, 3)))
    keepstep.Checkpoint(wider).restore(keepstep.save(path, model))
    for twin in (copy.deepcopy(wider), pickle.loads(pickle.dumps(wider.kernels))):
        assert twin is not wider
    with pytest.raises(keepstep.MismatchError, match=r"kernels/0: live float32\[3, 5\]"):
        wider(tf.zeros((1, 3)))


def test_a_saver_uses_the_variables_own_names(path):
    with tf.name_scope("scope"):
        first, second = tf.Variable(1.0, name="v1"), tf.Variable(2.0, name="v2")
    saver = keepstep.Saver([first, second, first])
    saver.save(path)
    assert keepstep.load(path).keys() == {"scope/v1", "scope/v2"}
    first.assign(5.0)
    saver.restore(path)
    assert first.numpy() == 1
    with pytest.raises(ValueError, match="Two different variables are called 'v'"):
        keepstep.Saver([tf.Variable(1, name="v"), tf.Variable(1, name="v")]).save(path)
    with pytest.raises(keepstep.NotFoundError, match="v1 not found in checkpoint"):
        keepstep.Saver([tf.Variable(1.0, name="v1")]).restore(path)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_new_variable_has_its_saved_value_also_in_a_traced_function(path, wrap):
    keepstep.Saver({"ckpt/v1": tf.Variable(3.0)}).save(path)

    def reader(name, made):
        def read():
            made or made.append(tf.Variable(1.0, name=name))
            return made[0] * 2

        return wrap(read)

    with keepstep.restore_variables_on_create(path, lambda name: f"ckpt/{name}"):
        assert reader("v1", [])().numpy() == 6
    with (
        keepstep.restore_variables_on_create(path),
        pytest.raises(keepstep.NotFoundError, match="v1 not found"),
    ):
        reader("v1", [])()


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: v1.train.AdamOptimizer(0.1), 4),
        (lambda: v1.train.MomentumOptimizer(0.1, 0.9), 1),
        (lambda: v1.train.RMSPropOptimizer(0.1), 2),
        (lambda: v1.train.GradientDescentOptimizer(0.1), 0),
        (lambda: legacy.Adam(0.1), 3),
        (lambda: tf_keras.optimizers.RMSprop(0.1), 2),
    ],
)
def test_a_step_repeats_through_a_saver_with_the_optimizers_variables(path, make, count):
    weights, optimizer = [tf.Variable([1.0, 2.0], name="w")], make()
    step(optimizer, weights)
    variables = keepstep.get_optimizer_variables(optimizer)
    assert len(variables) == count
    saver = keepstep.Saver(weights + variables)
    saver.save(path)
    expected = step(optimizer, weights)
    saver.restore(path)
    assert_same(step(optimizer, weights), expected)
