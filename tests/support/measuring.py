"""Measuring a network, live or loaded, with its framework's own means. No network is defined here.

Run as a script, it measures the snapshots that a pickled file lists, and pickles the results.
"""

import pickle
import subprocess
import sys

import numpy as np

from tests.support.processes import ROOT


def flat(output):
    """The arrays in an output, with a mean and a variance for each distribution."""
    if hasattr(output, "log_prob"):
        moments = output.mean, output.variance
        return [moment() if callable(moment) else moment for moment in moments]
    if isinstance(output, dict):
        return flat([output[key] for key in sorted(output)])
    if isinstance(output, tuple | list):
        return [array for part in output for array in flat(part)]
    return [] if output is None else [output]


def unrolled(network, x, initial_state):
    """A plain call, or else the initial state and two steps of a recurrent core."""
    if initial_state is None:
        return flat(network(x))
    state = first = initial_state(x.shape[0])
    for _ in range(2):
        output, state = network(x, state)
    return flat([first, output, state])


def in_torch(network, x, initial_state=None, variables=None):
    import torch

    variables = network.trainable_variables if variables is None else list(variables)
    outputs = unrolled(network, torch.from_numpy(x), initial_state)
    grads = torch.autograd.grad(sum(y.sin().sum() for y in outputs), variables)
    return [array.detach().numpy() for array in (*outputs, *grads)]


def in_tensorflow(network, x, initial_state=None, variables=None):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        outputs = unrolled(network, tf.constant(x), initial_state)
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
    grads = tape.gradient(loss, list(variables or network.trainable_variables))
    return [np.asarray(tf.convert_to_tensor(array)) for array in (*outputs, *grads)]


def in_jax(network, x, initial_state=None, variables=None):
    """With `variables`, `network` is a function from those to the network."""
    import jax

    def loss(values):
        built = network.with_trainable(values) if variables is None else network(values)
        outputs = unrolled(built, x, initial_state)
        return sum(jax.numpy.sin(y).sum() for y in outputs), outputs

    values = network.trainable_variables if variables is None else variables
    grads, outputs = jax.jit(jax.grad(loss, has_aux=True))(values)
    return list(map(np.asarray, (*outputs, *jax.tree.leaves(grads))))


def in_new_process(folder, measure, inputs):
    """By name, the measurements of `<folder>/<name>` on each input; and the imported packages."""
    (folder / "job").write_bytes(pickle.dumps((measure.__name__, inputs)))
    command = [sys.executable, "-m", __name__, folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "job").read_bytes())


def assert_close(found, expected, tolerance=1e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def _main(folder):
    import keepstep

    with open(f"{folder}/job", "rb") as file:
        measure, inputs = pickle.load(file)
    results = {}
    for name, batches in inputs.items():
        loaded = keepstep.load_snapshot(f"{folder}/{name}")
        initial_state = getattr(loaded, "initial_state", None)
        results[name] = [globals()[measure](loaded, x, initial_state) for x in batches]
    with open(f"{folder}/job", "wb") as file:
        pickle.dump((results, set(sys.modules)), file)


if __name__ == "__main__":
    _main(sys.argv[1])
