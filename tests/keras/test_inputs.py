"""Each kind of input to `fit` resumes exactly, or draws a warning that says why it does not."""

import gc
import itertools
import multiprocessing.util
import os
import random
import time
import warnings

import numpy as np
import pytest
import tensorflow as tf
import torch

import keepstep
from keepstep.integrations.keras import CheckpointManagerCallback
from tests.keras.fitting import Killed, X, Y, kill_at, model_of
from tests.support import codes
from tests.support.warns import warns

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*`shuffle=True` was passed")]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def with_noise(x):
    return x + np.random.normal(size=x.shape).astype("float32")


def numpy_augmented(size=8):
    def augment(x, y):
        return tf.ensure_shape(tf.numpy_function(with_noise, [x], tf.float32), x.shape), y

    return {"x": dataset().batch(size).map(augment).prefetch(4)}


def mapped(noise):
    return {"x": dataset().batch(8).map(lambda x, y: (x + noise(tf.shape(x)), y))}


def leave_early(worker):
    """Have a worker exit before `threading` shuts down.

    On TensorFlow, Keras forks workers from a thread that Python did not start. In such a child,
    Python 3.11.7 can fail an assertion as it exits, and PyTorch then reports a dead worker.
    """
    multiprocessing.util.Finalize(None, os._exit, [0], exitpriority=-100)


def torch_loader(size=8, *, seeded=False, **how):
    torch.manual_seed(0)
    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    generator = torch.Generator().manual_seed(0) if seeded else None
    how |= {"generator": generator, "worker_init_fn": leave_early}
    return {"x": torch.utils.data.DataLoader(samples, size, **how)}


def by_epoch(*, shuffle):
    return torch_loader(sampler=torch.utils.data.DistributedSampler(X, 1, 0, shuffle=shuffle))


