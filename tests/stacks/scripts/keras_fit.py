"""Keras's `fit`, with dropout, shuffling and a callback that decays the learning rate."""

import sys

import keras
import numpy as np
from digest import print_digest

from keepstep.integrations.keras import CheckpointManagerCallback


class Decay(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches_seen = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.02 / (1 + 0.1 * self.batches_seen)
        self.batches_seen += 1

    def state_dict(self):  # tracked: self.batches_seen
        return {"batches_seen": self.batches_seen}  # tracked: self.batches_seen

    def load_state_dict(self, state):  # tracked: self.batches_seen
        self.batches_seen = state["batches_seen"]  # tracked: self.batches_seen


keras.utils.set_random_seed(0)
x_train = np.random.rand(64, 4).astype("float32")
y_train = x_train.sum(1, keepdims=True)

model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, activation="relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer="adam", loss="mse")

saving = CheckpointManagerCallback(model, sys.argv[1], every_n_batches=5, period=10)
inputs = saving.feed(x_train, y_train, batch_size=8)
history = model.fit(**inputs, epochs=3, callbacks=[Decay(), saving], verbose=2)
print_digest(model.get_weights())
