"""The adapter for tensor subclasses that wrap other tensors, and define `__tensor_flatten__`.

Examples are torchao's quantized weights and the state of its 8-bit optimizers. The inner tensors
are saved as children. Everything else that is needed to rebuild the tensor is stored as JSON.
"""

import dataclasses
import json
from enum import Enum
from typing import Any

import torch

from keepstep.graph import registry
from keepstep.graph.adapter import Info, Rebuildable
from keepstep.runtime.errors import UnsupportedError

NAME = "torch.subclass"


def can_flatten(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a wrapper whose inner tensors hold all its data, and can be read."""
    # The subclasses in `torch.distributed` may be waiting for a collective.
    distributed = type(tensor).__module__.startswith("torch.distributed")
    return hasattr(tensor, "__tensor_flatten__") and not (distributed or tensor.is_nested)


def _flatten(wrapper: Any) -> tuple[list[str], object]:
    """Return the names of a wrapper's inner tensors, and the context that it is rebuilt with."""
    names, context = wrapper.__tensor_flatten__()
    return names, context


def plain_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the first plain tensor inside a wrapper, or the tensor itself if it is plain."""
    while can_flatten(tensor):
        tensor = getattr(tensor, _flatten(tensor)[0][0])
    return tensor


class SubclassAdapter(Rebuildable):
    """Handles tensor subclasses that wrap other tensors.

    A live tensor is filled in place. A tensor in an optimizer's state is rebuilt, which requires
    that its class has been imported.
    """

    kind, fixed_types = "object", True

    def children(self, obj: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: getattr(obj, name) for name in _flatten(obj)[0]}

    def update(self, obj: torch.Tensor, changes: dict[str, torch.Tensor]) -> None:
        for name, value in changes.items():
            setattr(obj, name, value)

    def signature(self, obj: torch.Tensor) -> str:
        context = json.dumps(_describe(_flatten(obj)[1]))
        return f"{type(obj).__name__}{list(obj.shape)} {context}"

    def info(self, obj: torch.Tensor) -> Info:
        recipe = _describe((_flatten(obj)[1], obj.shape, obj.stride()))
        return {
            "type": NAME,
            "class": registry.class_name(type(obj)),
            "signature": self.signature(obj),
            "recipe": json.dumps(recipe),
        }

    def create(
        self, like: object, cls: Any, info: Info, children: dict[str, torch.Tensor]
    ) -> object:
        device = next(iter(children.values())).device
        context, shape, stride = _rebuild(json.loads(str(info["recipe"])), device)
        cls = _find(torch.Tensor, str(info["class"]))
        return cls.__tensor_unflatten__(children, context, shape, stride)


def _describe(value: object) -> object:
    """Convert a value to JSON data. A type that JSON lacks is tagged, as in `{"size": [2]}`."""
    if isinstance(value, Enum):
        return {"enum": [registry.class_name(type(value)), value.name]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}  # The device is not stored, since a restore may use another.
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    if isinstance(value, list | tuple):
        items = list(map(_describe, value))
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[_describe(key), _describe(item)] for key, item in value.items()]}
    cls = type(value)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    described = {field.name: _describe(getattr(value, field.name)) for field in fields}
    return {"object": [registry.class_name(cls), described]}


def _rebuild(described: Any, device: torch.device) -> Any:
    """Convert tagged JSON data back to a value. Any device in it becomes `device`."""
    if isinstance(described, list):
        return [_rebuild(item, device) for item in described]
    if not isinstance(described, dict):
        return described
    [(kind, content)] = described.items()
    match kind:
        case "enum":
            return _find(Enum, content[0])[content[1]]
        case "dtype" if isinstance(vars(torch)[content], torch.dtype):
            return vars(torch)[content]
        case "device":
            return device
        case "size":
            return torch.Size(content)
        case "tuple":
            return tuple(_rebuild(content, device))
        case "dict":
            return dict(_rebuild(content, device))
    raise UnsupportedError(
        f"A saved tensor needs a {content[0]}, which cannot be created from a checkpoint. "
        "Nothing has changed. Restore into a live tensor of its kind."
    )


def _find(base: type, name: str) -> Any:
    """Return the subclass of `base` that has this name, among those that are already imported."""
    for cls in registry.subclasses(base):
        if registry.class_name(cls) == name:
            return cls
    raise UnsupportedError(
        f"A saved tensor needs the class {name}, which has not been imported. Nothing has "
        "changed. Import it, or read the tensor's parts with keepstep.load(path)."
    )


SUBCLASSES = SubclassAdapter()
