"""What a `ResumableLoader` adds to an epoch, and what resuming far into one costs."""

import itertools
import time
from statistics import median

import torch
from torch.utils import data

import keepstep
from benchmarks.tables import table

BATCH, LOAD_SECONDS, EPOCH, FAR = 32, 0.005, 400, 1_000_000
IMAGES = torch.rand(BATCH, 3, 64, 64)


def load_batch(_):
    """Keeps the processor busy, as decoding does."""
    until = time.perf_counter() + LOAD_SECONDS
    while time.perf_counter() < until:
        pass
    return {"image": IMAGES, "label": torch.arange(BATCH)}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(EPOCH * BATCH))


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def epoch_seconds(loader):
    return seconds(lambda: sum(1 for _ in loader))


def cost(_, folder, rounds):
    rows = []
    for name, dataset, settings in (
        ("map-style", range(EPOCH * BATCH), {"shuffle": True}),
        ("map-style, one worker", range(EPOCH * BATCH), {"shuffle": True, "num_workers": 1}),
        ("stream", Stream(), {}),
    ):
        bare = data.DataLoader(dataset, BATCH, collate_fn=load_batch, **settings)
        pair = bare, keepstep.ResumableLoader(bare)
        times = [[epoch_seconds(loader) for loader in pair] for _ in range(rounds)]
        alone, wrapped = map(median, zip(*times, strict=True))
        rows.append([name, alone, wrapped, f"{wrapped / alone - 1:.1%}"])
    print(table([f"{EPOCH} batches of 5 ms", "bare", "wrapped", "added (target 5%)"], rows))
    resume = _resume_far(folder)
    row = [f"batch {FAR:,}", resume, FAR * LOAD_SECONDS, f"{resume / (FAR * LOAD_SECONDS):.2%}"]
    print(table(["resuming at", "to the next batch", "loading them", "share (target 2%)"], [row]))


def _resume_far(folder):
    def build():
        bare = data.DataLoader(range((FAR + 9) * BATCH), BATCH, True, collate_fn=load_batch)
        return keepstep.Checkpoint(data=keepstep.ResumableLoader(bare))

    old, new = build(), build()
    old.data.skip(FAR - 1)
    list(itertools.islice(old.data, 1))
    path = old.write(folder)
    del old
    return seconds(lambda: (new.restore(path), next(iter(new.data))))
