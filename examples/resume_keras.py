"""`model.fit` on shuffled data, killed within an epoch and resumed. Any backend will do."""

import keras
from kill_and_resume import digits, prove

from keepstep.integrations.keras import CheckpointManagerCallback


def train(folder, tick):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(32, "relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential(layers)
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    checkpoints = CheckpointManagerCallback(model, folder, every_n_batches=10)

    def count(batch, logs=None):
        tick(int(checkpoints.model.optimizer.iterations.numpy()))

    callbacks = [checkpoints, keras.callbacks.LambdaCallback(on_train_batch_end=count)]
    model.fit(**checkpoints.feed(*digits()), epochs=3, callbacks=callbacks, verbose=0)
    return model.get_weights()


if __name__ == "__main__":
    prove(train, kill_at=33)
