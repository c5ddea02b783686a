"""One dense Adam step over GPT-2 small's parameters, beside PyTorch's and Keras's."""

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
    times = {name: [] for name in steps}
    for number in range(2 + 10 * rounds):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            times[name].append(timing.seconds(steps[name]))
    medians = {name: median(taken[2:]) for name, taken in times.items()}
    rows = [[name, taken, f"{medians['keepstep'] / taken:.2f}x"] for name, taken in medians.items()]
    print(table(["Adam", "one step", "keepstep's, to this"], rows))
    print("The targets are 1.1x of PyTorch's fused Adam, and below 1x of Keras's.\n")
