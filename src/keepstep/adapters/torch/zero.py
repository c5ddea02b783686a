"""The adapter for `ZeroRedundancyOptimizer`, which shards the optimizer state over ranks."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Group, RefusedError


# The methods pass either the wrapper or the optimizer inside it to the base class.
class ZeroAdapter(TorchOptimizerAdapter[Any]):
    """Saves the state as that of the wrapped optimizer. Each rank saves the part that it holds."""

    def resolve(self, obj: ZeroRedundancyOptimizer) -> tuple[Adapter, object]:
        if not isinstance(getattr(obj, "optim", None), torch.optim.Optimizer):
            raise RefusedError("with overlap_with_ddp, its state cannot be read. Turn that off")
        return self, obj

    def signature(self, obj: ZeroRedundancyOptimizer) -> str:
        return super().signature(obj.optim)

    def groups(self, obj: ZeroRedundancyOptimizer) -> list[Group]:
        groups, inner = super().groups(obj), super().groups(obj.optim)
        held = {id(param) for group in inner for param in group.params}
        for group, own in zip(groups, inner, strict=True):
            group.settings, group.local = own.settings | group.settings, own.local
            group.elsewhere = frozenset(map(id, group.params)) - held
        return groups

    def inner_optimizers(self, obj: ZeroRedundancyOptimizer) -> dict[str, object]:
        return {}

    def slots(self, obj: ZeroRedundancyOptimizer, param: torch.Tensor) -> dict[str, object]:
        return super().slots(obj.optim, param)

    def set_slots(
        self, obj: ZeroRedundancyOptimizer, param: torch.Tensor, slots: dict[str, object]
    ) -> None:
        super().set_slots(obj.optim, param, slots)

    def set_settings(
        self, obj: ZeroRedundancyOptimizer, group: int, settings: dict[str, object]
    ) -> None:
        for optimizer in (obj, obj.optim):
            super().set_settings(optimizer, group, settings)

    def extras(self, obj: ZeroRedundancyOptimizer) -> dict[str, object]:
        return super().extras(obj.optim)

    def set_extras(self, obj: ZeroRedundancyOptimizer, extras: dict[str, object]) -> None:
        super().set_extras(obj.optim, extras)

    def placement(
        self, obj: ZeroRedundancyOptimizer, param: torch.Tensor, group: int, name: Hashable
    ) -> torch.Tensor | None:
        return super().placement(obj.optim, param, group, name)


registry.add(ZeroAdapter(), ZeroRedundancyOptimizer)
