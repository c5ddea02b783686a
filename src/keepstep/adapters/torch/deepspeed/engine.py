"""The adapter for DeepSpeed's engine, which is saved as the objects of a plain PyTorch run."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from keepstep.adapters.torch.deepspeed import masters, private
from keepstep.adapters.torch.modules import ModuleAdapter
from keepstep.graph.adapter import HasCompanions, HasOptionalChildren


class EngineAdapter(ModuleAdapter, HasCompanions):
    """Saves an engine as its module, with its optimizer, scheduler and counters beside that."""

    def companions(self, obj: Any) -> dict[str, object]:
        private.refuse_unsupported(obj)
        wrapper = obj.optimizer
        is_plain = isinstance(wrapper, Optimizer)
        if not is_plain and (wrapper is None or masters.note_wrapper(wrapper) is None):
            return {}
        if obj not in _counters:
            _counters[obj] = EngineCounters(obj)
        found = {"optimizer": wrapper, "scheduler": obj.lr_scheduler, "deepspeed": _counters[obj]}
        return {name: one for name, one in found.items() if one is not None}


class EngineCounters:
    """A proxy for an engine's step counts and loss scale."""

    def __init__(self, engine: nn.Module) -> None:
        self.engine = weakref.ref(engine)


class CountersAdapter(HasOptionalChildren):
    """Handles `EngineCounters`. A run that began without DeepSpeed has saved none of them."""

    kind = "dict"

    def children(self, obj: EngineCounters) -> dict[str, object]:
        engine = obj.engine()
        found: dict[str, object] = {name: getattr(engine, name) for name in private.COUNTERS}
        if (scaler := private.loss_scaler(engine)) is not None:
            found["loss_scaler"] = LossScale(scaler)
        if (autocast := private.autocast_scaler(engine)) is not None:
            found["grad_scaler"] = autocast
        return found

    def optional_children(self, obj: EngineCounters) -> dict[str, bool]:
        return dict.fromkeys(self.children(obj), False)

    def update(self, obj: EngineCounters, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            setattr(obj.engine(), name, value)
        private.start_accumulation(obj.engine())


@dataclass
class LossScale:
    """A proxy for the attributes that a dynamic loss scaler changes."""

    scaler: object


class LossScaleAdapter(HasOptionalChildren):
    """Handles `LossScale`. A run in another precision has saved none, and needs none."""

    kind = "dict"

    def children(self, obj: LossScale) -> dict[str, object]:
        return {name: getattr(obj.scaler, name) for name in private.SCALER}

    def optional_children(self, obj: LossScale) -> dict[str, bool]:
        return dict.fromkeys(private.SCALER, False)

    def update(self, obj: LossScale, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            setattr(obj.scaler, name, value)


_counters: "weakref.WeakKeyDictionary[nn.Module, EngineCounters]" = weakref.WeakKeyDictionary()
