"""Adapters for config objects: namespaces, pydantic models and the configs of transformers.

They are stored as dicts. A restore sets the saved keys and leaves the others as they are, so that a
script can gain an option in the middle of a run.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from keepstep.graph.adapter import Adapter, Info, SettingsAdapter
from keepstep.graph.introspection import is_code
from keepstep.graph.registry import class_name, mro_names

if TYPE_CHECKING:
    from pydantic import BaseModel

C = TypeVar("C")


def derives_from(*names: str) -> Callable[[type], bool]:
    """Return a test for subclasses of the named classes, without importing those classes."""
    return lambda cls: any(base in names for base in mro_names(cls))


class ConfigAdapter(SettingsAdapter, Generic[C]):
    """The base of the adapters for config objects."""

    kind = "dict"

    @abstractmethod
    def entries(self, obj: C) -> dict[Any, object]:
        """Return all of the config's values by name, including functions, which are not saved."""

    def children(self, obj: C) -> dict[str, object]:
        return {name: value for name, value in self.entries(obj).items() if not is_code(value)}

    def info(self, obj: C) -> Info:
        return {"class": class_name(type(obj))}

    def accepts_key(self, obj: C, key: object) -> bool:
        return isinstance(key, str) and not is_code(self.entries(obj).get(key))

    def create(self, like: C, cls: object, info: Info, children: dict[str, object]) -> C:
        new = copy.copy(like)
        self.update(new, children)
        return new


class NamespaceAdapter(ConfigAdapter[object]):
    """Handles `argparse.Namespace` and `types.SimpleNamespace`."""

    def entries(self, obj: object) -> dict[str, object]:
        return dict(vars(obj))

    def update(self, obj: object, changes: dict[str, object]) -> None:
        vars(obj).update(changes)


class TransformersConfigAdapter(NamespaceAdapter):
    """Handles the configs of transformers, which also accept undeclared fields."""

    def entries(self, obj: object) -> dict[str, object]:
        # Private attributes say where the config was loaded from, and which kernels this machine
        # uses.
        return {name: value for name, value in vars(obj).items() if not name.startswith("_")}


class PydanticAdapter(ConfigAdapter["BaseModel"]):
    """Handles pydantic models with their extra fields and private attributes. No validator runs."""

    def resolve(self, obj: "BaseModel") -> tuple[Adapter, object]:
        return (_FROZEN_PYDANTIC if obj.model_config.get("frozen") else self), obj

    def entries(self, obj: "BaseModel") -> dict[str, object]:
        return dict(obj) | (obj.__pydantic_private__ or {})

    def update(self, obj: "BaseModel", changes: dict[str, object]) -> None:
        cls = type(obj)
        for name, value in changes.items():
            if name in cls.__private_attributes__:
                assert obj.__pydantic_private__ is not None
                obj.__pydantic_private__[name] = value
            elif name in cls.model_fields:
                vars(obj)[name] = value
            elif obj.model_extra is not None:
                obj.model_extra[name] = value

    def accepts_key(self, obj: "BaseModel", key: object) -> bool:
        declared = key in type(obj).model_fields or key in type(obj).__private_attributes__
        return (declared or obj.model_extra is not None) and super().accepts_key(obj, key)


class _FrozenPydanticAdapter(PydanticAdapter):
    mutable = False


_FROZEN_PYDANTIC = _FrozenPydanticAdapter()

RULES = (
    (NamespaceAdapter(), derives_from("argparse.Namespace", "types.SimpleNamespace")),
    (PydanticAdapter(), derives_from("pydantic.main.BaseModel")),
    (
        TransformersConfigAdapter(),
        derives_from(
            "transformers.configuration_utils.PreTrainedConfig",
            "transformers.configuration_utils.PretrainedConfig",
            "transformers.generation.configuration_utils.GenerationConfig",
        ),
    ),
)
