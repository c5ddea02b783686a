"""A classifier with dropout, a cosine schedule and a validation after each epoch."""

import sys
import time

import torch
import torch.nn.functional as F
from digest import print_digest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

import keepstep
from keepstep.policies import EverySteps

EPOCHS = 3

torch.manual_seed(0)
features = torch.randn(80, 10)
train_set, val_set = random_split(TensorDataset(features, features[:, :3].argmax(1)), [64, 16])
train_loader = keepstep.ResumableLoader(DataLoader(train_set, batch_size=8, shuffle=True))
val_loader = DataLoader(val_set, batch_size=8)

model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS * 8)

ckpt = keepstep.Checkpoint(
    model=model,  # tracked: model
    optimizer=optimizer,  # tracked: optimizer
    scheduler=scheduler,  # tracked: scheduler
    data=train_loader,  # tracked: train_loader
    rng=keepstep.RandomState(),  # tracked: RandomState
    step=0,  # tracked: global_step
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5))
manager.restore_or_initialize()
global_step = ckpt.step  # tracked: global_step -> global_step = 0

while train_loader.epoch < EPOCHS:
    t0, running_loss = time.time(), 0.0
    model.train()
    progress = tqdm(train_loader, desc=f"epoch {train_loader.epoch}")
    for inputs, labels in progress:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        running_loss += loss.item()
        progress.set_postfix(loss=loss.item())
        global_step += 1
        ckpt.step = global_step  # tracked: global_step
        manager.save(global_step, metrics={"loss": loss})

    model.eval()
    with torch.no_grad():
        correct = sum((model(x).argmax(1) == y).sum().item() for x, y in val_loader)
    print(f"loss {running_loss:.3f}, accuracy {correct / len(val_set)}, {time.time() - t0:.1f} s")

print_digest(model, global_step)
