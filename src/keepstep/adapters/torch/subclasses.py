"""Tensors that stand for others inside them, and say so with `__tensor_flatten__`.

Such are torchao's quantized weights and the slots of its 8-bit optimizers. The inner tensors are
the children. All else that makes the tensor is described in JSON.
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
    """Whether a subclass's inner tensors are all that it holds, and are there to be read."""
    # Those of torch.distributed may be waiting for a collective.
    distributed = type(tensor).__module__.startswith("torch.distributed")
    return hasattr(tensor, "__tensor_flatten__") and not (distributed or tensor.is_nested)


def plain_part(tensor: Any) -> Any:
    """A tensor, or if it only stands for others, the first of those."""
    while can_flatten(tensor):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


class SubclassAdapter(Rebuildable):
    """A live one is filled in place. A slot is made anew, if its class has been imported."""

    kind, fixed_types = "object", True

    def children(self, obj: Any) -> dict[Any, Any]:
        return {name: getattr(obj, name) for name in obj.__tensor_flatten__()[0]}

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        for name, value in changes.items():
            setattr(obj, name, value)

    def signature(self, obj: Any) -> str:
        context = json.dumps(_describe(obj.__tensor_flatten__()[1]))
        return f"{type(obj).__name__}{list(obj.shape)} {context}"

    def info(self, obj: Any) -> Info:
        recipe = _describe((obj.__tensor_flatten__()[1], obj.shape, obj.stride()))
        return {
            "type": NAME,
            "class": registry.class_name(type(obj)),
            "signature": self.signature(obj),
            "recipe": json.dumps(recipe),
        }

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        device = next(iter(children.values())).device
        context, shape, stride = _rebuild(json.loads(str(info["recipe"])), device)
        cls = _find(torch.Tensor, str(info["class"]))
        return cls.__tensor_unflatten__(children, context, shape, stride)


def _describe(value: Any) -> Any:
    """A value in JSON. What has no exact form there is a dict that says what it is."""
    if isinstance(value, Enum):
        return {"enum": [registry.class_name(type(value)), value.name]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}  # A checkpoint can be restored to any.
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    if isinstance(value, list | tuple):
        items = list(map(_describe, value))
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[_describe(key), _describe(item)] for key, item in value.items()]}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
    described = {field.name: _describe(getattr(value, field.name)) for field in fields}
    return {"object": [registry.class_name(type(value)), described]}


def _rebuild(described: Any, device: torch.device) -> Any:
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
        f"A saved tensor is made with a {content[0]}, which cannot be made from a checkpoint. "
        "Nothing has changed. Restore into a live tensor of its kind."
    )


def _find(base: type, name: str) -> Any:
    for cls in registry.subclasses(base):
        if registry.class_name(cls) == name:
            return cls
    raise UnsupportedError(
        f"A saved tensor needs the class {name}, which has not been imported. Nothing has "
        "changed. Import it, or read the tensor's parts with keepstep.load(path)."
    )


SUBCLASSES = SubclassAdapter()
