"""Keras's own files, with the model that wrote them as the reference."""

import zipfile

import h5py
import keras
import numpy as np
import pytest

import keepstep
from tests.support import files
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.warns import warns

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
X = np.linspace(-1, 1, 48, dtype="float32").reshape(4, 3, 4)
SAVES = {
    "m.keras": lambda model, path: model.save(path),
    "m.h5": lambda model, path: model.save(path),
    "m.weights.h5": lambda model, path: model.save_weights(path),
}


def build(K, compiled=True, more=()):
    layers = K.layers
    x = inputs = K.Input((3, 4))
    shared = layers.Dense(4)
    for layer in (shared, shared, layers.BatchNormalization(), layers.Dense(4), *more):
        x = layer(x)
    model = K.Model(inputs, K.Sequential([layers.Flatten(), layers.Dense(1)])(x))
    if compiled:
        model.compile(K.optimizers.Adam(0.01), "mse", run_eagerly=True)
    return model


def train(model):
    model.train_on_batch(X, X[:, 0, :1])
    return model.get_weights()


@pytest.mark.parametrize("stage", ["new", "trained"])
@pytest.mark.parametrize("name", SAVES)
def test_training_goes_on_to_the_same_bits(K, name, stage, tmp_path):
    saved, live, path = build(K), build(K), str(tmp_path / name)
    train(saved)
    SAVES[name](saved, path)
    if stage == "trained":
        train(live)
    status = keepstep.Checkpoint(model=live).restore(path)
    assert_same(train(live), train(saved))
    status.assert_consumed()


def test_an_optimizer_goes_back_to_before_its_first_step(tmp_path):
    saved, live = build(keras), build(keras)
    saved.save(tmp_path / "m.keras")
    train(live)
    keepstep.Checkpoint(live).restore(tmp_path / "m.keras").assert_consumed()
    assert_same(train(live), train(saved))


