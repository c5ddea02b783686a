"""The callbacks of Keras 3 and of tf_keras resume exactly. `tests/trainers` kills them too."""

import pytest

from keepstep.integrations.keras import CheckpointManagerCallback
from tests.keras.fitting import Killed, X, Y, model_of
from tests.support.compare import assert_same
from tests.trainers.cases.with_keras import CALLBACKS, EXEMPT, stock_callbacks, train

pytestmark = pytest.mark.slow
STATEFUL = ["BackupAndRestore", "CSVLogger", "LearningRateScheduler", "ReduceLROnPlateau"]


def killing(at):
    def kill(batch):
        if batch == at:
            raise Killed

    return kill


def test_each_callback_is_covered_or_exempted(K):
    assert stock_callbacks(K) - CALLBACKS.keys() - EXEMPT.keys() == set()


@pytest.mark.parametrize("saving", [{"every_n_batches": 3}, {"period": 2}], ids=["batch", "epoch"])
@pytest.mark.parametrize("name", [*STATEFUL, "OrbaxCheckpoint", "SwapEMAWeights"])
def test_a_fit_resumes_exactly(K, name, saving, tmp_path):
    if name not in stock_callbacks(K):
        pytest.skip(f"{K.__name__} has no {name}")
    unbroken = train(name, tmp_path / "a", 0, killing(None), K, **saving)
    with pytest.raises(Killed):
        train(name, tmp_path / "b", 0, killing(14), K, **saving)
    assert_same(train(name, tmp_path / "b", 1, killing(None), K, **saving), unbroken)


def test_a_run_that_has_stopped_early_trains_no_further_and_ends_on_its_best_weights(K, tmp_path):
    first, again = [], []
    weights = train("EarlyStopping", tmp_path, 0, first.append, K)
    assert_same(train("EarlyStopping", tmp_path, 1, again.append, K), weights)
    assert (len(first), again) == (12, [])


def test_a_run_that_has_stopped_early_goes_on_with_more_patience(K, tmp_path, monkeypatch):
    train("EarlyStopping", tmp_path, 0, killing(None), K)
    patient = K.callbacks.EarlyStopping("loss", min_delta=9, patience=5)
    monkeypatch.setitem(CALLBACKS, "EarlyStopping", lambda *_: patient)
    train("EarlyStopping", tmp_path, 0, (batches := []).append, K)
    assert batches == [12, 13, 14, 15]


@pytest.mark.parametrize("kill", [8, 17], ids=["between the fits", "in the second"])
def test_each_of_two_fits_keeps_its_own_best_weights(K, kill, tmp_path):
    def both_fits(folder, at):
        model = model_of(K, run_eagerly=K.backend.backend() == "tensorflow")
        saves = CheckpointManagerCallback(model, folder)
        killer = K.callbacks.LambdaCallback(
            on_batch_begin=lambda batch, logs: killing(at)(
                int(killer.model.optimizer.iterations.numpy())
            )
        )
        for epochs in (2, 5):
            best = K.callbacks.EarlyStopping("loss", 9, patience=9, restore_best_weights=True)
            data = saves.feed(X, Y, batch_size=6)
            model.fit(**data, epochs=epochs, callbacks=[saves, best, killer], verbose=0)
        return model.get_weights()

    with pytest.raises(Killed):
        both_fits(tmp_path / "b", kill)
    assert_same(both_fits(tmp_path / "b", None), both_fits(tmp_path / "a", None))
