"""DistributedDataParallel, for `torchrun --nproc-per-node 2`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digest import print_digest
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import keepstep
from keepstep.policies import EverySteps


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    x = torch.randn(128, 6)
    dataset = TensorDataset(x, x[:, :2].argmax(1))
    model = DDP(nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2)))
    torch.manual_seed(1 + rank)
    loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset))
    train_data = keepstep.ResumableLoader(loader)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))

    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=optimizer,  # tracked: optimizer
        warmup=warmup,  # tracked: warmup
        data=train_data,  # tracked: train_data
        rng=keepstep.RandomState(),
        step=0,
    )
    with keepstep.CheckpointManager(ckpt, folder, when=EverySteps(5)) as manager:
        manager.restore_or_initialize()
        while train_data.epoch < 3:
            for source, targets in train_data:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(source), targets)
                loss.backward()
                optimizer.step()
                warmup.step()
                ckpt.step += 1
                manager.save(ckpt.step)
            if rank == 0:
                print(f"epoch {train_data.epoch} done")

    if rank == 0:
        print_digest(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
