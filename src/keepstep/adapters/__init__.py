"""The adapters for each library that keepstep supports, in one package per library.

The adapters for Python and NumPy are always loaded. Any other package is imported when keepstep
first meets an object of its library.

To support a new library, add a package here that registers its adapters, and list it in `_MODULES`
below. The protocols to implement are in `graph/adapter/`, and `host.py` has a base class for arrays
that cannot be written in place.

A library's quirk goes into that library's package, and not into the protocols. If it needs the
library's private API, that use goes into the package's `private.py`. Code that Keras 3 shares with
Keras 2 and TensorFlow goes into `keras_common/`. A library that builds on PyTorch needs no package:
if its modules leave state out of their `state_dict`, add a `Supplement` to `torch/supplements.py`.
"""

from functools import partial
from importlib import import_module

from keepstep.adapters import numpy, python
from keepstep.graph import registry

__all__ = ["numpy", "python"]

# Maps the package that defines a class to the module that registers the adapters for that class.
_MODULES = {
    "torch": "torch",
    "torch.distributed.tensor": "torch.dtensors",
    "torch.distributed.optim": "torch.zero",
    "accelerate.optimizer": "torch.accelerate",
    "accelerate.scheduler": "torch.accelerate",
    "deepspeed.runtime": "torch.deepspeed",
    "jax": "jax",
    "jaxlib": "jax",
    "flax.nnx": "jax.nnx",
    "tensorflow": "tensorflow",
    "tf_keras": "tensorflow.tf_keras",
    "keras": "keras",
    "omegaconf": "omegaconf",
    "mujoco": "mujoco",
    "ale_py": "ale",
    "torchrl._torchrl": "torchrl",
}
# DeepSpeed empties a plain module's parameters, and changes a plain optimizer's.
_EAGER = ("deepspeed.runtime",)
for _package, _module in _MODULES.items():
    _load = partial(import_module, f"{__name__}.{_module}")
    registry.add_framework(_package, _load, eager=_package in _EAGER)
# An `Accelerator` is tracked through its private API, whose uses are all in the integration.
registry.add_framework(
    "accelerate.accelerator", partial(import_module, "keepstep.integrations.accelerate")
)