def jitter(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + torch.rand(x.shape), y


def sequence(K, size=8, *, augment=None, hook=None, workers=1):
    class Batches(K.utils.Sequence):
        def __init__(self):
            super().__init__(**({"workers": workers} if K.__name__ == "keras" else {}))
            self.order = np.arange(len(X))
            self.rng = np.random.default_rng(0) if augment == "own" else None

        def __len__(self):
            return len(X) // size

        def __getitem__(self, index):
            chosen = self.order[index * size : (index + 1) * size]
            x = with_noise(X[chosen]) if augment == "global" else X[chosen]
            return x + (self.rng.random() if self.rng else 0), Y[chosen]

    if hook:
        setattr(Batches, hook, lambda self: np.random.shuffle(self.order))
    threads = {} if K.__name__ == "keras" else {"workers": workers}
    return {"x": Batches(), "shuffle": False, **threads}


LASTING = {"num_workers": 1, "persistent_workers": True}
# What `fit` is given, and the part of it that a resume names if it is not exact.
INPUTS = {
    "arrays": (lambda K: {"x": X, "y": Y, "batch_size": 8}, "shuffle=True"),
    "dataset": (lambda K: {"x": dataset().batch(8), "steps_per_epoch": 3}, None),
    "shuffled once": (lambda K: {"x": dataset().shuffle(22, 0, False).batch(8)}, None),
    "reshuffled": (lambda K: {"x": dataset().shuffle(22, 0).batch(8)}, "dataset"),
    "repeated": (
        lambda K: {"x": dataset().batch(8).repeat(), "steps_per_epoch": 2},
        "steps_per_epoch",
    ),
    "mapped at random": (lambda K: mapped(tf.random.normal), None),
    "mapped stateless": (lambda K: mapped(lambda s: tf.random.stateless_normal(s, [1, 2])), None),
    "mapped in numpy": (lambda K: numpy_augmented(), None),
    "generator": (
        lambda K: {"x": (b for b in itertools.cycle([(X, Y), (-X, Y)])), "steps_per_epoch": 3},
        "generator",
    ),
    "sequence": (sequence, None),
    "sequence that augments": (lambda K: sequence(K, augment="global"), None),
    "sequence with a generator": (lambda K: sequence(K, augment="own"), "generator"),
    "sequence that reshuffles": (lambda K: sequence(K, hook="on_epoch_end"), "on_epoch_end"),
    "sequence that shuffles": (lambda K: sequence(K, hook="on_epoch_begin"), "on_epoch_begin"),
    "sequence with workers": (lambda K: sequence(K, workers=2), None),
    "loader": (lambda K: torch_loader(shuffle=True), None),
    "loader in order": (lambda K: torch_loader(seeded=True), None),
    "loader with a generator": (lambda K: torch_loader(shuffle=True, seeded=True), "generator"),
    "loader shuffled by epoch": (lambda K: by_epoch(shuffle=True), "sampler"),
    "loader of a rank in order": (lambda K: by_epoch(shuffle=False), None),
    "loader with lasting workers": (lambda K: torch_loader(shuffle=True, **LASTING), None),
    "loader that augments": (lambda K: torch_loader(collate_fn=jitter, num_workers=1), None),
    "lasting loader that augments": (
        lambda K: torch_loader(collate_fn=jitter, **LASTING),
        "persistent",
    ),
}


def fit(K, given, folder, epochs, *others, **arguments):
    model = model_of(K)
    model(X)
    callback = CheckpointManagerCallback(model, folder, **arguments)
    # Keras first peeks at the input, which may load any number of batches ahead.
    seed = K.callbacks.LambdaCallback(on_train_begin=lambda logs: np.random.seed(0))
    model.fit(**given(K), epochs=epochs, callbacks=[seed, callback, *others], verbose=0)
    return model.get_weights()[0]


def skip_what_tf_keras_lacks(K, kind):
    if ("loader" in kind or kind == "sequence that shuffles") and K.__name__ == "tf_keras":
        pytest.skip("tf_keras takes no DataLoader, and calls no on_epoch_begin of a Sequence.")


@pytest.mark.parametrize("kind", INPUTS)
def test_a_resume_warns_if_and_only_if_it_gets_other_batches(K, run, kind):
    skip_what_tf_keras_lacks(K, kind)
    given, cause = INPUTS[kind]
    unbroken = fit(K, given, run / "a", 2)
    fit(K, given, run / "b", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", keepstep.KeepstepWarning)
        resumed = fit(K, given, run / "b", 2)
    told = [codes.matches(warning.message, "untracked-data", cause) for warning in caught]
    assert told == ([] if np.array_equal(resumed, unbroken) else [True])
    if kind == "reshuffled":
        fit(K, given, run / "b", 2)  # Nothing is left to train.
        fit(K, given, run / "b", 3, harmless="fit/data")


def test_a_resume_warns_of_workers_that_share_a_global_generator(K, run):
    def given(K):
        return sequence(K, augment="global", workers=2)

    fit(K, given, run, 1)
    with warns("untracked-data", "workers"):
        fit(K, given, run, 2)


# Inputs that draw from a global generator for each of their 22 batches.
AUGMENTED = {
    "sequence": lambda K: sequence(K, 1, augment="global"),
    "loader": lambda K: torch_loader(1, shuffle=True, collate_fn=jitter),
    "dataset": lambda K: numpy_augmented(1),
}


@pytest.mark.parametrize("kind", AUGMENTED)
def test_an_augmented_input_that_is_loaded_ahead_resumes_exactly_within_an_epoch(K, run, kind):
    skip_what_tf_keras_lacks(K, kind)
    given = AUGMENTED[kind]
    # Loading gets as far ahead of a slow step as it can, and less far ahead of skipped ones.
    slow = K.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.01))
    unbroken = fit(K, given, run / "a", 2)
    for stop in [(0, 5), (0, 12), (1, 20)]:
        with pytest.raises(Killed):
            fit(K, given, run / "b", 2, slow, kill_at(K, *stop), every_n_batches=1)
        gc.collect()  # That ends the loading thread, as the end of a process would.
    assert np.array_equal(fit(K, given, run / "b", 2, every_n_batches=1), unbroken)


def test_a_callbacks_draws_resume_where_a_loader_takes_only_a_seed_from_that_generator(K, run):
    def given(K):
        return torch_loader(2, shuffle=True)

    skip_what_tf_keras_lacks(K, "loader")
    draws = K.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: torch.rand(1))
    unbroken = fit(K, given, run / "a", 2, draws)
    with pytest.raises(Killed):
        fit(K, given, run / "b", 2, draws, kill_at(K, 0, 5), every_n_batches=1)
    assert np.array_equal(fit(K, given, run / "b", 2, draws, every_n_batches=1), unbroken)


def shuffled_in_numpy(K):
    def batches():
        for index in np.random.permutation(len(X)):
            yield X[[index]], Y[[index]]

    specs = tf.TensorSpec((1, 3)), tf.TensorSpec((1, 2))
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    return {"x": data.apply(tf.data.experimental.assert_cardinality(len(X)))}


@pytest.mark.parametrize("given", [shuffled_in_numpy, AUGMENTED["dataset"]])
@pytest.mark.parametrize("generator", ["the same", "another", "harmless"])
def test_a_resume_warns_of_a_callback_that_shares_a_generator_with_the_input(
    K, run, given, generator
):
    draw = random.random if generator == "another" else np.random.random
    draws = K.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: draw())
    with pytest.raises(Killed):
        fit(K, given, run, 2, draws, kill_at(K, 0, 5), every_n_batches=1)
    harmless = "fit/data" if generator == "harmless" else ()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", keepstep.KeepstepWarning)
        fit(K, given, run, 2, draws, harmless=harmless)
    told = [codes.matches(warning.message, "shared-rng", "numpy") for warning in caught]
    assert told == ([True] if generator == "the same" else [])
