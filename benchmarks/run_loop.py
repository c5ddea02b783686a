"""What a `Run` adds to an iteration that does not save, and to a resume."""

import time
from statistics import median

import torch
from torch.utils.data import DataLoader

import keepstep
from benchmarks import probes, timing
from benchmarks.tables import table

STEPS, EPOCH = 20_000, 1000
DATA = torch.zeros(EPOCH, 8)
LOSS = torch.ones((), requires_grad=True) * 2


def steps(run):
    for _ in range(STEPS) if run is None else run.steps(STEPS):
        yield


def steps_with_a_log(run):
    for _ in range(STEPS) if run is None else run.steps(STEPS):
        if run is not None:
            run.log(loss=LOSS, rate=0.1)
        yield


def epochs_alone(run):
    for _ in range(STEPS) if run is None else run.epochs(STEPS):
        yield


def batches_of(loader):
    def batches(run):
        for _ in range(STEPS // EPOCH) if run is None else run.epochs(STEPS // EPOCH):
            for _ in loader if run is None else run.batches(loader):
                yield

    return batches


LOOPS = {
    "`steps`": steps,
    "`steps`, and `log` of a tensor and a float": steps_with_a_log,
    "`epochs` with no inner loop": epochs_alone,
    "`batches` of a list": batches_of(list(range(EPOCH))),
    "`batches` of a `DataLoader` of tensors": batches_of(DataLoader(DATA, shuffle=True)),
    "`batches` of a `DataLoader` with code of your own": batches_of(
        DataLoader(DATA, shuffle=True, collate_fn=torch.stack)
    ),
}


def per_iteration(loop, run):
    """The mean microseconds of an iteration, probes included, between the first and last saves."""
    iterations = loop(run)
    for _ in range(10):
        next(iterations)
    if run is not None:
        run.manager.wait()
    began = time.perf_counter()
    for _ in range(STEPS - 10):
        next(iterations)
    seconds = time.perf_counter() - began
    next(iterations, None)
    return seconds / (STEPS - 10) * 1e6


def resume_seconds(folder):
    """The seconds until the first step of a resume, for a manager and for a `Run`."""
    timing.empty(folder)
    state = probes.gpt2_module()
    list(keepstep.Run(folder, **state).steps(1))
    began = time.perf_counter()
    run = keepstep.Run(folder, **state)
    next(iter(run.steps(2)))
    with_run, began = time.perf_counter() - began, time.perf_counter()
    run.manager.restore_or_initialize()
    return time.perf_counter() - began, with_run


def cost(_, folder, rounds):
    rows = []
    for name, loop in LOOPS.items():
        plain, ours = [], []
        for _ in range(rounds):
            timing.empty(folder)
            plain.append(per_iteration(loop, None))
            untrained = {"harmless": "weights-unchanged"}
            run = keepstep.Run(folder, checkpointing=untrained, **probes.small_module())
            ours.append(per_iteration(loop, run))
        rows.append([name, f"{median(plain):.1f}", f"{median(ours) - median(plain):.1f}"])
    manager, run = map(median, zip(*(resume_seconds(folder) for _ in range(rounds)), strict=True))
    print(table(["a loop", "plain, us", "added by a Run, us"], rows))
    print(table(["resuming", "manager, s", "Run, s"], [["GPT-2 small with AdamW", manager, run]]))
