"""What `adapt` works out is state, in both Keras."""

import numpy as np
import pytest
import tensorflow as tf

import keepstep
from keepstep import Checkpoint
from keepstep.integrations.keras import load_model
from tests.support.processes import run_python
from tests.support.warns import warns

TEXTS = ["red red blue", "red grün"], ["blue blue red", "blue grün grün"]
RARER = TEXTS[0], [*TEXTS[1], "blue"]
WORDS = tuple(" ".join(texts).split() for texts in TEXTS)
NUMBERS = [[7], [7], [7], [3], [3], [9]], [[9], [9], [9], [7], [7], [3]]
FLOATS = [[0.0], [1.0], [2.0], [7.0]], [[5.0], [6.0], [8.0], [9.0]]
# The layer's class and arguments, two things to adapt it to, and inputs.
LAYERS = {
    "strings": ("StringLookup", {"mask_token": ""}, WORDS, [["red"], ["grün"], ["?"]]),
    "inverted": ("StringLookup", {"invert": True}, WORDS, [[1], [2]]),
    "one hot": ("IntegerLookup", {"output_mode": "one_hot"}, NUMBERS, [[7], [3], [1]]),
    "integers": ("IntegerLookup", {"num_oov_indices": 2}, NUMBERS, [[7], [3], [1]]),
    "text": ("TextVectorization", {}, TEXTS, [["red grün blue"]]),
    "tf-idf": ("TextVectorization", {"output_mode": "tf_idf"}, RARER, [["red red blue"]]),
    "bins": ("Discretization", {"num_bins": 3}, FLOATS, [[1.5], [6.5]]),
    "moments": ("Normalization", {}, FLOATS, [[1.5]]),
}


@pytest.fixture(autouse=True)
def _strings_need_tensorflow(K):
    if K.backend.backend() != "tensorflow":
        pytest.skip("A model takes strings only on TensorFlow.")


def model_of(K, kind, corpus):
    name, arguments, corpora, inputs = LAYERS[kind]
    layer, x = getattr(K.layers, name)(**arguments), tf.constant(inputs)
    if corpus is not None:
        layer.adapt(np.array(corpora[corpus]) if "Text" not in name else corpora[corpus])
    dtype = "int64" if x.dtype.is_integer else x.dtype.name
    return K.Sequential([K.Input((1,), dtype=dtype), layer]), tf.cast(x, dtype)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_model_that_was_adapted_to_other_data_and_has_run(K, kind, path):
    (old, x), (new, _) = model_of(K, kind, 0), model_of(K, kind, 1)
    assert not np.array_equal(new.predict_on_batch(x), old(x))
    Checkpoint(model=new).restore(Checkpoint(model=old).write(path)).assert_consumed()
    np.testing.assert_array_equal(new(x), old(x))
    np.testing.assert_array_equal(new.predict_on_batch(x), old.predict_on_batch(x))


@pytest.mark.parametrize("kind", LAYERS)
def test_load_model_needs_no_adapt(K, kind, path):
    old, x = model_of(K, kind, 0)
    np.testing.assert_array_equal(load_model(Checkpoint(model=old).write(path))(x), old(x))


def test_a_dataset_that_was_mapped_before_follows(K, path):
    old, new = K.layers.TextVectorization(), K.layers.TextVectorization()
    old.adapt(TEXTS[0])
    new.adapt(["other words altogether, and more of them"])
    data = tf.data.Dataset.from_tensors(TEXTS[1]).map(new)
    next(iter(data))
    Checkpoint(new).restore(Checkpoint(old).write(path)).assert_consumed()
    np.testing.assert_array_equal(next(iter(data)), old(TEXTS[1]))
    assert new.get_vocabulary() == old.get_vocabulary()


CONSTANT = ["tf-idf", "bins", "moments"]


def traced(model, x, how):
    if how == "map":
        data = tf.data.Dataset.from_tensors(x).map(lambda batch: model(batch))
        return lambda: next(iter(data))

    @tf.function
    def my_step(flag):
        return model(x) if how == "function" else tf.cond(flag, lambda: model(x), lambda: model(x))

    my_step(tf.constant(True))
    return lambda: my_step(tf.constant(True))


@pytest.mark.parametrize("how", ["function", "branch", "map"])
@pytest.mark.parametrize("kind", CONSTANT)
def test_a_function_that_keeps_the_old_constants_is_named(K, kind, how, path):
    (old, x), (new, _) = model_of(K, kind, 0), model_of(K, kind, 1)
    call = traced(new, x, how)
    name = "map" if how == "map" else "my_step"
    with warns("stale-trace", "model/", name):
        Checkpoint(model=new).restore(Checkpoint(model=old).write(path))
    assert not np.array_equal(call(), old(x))
    np.testing.assert_array_equal(traced(new, x, how)(), old(x))


