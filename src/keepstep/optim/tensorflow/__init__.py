"""The optimizers for TensorFlow, with the API of Keras 2's legacy optimizers."""

from importlib import import_module

try:
    import_module("tensorflow")
except ImportError as error:
    raise ImportError(
        f"keepstep.optim.tensorflow needs TensorFlow ({error}). Install keepstep[tensorflow]."
    ) from error

from keepstep.optim.tensorflow.algorithms import SGD, Adam, RMSprop
from keepstep.optim.tensorflow.base import Optimizer

__all__ = ["SGD", "Adam", "Optimizer", "RMSprop"]
