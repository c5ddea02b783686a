"""Incremental saves, memory, and growth with the tensor count."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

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
    alone = [f.stat() for f in Path(manager.latest_checkpoint).iterdir() if f.stat().st_nlink == 1]
    share = sum(stat.st_size for stat in alone) / workloads.size_of(state)
    rows = [
        ["keepstep, incremental", median(ours[2:]), f"{share:.1%}"],
        ["keepstep, incremental: the save that verifies the links", ours[1], f"{share:.1%}"],
        *([name, median(times), "100%"] for name, times in others.items()),
    ]
    print(table(["frozen", "durable save", "bytes written"], rows))
    if fastest := min((row[1] for row in rows[3:]), default=None):
        print(f"Incremental, to the fastest peer: {rows[0][1] / fastest:.2f}x (target 0.2x)\n")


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
