"""The training time that one save loses, as a host that drives an accelerator feels it.

One thread issues many tiny operations, and ends each step with `optimizer.step()`. It leaves the
other cores free, but needs the interpreter all the time. The state is the large workload, as the
parameters and slots of an Adam whose steps have nothing to do.
"""

import os
import random
import time
from collections import defaultdict
from functools import partial
from statistics import median, quantiles

import torch

import keepstep
from benchmarks import timing, workloads
from benchmarks.contenders import Contender, Distributed, DistributedStaged, TorchSave
from benchmarks.tables import table, verdicts

STEP_SECONDS, STEPS = 0.4, 8  # Which outlast any of the saves.


class Loop:
    steps = STEPS

    def __init__(self):
        self.state = workloads.large()
        shapes = workloads.gpt2_shapes()
        self.weights = {name: torch.nn.Parameter(self.state[f"p_{name}"]) for name in shapes}
        self.optimizer = torch.optim.Adam(self.weights.values())
        for name, weight in self.weights.items():
            slots = {"exp_avg": self.state[f"m_{name}"], "exp_avg_sq": self.state[f"v_{name}"]}
            self.optimizer.state[weight] = {"step": torch.ones(())} | slots
        self.operations = 100_000
        fastest = min(timing.seconds(partial(self.train, 1, Nothing())) for _ in range(5))
        self.operations = round(self.operations * STEP_SECONDS / fastest)

    def train(self, steps, contender):
        """Returns the time that was spent in the optimizer's steps."""
        tiny, in_steps = torch.zeros(16), 0.0
        for _ in range(steps):
            for _ in range(self.operations):
                tiny.add_(tiny)
            began = time.perf_counter()
            with contender.around_step():
                self.optimizer.step()
            in_steps += time.perf_counter() - began
        return in_steps


class Managed(Contender):
    def __init__(self, name, loop, folder, **how):
        ckpt = keepstep.Checkpoint(weights=loop.weights, optimizer=loop.optimizer)
        how["harmless"] = "untracked-object"  # The benchmark's own RNGs, and the peers' buffers.
        self.name, self.manager = name, keepstep.CheckpointManager(ckpt, folder, None, **how)

    def start(self, _):
        self.manager.save()

    def wait(self):
        self.manager.wait()


class Plain(TorchSave):
    name, start = "torch.save", TorchSave.save


class Nothing(Contender):
    name = "no save"

    def __init__(self):
        super().__init__({})

    def start(self, _):
        pass


def stretch(loop, contender, folder):
    """For how long a save and the steps after it are held up, and how long they take in all."""
    timing.empty(folder)
    in_steps = []
    held = timing.seconds(partial(contender.start, os.path.join(folder, "ckpt")))
    training = timing.seconds(
        lambda: in_steps.append(loop.train(loop.steps, contender)), collect=False
    )
    contender.wait()
    return held + in_steps[0], held + training


def measure(loop, contenders, folder, rounds):
    """For each contender's name, the time that training was held and the time lost, by round."""
    contenders, times, order = [Nothing(), *contenders], defaultdict(list), random.Random(0)
    for number in range(rounds + 1):  # The first round warms everybody up.
        found = {
            c.name: stretch(loop, c, folder) for c in order.sample(contenders, len(contenders))
        }
        plain = found.pop(Nothing.name)
        for name, (held, total) in found.items() if number else ():
            times[name].append((held - plain[0], total - plain[1]))
    return {c.name: tuple(zip(*times[c.name], strict=True)) for c in contenders[1:]}


def lost(_, folder, rounds):
    torch.set_num_threads(1)
    loop = Loop()
    contenders = [
        overlapped := Managed("keepstep, overlapped", loop, folder, overlap=True),
        first := Managed("keepstep, copy first", loop, folder, blocking=False),
        Distributed(loop.state),
        staged := DistributedStaged(loop.state),
        Plain(loop.state),
    ]
    held, loss, rows = {}, {}, []
    for name, (holds, losses) in measure(loop, contenders, folder, max(rounds, 7)).items():
        held[name], loss[name] = median(holds), median(losses)
        low, _, high = quantiles(losses)
        rows.append([name, loss[name], f"{low:.2f} to {high:.2f}", held[name]])
    print(table(["large", "time lost", "its quartiles", "held"], rows))
    of_dcp = min(loss[Distributed.name], loss[staged.name])
    ratios = [
        ("overlapped, held, to copy first", held[overlapped.name] / held[first.name], 0.2),
        ("overlapped, lost, to DCP", loss[overlapped.name] / of_dcp, 0.5),
    ]
    print(verdicts("large", ratios))
