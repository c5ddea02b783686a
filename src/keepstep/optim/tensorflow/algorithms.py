"""Adam, SGD and RMSprop for TensorFlow, with Keras's arguments and defaults."""

from collections.abc import Sequence
from typing import Any

import numpy.typing as npt

from keepstep.optim import keras_config, update_rules
from keepstep.optim.hyperparams import Hyper
from keepstep.optim.tensorflow import kernels
from keepstep.optim.tensorflow.base import Optimizer, Setting


class Adam(Optimizer):
    """Keras's Adam, for dense and sparse gradients. Its slots are `m`, `v` and `vhat`.

    The arguments are those of `keepstep.optim.Adam`, without `params`. `options` are those of
    `Optimizer`, such as `clipnorm` and `variant`.

    Examples:
        >>> import tensorflow as tf
        >>> weight, optimizer = tf.Variable(1.0), keepstep.optim.tensorflow.Adam(0.1)
        >>> count = optimizer.minimize(lambda: weight**2, [weight])
        >>> round(float(weight), 4)
        0.9
    """

    rule, _shortcut = update_rules.ADAM, kernels.adam
    beta_1, beta_2 = Setting("beta_1"), Setting("beta_2")
    epsilon, amsgrad = Setting("epsilon"), Setting("amsgrad")

    def __init__(
        self,
        learning_rate: Hyper = 0.001,
        beta_1: Hyper = 0.9,
        beta_2: Hyper = 0.999,
        epsilon: Hyper = None,
        amsgrad: bool = False,
        name: str = "Adam",
        **options: Any,
    ) -> None:
        own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(name, {"learning_rate": learning_rate, **own}, **options)

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """Set `variables()` from a list of arrays, which may come from any legacy Keras."""
        count = len(self.variables())
        if not self.amsgrad and keras_config.has_vhat_placeholders(len(weights), count) and count:
            weights = weights[:count]
        super().set_weights(weights)


class SGD(Optimizer):
    """Keras's gradient descent. Its slot is `momentum`.

    The arguments are those of `keepstep.optim.SGD`, without `params`. `options` are those of
    `Optimizer`.

    Examples:
        >>> import tensorflow as tf
        >>> weight, optimizer = tf.Variable(1.0), keepstep.optim.tensorflow.SGD(0.1, momentum=0.9)
        >>> count = optimizer.apply_gradients([(2.0, weight)])
        >>> round(float(weight), 4)
        0.8
    """

    rule, _shortcut = update_rules.SGD, kernels.sgd
    momentum, nesterov = Setting("momentum"), Setting("nesterov")

    def __init__(
        self,
        learning_rate: Hyper = 0.01,
        momentum: Hyper = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        **options: Any,
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov}
        super().__init__(name, {"learning_rate": learning_rate, **own}, **options)


class RMSprop(Optimizer):
    """Keras's RMSprop. Its slots are `rms`, `momentum` and `mg`.

    The arguments are those of `keepstep.optim.RMSprop`, without `params`. `options` are those of
    `Optimizer`.

    Examples:
        >>> import tensorflow as tf
        >>> weight, optimizer = tf.Variable(1.0), keepstep.optim.tensorflow.RMSprop(0.1, rho=0.75)
        >>> count = optimizer.minimize(lambda: weight**2, [weight])
        >>> round(float(weight), 4)
        0.8
    """

    rule, _shortcut = update_rules.RMSPROP, kernels.rmsprop
    rho, momentum = Setting("rho"), Setting("momentum")
    epsilon, centered = Setting("epsilon"), Setting("centered")

    def __init__(
        self,
        learning_rate: Hyper = 0.001,
        rho: Hyper = 0.9,
        momentum: Hyper = 0.0,
        epsilon: Hyper = None,
        centered: bool = False,
        name: str = "RMSprop",
        **options: Any,
    ) -> None:
        own = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(name, {"learning_rate": learning_rate, **own}, **options)
