"""A run whose checkpoint from 0048a04 lacks what later releases record.

`python -m tests.format.released_values FOLDER` writes it with the keepstep that it imports.
"""

import argparse
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import keepstep

TOKEN = "made-up-token"


def build(value, first_row=0, lr=0.5):
    """The tracked objects, and the arrays that some of them are views of."""
    model, weight = nn.Linear(1, 1), nn.Parameter(torch.full((2,), float(value)))
    nn.init.constant_(model.weight, value)
    model.deterministic, model.temperature = value, value
    flat, data = np.full(4, float(value)), np.arange(12.0).reshape(6, 2)
    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=torch.optim.Adam([*model.parameters(), weight], lr),
        more=keepstep.Attributes(model),
        config=argparse.Namespace(token=TOKEN),
        rng=np.random.default_rng(value),
        halves=[flat[:2], flat[2:]],
        replay=list(data[first_row : first_row + 2]),
        window=data[first_row + 2],
    )
    return SimpleNamespace(ckpt=ckpt, weight=weight, flat=flat, data=data)


if __name__ == "__main__":
    run = build(1, first_row=3)
    manager = keepstep.CheckpointManager(run.ckpt, sys.argv[1])
    run.ckpt.config.token = None
    manager.save(1)
