"""Adapters for the optimizers of `keepstep.optim`, whose settings are stored by Keras's names."""

from typing import Any

import torch

from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.adapters.torch.tensors import TensorAdapter
from keepstep.graph.adapter import Adapter, BindsParameters, Group, HasNamedVariables, NamedVariable
from keepstep.optim.torch import Optimizer as Optimizer
from keepstep.optim.torch import groups
from keepstep.optim.torch.lists import Variable as Variable
from keepstep.optim.update_rules import is_stateless


class KeepstepOptimizerAdapter(
    TorchOptimizerAdapter[Optimizer], HasNamedVariables, BindsParameters
):
    """Handles any subclass of `keepstep.optim.Optimizer`."""

    def resolve(self, obj: Optimizer) -> tuple[Adapter, object]:
        return self, obj

    def signature(self, obj: Optimizer) -> str:
        own = (c for c in type(obj).__mro__ if Optimizer in c.__bases__)
        return f"keepstep.{next(own).__name__}"

    def groups(self, obj: Optimizer) -> list[Group]:
        return [
            Group(
                list(group["params"]),
                group.get("param_names"),
                obj.stored_settings(position),
                open=obj.binds_late and position == 0,
            )
            for position, group in enumerate(obj.param_groups)
        ]

    def variables(self, obj: Optimizer) -> list[object]:
        stateless = all(is_stateless(obj.rule, groups.read(group)) for group in obj.param_groups)
        return [] if stateless else list(obj.named_variables())

    def bind(
        self, obj: Optimizer, group: int, params: list[tuple[str | None, torch.Tensor]]
    ) -> None:
        obj.bind(params)

    def set_settings(self, obj: Optimizer, group: int, settings: dict[str, object]) -> None:
        obj.load_settings(group, settings)

    def extras(self, obj: Optimizer) -> dict[str, object]:
        return {"iterations": obj.iterations}

    def set_extras(self, obj: Optimizer, extras: dict[str, Any]) -> None:
        obj.iterations = int(extras.get("iterations", 0))


class NamedTensorAdapter(TensorAdapter[Variable], NamedVariable):
    """Handles the named tensors that such an optimizer's `variables()` returns."""

    def name(self, obj: Variable) -> str:
        return str(obj.name)
