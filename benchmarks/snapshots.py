"""Loading and calling a PyTorch snapshot, beside `torch.export` and the original network."""

import subprocess
import sys
from functools import partial
from statistics import median

import torch
from torch import nn

import keepstep
from benchmarks import timing
from benchmarks.tables import table

# Each runs in a new process, and is timed from just after `import torch`.
_SCRIPT = """
import sys, time, torch
x = torch.load(sys.argv[2])
began = time.perf_counter()
{load}
with torch.no_grad():
    network(x)
print(time.perf_counter() - began)
"""
_LOADERS = {
    "snapshot": "import keepstep; network = keepstep.load_snapshot(sys.argv[1])",
    "exported.pt2": "network = torch.export.load(sys.argv[1]).module()",
}


class _Logits(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def _first_call(folder, name):
    script = _SCRIPT.format(load=_LOADERS[name])
    command = [sys.executable, "-c", script, f"{folder}/{name}", f"{folder}/x.pt"]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def _alternately(measures, rounds):
    times = {name: [] for name in measures}
    for number in range(rounds + 1):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            times[name].append(measures[name]())
    ours, theirs = (median(taken[1:]) for taken in times.values())
    return [ours, theirs, f"{ours / theirs:.2f}x"]


def _call(network, tokens, backward):
    with torch.set_grad_enabled(backward):
        logits = network(tokens)
    if backward:
        torch.autograd.grad(logits.mean(), list(network.parameters()))


def snapshots(_peers, folder, rounds):
    timing.empty(folder)
    small = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.Tanh(), nn.Linear(256, 8))
    large, rows = _Logits().eval(), []
    cases = {
        "a small MLP": (small.eval(), torch.rand(2, 64)),
        "distilgpt2": (large, torch.randint(50_000, (2, 16))),
    }
    for name, (network, x) in cases.items():
        torch.save(x, f"{folder}/x.pt")
        keepstep.save_snapshot(f"{folder}/snapshot", network, (x,))
        free = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)]
        exported = torch.export.export(network, (x,), dynamic_shapes=free)
        torch.export.save(exported, f"{folder}/exported.pt2")
        measures = {way: partial(_first_call, folder, way) for way in _LOADERS}
        rows.append([name, *_alternately(measures, rounds)])
    print(table(["load and call once", "keepstep", "`torch.export.load`", "target 0.5x"], rows))

    loaded, rows = keepstep.load_snapshot(f"{folder}/snapshot"), []
    for shape, backward in (((1, 1), False), ((1, 16), False), ((4, 64), False), ((1, 16), True)):
        tokens = torch.randint(50_000, shape)
        measures = {
            way: partial(timing.seconds, partial(_call, network, tokens, backward))
            for way, network in (("loaded", loaded), ("original", large))
        }
        name = f"{shape[0]} x {shape[1]} tokens{', with backward' if backward else ''}"
        rows.append([name, *_alternately(measures, 7 * rounds)])
    print(table(["a call of distilgpt2", "snapshot", "original", "target 1.1x"], rows))
