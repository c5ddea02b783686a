"""Small runs of `fit`, the same for Keras 3 and for tf_keras."""

import os

import numpy as np

from tests.support.compare import assert_same

# tf_keras has one backend, so it is left out where the tests run again on another.
PACKAGES = ["keras", *(["tf_keras"] if "KERAS_BACKEND" not in os.environ else [])]
X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
Y = np.random.default_rng(1).normal(size=(22, 2)).astype("float32")


class Killed(Exception):
    pass


def model_of(K, seed=0, optimizer=None, method="call", **compiling):
    def forward(self, x, training=False, **_):
        return self.head(self.dropout(self.hidden(x), training=training))

    def init(self):
        K.Model.__init__(self)
        self.hidden, self.head = K.layers.Dense(4, "tanh"), K.layers.Dense(2)
        self.dropout = K.layers.Dropout(0.3)

    K.utils.set_random_seed(seed)
    methods = {"__init__": init, method: forward}
    if method == "__call__" and K.__name__ == "keras":
        methods["call"] = forward  # Keras 3 wants it too.
    model = type("Net", (K.Model,), methods)()
    if method == "__call__" and K.backend.backend() == "jax":
        model.built = True  # Or Keras refuses to train it there.
    model.compile(optimizer or K.optimizers.Adam(0.01), "mse", metrics=["mae"], **compiling)
    return model


def state_of(model):
    variables = (*model.weights, *model.optimizer.variables)
    return [np.asarray(variable.numpy()) for variable in variables]


def assert_same_run(found, expected):
    assert_same(state_of(found), state_of(expected))


def kill_at(K, epoch, batch=None):
    """Ends `fit` as an epoch begins, or as one of its batches does."""
    now = []

    def check(number):
        if (now[-1], number) == (epoch, batch):
            raise Killed

    class Killer(K.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            now.append(epoch)
            check(None)

        def on_train_batch_begin(self, batch, logs=None):
            check(batch)

    return Killer()
