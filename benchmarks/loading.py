"""Loading the large workload into new arrays from a cold cache, as a restart does."""

import os
import random
from functools import partial
from statistics import median

import torch
from safetensors.torch import load_file, save_file

import keepstep
from benchmarks import timing, workloads
from benchmarks.tables import table, verdicts


def _safetensors(path):
    # It returns views of a mapped file, of which nothing has been read yet.
    return {key: tensor.clone() for key, tensor in load_file(path).items()}


def cold(_, folder, rounds):
    timing.empty(folder)
    state, order = workloads.large(), random.Random(0)
    ours, safe, pickled = (os.path.join(folder, name) for name in ("ours", "safe", "pickled"))
    keepstep.save(ours, state)
    save_file(state, safe)
    torch.save(state, pickled)
    timing.sync(folder)
    quiet = keepstep.CheckpointOptions(progress=False)
    loads = {
        "keepstep": partial(keepstep.load, ours, framework="torch", options=quiet),
        "safetensors": partial(_safetensors, safe),
        "torch.load": partial(torch.load, pickled),
    }
    times, loaded = {name: [] for name in loads}, []
    for _ in range(max(rounds, 7)):
        for name in order.sample(list(loads), len(loads)):
            timing.evict(folder)
            times[name].append(timing.seconds(lambda load=loads[name]: loaded.append(load())))
            assert torch.equal(loaded.pop()["v_wte"], state["v_wte"])
    seconds = {name: median(taken) for name, taken in times.items()}
    print(table(["large", "cold load"], seconds.items()))
    ratio = seconds["keepstep"] / seconds["safetensors"]
    print(verdicts("large", [("cold load, to safetensors", ratio, 0.6)]))
