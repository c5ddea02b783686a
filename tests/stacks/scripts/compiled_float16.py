"""A compiled model in float16, with a gradient scaler that skips the steps that overflow."""

import sys

import torch
import torch.nn.functional as F
from digest import print_digest
from torch import nn

import keepstep
from keepstep.policies import EverySteps

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, growth_interval=2)

ckpt = keepstep.Checkpoint(
    model=compiled,
    optimizer=optimizer,
    scaler=scaler,  # tracked: scaler
    rng=keepstep.RandomState(),
    step=0,
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5))
manager.restore_or_initialize()

for step in range(ckpt.step + 1, 25):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(compiled(x), x.sum(1, keepdim=True))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step}: loss {loss.item():.3f}, scale {scaler.get_scale()}")
    ckpt.step = step
    manager.save(step)

print_digest(model, scaler.get_scale())
