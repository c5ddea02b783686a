"""Replay buffers, which are stored as columns, beside pickle with an fsync."""

import os
import pickle
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import keepstep
from benchmarks import timing
from benchmarks.tables import table


class Step(NamedTuple):
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object


@dataclass
class Record:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object


keepstep.register_adapter(Record)


def as_tuple(*fields):
    return fields


def as_dict(*fields):
    return dict(zip(Step._fields, fields, strict=True), info={})


def transitions(count, record=as_tuple, *, shared=True, array=lambda values: values.copy()):
    """A full buffer. With `shared`, each transition's `next_obs` is the next one's `obs`."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((count + 1, 4), np.float32)
    first = list(map(array, values))
    second = first[1:] if shared else map(array, values[1:])
    actions, rewards = rng.integers(4, size=count).tolist(), rng.random(count).tolist()
    done = (rng.random(count) < 0.01).tolist()
    return deque(map(record, first, actions, rewards, second, done), count)


def tensor(values):
    import torch

    return torch.tensor(values)


BUFFERS = {
    "200,000 tuples": lambda: transitions(200_000),
    "200,000 tuples that share no arrays": lambda: transitions(200_000, shared=False),
    "200,000 named tuples": lambda: transitions(200_000, Step),
    "200,000 dicts": lambda: transitions(200_000, as_dict),
    "200,000 dataclasses": lambda: transitions(200_000, Record),
    "200,000 tuples with views": lambda: transitions(200_000, array=lambda values: values),
    "50,000 tuples with tensors": lambda: transitions(50_000, array=tensor),
    "1,000,000 tuples": lambda: transitions(1_000_000),
}


def beside_pickle(_, folder, rounds):
    rows = [[name, *measure(make(), folder, rounds)] for name, make in BUFFERS.items()]
    titles = ["save (target 1.0x)", "restore (target 1.5x)", "restore in place", "size"]
    print(table(["a deque of, to pickle", *titles, "extra MiB to save"], rows))


def measure(replay, folder, rounds):
    ours, theirs = os.path.join(folder, "ckpt"), os.path.join(folder, "replay.pkl")

    def dump():
        with open(theirs, "wb") as file:
            pickle.dump(replay, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            os.fsync(file.fileno())

    def load(into):
        with open(theirs, "rb") as file:
            into.append(pickle.load(file))

    def restore(into):
        keepstep.Checkpoint(replay=into).restore(ours)

    def save():
        keepstep.Checkpoint(replay=replay).write(ours)

    samples = []
    for _ in range(rounds):
        timing.empty(folder)
        times = [timing.seconds(save), timing.seconds(dump)]
        timing.warm(folder)
        for read in (restore, load):
            into = deque()  # It outlives the clock, so that freeing the records is not timed.
            times.append(timing.seconds(lambda read=read, into=into: read(into)))
        del into
        samples.append([*times, timing.seconds(lambda: restore(replay))])
    saving, dumping, restoring, loading, in_place = map(median, zip(*samples, strict=True))
    size = sum(file.stat().st_size for file in Path(ours).iterdir())
    timed = (saving, dumping), (restoring, loading), (in_place, loading)
    return [
        *(f"{seconds:.2f} s, {seconds / peer:.2f}x" for seconds, peer in timed),
        f"{size / 2**20:.1f} MiB, {size / os.path.getsize(theirs):.2f}x",
        round(timing.extra_mib(save)),
    ]
