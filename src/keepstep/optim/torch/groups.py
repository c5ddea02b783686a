"""Mapping between Keras's names for hyperparameters and PyTorch's names in parameter groups.

PyTorch's schedulers and loggers expect `lr` and `betas`, so a group uses those names.
"""

from collections.abc import Mapping
from typing import Any

import torch

from keepstep.optim import schedules
from keepstep.optim.hyperparams import checked

Group = dict[str, Any]

_BETAS = ("beta_1", "beta_2")
_MEMBERS = ("params", "param_names")


def read(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's hyperparameters under Keras's names.

    If the group has one under both names, Keras's name wins, since it must have been set later.
    """
    settings = {key: value for key, value in group.items() if key not in _MEMBERS}
    if "lr" in settings:
        settings.setdefault("learning_rate", settings.pop("lr"))
    for name, value in zip(_BETAS, settings.pop("betas", ()), strict=False):
        settings.setdefault(name, value)
    return settings


def write(group: Group, settings: Mapping[str, Any]) -> None:
    """Set hyperparameters in a group. They are given by Keras's names, and stored by PyTorch's."""
    for name, value in settings.items():
        if name == "learning_rate":
            group["lr"] = value
        elif name in _BETAS:
            first, second = group.get("betas", (None, None))
            group["betas"] = (value, second) if name == _BETAS[0] else (first, value)
        else:
            group[name] = value
            continue
        group.pop(name, None)


def assign(group: Group, name: str, value: object) -> None:
    """Set one hyperparameter. A number fills an existing tensor in place, as it may be shared."""
    old = read(group).get(name)
    if isinstance(old, torch.Tensor) and isinstance(value, int | float):
        old.detach().fill_(value)
    else:
        write(group, {name: value})


def is_code(value: object) -> bool:
    """Whether a hyperparameter is a custom function, which is neither saved nor restored."""
    return callable(value) and not schedules.is_stock(value)


class Setting:
    """A descriptor for a hyperparameter, which reads the first group and assigns to all groups."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: torch.optim.Optimizer | None, owner: type | None = None) -> Any:
        return self if optimizer is None else read(optimizer.param_groups[0])[self._name]

    def __set__(self, optimizer: torch.optim.Optimizer, value: object) -> None:
        value = checked(self._name, value)
        for group in optimizer.param_groups:
            assign(group, self._name, value)
        write(optimizer.defaults, {self._name: value})
