"""`ZeroRedundancyOptimizer`, of whose slots each rank has some."""

from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Group, RefusedError


class ZeroAdapter(TorchOptimizerAdapter):
    """It is saved as the optimizer that it wraps would be, each slot by the rank that has it."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if not isinstance(getattr(obj, "optim", None), torch.optim.Optimizer):
            raise RefusedError("with overlap_with_ddp, its state is out of reach. Turn that off")
        return self, obj

    def signature(self, obj: Any) -> str:
        return super().signature(obj.optim)

    def groups(self, obj: Any) -> list[Group]:
        groups, inner = super().groups(obj), super().groups(obj.optim)
        held = {id(param) for group in inner for param in group.params}
        for group, own in zip(groups, inner, strict=True):
            group.settings, group.local = own.settings | group.settings, own.local
            group.elsewhere = frozenset(map(id, group.params)) - held
        return groups

    def inner_optimizers(self, obj: Any) -> dict[str, Any]:
        return {}

    def slots(self, obj: Any, param: Any) -> dict[Any, Any]:
        return super().slots(obj.optim, param)

    def set_slots(self, obj: Any, param: Any, slots: dict[Any, Any]) -> None:
        super().set_slots(obj.optim, param, slots)

    def set_settings(self, obj: Any, group: int, settings: dict[Any, Any]) -> None:
        for optimizer in (obj, obj.optim):
            super().set_settings(optimizer, group, settings)

    def extras(self, obj: Any) -> dict[str, Any]:
        return super().extras(obj.optim)

    def set_extras(self, obj: Any, extras: dict[str, Any]) -> None:
        super().set_extras(obj.optim, extras)

    def placement(self, obj: Any, param: Any, group: int, name: Any) -> Any:
        return super().placement(obj.optim, param, group, name)


registry.add(ZeroAdapter(), ZeroRedundancyOptimizer)