@pytest.mark.parametrize("kind", CONSTANT)
def test_no_warning_of_a_function_that_is_gone_or_has_the_same_constants(K, kind, path):
    (old, x), (same, _), (other, _) = (model_of(K, kind, corpus) for corpus in (0, 0, 1))
    Checkpoint(model=old).write(path)
    call = traced(same, x, "function")
    traced(other, x, "function")
    for model in (same, other):
        Checkpoint(model=model).restore(path)
    np.testing.assert_array_equal(call(), old(x))


def test_a_given_vocabulary_is_restored_and_saved_again(K, run):
    old, new, third = (K.layers.StringLookup(vocabulary=list(v)) for v in ("abc", "cab", "b"))
    Checkpoint(new).write(f"{run}/before")
    Checkpoint(new).restore(Checkpoint(old).write(f"{run}/old"))
    Checkpoint(third).restore(Checkpoint(new).write(f"{run}/after"))
    assert third.get_vocabulary() == old.get_vocabulary()
    assert third.get_config()["vocabulary"] == list("abc")


def test_an_exported_model_has_the_restored_vocabulary(K, run):
    (old, x), (new, _) = model_of(K, "strings", 0), model_of(K, "strings", 1)
    Checkpoint(new).restore(Checkpoint(old).write(f"{run}/c"))
    module = tf.Module()
    module.table = new.layers[0].lookup_table
    module.run = tf.function(module.table.lookup, input_signature=[tf.TensorSpec(None, tf.string)])
    tf.saved_model.save(module, f"{run}/exported")
    np.testing.assert_array_equal(tf.saved_model.load(f"{run}/exported").run(x), old(x))


def test_a_vocabulary_file_that_has_changed_is_a_mismatch(tmp_path, path):
    import tf_keras

    def lookup(name, text):
        (tmp_path / name).write_text(text)
        return tf_keras.layers.StringLookup(vocabulary=str(tmp_path / name))

    Checkpoint(lookup("old", "a\nb")).write(path)
    Checkpoint(lookup("same", "a\nb")).restore(path).assert_consumed()
    with pytest.raises(keepstep.MismatchError, match="vocabulary file"):
        Checkpoint(lookup("new", "b\na")).restore(path)


def test_other_special_tokens_are_a_mismatch(K, path):
    Checkpoint(K.layers.StringLookup(vocabulary=["a"])).write(path)
    with pytest.raises(keepstep.MismatchError, match="from index 2"):
        Checkpoint(K.layers.StringLookup(vocabulary=["a"], mask_token="")).restore(path)


def test_a_checkpoint_without_a_vocabulary_leaves_the_live_one(K, path):
    layer = K.layers.StringLookup(vocabulary=["a"])
    Checkpoint(words=layer, step=0).restore(Checkpoint(step=1).write(path)).assert_consumed()
    assert layer.get_vocabulary() == ["[UNK]", "a"]


@pytest.mark.parametrize("format", ["safetensors", "torch"])
@pytest.mark.parametrize("kind", ["strings", "integers", "tf-idf", "bins"])
def test_formats_without_types_hold_it_too(kind, format, path):
    import keras

    (old, x), (new, _) = model_of(keras, kind, 0), model_of(keras, kind, 1)
    for model in (old, new):
        model.add(keras.layers.Dropout(0.1))
        model.add(keras.layers.Dense(2))
    Checkpoint(model=old).write(path, keepstep.CheckpointOptions(format))
    Checkpoint(model=new).restore(path).assert_consumed()
    np.testing.assert_array_equal(new(x), old(x))


@pytest.mark.slow
def test_reading_it_needs_no_framework(K, path):
    keepstep.save(path, [model_of(K, kind, 0)[0] for kind in ("strings", "bins")])
    script = f"import sys, keepstep; keepstep.load({str(path)!r}); print(*sys.modules)"
    assert {"keras", "tensorflow"}.isdisjoint(run_python(script).stdout.split())


@pytest.mark.parametrize("is_given", [False, True])
def test_tensorflows_own_checkpoint_has_no_vocabulary(K, is_given, path):
    def build(words):
        lookup = K.layers.StringLookup(vocabulary=["red", "blue"] if is_given else None)
        if not is_given:
            lookup.adapt(np.array(words))
        return {"lookup": lookup, "weight": tf.Variable(1.0)}

    tf.train.Checkpoint(**build(WORDS[0])).write(str(path))
    ckpt = Checkpoint(**build(WORDS[1]))
    if is_given:
        ckpt.restore(path).assert_existing_objects_matched()
    else:
        with warns("state-not-saved", "lookup/vocabulary"):
            ckpt.restore(path).expect_partial()
        ckpt.restore(path, keep_live="lookup/vocabulary").assert_existing_objects_matched()
