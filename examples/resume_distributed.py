"""FSDP2 on the CPU: started with torchrun on 2 processes, killed, and finished on 3.

Run it with plain `python`, and it starts both jobs. Each is this, with its own number:

    torchrun --nproc-per-node 2 resume_distributed.py runs/sharded
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from kill_and_resume import digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import keepstep


def train(folder, kill_at):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 50), nn.ReLU(), nn.Linear(50, 10))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    images, labels = map(torch.from_numpy, digits())
    samples = TensorDataset(images, labels.long(), torch.arange(len(images)))
    data = keepstep.ResumableLoader(DataLoader(samples, 16, sampler=DistributedSampler(samples)))
    uses = torch.zeros(len(samples))
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, data=data, uses=uses, step=0)

    with keepstep.CheckpointManager(ckpt, folder, when=keepstep.policies.EverySteps(5)) as manager:
        manager.restore_or_initialize()
        if rank == 0:
            print(f"{size} ranks begin at step {ckpt.step}, in epoch {data.epoch}", flush=True)
        while data.epoch < 2:
            for x, y, rows in data:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                dist.all_reduce(counts := torch.bincount(rows, minlength=len(uses)))
                uses += counts
                ckpt.step += 1
                manager.save(ckpt.step)
                if ckpt.step == kill_at and rank == 1:
                    print(f"SIGKILL to rank 1 at step {ckpt.step}", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)

    accuracy = (model(images).argmax(1) == labels).float().mean()
    if rank == 0:
        print(f"Finished at step {ckpt.step}, with {accuracy:.0%} right")
        print(f"Samples used twice in two epochs: {int((uses == 2).sum())} of {len(uses)}")
        print(f"Used a third time, to pad the last batches: {int((uses == 3).sum())}")
    dist.destroy_process_group()


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(
        [*launcher, *address, __file__, *arguments], stderr=subprocess.PIPE, text=True
    )


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(sys.argv[1], kill_at=int(sys.argv[2]) if len(sys.argv) > 2 else None)
    else:
        with tempfile.TemporaryDirectory() as run:
            torchrun(2, run, "33")
            second = torchrun(3, run)
            sys.exit(second.stderr if second.returncode else 0)
