"""Accelerate's wrappers, which are saved as the optimizer or the scheduler inside them."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from keepstep.adapters.python.objects import STATE_DICT, StateDictAdapter
from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter


class _OptimizerAdapter(TorchOptimizerAdapter):
    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if type(obj).state_dict is not AcceleratedOptimizer.state_dict:
            return super().resolve(obj)
        return registry.adapter_for_class(type(obj.optimizer)).resolve(obj.optimizer)


class _SchedulerAdapter(StateDictAdapter):
    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if type(obj).state_dict is not AcceleratedScheduler.state_dict:
            return STATE_DICT, obj
        return registry.adapter_for_class(type(obj.scheduler)).resolve(obj.scheduler)


registry.add(_OptimizerAdapter(), AcceleratedOptimizer)
registry.add(_SchedulerAdapter(), AcceleratedScheduler)
