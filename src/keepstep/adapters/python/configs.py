"""Objects that hold a script's settings: namespaces, and those of pydantic and transformers.

They are stored as dicts. A restore sets the saved keys, and leaves the others as they are, so that
a script can gain an option in the middle of a run.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from keepstep.graph.adapter import Adapter, Info, SettingsAdapter
from keepstep.graph.attributes import is_code
from keepstep.graph.registry import class_name, lineage


def derives_from(*names: str) -> Callable[[type], bool]:
    """A test for subclasses of classes that are known by name, which spares importing them."""
    return lambda cls: any(base in names for base in lineage(cls))


class ConfigAdapter(SettingsAdapter):
    """The base for all of them."""

    kind = "dict"

    @abstractmethod
    def entries(self, obj: Any) -> dict[Any, Any]:
        """Its values by name, with any functions."""

    def children(self, obj: Any) -> dict[Any, Any]:
        return {name: value for name, value in self.entries(obj).items() if not is_code(value)}

    def info(self, obj: Any) -> Info:
        return {"class": class_name(type(obj))}

    def accepts_key(self, obj: Any, key: Any) -> bool:
        return isinstance(key, str) and not is_code(self.entries(obj).get(key))

    def create(self, like: Any, cls: Any, info: Info, children: Any) -> Any:
        new = copy.copy(like)
        self.update(new, children)
        return new


class NamespaceAdapter(ConfigAdapter):
    """`argparse.Namespace` and `types.SimpleNamespace`."""

    def entries(self, obj: Any) -> dict[Any, Any]:
        return dict(vars(obj))

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        vars(obj).update(changes)


class TransformersConfigAdapter(NamespaceAdapter):
    """The configs of transformers, which take fields that their class does not declare."""

    def entries(self, obj: Any) -> dict[Any, Any]:
        # The others say where it was loaded from, and which kernels this machine is to use.
        return {name: value for name, value in vars(obj).items() if not name.startswith("_")}


class PydanticAdapter(ConfigAdapter):
    """Models of pydantic, with their extra fields and private attributes. No validator is run."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return (_FROZEN_PYDANTIC if obj.model_config.get("frozen") else self), obj

    def entries(self, obj: Any) -> dict[Any, Any]:
        return dict(obj) | (obj.__pydantic_private__ or {})

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        cls = type(obj)
        for name, value in changes.items():
            if name in cls.__private_attributes__:
                obj.__pydantic_private__[name] = value
            elif name in cls.model_fields:
                vars(obj)[name] = value
            elif obj.model_extra is not None:
                obj.model_extra[name] = value

    def accepts_key(self, obj: Any, key: Any) -> bool:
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
