"""Optimizers with TensorFlow's and Keras's update rules, so that a run can move between them.

`Adam`, `SGD` and `RMSprop` are for PyTorch, which is imported when one of them is first used.
`keepstep.optim.tensorflow` has them for TensorFlow, and `keepstep.optim.jax` for optax. The
schedules work with all three.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keepstep.optim import schedules
from keepstep.optim.schedules import (
    CosineDecay,
    ExponentialDecay,
    InverseTimeDecay,
    PiecewiseConstantDecay,
    PolynomialDecay,
)

if TYPE_CHECKING:
    from keepstep.optim.torch import SGD, Adam, Optimizer, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "CosineDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "Optimizer",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "RMSprop",
    "schedules",
]


def __getattr__(name: str) -> Any:
    if name in ("jax", "tensorflow"):
        return import_module(f"keepstep.optim.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import_module("torch")
    except ImportError as error:
        raise ImportError(
            f"keepstep.optim.{name} needs PyTorch ({error}). Install keepstep[torch], or use "
            "keepstep.optim.tensorflow or keepstep.optim.jax."
        ) from error
    return getattr(import_module("keepstep.optim.torch"), name)
