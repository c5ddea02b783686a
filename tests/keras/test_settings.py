"""A setting that a callback changes during `fit` is named, however early it does so."""

import warnings

import pytest

import keepstep
from keepstep.integrations.keras import CheckpointManagerCallback
from tests.keras.fitting import X, Y
from tests.support import codes


def model_of(K, built=True):
    class Scaled(K.losses.Loss):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def call(self, y_true, y_pred):
            return self.scale * (y_true - y_pred) ** 2

    layers = K.layers.Dense(2, kernel_regularizer=K.regularizers.L2()), K.layers.Dropout(0.1)
    model = K.Sequential([*[K.Input((3,))] * built, *layers, K.layers.LayerNormalization()])
    model.beta = 0.0
    model.compile(K.optimizers.Adam(), Scaled(), run_eagerly=True)
    return model


CHANGES = {
    "beta_1": lambda model: model.optimizer,
    "weight_decay": lambda model: model.optimizer,
    "rate": lambda model: model.layers[1],
    "trainable": lambda model: model.layers[1],
    "l2": lambda model: model.layers[0].kernel_regularizer,
    "scale": lambda model: model.loss,
    "beta": lambda model: model,
}


def fit(K, model, callback, name):
    def change(epoch, logs):
        if name and epoch == 0:
            setattr(CHANGES[name](model), name, False if name == "trainable" else 0.5)

    callbacks = [K.callbacks.LambdaCallback(on_epoch_end=change), callback]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", keepstep.KeepstepWarning)
        model.fit(X, Y, epochs=3, callbacks=callbacks, verbose=0, shuffle=False)
    return codes.ours(caught)


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_a_change_before_the_first_save_is_named_once(K, name, built, run):
    model = model_of(K, built)
    [message] = fit(K, model, CheckpointManagerCallback(model, run), name)
    assert codes.matches(message, "untracked-state", f"/{name}")


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.slow
def test_a_plain_fit_and_a_scheduled_rate_draw_no_warning(K, built, run):
    model = model_of(K, built)
    callback = CheckpointManagerCallback(model, run)
    schedule = K.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
    stop = K.callbacks.EarlyStopping("loss", min_delta=1e9)
    model.fit(X, Y, epochs=3, callbacks=[schedule, stop, callback], verbose=0, shuffle=False)
    assert callback.manager.checkpoints


@pytest.mark.slow
def test_the_advice_brings_the_setting_back(K, run):
    def start():
        model = model_of(K)
        callback = CheckpointManagerCallback(model, run)
        callback.manager.checkpoint.dropout = keepstep.Attributes(model.layers[1], "rate")
        return model, callback

    assert fit(K, *start(), "rate") == []
    model, callback = start()
    callback.restore().close()
    assert model.layers[1].rate == 0.5


@pytest.mark.slow
def test_a_setting_can_be_called_harmless(K, run):
    model = model_of(K)
    assert fit(K, model, CheckpointManagerCallback(model, run, harmless="model/beta"), "beta") == []
