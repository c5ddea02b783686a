"""Layers that do not store their variables as they are, with Keras's loader as the reference."""

import keras
import numpy as np
import pytest

import keepstep
from keepstep.integrations.keras import load_model
from tests.support.compare import assert_same
from tests.support.files import edit_manifest

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
TOKENS = np.arange(8, dtype="int32").reshape(2, 4)


def outputs(model):
    return keras.ops.convert_to_numpy(model(TOKENS))


def build(seed, *, lora, mode=None, dtype=None):
    """A model with each kind of layer that takes LoRA, and no float variable at its first value."""
    layers = keras.layers
    stack = [
        layers.Embedding(8, 4, dtype=dtype),
        layers.Conv1D(4, 2, dtype=dtype),
        layers.EinsumDense("abc,cd->abd", (3, 4), bias_axes="d", dtype=dtype),
        layers.Dense(4, dtype=dtype),
        layers.Dense(2, use_bias=False, dtype=dtype),
    ]
    model, random = keras.Sequential([keras.Input((4,), dtype="int32"), *stack]), rng(seed)
    randomize(model.weights, random)
    if mode is not None:
        for layer in stack[2:] if mode == "float8" else (stack[0], *stack[2:]):
            layer.quantize(mode)
    for layer in stack if lora else ():
        layer.enable_lora(2)
    randomize([weight for weight in model.weights if "lora" in weight.name], random)
    return model


def rng(seed):
    return np.random.default_rng(seed)


def randomize(weights, random):
    for weight in weights:
        weight.assign(random.normal(size=weight.shape).astype("float32"))


def write(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(str(path))
    return str(path)


def assert_loads_as_in_keras(path, make):
    live, reference = make(), make()
    reference.load_weights(path)
    keepstep.Checkpoint(live).restore(path).assert_consumed()
    assert_same(live.get_weights(), reference.get_weights())
    assert_same(outputs(live), outputs(reference))


def assert_refused(path, live, words):
    before = live.get_weights()
    with pytest.raises(keepstep.MismatchError, match=words):
        keepstep.Checkpoint(live).restore(path)
    assert_same(live.get_weights(), before)


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])
@pytest.mark.parametrize(("saved", "live"), [(True, True), (True, False), (False, True)])
def test_lora_is_merged_and_zeroed_as_keras_does_it(saved, live, name, tmp_path):
    path = write(build(0, lora=saved), tmp_path / name)
    assert_loads_as_in_keras(path, lambda: build(1, lora=live))


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("live", [True, False])
def test_a_kernel_that_was_merged_in_mixed_precision_is_widened(live, dtype, tmp_path):
    path = write(build(0, lora=True, dtype=dtype), tmp_path / "m.weights.h5")
    assert_loads_as_in_keras(path, lambda: build(1, lora=live, dtype=dtype))


def test_the_older_format_keeps_the_factors(tmp_path):
    path = write(build(0, lora=True), tmp_path / "m.h5")
    assert_loads_as_in_keras(path, lambda: build(1, lora=True))


@pytest.mark.parametrize(
    ("mode", "lora"),
    [("int8", False), ("int8", True), ("int4", False), ("int4", True), ("float8", False)],
)
def test_quantized_layers_load_as_in_keras(mode, lora, tmp_path):
    if mode == "int4" and keras.__version__.startswith("3.10."):
        pytest.skip("Keras has int4 from version 3.11 on")
    path = write(build(0, lora=lora, mode=mode), tmp_path / "m.weights.h5")
    assert_loads_as_in_keras(path, lambda: build(1, lora=lora, mode=mode))


@pytest.mark.parametrize(("saved", "live"), [("int8", None), (None, "int8")])
def test_lora_does_not_hide_another_quantization(saved, live, tmp_path):
    path = write(build(0, lora=False, mode=saved), tmp_path / "m.weights.h5")
    assert_refused(path, build(1, lora=True, mode=live), "arguments that it had")


def test_the_optimizer_of_a_lora_model_is_restored(tmp_path):
    saved, live = build(0, lora=True), build(1, lora=True)
    for model in (saved, live):
        model.compile("adam", "mse", run_eagerly=True)
    saved.train_on_batch(TOKENS, np.ones((2, 3, 2)))
    status = keepstep.Checkpoint(live).restore(write(saved, tmp_path / "m.keras"))
    live.train_on_batch(TOKENS, np.ones((2, 3, 2)))
    status.assert_consumed()
    reference = keras.models.load_model(tmp_path / "m.keras")
    reference.train_on_batch(TOKENS, np.ones((2, 3, 2)))
    assert_same(live.get_weights(), reference.get_weights())


