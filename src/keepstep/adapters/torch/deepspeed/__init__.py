"""Adapters for DeepSpeed at ZeRO stages 0 to 3. They are loaded once the script has imported it."""

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine

from keepstep.adapters.torch import flat_buffers, marks, wrappers
from keepstep.adapters.torch.deepspeed import engine, masters, private, restores
from keepstep.graph import companions, registry

registry.add(engine.EngineAdapter(), DeepSpeedEngine)
registry.add(engine.CountersAdapter(), engine.EngineCounters)
registry.add(engine.LossScaleAdapter(), engine.LossScale)
registry.add(masters.WrapperAdapter(), DeepSpeedOptimizer)
companions.classes.append(DeepSpeedEngine)
marks.finders[private.SHARD] = private.mark_of
marks.emptied_by.append(private.SHARD)
flat_buffers.finders.append(masters.find_layout)
flat_buffers.master_tests.append(masters.has_master)
registry.restore_watchers.append(restores.watch)
wrappers.gradient_tests[DeepSpeedEngine] = private.is_accumulating
