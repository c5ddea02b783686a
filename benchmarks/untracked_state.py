"""What the untracked-state check adds to the stall of a manager's background save."""

import time
from statistics import median
from unittest import mock

import torch
from torch import nn

import keepstep
from benchmarks import timing
from benchmarks.tables import table
from keepstep.checks.untracked_state.check import FULL_INSPECTIONS, UntrackedStateCheck


def transformer():
    """The size of GPT-2 small's blocks."""
    return nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)))


def small_layers():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(1000)))


def cost(_, folder, rounds):
    rows = []
    for name, make in (
        ("12 transformer layers", transformer),
        ("1,000 small layers", small_layers),
    ):
        timing.empty(folder)
        looks, stalls = _save_often(make(), folder, FULL_INSPECTIONS + 10 * rounds)
        share = sum(looks[FULL_INSPECTIONS:]) / sum(stalls[FULL_INSPECTIONS:])
        first, stall = median(looks[:FULL_INSPECTIONS]), median(stalls[FULL_INSPECTIONS:])
        rows.append([name, first, stall, f"{share:.1%}"])
    titles = ["with Adam", "check at each first save", "later stall", "check's share (target 5%)"]
    print(table(titles, rows))


def _save_often(model, folder, count):
    """The seconds that the check took at each save, and those of each stall."""
    optimizer = torch.optim.Adam(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    looks, stalls, inspect = [], [], UntrackedStateCheck.inspect

    def timed_inspect(check, capture):
        began = time.perf_counter()
        inspect(check, capture)
        looks.append(time.perf_counter() - began)

    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer)
    manager = keepstep.CheckpointManager(ckpt, folder, 1, blocking=False)
    with manager, mock.patch.object(UntrackedStateCheck, "inspect", timed_inspect):
        for step in range(count):
            manager.save(step)
            manager.wait()
            stalls.append(manager.last_save.held_seconds)
    return looks, stalls
