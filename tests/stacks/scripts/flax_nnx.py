"""Flax NNX, whose modules and optimizers are updated in place."""

import sys

import jax
import numpy as np
import optax
from digest import print_digest
from flax import nnx

import keepstep
from keepstep.policies import EverySteps


class Model(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.hidden(x))))


@nnx.jit
def train_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda model: ((model(batch) - batch) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


batches = np.random.default_rng(0).normal(size=(24, 8, 4)).astype(np.float32)
model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(optax.linear_schedule(0.02, 0.001, 24)), wrt=nnx.Param)

ckpt = keepstep.Checkpoint(
    model=model,  # tracked: model
    optimizer=optimizer,  # tracked: optimizer
    step=0,
)
with keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5)) as manager:
    manager.restore_or_initialize()
    loss_history = []
    for batch in batches[ckpt.step :]:
        loss_history.append(float(train_step(model, optimizer, batch)))
        ckpt.step += 1
        manager.save(ckpt.step)

print_digest(jax.tree.leaves(nnx.state(model, nnx.Param)))
