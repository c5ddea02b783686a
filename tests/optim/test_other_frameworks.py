"""An optimizer that gets another framework's variables names the one to use instead."""

import jax.numpy as jnp
import keras
import pytest
import tensorflow as tf
import torch

from keepstep import optim

VARIABLES = {
    "keepstep.optim.RMSprop": [lambda: torch.ones(2, requires_grad=True)],
    "keepstep.optim.tensorflow.RMSprop": [
        lambda: tf.Variable([1.0, 2.0]),
        lambda: keras.Variable([1.0, 2.0]),
    ],
    "keepstep.optim.jax.rmsprop": [lambda: jnp.ones(2)],
}


def keras_calls(make):
    return [
        lambda v: make([v]),
        lambda v: make(iter([v])),
        lambda v: make(0.1).apply_gradients([(v * 1, v)]),
        lambda v: make(0.1).minimize(lambda: v * 2, [v]),
        lambda v: make(0.1).minimize(v * 2, iter([v])),
        lambda v: make(0.1).build([v]),
    ]


CALLS = {
    "keepstep.optim.RMSprop": [*keras_calls(optim.RMSprop), lambda v: optim.RMSprop([("w", v)])],
    "keepstep.optim.tensorflow.RMSprop": keras_calls(optim.tensorflow.RMSprop),
    "keepstep.optim.jax.rmsprop": [
        lambda v: optim.jax.rmsprop().init({"w": v}),
        lambda v: optim.jax.rmsprop([v]),
    ],
}


@pytest.mark.parametrize(("used", "right"), [(a, b) for a in CALLS for b in VARIABLES if a != b])
def test_the_error_names_the_right_optimizer(used, right):
    for make in VARIABLES[right]:
        for call in CALLS[used]:
            with pytest.raises(TypeError, match=rf"{used} is for .* Use {right}\.$"):
                call(make())
