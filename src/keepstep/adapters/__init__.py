"""One package per framework. Each is loaded when the first of its objects is met."""

from functools import partial
from importlib import import_module

from keepstep.adapters import numpy, python
from keepstep.graph import registry

__all__ = ["numpy", "python"]

# By the package that defines a class, the module with its adapters.
_MODULES = {
    "torch": "torch",
    "torch.distributed.tensor": "torch.dtensors",
    "torch.distributed.optim": "torch.zero",
    "accelerate.optimizer": "torch.accelerate",
    "accelerate.scheduler": "torch.accelerate",
    "jax": "jax",
    "jaxlib": "jax",
    "flax.nnx": "jax.nnx",
    "tensorflow": "tensorflow",
    "tf_keras": "tensorflow.tf_keras",
    "keras": "keras",
    "omegaconf": "omegaconf",
}
for _package, _module in _MODULES.items():
    registry.add_framework(_package, partial(import_module, f"{__name__}.{_module}"))
