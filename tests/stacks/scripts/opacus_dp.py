"""Differentially private training with Opacus. The privacy budget is one of its results."""

import sys

import torch
from digest import print_digest
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import keepstep
from keepstep.policies import EverySteps

DELTA = 1e-5

torch.manual_seed(0)
records = torch.randn(128, 6)
train_loader = DataLoader(TensorDataset(records, (records[:, 0] > 0).long()), batch_size=16)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
criterion = nn.CrossEntropyLoss()

privacy_engine = PrivacyEngine(accountant="rdp")
model, optimizer, train_loader = privacy_engine.make_private(
    module=model,
    optimizer=optimizer,
    data_loader=train_loader,
    noise_multiplier=1.1,
    max_grad_norm=1.0,
)
train_loader = keepstep.ResumableLoader(train_loader)

ckpt = keepstep.Checkpoint(
    model=model,
    optimizer=optimizer,  # tracked: optimizer
    accountant=privacy_engine.accountant,  # tracked: privacy_engine.accountant
    data=train_loader,  # tracked: train_loader
    rng=keepstep.RandomState(),
    step=0,
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5))
manager.restore_or_initialize()

while train_loader.epoch < 3:
    for data, target in train_loader:
        loss = criterion(model(data), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ckpt.step += 1
        manager.save(ckpt.step)

epsilon = privacy_engine.get_epsilon(DELTA)
print(f"epsilon {epsilon:.2f} for delta {DELTA}")
print_digest(model, epsilon)
