"""Adapters for PyTorch's tensors, modules, optimizers, schedulers and RNGs."""

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from keepstep.adapters.torch import (
    bulk,
    compound,
    creation,
    device_transfer,
    devices,
    distributed,
    flat_optimizers,
    hooks,
    keepstep_optim,
    marks,
    modules,
    optimizers,
    rng,
    subclasses,
    tensors,
    torchdata,
    weight_copies,
)
from keepstep.graph import registry

registry.add(tensors.TENSORS, torch.Tensor, names=("torch", "torch.parameter"))
registry.bulk_arrays[torch.Tensor] = bulk.BulkTensors()
registry.add(tensors.LazyAdapter(), UninitializedParameter, UninitializedBuffer)
registry.add(compound.SPARSE, names=(compound.SPARSE.name,))
registry.add(compound.QUANTIZED, names=(compound.QUANTIZED.name,))
registry.add(compound.PACKED, torch.ScriptObject, names=(compound.PACKED.name,))
registry.add(subclasses.SUBCLASSES, names=(subclasses.NAME,))
registry.add(compound.NameAdapter(), torch.dtype, torch.device, torch.qscheme, names=compound.NAMES)
registry.add(modules.MODULES, torch.nn.Module)
registry.add(modules.ExtraStateAdapter(), modules.ExtraState)
registry.add(flat_optimizers.AnyOptimizerAdapter(), torch.optim.Optimizer)
registry.add(optimizers.OwnSlotsAdapter(), optimizers.OwnSlots)
registry.add(keepstep_optim.KeepstepOptimizerAdapter(), keepstep_optim.Optimizer)
registry.add(keepstep_optim.NamedTensorAdapter(), keepstep_optim.Variable)
registry.add(optimizers.SchedulerAdapter(), torch.optim.lr_scheduler.LRScheduler)
registry.add(rng.GeneratorAdapter(), torch.Generator, names=("torch.Generator",))
registry.add_rule(torchdata.LoaderAdapter(), torchdata.is_loader, first=True)
registry.capabilities["torch"] = registry.Capabilities(
    generator=rng.GlobalRandom(),
    before_walk=marks.index_memory,
    after_capture=weight_copies.inspect,
    end_step=rng.end_step,
    watch=hooks.watch,
    on_create=creation.on_create,
    world=distributed.world,
    out_of_memory=devices.is_out_of_memory,
    issue_deferred_warnings=device_transfer.issue_deferred_warnings,
)
