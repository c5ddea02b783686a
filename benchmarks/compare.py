"""Saves, stalls and restores of one workload, by every contender in turn."""

import os
import random
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks import timing
from benchmarks.contenders import Keepstep, Limit
from benchmarks.tables import table, verdicts

COLUMNS = ("durable save", "plain call", "stall", "first stall", "warm restore", "cold restore")
# The most that keepstep may take, as a multiple of a peer or of the limit.
TARGETS = {
    "large": [
        ("durable save", "fastest peer", 0.8),
        ("durable save", "limit", 1.1),
        ("stall", "limit", 1.2),
        ("warm restore", "fastest peer", 1.25),
        ("cold restore", "fastest peer", 1.25),
    ],
    "many": [
        ("durable save", "safetensors", 0.25),
        ("stall", "torch.distributed.checkpoint", 0.06),
        ("warm restore", "fastest peer", 0.8),
    ],
}


def time_save(contender, folder):
    """The plain call's time, and the time until the data is durable."""
    timing.empty(folder)
    plain = timing.seconds(partial(contender.save, os.path.join(folder, "ckpt")))
    return plain, plain + (0 if contender.durable else timing.seconds(partial(timing.sync, folder)))


def one_round(contender, folder):
    path, times = os.path.join(folder, "ckpt"), {}
    if contender.save:
        times["plain call"], times["durable save"] = time_save(contender, folder)
        saved = contender.probe()
        # The first warm restore may read what the save left in the cache, and the second reads
        # what a read did. Each contender gets the better of the two.
        for kind in ("warm restore", "cold restore", "warm restore"):
            (timing.evict if kind == "cold restore" else timing.warm)(folder)
            contender.spoil()
            taken = timing.seconds(partial(contender.restore, path))
            times[kind] = min(taken, times.get(kind, taken))
            assert contender.probe() == saved, f"{contender.name} did not restore"
    if contender.start:
        timing.empty(folder)
        times["stall"] = timing.seconds(partial(contender.start, path))
        contender.wait()
    return times


def measure(contenders, folder, rounds):
    """Each contender's median times."""
    samples = {contender.name: defaultdict(list) for contender in contenders}
    order = random.Random(0)
    for number in range(rounds + 1):  # The first round warms everybody up.
        for contender in order.sample(contenders, len(contenders)):
            tries = [one_round(way, folder) for way in contender.ways(is_first_round=not number)]
            for column in tries[0]:
                taken = min(times[column] for times in tries)
                if number or column == "stall":
                    samples[contender.name][column if number else "first stall"].append(taken)
    return {who: {c: median(v) for c, v in found.items()} for who, found in samples.items()}


def compare(name, state, peers, folder, rounds):
    rows = measure([cls(state) for cls in (Limit, Keepstep, *peers)], folder, rounds)
    print(table([name, *COLUMNS], [[who, *map(row.get, COLUMNS)] for who, row in rows.items()]))

    ours, limit, ratios = rows.pop(Keepstep.name), rows.pop(Limit.name), []
    for column, against, most in TARGETS[name]:
        chosen = [row for who, row in rows.items() if against == "fastest peer" or against in who]
        times = [
            row[column] for row in ([limit] if against == "limit" else chosen) if column in row
        ]
        if times:
            ratios.append((f"{column}, to {against}", ours[column] / min(times), most))
    print(verdicts(name, ratios))
