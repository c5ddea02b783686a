"""keepstep beside its peers on a CUDA device, with GPT-2 small in training. `make gpu` runs it."""

import argparse
import copy
import logging
import os
import tempfile
from collections import defaultdict
from functools import partial
from statistics import median

import torch
from torch import nn

from benchmarks import compare, contenders, lost, threshold, timing, workloads
from benchmarks.tables import table

DEVICE = "cuda"
WORDS, WIDTH, LAYERS, LENGTH = 50304, 768, 12, 1024


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        nn.init.normal_(self.places.weight, std=0.02)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, **options) for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.words(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = self.norm(x) @ self.words.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Training:
    """bfloat16 autocast, dropout and fused AdamW, with PyTorch's nondeterministic kernels."""

    steps = 40  # Which outlast the copy and most of the write of each save.

    def __init__(self, batch, seed=0):
        torch.manual_seed(seed)
        with torch.device(DEVICE):
            self.model = Gpt2()
        self.weights = dict(self.model.named_parameters())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-4, fused=True)
        self.batch, self.position, self.data = batch, seed * 1000, torch.Generator(DEVICE)

    def train(self, steps, contender):
        for _ in range(steps):
            self.position += 1
            self.data.manual_seed(self.position)
            draws = torch.rand(self.batch, LENGTH, device=DEVICE, generator=self.data)
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = self.model((WORDS**draws).long() - 1)  # Zipf's law, roughly.
            loss.backward()
            with contender.around_step():
                self.optimizer.step()
            self.optimizer.zero_grad()
        torch.cuda.synchronize()
        return 0.0

    def flat_state(self):
        return {
            f"{name}.{kind}": tensor.detach()
            for name, weight in self.weights.items()
            for kind, tensor in (self.optimizer.state[weight] | {"weight": weight}).items()
        }


def time_lost(folder, rounds):
    (loop := Training(batch=16)).train(5, lost.Nothing())
    state, step = loop.flat_state(), timing.seconds(partial(loop.train, 10, lost.Nothing())) / 10
    everyone = [
        lost.Managed("keepstep, overlapped", loop, folder, overlap=True),
        lost.Managed("keepstep, copy first", loop, folder, blocking=False),
        other_process := contenders.TorchCheckpointing(state),
        contenders.DistributedPinned(state),
        contenders.Distributed(state),
        lost.Plain(state),
    ]
    rows = [
        [name, median(losses), f"{min(losses):.3f} to {max(losses):.3f}"]
        for name, (_, losses) in lost.measure(loop, everyone, folder, rounds).items()
    ]
    other_process.manager.close()
    print(table([f"steps of {step:.3f} s", "time lost", "its range"], rows))


class Limit(contenders.Limit):
    """Its stall is one copy from the GPU to pinned memory. The rest involves no GPU."""

    WAYS = ((8, True),)

    def __init__(self, state):
        super().__init__(state)
        self.source = torch.empty(len(self.flat), dtype=torch.uint8, device=DEVICE).random_()
        self.pinned = torch.empty(len(self.flat), dtype=torch.uint8, pin_memory=True)

    def start(self, path):
        self.pinned.copy_(self.source)


def saves_and_restores(folder, rounds):
    state = {name: tensor.to(DEVICE) for name, tensor in workloads.large().items()}
    peers = contenders.TorchSave, contenders.Safetensors, contenders.Distributed
    found = compare.measure(
        [c(state) for c in (Limit, contenders.Keepstep, *peers)], folder, rounds
    )
    rows = [[name, *map(row.get, compare.COLUMNS)] for name, row in found.items()]
    print(table(["large", *compare.COLUMNS], rows))


def _probes(training, untracked):
    """Train on, and return a probe from the start and from each position that the check uses."""
    objects = {name: getattr(training, name) for name in {"model", "optimizer"} - {untracked}}
    found = [threshold.probe(0, objects)]
    for position in threshold.POSITIONS:
        training.train(position - found[-1].position, lost.Nothing())
        found.append(threshold.probe(position, objects))
    return found


def _resumed(training, saved, missing):
    weights, slots, training.position, rng = copy.deepcopy(saved)
    training.model.load_state_dict(weights)
    training.optimizer.load_state_dict(slots)
    if missing == "optimizer":
        training.optimizer.state.clear()
    if missing == "data position":
        training.position += 500
    if missing != "RNG state":
        torch.cuda.set_rng_state(rng)
    return training


def resume_check(_, rounds):
    """The verdicts on the sampled values alone, as in `threshold`. Each round is one seed."""
    verdicts = defaultdict(list)
    for seed in range(rounds):
        training = Training(batch=4, seed=seed)
        for steps in threshold.CHECKPOINTS:
            training.train(steps, lost.Nothing())
            states = training.model.state_dict(), training.optimizer.state_dict()
            saved = copy.deepcopy((*states, training.position, torch.cuda.get_rng_state()))
            for missing in ("optimizer", "RNG state", "data position", "nothing"):
                pair = [_probes(_resumed(training, saved, m), missing) for m in ("", missing)]
                differences = threshold.judge(*pair)
                verdicts[missing].append(
                    (differences[-1].verdict, max(d.size for d in differences))
                )
    columns, rows = ("exact", "rounding", "differs"), []
    for missing, found in verdicts.items():
        names, sizes = zip(*found, strict=True)
        rows.append([missing, *map(names.count, columns), f"{min(sizes):.3f} to {max(sizes):.3f}"])
    print(table(["lost", *columns, "largest ratio"], rows))


PARTS = {"lost": time_lost, "large": saves_and_restores, "threshold": resume_check}


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {os.cpu_count()} cores\n")
    for part in args.parts:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=args.folder) as folder:
            PARTS[part](os.path.abspath(os.path.join(folder, "work")), args.rounds)


if __name__ == "__main__":
    main()
