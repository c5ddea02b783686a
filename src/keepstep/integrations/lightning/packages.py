"""Lightning's two packages, which have the same code but separate classes."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from keepstep.integrations.common.overriding import check_version, release_of
from keepstep.runtime.errors import require

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def require_installed() -> None:
    """Raise `UnsupportedError` if neither package is installed. Otherwise import nothing."""
    if not (any(map(sys.modules.get, _NAMES)) or _installed_names()):
        imported()


@functools.cache
def imported() -> list[ModuleType]:
    """Import and return each installed package.

    keepstep's callback and plugin inherit from the base classes of both, so that either package
    accepts them.
    """
    packages = [require(name, "lightning") for name in _installed_names() or _NAMES]
    # `lightning` installs `pytorch_lightning` too, but a program may use either of them alone.
    newest = max(packages, key=lambda package: release_of(package.__version__))
    check_version(newest.__name__.partition(".")[0])
    return packages


def attribute_dict() -> Any:
    """Return Lightning's `AttributeDict` class."""
    return imported()[0].utilities.AttributeDict


def _installed_names() -> list[str]:
    return [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]


def package_of(cls: type) -> ModuleType:
    """Return the package that a trainer, module or data module class belongs to."""
    for package in imported():
        if issubclass(cls, (package.Trainer, package.LightningModule, package.LightningDataModule)):
            return package
    raise TypeError(f"{cls.__name__} is neither a LightningModule nor a LightningDataModule.")


def module_of(cls: type, name: str) -> ModuleType:
    """Import a submodule, such as `core.saving`, of the package that `cls` belongs to."""
    return importlib.import_module(f"{package_of(cls).__name__}.{name}")
