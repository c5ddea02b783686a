"""A small training loop that can leave things out of its checkpoint, or make other mistakes."""

import contextlib
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader

import keepstep
from keepstep.policies import EverySteps
from tests.support.codes import ours


def train(folder, stop, *forgotten, rank=0, after_restore=None, restore=None, **as_manager):
    """Train up to the step `stop`, saving at every tenth. Return the manager and the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    noise = torch.Generator().manual_seed(rank)
    data = keepstep.ResumableLoader(DataLoader(torch.randn(28, 4), 4, shuffle=True))
    parts = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler}
    parts |= {"warmup": warmup, "noise": noise, "data": data}
    ckpt = keepstep.Checkpoint(step=0, **{k: v for k, v in parts.items() if k not in forgotten})
    del parts
    as_manager = {"when": EverySteps(10)} | as_manager
    with keepstep.CheckpointManager(ckpt, folder, **as_manager) as manager:
        manager.restore_or_initialize(**restore or {})
        if after_restore:
            after_restore(manager)
        while ckpt.step < stop:
            for batch in data:
                optimizer.zero_grad()
                model(batch + torch.randn(4, generator=noise)).square().mean().backward()
                optimizer.step()
                warmup.step()
                scheduler.step()
                average.update_parameters(model)
                ckpt.step += 1
                manager.save(ckpt.step)
                if ckpt.step == stop:
                    break
    return manager, [p.tolist() for p in (*model.parameters(), *average.parameters())]


@contextlib.contextmanager
def recorded():
    """Collect keepstep's warnings in a list, which is filled when the block ends."""
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield found
    found += ours(caught)
