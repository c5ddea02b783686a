"""Lightning comes as two packages, with the same code and classes of their own."""

import importlib
import importlib.util
from typing import Any

from keepstep.expert import require

_NAMES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
_PACKAGES = [require(name, "lightning") for name in _INSTALLED or _NAMES]

# As base classes, so that either package takes a subclass for one of its own.
CALLBACKS: Any = [package.Callback for package in _PACKAGES]
CHECKPOINT_IOS: Any = [package.plugins.CheckpointIO for package in _PACKAGES]
ATTRIBUTE_DICT = _PACKAGES[0].utilities.AttributeDict


def package_of(cls: type) -> Any:
    """The package that a class of modules or trainers belongs to."""
    for package in _PACKAGES:
        if issubclass(cls, (package.Trainer, package.LightningModule, package.LightningDataModule)):
            return package
    raise TypeError(f"{cls.__name__} is neither a LightningModule nor a LightningDataModule.")


def module_of(cls: type, name: str) -> Any:
    """A module of that package, such as `core.saving`."""
    return importlib.import_module(f"{package_of(cls).__name__}.{name}")
