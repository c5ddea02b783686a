"""A fit with each of the callbacks of Keras."""

import keras

from keepstep.integrations.keras import CheckpointManagerCallback
from tests.keras.fitting import X, Y, model_of

# The batches before which a run is killed. An epoch has 4.
KILLS = (9, 10)
EXEMPT = {
    "BaseLogger": "Only the training loop of TensorFlow 1 uses it.",
    "Callback": "It is a base class.",
    "CallbackList": "It only calls the others.",
    "RemoteMonitor": "It only posts each epoch's logs to a server.",
    "SidecarEvaluatorModelExport": "It runs in a separate job that evaluates.",
}


def stock_callbacks(K=keras):
    return {name for name, value in vars(K.callbacks).items() if isinstance(value, type)}


def halve_rate(K, folder):
    def begin(epoch, logs):
        rate = callback.model.optimizer.learning_rate
        rate.assign(rate / 2)

    return (callback := K.callbacks.LambdaCallback(on_epoch_begin=begin))


def of(name, *args, **kwargs):
    return lambda K, folder: getattr(K.callbacks, name)(*args, **kwargs)


def writing(name, path, **kwargs):
    return lambda K, folder: getattr(K.callbacks, name)(str(folder / path), **kwargs)


CALLBACKS = CASES = {
    "BackupAndRestore": writing("BackupAndRestore", "backup"),
    "CSVLogger": writing("CSVLogger", "log.csv"),
    "EarlyStopping": of(
        "EarlyStopping", "loss", min_delta=9, patience=2, restore_best_weights=True
    ),
    "History": of("History"),
    "LambdaCallback": halve_rate,
    "LearningRateScheduler": of("LearningRateScheduler", lambda epoch, rate: rate / 2),
    "ModelCheckpoint": writing(
        "ModelCheckpoint", "{epoch}-{batch}.weights.h5", save_freq=3, save_weights_only=True
    ),
    "OrbaxCheckpoint": writing("OrbaxCheckpoint", "orbax", save_on_background=False),
    "ProgbarLogger": of("ProgbarLogger"),
    "ReduceLROnPlateau": of("ReduceLROnPlateau", "loss", patience=2, min_delta=9),
    "SwapEMAWeights": of("SwapEMAWeights", swap_on_epoch=True),
    "TensorBoard": writing("TensorBoard", "board"),
    "TerminateOnNaN": of("TerminateOnNaN"),
}


def train(name, folder, seed, before_batch, K=keras, **saving):
    """Returns the model's state, and what the callback has written."""

    def hook(batch, logs):
        before_batch(int(others[0].model.optimizer.iterations.numpy()))

    folder.mkdir(parents=True, exist_ok=True)
    optimizer = K.optimizers.Adam(0.01, use_ema=name == "SwapEMAWeights")
    model = model_of(K, seed, optimizer, run_eagerly=K.backend.backend() == "tensorflow")
    if name == "BackupAndRestore":  # It refuses a model that is not built.
        model(X[:1])
    saves = CheckpointManagerCallback(model, folder / "run", **saving or {"every_n_batches": 1})
    others = [K.callbacks.LambdaCallback(on_batch_begin=hook), CASES[name](K, folder)]
    data = saves.feed(X, Y, batch_size=6)
    try:
        model.fit(**data, epochs=4, callbacks=[saves, *others], verbose=0)
    finally:
        if name == "CSVLogger":
            others[1].csv_file.close()
    files = sorted(path.name for path in folder.glob("*.h5"))
    return model.get_weights(), files, [path.read_text() for path in folder.glob("*.csv")]
