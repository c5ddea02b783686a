"""Adapters for Accelerate's wrappers, which are saved as the optimizer or scheduler inside them."""

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from keepstep.adapters.python.objects import STATE_DICT, StateDictAdapter
from keepstep.adapters.torch.optimizers import TorchOptimizerAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter


class _OptimizerAdapter(TorchOptimizerAdapter[AcceleratedOptimizer]):
    def resolve(self, obj: AcceleratedOptimizer) -> tuple[Adapter, object]:
        if type(obj).state_dict is not AcceleratedOptimizer.state_dict:
            return super().resolve(obj)
        return registry.adapter_for_class(type(obj.optimizer)).resolve(obj.optimizer)


class _SchedulerAdapter(StateDictAdapter):
    def resolve(self, obj: AcceleratedScheduler) -> tuple[Adapter, object]:
        if type(obj).state_dict is not AcceleratedScheduler.state_dict:
            return STATE_DICT, obj
        return registry.adapter_for_class(type(obj.scheduler)).resolve(obj.scheduler)


registry.add(_OptimizerAdapter(), AcceleratedOptimizer)
registry.add(_SchedulerAdapter(), AcceleratedScheduler)
