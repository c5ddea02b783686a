import json

import numpy as np
import pytest

import keepstep
from keepstep.integrations.keras import CheckpointManagerCallback, load_model
from tests.keras.fitting import PACKAGES, X, Y, assert_same_run
from tests.support.compare import assert_same
from tests.support.files import edit_manifest

pytestmark = pytest.mark.slow


def cube(x):
    return x * x * x


def wide(K, layer):
    given = K.Input((3,))
    return K.Model(given, K.layers.Dense(2)(layer(given)))


def test_a_model_is_rebuilt_compiled_and_trains_on(K, run):
    given = K.Input((3,), name="given")
    hidden = K.Sequential(
        [K.layers.Dense(4, "relu", kernel_regularizer="l2"), K.layers.BatchNormalization()]
    )(given)
    model = K.Model(given, K.layers.Dense(2)(hidden * 2 + 1))
    rate = K.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(K.optimizers.Adam(rate), "huber", metrics=["mse", K.metrics.MeanAbsoluteError()])
    arguments = {"batch_size": 8, "shuffle": False, "verbose": 0}
    model.fit(X, Y, epochs=2, callbacks=[CheckpointManagerCallback(model, run)], **arguments)

    loaded = load_model(run)
    assert [layer.name for layer in loaded.layers] == [layer.name for layer in model.layers]
    assert_same(loaded.predict(X, verbose=0), model.predict(X, verbose=0))
    histories = [each.fit(X, Y, epochs=2, **arguments).history for each in (loaded, model)]
    assert list(histories[0].items()) == list(histories[1].items())
    assert_same_run(loaded, model)


def test_custom_parts_come_only_from_custom_objects_or_the_registry(K, path):
    class Doubled(K.layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    model = K.Sequential([K.Input((3,)), Doubled(2), K.layers.Activation(cube)])
    keepstep.save(path, {"net": model, "step": 3})
    with pytest.raises(
        keepstep.UnsupportedError, match=r"names the (class 'Doubled'|function 'cube').*custom_obj"
    ):
        load_model(path)
    with pytest.raises(keepstep.UnsupportedError, match="names the function 'cube'"):
        load_model(path, {"Doubled": Doubled})
    expected = model.predict(X, verbose=0)
    assert_same(
        load_model(path, {"Doubled": Doubled, "cube": cube}).predict(X, verbose=0), expected
    )
    with K.utils.custom_object_scope({"Doubled": Doubled, "cube": cube}):
        assert_same(load_model(path).predict(X, verbose=0), expected)


def test_a_stored_lambda_is_refused_and_its_weights_still_restore(K, path):
    model = wide(K, K.layers.Lambda(lambda x: x + 1))
    keepstep.save(path, model)
    with pytest.raises(keepstep.UnsupportedError, match="a lambda, which is code"):
        load_model(path)
    other = wide(K, K.layers.Lambda(lambda x: x + 1))
    keepstep.Checkpoint(other).restore(path).assert_consumed()
    assert_same(other.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    "part",
    [
        {"module": "this", "class_name": "Dense", "config": {}, "registered_name": None},
        {"module": "keras.utils", "class_name": "function", "config": "get_file"},
        {"module": "keras.layers", "class_name": "TFSMLayer", "config": {"filepath": "model"}},
        {"module": "keras.callbacks", "class_name": "CSVLogger", "config": {"filename": "log"}},
        {"class_name": "TFOpLambda", "config": {"function": "io.read_file"}},
    ],
    ids=lambda part: part["class_name"],
)
def test_a_config_that_names_anything_else_is_refused(K, path, part):
    keepstep.save(path, wide(K, K.layers.Dense(1)))

    def edit(head, body):
        config = json.loads(body["nodes"][0]["info"]["config"])
        config["config"]["layers"].append(part)
        body["nodes"][0]["info"]["config"] = json.dumps(config)

    edit_manifest(path, edit)
    with pytest.raises(keepstep.UnsupportedError, match="Not rebuilding the model"):
        load_model(path)


def test_one_of_several_models_is_selected(K, path):
    models = {name: wide(K, K.layers.Dense(1)) for name in ("critic", "actor")}
    keepstep.save(path, models)
    with pytest.raises(keepstep.UnsupportedError, match=r"2 Keras models.*\['actor', 'critic'\]"):
        load_model(path)
    assert_same(load_model(path, select="actor").get_weights(), models["actor"].get_weights())
    keepstep.save(path, {"w": X})
    with pytest.raises(keepstep.UnsupportedError, match="no Keras models"):
        load_model(path)


def operator_models():
    import tensorflow as tf
    import tf_keras

    def scalar():
        return tf_keras.Input((), dtype="int32", batch_size=1)

    table, one = tf.reshape(tf.range(24.0), (2, 3, 4)), np.array([1], "int32")
    stop = scalar()
    yield tf_keras.Model(stop, table[: stop[0]]), one
    index = scalar()
    yield tf_keras.Model(index, table[index[0]]), one
    inputs = [tf_keras.Input((3, 8)), scalar(), scalar(), scalar()]
    cut = inputs[0][..., inputs[1][0] : inputs[2][0] : inputs[3][0]]
    yield tf_keras.Model(inputs, cut), [np.arange(24.0).reshape(1, 3, 8), one, one * 7, one * 2]
    for stack in (tf.stack, lambda x: tf.stack([x, x])):
        given = tf_keras.Input((3,))
        yield tf_keras.Model(given, stack(given)), X[:1]


if "tf_keras" in PACKAGES:

    @pytest.mark.filterwarnings("ignore:Passing a single Tensor to tf.stack")
    def test_tf_keras_operator_layers_are_rebuilt(path):
        for model, inputs in operator_models():
            loaded = load_model(keepstep.save(path, model))
            assert [each.name for each in loaded.layers] == [each.name for each in model.layers]
            assert_same(loaded(inputs).numpy(), model(inputs).numpy())
            assert_same(loaded.predict(inputs, verbose=0), model.predict(inputs, verbose=0))


@pytest.mark.parametrize("built", ["before", "by a call", "by load_model"])
def test_an_adapted_normalization_computes_with_the_saved_statistics(K, path, built):
    x = np.arange(12, dtype="float32").reshape(4, 3)
    saved, fresh = (K.Sequential([K.layers.Normalization()]) for _ in range(2))
    saved.layers[0].adapt(x)
    expected = saved.predict(x, verbose=0)
    keepstep.Checkpoint(model=saved).write(path)
    if built == "before":
        fresh(x)
    if built == "by load_model":
        fresh = load_model(path)
    else:
        keepstep.Checkpoint(model=fresh).restore(path)
    if built == "by a call":
        fresh(x)
    np.testing.assert_array_equal(fresh.predict(x, verbose=0), expected)
