"""What the resume check costs: in a call that does nothing, one that probes, and one that saves.

It uses only the public API, so `python -m benchmarks.probes` also runs with a `PYTHONPATH` that
selects a revision without the check.
"""

import tempfile
import time
from collections import deque
from statistics import median

import numpy as np
import torch
from torch import nn

import keepstep
from benchmarks import timing, workloads
from benchmarks.tables import table

LAST_POSITION = 1 << 13


def with_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def gpt2_module():
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12))
    parts = {"wte": nn.Embedding(50257, 768), "wpe": nn.Embedding(1024, 768), "h": blocks}
    return with_adamw(nn.ModuleDict(parts | {"ln_f": nn.LayerNorm(768)}))


def small_module():
    return with_adamw(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))))


def transitions():
    return {"replay": deque((np.zeros(4, "f"), index, 1.0, False) for index in range(200_000))}


def jax_pytree():
    """GPT-2 small's tree with AdamW, with arrays of 4 KiB. A probe does not depend on the sizes."""
    import jax.numpy as jnp
    import optax

    params = {name: jnp.ones(1024) for name in workloads.gpt2_shapes()}
    return {"params": params, "opt_state": optax.adamw(1e-3).init(params)}


STATES = {
    "large": workloads.large,
    "GPT-2 small as a module, with AdamW and a scheduler": gpt2_module,
    "many": workloads.many,
    "a deque of 200,000 transitions": transitions,
    "a JAX pytree with optax": jax_pytree,
}


def cost(_, folder, rounds):
    rows = []
    for name, make in STATES.items():
        timing.empty(folder)
        rows.append([name, *calls(make(), folder)])
    titles = ["no probe, us", "probe, ms", "probe's CPU time, ms", "probe with cold caches, ms"]
    print(table(["a call that does not save", *titles], rows))
    rows = [
        ["small, blocking=False", *stall(small_module(), folder, 30 * rounds, blocking=False)],
        ["GPT-2 small, overlap=True", *stall(gpt2_module(), folder, 5 + 2 * rounds, overlap=True)],
    ]
    print(table(["a call that saves", "stall, ms", "its thread's CPU time, ms"], rows))


def calls(state, folder):
    """After one save, time the calls between the probes, and those that probe."""
    idle, warm, cpu, cold = [], [], [], []
    activations = np.ones(32 << 20, np.float32)
    when = keepstep.policies.EverySteps(2 * LAST_POSITION)
    with keepstep.CheckpointManager(keepstep.Checkpoint(**state), folder, when=when) as manager:
        manager.save(0, force=True)
        for step in range(1, LAST_POSITION + 1):
            # The first two steps of a process also look at the script's variables.
            probes = step > 2 and step.bit_count() == 1
            if is_cold := probes and step.bit_length() % 2:
                activations += 1  # Like a training step on a CPU, this empties the caches.
            cpu_began, began = time.process_time(), time.perf_counter()
            manager.save(step)
            (cold if is_cold else warm if probes else idle).append(time.perf_counter() - began)
            if probes and not is_cold:
                cpu.append(time.process_time() - cpu_began)
    return median(idle) * 1e6, *(median(times) * 1e3 for times in (warm, cpu, cold))


def stall(state, folder, count, **options):
    """Return the median milliseconds and CPU time of a call that saves, after the first five."""
    timing.empty(folder)
    stalls, when = [], keepstep.policies.EverySteps(3)
    ckpt = keepstep.Checkpoint(**state)
    with keepstep.CheckpointManager(ckpt, folder, 1, when=when, **options) as manager:
        for step in range(1, 3 * count + 1):
            next(state["model"].parameters()).detach().add_(1)
            began, cpu_began = time.perf_counter(), time.thread_time()
            if manager.save(step):
                stalls.append((time.perf_counter() - began, time.thread_time() - cpu_began))
                manager.wait()
    return [median(times) * 1e3 for times in zip(*stalls[5:], strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as scratch:
        cost(None, scratch, 2)
