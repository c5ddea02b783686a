"""Stochastic weight averaging with torch.optim.swa_utils, and mixup with a NumPy generator."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from digest import print_digest
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

import keepstep
from keepstep.policies import EverySteps


def main(folder, epochs=3, swa_start=2):
    torch.manual_seed(0)
    mixup_rng = np.random.default_rng(0)
    inputs = torch.randn(64, 5)
    dataset = TensorDataset(inputs, inputs[:, :1].sin())
    loader = keepstep.ResumableLoader(DataLoader(dataset, batch_size=8, shuffle=True))

    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    swa_model = AveragedModel(model)
    swa_scheduler = SWALR(optimizer, swa_lr=0.01, anneal_epochs=20)

    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=optimizer,
        swa_model=swa_model,  # tracked: swa_model
        swa_scheduler=swa_scheduler,  # tracked: swa_scheduler
        mixup=mixup_rng,  # tracked: mixup_rng
        data=loader,
        rng=keepstep.RandomState(),
        step=0,
    )
    manager = keepstep.CheckpointManager(ckpt, folder, when=EverySteps(5))
    manager.restore_or_initialize()
    while loader.epoch < epochs:
        for x, y in loader:
            lam = mixup_rng.beta(0.4, 0.4)
            x, y = lam * x + (1 - lam) * x.flip(0), lam * y + (1 - lam) * y.flip(0)
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            ckpt.step += 1
            if ckpt.step > swa_start:
                swa_model.update_parameters(model)
                swa_scheduler.step()
            manager.save(ckpt.step)

    update_bn(DataLoader(dataset, batch_size=32), swa_model)
    print_digest(model, swa_model)


if __name__ == "__main__":
    main(sys.argv[1])
