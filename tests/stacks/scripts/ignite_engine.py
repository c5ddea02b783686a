"""An Ignite engine, with handlers for the learning rate, the log and the checkpoints."""

import sys

import torch
from digest import print_digest
from ignite.engine import Events, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import keepstep
from keepstep.policies import EverySteps

torch.manual_seed(0)
points = torch.randn(64, 4)
dataset = TensorDataset(points, points.argmax(1))
train_loader = keepstep.ResumableLoader(DataLoader(dataset, batch_size=8, shuffle=True))

model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.7)
trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())

ckpt = keepstep.Checkpoint(
    trainer=trainer,  # tracked: trainer
    model=model,
    optimizer=optimizer,  # tracked: optimizer
    lr_scheduler=lr_scheduler,  # tracked: lr_scheduler
    data=train_loader,  # tracked: train_loader
    rng=keepstep.RandomState(),
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5))


@trainer.on(Events.ITERATION_COMPLETED)
def end_iteration(engine):
    lr_scheduler.step()
    manager.save(engine.state.iteration, metrics={"loss": engine.state.output})


@trainer.on(Events.EPOCH_COMPLETED)
def log_epoch(engine):
    print(f"epoch {engine.state.epoch}: loss {engine.state.output:.3f}")


manager.restore_or_initialize()
trainer.run(train_loader, max_epochs=3)
print_digest(model)
