"""A `fit` that stops some batches after a save checks its own resume."""

import os

import pytest

from keepstep.integrations.keras import CheckpointManagerCallback
from tests.keras.fitting import Killed, X, Y, kill_at, model_of
from tests.support import processes
from tests.support.command import keepstep_command
from tests.support.warns import ignoring, warns


def decay_of(K, *, is_saved):
    class Decay(K.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.seen = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.02 / (1 + self.seen)

        def on_train_batch_end(self, batch, logs=None):
            self.seen += 1

    class SavedDecay(Decay):
        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    return SavedDecay() if is_saved else Decay()


def fit(K, folder, *more, is_saved=True, **saving):
    """An epoch has 6 batches."""
    model, stopping = model_of(K), K.callbacks.EarlyStopping("loss", patience=9)
    callback = CheckpointManagerCallback(model, folder, **saving)
    callbacks = [decay_of(K, is_saved=is_saved), stopping, callback, *more]
    model.fit(**callback.feed(X, Y, batch_size=4), epochs=3, callbacks=callbacks, verbose=0)
    return callback.manager.resume_check


@pytest.mark.parametrize(
    ("saving", "last_compared"),
    [({}, 10), ({"every_n_batches": 7, "period": 9}, 11)],
    ids=["epochs", "batches"],
)
def test_an_intact_fit_is_exact(K, saving, last_compared, tmp_path):
    with pytest.raises(Killed):
        fit(K, tmp_path, kill_at(K, 1, 5), **saving)
    check = fit(K, tmp_path, **saving)
    assert (check.verdict, check.step) == ("exact", last_compared)


@ignoring("untracked-state")  # The saves report the counter too.
def test_a_callbacks_lost_counter_is_named(K, tmp_path):
    with pytest.raises(Killed):
        fit(K, tmp_path, kill_at(K, 1, 5), is_saved=False)
    with warns("resume-differs", "Decay.seen", "state_dict"):
        check = fit(K, tmp_path, is_saved=False)
    assert (check.verdict, check.step) == ("differs", 7)


def test_data_whose_order_is_declared_harmless_is_unchecked(K, tmp_path):
    def shuffled_fit(*more):
        callback = CheckpointManagerCallback(model := model_of(K), tmp_path, harmless="fit/data")
        model.fit(X, Y, batch_size=4, epochs=2, callbacks=[callback, *more], verbose=0)
        return callback.manager.resume_check

    with pytest.raises(Killed):
        shuffled_fit(kill_at(K, 1, 5))
    assert shuffled_fit().verdict == "unchecked"


SCRIPT = """
import keras, numpy as np
from keepstep.integrations.keras import CheckpointManagerCallback

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
saving = CheckpointManagerCallback(model, "run")
saving.restore("run/ckpt-7")
writers = [keras.callbacks.CSVLogger("log.csv"), keras.callbacks.ModelCheckpoint("best.keras")]
x = np.random.rand(16, 3)
model.fit(**saving.feed(x, x[:, :1], batch_size=4), epochs=9, callbacks=[*writers, saving])
"""


@pytest.mark.slow
def test_the_command_leaves_the_run_and_other_callbacks_files_alone(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "log.csv").write_text("real")
    python = processes.python_command(processes.TENSORFLOW)
    keepstep_command("check", "--", *python, "train.py", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["log.csv", "train.py"]
    assert (tmp_path / "log.csv").read_text() == "real"
