"""One rank of the job that `hosts.py` runs: FSDP2 with dropout, on a host's own disk and a mirror.

Its argument is its settings, as JSON. It reports what it does in lines of standard output.
"""

import datetime
import hashlib
import json
import os
import signal
import sys
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import keepstep
from keepstep.policies import EveryMinutes, EverySteps
from tests.support import codes
from torture import namespaces


def _report(word, step, digest="-"):
    os.write(1, f"{word} {step} {digest}\n".encode())


def _digest(ckpt):
    """A hash of this rank's weights, optimizer state and RNG state."""
    state = [value for one in ckpt.optimizer.state.values() for _, value in sorted(one.items())]
    digest = hashlib.sha256()
    for tensor in (*ckpt.model.parameters(), *state, torch.get_rng_state()):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        digest.update(local.detach().numpy().tobytes())
    return digest.hexdigest()


def _manager(job):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.2), nn.Linear(1024, 64))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    torch.manual_seed(1 + job.rank)
    optimizer = torch.optim.AdamW(model.parameters())
    return keepstep.CheckpointManager(
        keepstep.Checkpoint(model=model, optimizer=optimizer, step=0),
        job.run,
        job.max_to_keep,
        when=EverySteps(job.every) if job.every else EveryMinutes(0.001),
        blocking=job.blocking,
        incremental=job.incremental,
        mirror=keepstep.Mirror(job.mirror, 2, when=EverySteps(job.mirror_every)),
        signals=signal.SIGTERM,
        options=keepstep.CheckpointOptions(timeout=job.timeout),
        on_save=lambda report: _report("saved", report.step),
    )


def _train(manager, steps):
    ckpt = manager.checkpoint
    _report("started", 0)
    manager.restore_or_initialize()
    _report("resumed", ckpt.step, _digest(ckpt))
    while ckpt.step < steps:
        batch = torch.randn(16, 64)
        (ckpt.model(batch) - batch).square().mean().backward()
        ckpt.optimizer.step()
        ckpt.optimizer.zero_grad()
        ckpt.step += 1
        _report("trained", ckpt.step, _digest(ckpt))
        manager.save(ckpt.step, force=ckpt.step == steps)
        if (mirrored := manager.mirror_status.step) is not None:
            _report("mirrored", mirrored)


def main():
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    namespaces.enter(job.network, job.host_name, job.mounts)
    os.environ["GLOO_SOCKET_IFNAME"] = namespaces.LINK
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    codes.ignore("mirror-failed")
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=job.timeout)
    store = dist.TCPStore(job.address, job.port, 2, job.rank == 0, datetime.timedelta(minutes=1))
    dist.init_process_group("gloo", store=store, rank=job.rank, world_size=2, timeout=limit)
    with _manager(job) as manager:
        _train(manager, job.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
