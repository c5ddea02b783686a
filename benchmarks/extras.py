"""Incremental saves, memory, and growth with the tensor count."""

import os
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch

import keepstep
from benchmarks import timing, workloads
from benchmarks.compare import time_save
from benchmarks.contenders import Keepstep
from benchmarks.tables import table
from keepstep.formats.native import writer


def incremental(peers, folder, rounds):
    state = workloads.frozen()
    contenders = [cls(state) for cls in (Keepstep, *peers) if cls.save]
    run, scratch = os.path.join(folder, "run"), os.path.join(folder, "peer")
    timing.empty(folder)
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(state), run, 2, incremental=True)
    ours, others = [], {contender.name: [] for contender in contenders}
    for number in range(rounds + 2):
        state["w0"].data.add_(1)
        ours.append(timing.seconds(manager.save))
        for contender in contenders if number > 1 else ():
            others[contender.name].append(time_save(contender, scratch)[1])
        timing.empty(scratch)
    share = _unshared_bytes(manager.latest_checkpoint) / workloads.size_of(state)
    rows = [
        ["keepstep, incremental", median(ours[2:]), f"{share:.1%}"],
        ["keepstep, incremental: the save that verifies the links", ours[1], f"{share:.1%}"],
        *([name, median(times), "100%"] for name, times in others.items()),
    ]
    print(table(["frozen", "durable save", "bytes written"], rows))
    if fastest := min((row[1] for row in rows[3:]), default=None):
        print(f"Incremental, to the fastest peer: {rows[0][1] / fastest:.2f}x (target 0.2x)\n")


def buffers(_peers, folder, rounds):
    """Replay buffers in which a window of 1% moves on at each save, and wraps around once."""
    rows = []
    for layout, megabytes in product(("one array", "100 views", "Atari arrays"), (30, 1000)):
        state, arrays = _buffer(layout, megabytes * 10**6)
        ckpt, size = keepstep.Checkpoint(buffer=state), sum(array.nbytes for array in arrays)
        timing.empty(folder)
        full = keepstep.CheckpointManager(ckpt, f"{folder}/full", 1)
        plain = median(timing.seconds(full.save) for _ in range(rounds))
        times, shares, last = [], [], 3 * rounds + 2
        for number in range(last + 1):
            if number in (0, last):
                manager = keepstep.CheckpointManager(
                    ckpt, f"{folder}/run", 2, incremental=True, harmless=["arrays"]
                )
                manager.restore_or_initialize()
            _advance(arrays, 0.965 + number / 100)
            times.append(timing.seconds(manager.save))
            shares.append(_unshared_bytes(manager.latest_checkpoint) / size)
        written = f"{median(shares[1:]):.1%}", f"{max(shares[1:]):.1%}"
        count = len(os.listdir(manager.latest_checkpoint))
        seconds = median(times[2:last]), times[0], times[last], plain
        rows.append([f"{layout}, {megabytes:,} MB", *written, count, *seconds])
    saves = ["durable save", "first save", "first after a restart", "not incremental"]
    print(table(["1% changed", "bytes written", "at most (target 5%)", "files", *saves], rows))


def dense(_peers, folder, rounds):
    """What `incremental=True` costs if everything changes, in alternating rounds."""
    rows = []
    for name, kind in product(("large", "many"), ("parameters", "tensors")):
        state = getattr(workloads, name)()
        if kind == "parameters":
            state = {key: torch.nn.Parameter(tensor) for key, tensor in state.items()}
        timing.empty(folder)
        ckpt, times = keepstep.Checkpoint(state=state), {True: [], False: []}
        managers = {
            flag: keepstep.CheckpointManager(ckpt, f"{folder}/{flag}", 1, incremental=flag)
            for flag in times
        }
        for number in range(3 * rounds + 2):
            for tensor in state.values():
                tensor.data.add_(1)
            for flag in (True, False) if number % 2 else (False, True):
                times[flag].append(timing.seconds(managers[flag].save))
        plain, ours = median(times[False][2:]), median(times[True][2:])
        rows.append([f"{name}, {kind}", plain, ours, f"{ours / plain:.2f}x", *times[True][:2]])
    print(
        table(["all changed", "not incremental", "incremental", "ratio", "first", "second"], rows)
    )


def _buffer(layout, size):
    """Return the state to track, and the arrays whose first axis is the ring."""
    random = partial(np.random.default_rng(0).integers, 256, dtype=np.uint8)
    if layout == "Atari arrays":  # As Stable-Baselines3 has them.
        length = size // (2 * 4 * 84 * 84)
        state = {name: random(size=(length, 1, 4, 84, 84)) for name in ("seen", "next")}
        state |= {name: np.zeros((length, 1), np.float32) for name in ("action", "reward", "done")}
        return state, list(state.values())
    array = random(size=(size // 1000, 1000))
    return array if layout == "one array" else np.split(array, 100), [array]


def _advance(arrays, start):
    for array in arrays:
        array[(int(start * len(array)) + np.arange(len(array) // 100)) % len(array)] += 1


def _unshared_bytes(folder):
    """The bytes in those files of a checkpoint that no other checkpoint links."""
    stats = (file.stat() for file in Path(folder).iterdir())
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1)


def memory(_peers, folder, _rounds):
    state, path = workloads.large(), os.path.join(folder, "ckpt")
    ours = Keepstep(state)
    timing.empty(folder)
    actions = {
        "blocking save": partial(ours.save, path),
        "restore": partial(ours.restore, path),
        "background save": lambda: (ours.start(path), ours.wait()),
    }
    rows = [[name, round(timing.extra_mib(action))] for name, action in actions.items()]
    print(table([f"large ({workloads.size_of(state) >> 20} MiB)", "extra MiB"], rows))


def scaling(_peers, folder, rounds):
    path, counts = os.path.join(folder, "ckpt"), (10_000, 100_000)
    contenders = [Keepstep(workloads.many(count)) for count in counts]
    samples = [[], []]
    for _ in range(rounds + 1):
        for ours, found in zip(contenders, samples, strict=True):
            save = time_save(ours, folder)[1]
            restore = min(timing.seconds(partial(ours.restore, path)) for _ in range(2))
            timing.empty(folder)
            found.append((save, timing.seconds(partial(ours.start, path)), restore))
            ours.wait()
    few, lots = ([median(column) for column in zip(*found[1:], strict=True)] for found in samples)
    ratios = [f"{b / a:.1f}x" for a, b in zip(few, lots, strict=True)]
    rows = [[f"{counts[0]:,}", *few], [f"{counts[1]:,}", *lots], ["ratio (target 12x)", *ratios]]
    print(table(["tensors of 4 KiB", "durable save", "stall", "warm restore"], rows))


def finite_check(_, folder, rounds):
    """What looking for NaN and infinity adds to a durable save, in alternating rounds."""
    rows = []
    for name, repeats in (("large", 3), ("many", 9)):
        ckpt, times = keepstep.Checkpoint(state=getattr(workloads, name)()), {True: [], False: []}
        for number in range(rounds * repeats):
            for looks in (True, False) if number % 2 else (False, True):
                timing.empty(folder)
                with nullcontext() if looks else mock.patch.object(writer, "FileScan", _NoScan):
                    times[looks].append(timing.seconds(partial(ckpt.write, f"{folder}/ckpt")))
        without, checked = median(times[False]), median(times[True])
        rows.append([name, without, checked, f"{checked / without:.2f}x"])
    print(table(["durable save", "without the check", "with it", "ratio (target 1.1x)"], rows))


class _NoScan:
    look = None

    def __init__(self, *_):
        pass

    def found(self):
        return {}
