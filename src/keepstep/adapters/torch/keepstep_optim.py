"""The optimizers of `keepstep.optim`, whose settings are stored under Keras's names."""

from typing import Any

from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.adapters.torch.tensors import TensorAdapter
from keepstep.graph.adapter import Adapter, BindsParameters, Group, HasNamedVariables, NamedVariable
from keepstep.optim.torch import Optimizer as Optimizer
from keepstep.optim.torch.lists import Variable as Variable


class OwnOptimizerAdapter(TorchOptimizerAdapter, HasNamedVariables, BindsParameters):
    """Any subclass of `keepstep.optim.Optimizer`."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        return self, obj

    def signature(self, obj: Any) -> str:
        own = (c for c in type(obj).__mro__ if Optimizer in c.__bases__)
        return f"keepstep.{next(own).__name__}"

    def groups(self, obj: Any) -> list[Group]:
        return [
            Group(
                list(group["params"]),
                group.get("param_names"),
                obj.stored_settings(position),
                open=obj.binds_late and position == 0,
            )
            for position, group in enumerate(obj.param_groups)
        ]

    def variables(self, obj: Any) -> list[Any]:
        return list(obj.named_variables())

    def bind(self, obj: Any, group: int, params: list[tuple[str | None, Any]]) -> None:
        obj.bind(params)

    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        obj.load_settings(group, settings)

    def extras(self, obj: Any) -> dict[str, Any]:
        return {"iterations": obj.iterations}

    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        obj.iterations = int(extras.get("iterations", 0))


class NamedAdapter(TensorAdapter, NamedVariable):
    """What an optimizer's `variables()` gives."""

    def name(self, obj: Any) -> str:
        return str(obj.name)
