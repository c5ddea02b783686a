"""PyTorch: tensors, modules, optimizers, schedulers and random generators."""

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from keepstep.adapters.torch import (
    bus,
    compound,
    creation,
    devices,
    distributed,
    generators,
    hooks,
    modules,
    optimizers,
    own_optimizers,
    subclasses,
    tensors,
)
from keepstep.graph import registry

registry.add(tensors.TENSORS, torch.Tensor, names=("torch", "torch.parameter"))
registry.add(tensors.LazyAdapter(), UninitializedParameter, UninitializedBuffer)
registry.add(compound.SPARSE, names=(compound.SPARSE.name,))
registry.add(compound.QUANTIZED, names=(compound.QUANTIZED.name,))
registry.add(compound.PACKED, torch.ScriptObject, names=(compound.PACKED.name,))
registry.add(subclasses.SUBCLASSES, names=(subclasses.NAME,))
registry.add(compound.NameAdapter(), torch.dtype, torch.device, torch.qscheme, names=compound.NAMES)
registry.add(modules.ModuleAdapter(), torch.nn.Module)
registry.add(modules.ExtraStateAdapter(), modules.ExtraState)
registry.add(optimizers.TorchOptimizerAdapter(), torch.optim.Optimizer)
registry.add(optimizers.OwnSlotsAdapter(), optimizers.OwnSlots)
registry.add(own_optimizers.OwnOptimizerAdapter(), own_optimizers.Optimizer)
registry.add(own_optimizers.NamedAdapter(), own_optimizers.Variable)
registry.add(optimizers.SchedulerAdapter(), torch.optim.lr_scheduler.LRScheduler)
registry.add(generators.GeneratorAdapter(), torch.Generator, names=("torch.Generator",))
registry.capabilities["torch"] = registry.Capabilities(
    generator=generators.GlobalRandom(),
    watch=hooks.watch,
    on_create=creation.on_create,
    world=distributed.world,
    out_of_memory=devices.is_out_of_memory,
    tell=bus.tell,
)
