"""One optimizer step over GPT-2 small's parameters, beside PyTorch's and Keras's."""

from itertools import product
from statistics import median

import torch

from benchmarks import timing, workloads
from benchmarks.tables import table
from keepstep import optim


def _in_pytorch(make, weights, grads):
    params = [torch.nn.Parameter(weight.clone()) for weight in weights]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return make(params).step


def _in_tensorflow(optimizer, make_variable, weights, grads):
    import tensorflow as tf

    variables = [make_variable(weight.numpy()) for weight in weights]

    @tf.function(autograph=False)
    def step(grads):
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    return lambda: step(grads)


def adam(_peers, _folder, rounds):
    import keras
    import tensorflow as tf
    import tf_keras

    weights = [tensor for name, tensor in workloads.large().items() if name.startswith("p_")]
    grads = [torch.randn_like(weight) for weight in weights]
    constants = [tf.constant(grad.numpy()) for grad in grads]
    steps = {
        "keepstep": _in_pytorch(optim.Adam, weights, grads),
        "`torch.optim.Adam(fused=True)`": _in_pytorch(
            lambda params: torch.optim.Adam(params, fused=True), weights, grads
        ),
        "tf_keras, legacy, in `tf.function`": _in_tensorflow(
            tf_keras.optimizers.legacy.Adam(), tf.Variable, weights, constants
        ),
        "Keras 3, in `tf.function`": _in_tensorflow(
            keras.optimizers.Adam(), keras.Variable, weights, constants
        ),
    }
    medians = dict(zip(steps, _medians(list(steps.values()), 10 * rounds), strict=True))
    rows = [[name, taken, f"{medians['keepstep'] / taken:.2f}x"] for name, taken in medians.items()]
    print(table(["Adam", "one step", "keepstep's, to this"], rows))
    print("The targets are 1.1x of PyTorch's fused Adam, and below 1x of Keras's.\n")


_TENSORFLOW_RULES = {
    "Adam": {},
    "SGD": {},
    "SGD with momentum": {"momentum": 0.9},
    "RMSprop": {},
    "RMSprop with momentum": {"momentum": 0.9},
}


def _tensorflow_gradients(weights, is_sparse):
    """Dense gradients for all weights, or 8,192 rows with repeats for the embedding alone."""
    import tensorflow as tf

    if not is_sparse:
        return weights, [tf.random.normal(weight.shape) for weight in weights]
    embedding = max(weights, key=lambda weight: weight.numel())
    rows = tf.random.uniform([8192], 0, len(embedding), tf.int32)
    values = tf.random.normal([8192, embedding.shape[1]])
    return [embedding], [tf.IndexedSlices(values, rows, tf.constant(embedding.shape))]


def _tensorflow_steps(optimizer, weights, grads):
    import tensorflow as tf

    variables = [tf.Variable(weight.numpy()) for weight in weights]

    def step(grads):
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    traced = tf.function(step)
    return (lambda: traced(grads)), (lambda: step(grads))


def _medians(steps, count):
    times = [[] for _ in steps]
    for number in range(2 + count):
        for index in range(len(steps))[:: -1 if number % 2 else 1]:
            times[index].append(timing.seconds(steps[index]))
    return [median(taken[2:]) for taken in times]


def tensorflow(_peers, _folder, rounds):
    import tf_keras

    weights = [tensor for name, tensor in workloads.large().items() if name.startswith("p_")]
    rows = []
    for (label, arguments), is_sparse in product(_TENSORFLOW_RULES.items(), (False, True)):
        given, name = _tensorflow_gradients(weights, is_sparse), label.split()[0]
        both = [
            _tensorflow_steps(getattr(library, name)(**arguments), *given)
            for library in (optim.tensorflow, tf_keras.optimizers.legacy)
        ]
        (ours, theirs), (eager, eager_theirs) = (
            _medians(steps, 10 * rounds) for steps in zip(*both, strict=True)
        )
        label += ", sparse" if is_sparse else ", dense"
        rows.append([label, ours, theirs, f"{ours / theirs:.2f}x", f"{eager / eager_theirs:.2f}x"])
    print(table(["in `tf.function`", "keepstep", "tf_keras, legacy", "ratio", "eager"], rows))
    print("The target is 1.05x.\n")