@pytest.mark.parametrize("mode", [None, "int8"])
def test_keepsteps_format_keeps_the_factors(mode, path):
    saved, live = build(0, lora=True, mode=mode), build(1, lora=True, mode=mode)
    keepstep.Checkpoint(model=saved).write(path)
    keepstep.Checkpoint(model=live).restore(path).assert_consumed()
    assert_same(live.get_weights(), saved.get_weights())
    assert_same(outputs(load_model(path)), outputs(saved))


# Keras 3.10 warns of this for any model with one input that it has rebuilt from its config.
@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_load_model_enables_lora_inside_an_attention_layer(path):
    attention = keras.layers.MultiHeadAttention(2, 2)
    x = keras.layers.Embedding(8, 4)(inputs := keras.Input((4,), dtype="int32"))
    saved = keras.Model(inputs, attention(x, x))
    attention.value_dense.enable_lora(2, lora_alpha=5)
    randomize(saved.weights, rng(0))
    saved.compile(keras.optimizers.Adam(), "mse")
    saved.train_on_batch(TOKENS, targets := np.ones((2, 4, 4)))
    loaded = load_model(keepstep.Checkpoint(model=saved).write(path))
    for model in (saved, loaded):
        model.train_on_batch(TOKENS, targets)
    assert_same(outputs(loaded), outputs(saved))

    def forget_lora(head, body):
        for node in body["nodes"]:
            (node.get("info") or {}).pop("lora", None)

    edit_manifest(path, forget_lora)
    with pytest.raises(keepstep.UnsupportedError, match="has LoRA at layers/2/value_dense"):
        load_model(path)


def test_load_model_does_not_drop_the_scales_of_an_inner_layer(path):
    attention = keras.layers.MultiHeadAttention(2, 2)
    inputs = keras.Input((4, 4))
    saved = keras.Model(inputs, attention(inputs, inputs))
    attention.value_dense.quantize("float8")
    with pytest.raises(keepstep.UnsupportedError, match="value_dense/.*config does not create"):
        load_model(keepstep.Checkpoint(model=saved).write(path))


def table(base, seed=0, K=keras):
    model = K.Sequential([K.Input((4,), dtype="int32"), K.layers.Embedding(8, 2), base(2)])
    randomize(model.weights, rng(seed))
    return model


class Transposed(keras.layers.Dense):
    def save_own_variables(self, store):
        store["weights"], store["offsets"] = keras.ops.transpose(self.kernel), self.bias

    def load_own_variables(self, store):
        self.kernel.assign(np.transpose(store["weights"]))
        self.bias.assign(store["offsets"])


class Halved(keras.layers.Dense):
    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.kernel.assign(self.kernel / 2)


@pytest.mark.parametrize("layer", [Transposed, Halved])
def test_a_layers_own_loader_decides_its_values(layer, tmp_path):
    path = write(table(layer), tmp_path / "m.weights.h5")
    assert_loads_as_in_keras(path, lambda: table(layer, 1))


def test_a_loader_that_changes_more_than_variables_is_refused(tmp_path):
    class Counting(keras.layers.Dense):
        def __init__(self, units):
            super().__init__(units)
            self.loads = []

        def load_own_variables(self, store):
            super().load_own_variables(store)
            self.loads.append(len(store))

    path = write(table(Counting), tmp_path / "m.weights.h5")
    assert_refused(path, live := table(Counting, 1), "(?s)sets loads when it loads.*with Keras")
    assert live.layers[1].loads == []


def test_a_loader_of_tf_keras_is_refused_since_it_cannot_be_tried(tmp_path):
    tf_keras = pytest.importorskip("tf_keras")

    class Ignoring(tf_keras.layers.Dense):
        def load_own_variables(self, store):
            pass

    path = write(table(Ignoring, K=tf_keras), tmp_path / "m.weights.h5")
    assert_refused(path, table(Ignoring, 1, tf_keras), "in its own way")


def test_the_weights_of_tf_idf_have_to_be_those_in_the_file(tmp_path):
    def weighted(idf):
        lookup = keras.layers.IntegerLookup(
            vocabulary=[1, 2], output_mode="tf_idf", idf_weights=idf
        )
        return keras.Sequential([keras.Input((4,), dtype="int32"), lookup, keras.layers.Dense(1)])

    path = write(weighted([1.0, 2.0]), tmp_path / "m.weights.h5")
    keepstep.Checkpoint(weighted([1.0, 2.0])).restore(path).assert_consumed()
    assert_refused(path, weighted([3.0, 2.0]), "other idf_weights")
