"""A job that saves its step when torchrun is told to stop, and resumes from there.

torchrun --nproc-per-node=2 --shutdown-timeout=120 examples/preempt_torchrun.py runs/a
"""

import argparse
import signal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import keepstep


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(run, steps):
    torch.manual_seed(0)
    data = torch.randn(4096, 8)
    loader = DataLoader(data, 16, sampler=DistributedSampler(data), num_workers=1)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ckpt = keepstep.Checkpoint(
        model=model, optimizer=optimizer, data=keepstep.ResumableLoader(loader), step=0
    )
    when = keepstep.policies.EveryMinutes(30)
    with keepstep.CheckpointManager(ckpt, run, when=when, signals=[signal.SIGTERM]) as manager:
        manager.restore_or_initialize()
        say(f"Starting at step {ckpt.step}")
        while ckpt.step < steps:
            for batch in ckpt.data:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                ckpt.step += 1
                manager.save(ckpt.step, force=ckpt.step == steps)
                if ckpt.step % 20 == 0:
                    say(f"Step {ckpt.step}")
                if ckpt.step == steps:
                    break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        train(args.run, args.steps)
    finally:
        dist.destroy_process_group()