def test_shards_nested_layers_and_bfloat16_are_read(tmp_path):
    def more():
        layers = keras.layers
        return layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.Dense(
            2, dtype="bfloat16"
        )

    saved, live = build(keras, False, more()), build(keras, False, more())
    saved.save_weights(tmp_path / "m.weights.json", max_shard_size=200 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    keepstep.Checkpoint(live).restore(tmp_path / "m.weights.json").assert_consumed()
    assert_same(live.get_weights(), saved.get_weights())


class Blocks(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [[keras.layers.Dense(4), keras.layers.Dense(4)], {"a": keras.layers.Dense(4)}]
        self.scale = self.add_weight((4,))

    def call(self, x):
        return self.blocks[1]["a"](self.blocks[0][1](self.blocks[0][0](x))) * self.scale


def test_a_subclass_is_restored_once_it_is_built(tmp_path):
    saved, live = Blocks(), Blocks()
    saved(X)
    saved.save_weights(path := tmp_path / "m.weights.h5")
    with pytest.raises(keepstep.MismatchError, match="Build the model first"):
        keepstep.Checkpoint(live).restore(path)
    live(X)
    keepstep.Checkpoint(live).restore(path).assert_consumed()
    assert_same(live.get_weights(), saved.get_weights())


def test_what_keras_leaves_out_is_warned_of_only_if_the_run_needs_it(tmp_path):
    def dropping(compiled):
        return build(keras, compiled, [keras.layers.Dropout(0.5)])

    dropping(False).save(bare := tmp_path / "bare.keras")
    train(trained := dropping(True))
    trained.save(whole := tmp_path / "whole.keras")
    keepstep.Checkpoint(dropping(False)).restore(bare).assert_consumed()
    keepstep.Checkpoint(dropping(True)).restore(bare, keep_live="optimizer").assert_consumed()
    for path, lost in ((bare, "optimizer"), (whole, "layers/4/seed_generator")):
        with warns("state-not-saved", lost):
            keepstep.Checkpoint(dropping(True)).restore(path).expect_partial()
    status = keepstep.Checkpoint(live := dropping(False)).restore(whole).expect_partial()
    assert_same(live.get_weights(), trained.get_weights())
    assert all("optimizer/vars" in path for path in status.pending)


def test_another_optimizer_or_layer_is_a_mismatch_that_changes_nothing(tmp_path):
    train(saved := build(keras))
    saved.save(path := tmp_path / "m.keras")
    live = build(keras, False)
    live.compile("sgd", "mse")
    before = live.get_weights()
    with pytest.raises(keepstep.MismatchError, match="live SGD, saved 18 variables"):
        keepstep.Checkpoint(live).restore(path)
    assert_same(live.get_weights(), before)
    keepstep.Checkpoint(live).restore(path, keep_live="optimizer").assert_consumed()
    with pytest.raises(keepstep.MismatchError, match="Live, and not saved"):
        keepstep.Checkpoint(build(keras, False, [keras.layers.Dense(4)])).restore(path)


def test_a_vocabulary_has_to_be_the_one_in_the_file(tmp_path):
    def adapted(text):
        (words := keras.layers.TextVectorization(output_sequence_length=2)).adapt([text])
        return keras.Sequential(
            [keras.Input((1,), dtype="string"), words, keras.layers.Embedding(5, 2)]
        )

    adapted("a a b").save(path := tmp_path / "m.keras")
    keepstep.Checkpoint(adapted("a a b")).restore(path).assert_consumed()
    with pytest.raises(keepstep.MismatchError, match="another vocabulary"):
        keepstep.Checkpoint(adapted("a b b")).restore(path)


def test_a_flipped_bit_in_an_archive_changes_nothing(tmp_path):
    saved, live = build(keras, False), build(keras, False)
    saved.save(path := tmp_path / "m.keras")
    files.flip(path, path.read_bytes().index(saved.get_weights()[0].tobytes()))
    before = live.get_weights()
    with pytest.raises(keepstep.CorruptError, match="m.keras is damaged"):
        keepstep.Checkpoint(live).restore(path)
    assert_same(live.get_weights(), before)


def test_a_manager_resumes_from_numbered_files_also_if_they_were_zipped_again(run):
    run.mkdir()
    saved, live = build(keras), build(keras)
    for epoch in (9, 10):
        train(saved)
        saved.save(run / "plain.keras")
        with (
            zipfile.ZipFile(run / "plain.keras") as plain,
            zipfile.ZipFile(run / f"model_{epoch}.keras", "w", zipfile.ZIP_DEFLATED) as packed,
        ):
            for name in plain.namelist():
                packed.writestr(name, plain.read(name))
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(model=live), run)
    assert manager.restore_or_initialize() == str(run / "model_10.keras")
    assert_same(train(live), train(saved))
    script = """
        import sys, keepstep
        kernel = keepstep.load(sys.argv[1], select="layers/dense/vars/0")
        print(kernel.shape, "keras" in sys.modules)
    """
    assert run_python(script, run).stdout == "(4, 4) False\n"


@pytest.mark.parametrize("how", ["link", "storage"])
def test_values_in_another_file_are_not_read(how, tmp_path):
    (tmp_path / "outside").write_bytes(bytes(8))
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        if how == "link":
            file["vars/0"] = h5py.ExternalLink(tmp_path / "outside", "/")
        else:
            file.create_dataset("vars/0", (2,), "f4", external=[(tmp_path / "outside", 0, 8)])
    with pytest.raises(keepstep.UnsupportedError, match="another file"):
        keepstep.load(tmp_path / "m.weights.h5")


@pytest.mark.parametrize("name", ["group", "array/below"])
def test_a_listed_weight_that_is_no_dataset_is_damage(name, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["layer_names"] = ["dense"]
        file.create_group("dense/group")
        file["dense/array"] = np.ones(2)
        file["dense"].attrs["weight_names"] = [name]
    with pytest.raises(keepstep.CorruptError, match=name):
        keepstep.load(tmp_path / "m.h5")


def test_a_name_that_is_no_text_is_damage(tmp_path):
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        file.create_group("vars")[b"\xff"] = np.ones(2)
    with pytest.raises(keepstep.CorruptError, match="not UTF-8"):
        keepstep.load(tmp_path / "m.weights.h5")
