"""The training modes of PyTorch's modules, which `train()` and `eval()` set and no state holds."""

from typing import Any

from keepstep.graph import readonly, settings
from keepstep.graph.introspection import attributes_of


def read(root: object) -> dict[str, bool]:
    """Return whether each module under `root` is in training mode, by its path."""
    return {path: module.training for path, module in _modules(root).items()}


def apply(modes: dict[str, bool], root: object) -> None:
    """Load a part of a result of `read`."""
    for path, module in _modules(root).items() if modes else ():
        module.training = modes.get(path, module.training)


def _modules(root: object) -> dict[str, Any]:
    return {
        path: obj
        for path, _, obj in settings.objects(root)
        if readonly.is_module(type(obj)) and type(attributes_of(obj).get("training")) is bool
    }
