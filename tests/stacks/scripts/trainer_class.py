"""A trainer class with batch normalization, gradient accumulation and background saves."""

import sys
import time

import torch
from digest import print_digest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import keepstep
from keepstep.policies import EverySteps


class AverageMeter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value):
        self.total += value
        self.count += 1

    @property
    def average(self):
        return self.total / max(self.count, 1)


class Trainer:
    def __init__(self, dataset, folder, accumulation=2):
        self.accumulation = accumulation
        self.net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 1))
        self.criterion = nn.MSELoss()
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.05, momentum=0.9)
        self.sched = torch.optim.lr_scheduler.OneCycleLR(self.opt, 0.05, total_steps=30)
        self.loader = keepstep.ResumableLoader(DataLoader(dataset, batch_size=8, shuffle=True))
        self.noise = torch.Generator().manual_seed(1)
        self.state = keepstep.Checkpoint(
            net=self.net,
            opt=self.opt,  # tracked: self.opt
            sched=self.sched,  # tracked: self.sched
            loader=self.loader,  # tracked: self.loader
            noise=self.noise,  # tracked: self.noise
            gradients=keepstep.Gradients(self.net),  # tracked: Gradients
            rng=keepstep.RandomState(),
            batches=0,
        )
        self.manager = keepstep.CheckpointManager(
            self.state, folder, max_to_keep=2, when=EverySteps(5), blocking=False
        )

    def train_epoch(self):
        losses, start = AverageMeter(), time.perf_counter()
        for x, y in self.loader:
            x = x + 0.1 * torch.randn(x.shape, generator=self.noise)
            loss = self.criterion(self.net(x), y)
            (loss / self.accumulation).backward()
            self.state.batches += 1
            if self.state.batches % self.accumulation == 0:
                nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
                self.opt.step()
                self.sched.step()
                self.opt.zero_grad()
            losses.update(loss.item())
            self.manager.save(self.state.batches)
        self.manager.wait()
        print(f"loss {losses.average:.4f} in {time.perf_counter() - start:.2f} s")

    def fit(self, epochs):
        with self.manager:
            self.manager.restore_or_initialize()
            while self.loader.epoch < epochs:
                self.train_epoch()


def main():
    torch.manual_seed(0)
    x = torch.randn(64, 6)
    trainer = Trainer(TensorDataset(x, x.sum(1, keepdim=True)), sys.argv[1])
    trainer.fit(epochs=3)
    print_digest(trainer.net)


if __name__ == "__main__":
    main()
