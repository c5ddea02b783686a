"""How often the resume check mistakes rounding noise for lost state, and the reverse.

Each case trains a small model past a checkpoint, and then resumes from it in several ways. Only the
sampled arrays are compared. A real resume also compares counters, RNG states and learning rates.
"""

import copy
import itertools
import math
from collections import Counter, defaultdict
from operator import itemgetter

import torch
from torch import nn

from benchmarks.tables import table
from keepstep import Checkpoint
from keepstep.graph import sample
from keepstep.proof import comparison
from keepstep.proof.records import Probe

# The constants in `comparison.py` were chosen on the seeds below this one.
FIRST_SEED = 300
CHECKPOINTS, POSITIONS = (3, 40), (1, 2, 4, 8)
BATCH, LENGTH, WIDTH, WORDS, CLASSES = 32, 8, 32, 500, 8
HARMLESS = ("thread count", "gradient noise", "activation and gradient noise")
HARMFUL = ("RNG state", "data position", "scheduler", "optimizer", "head_optimizer")
PRECISIONS = {
    "float32": torch.float32,
    "bfloat16 autocast": torch.bfloat16,
    "pure bfloat16": torch.bfloat16,
    "float16 autocast": torch.float16,
}
OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1),
    "SGD with momentum": lambda params: torch.optim.SGD(params, 0.03, momentum=0.9),
    "AdamW": lambda params: torch.optim.AdamW(params, 2e-3),
    "RMSprop": lambda params: torch.optim.RMSprop(params, 1e-3),
}


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class LowRank(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return x + torch.tanh(self.base(x) + self.up(self.down(x)))


def mlp():
    return [nn.Flatten(), nn.Linear(LENGTH * WIDTH, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]


def cnn():
    """A bias in front of a BatchNorm has a gradient that is nothing but rounding noise."""
    block = lambda: (nn.Conv1d(LENGTH, LENGTH, 3, padding=1), nn.BatchNorm1d(LENGTH), nn.ReLU())  # noqa: E731
    return [*block(), *block()]


def transformer():
    layers = (nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True) for _ in range(2))
    return [nn.Embedding(WORDS, WIDTH), *layers]


MODELS = {
    "MLP": mlp,
    "CNN": cnn,
    "transformer": transformer,
    "GRU": lambda: [nn.Embedding(WORDS, WIDTH), Recurrent(WIDTH, WIDTH, batch_first=True)],
    "LoRA": lambda: [LowRank() for _ in range(3)],
}


class Training:
    """A model and a small head, each with an optimizer. `noise` is one of `HARMLESS`."""

    def __init__(self, model, optimizer, precision, seed, noise=None):
        torch.manual_seed(seed)
        self.precision, self.noise, self.position = precision, noise, 0
        self.stored = torch.bfloat16 if precision == "pure bfloat16" else torch.float32
        self.model = nn.Sequential(*MODELS[model](), nn.Dropout(0.1), nn.Flatten()).to(self.stored)
        self.head = nn.Linear(LENGTH * WIDTH, CLASSES).to(self.stored)
        self.words, self.seed = torch.randn(WORDS, WIDTH), seed
        self.trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = OPTIMIZERS[optimizer](self.trained)
        self.head_optimizer = torch.optim.AdamW(self.head.parameters(), 1e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, _warm_up_and_decay)
        self.scaler = torch.amp.GradScaler("cpu", 1024, enabled=precision == "float16 autocast")
        self.noise_source = torch.Generator().manual_seed(seed)
        if noise == "activation and gradient noise":
            for layer in [*self.model.modules(), self.head]:
                if isinstance(layer, nn.Linear | nn.Conv1d | nn.GRU):
                    layer.register_forward_hook(lambda _, __, output: self.noisy(output))

    def noisy(self, values):
        """Change each value by up to about its last bit, in the precision that computes it."""
        factor = torch.empty(values.shape).uniform_(-1, 1, generator=self.noise_source)
        factor = 1 + factor * torch.finfo(PRECISIONS[self.precision]).eps
        return (values.float() * factor).to(values.dtype)

    def step(self):
        self.position += 1
        data = torch.Generator().manual_seed(self.seed * 1000 + self.position)
        tokens = (torch.rand(BATCH, LENGTH, generator=data) ** 3 * WORDS).long()
        takes_tokens = isinstance(self.model[0], nn.Embedding)
        inputs = tokens if takes_tokens else self.words[tokens].to(self.stored)
        casts = "autocast" in self.precision
        with torch.autocast("cpu", PRECISIONS[self.precision] if casts else None, enabled=casts):
            logits = self.head(self.model(inputs))
        loss = nn.functional.cross_entropy(logits.float(), tokens[:, 0] % CLASSES)
        self.scaler.scale(loss).backward()
        if self.noise in HARMLESS[1:]:
            for param in [*self.trained, *self.head.parameters()]:
                param.grad = self.noisy(param.grad)
        for optimizer in (self.optimizer, self.head_optimizer):
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.scheduler.step()

    def objects(self, lost=None):
        names = "model", "head", "optimizer", "head_optimizer", "scheduler", "scaler"
        return {name: getattr(self, name) for name in names if name != lost}

    def save(self):
        states = {name: obj.state_dict() for name, obj in self.objects().items()}
        return copy.deepcopy(states), torch.get_rng_state(), self.position

    def restore(self, saved, lost):
        states, rng, position = copy.deepcopy(saved)
        for name, obj in self.objects(lost).items():
            obj.load_state_dict(states[name])
        if lost == "optimizer":  # The scheduler alone would set the rate only after one step.
            self.optimizer.param_groups[0]["lr"] = self.scheduler.get_last_lr()[0]
        if lost != "RNG state":
            torch.set_rng_state(rng)
        if lost != "data position":
            self.position = position

    def probes(self, losses):
        """Train on. At each position, yield the probe of a script that lacks each of `losses`."""
        for position in range(POSITIONS[-1] + 1):
            if position:
                self.step()
            if position in (0, *POSITIONS):
                yield {lost: probe(position, self.objects(lost)) for lost in losses}


def probe(position, objects):
    arrays = sample.take(Checkpoint(**objects)).arrays
    return Probe(position, None, 0, sample.Sample(arrays=arrays), {})


def _warm_up_and_decay(step):
    return min((step + 1) / 10, 0.55 + 0.45 * math.cos(step * math.pi / 100))


def resumes(seed):
    """Yield each resume's kind, its case, the interrupted run's probes and its own probes."""
    pairs = itertools.product(enumerate(MODELS), enumerate(PRECISIONS))
    for (row, model), (column, precision) in pairs:
        # Any four seeds in a row cover every combination.
        case = model, list(OPTIMIZERS)[(row + column + seed) % len(OPTIMIZERS)], precision
        torch.set_num_threads(1)
        unbroken, recorded = Training(*case, seed), []
        for checkpoint in CHECKPOINTS:
            while unbroken.position < checkpoint:
                unbroken.step()
            recorded.append((unbroken.save(), list(unbroken.probes((None, *HARMFUL[2:])))))
        for (saved, expected), kind in itertools.product(recorded, HARMLESS + HARMFUL):
            if kind == "optimizer" and case[1] == "SGD":  # It has no state to lose.
                continue
            torch.set_num_threads(2 if kind == "thread count" else 1)
            resumed = Training(*case, seed, kind if kind in HARMLESS else "gradient noise")
            resumed.restore(saved, kind)
            lost = kind if kind in expected[0] else None
            pick = itemgetter(lost)
            yield kind, case, list(map(pick, expected)), map(pick, resumed.probes([lost]))


def judge(expected, found):
    """Return the `Difference` of each probe that the monitor would compare."""
    differences, last = [], POSITIONS[-1]
    for old, new in itertools.islice(zip(expected, found, strict=True), 1, None):
        differences.append(one := comparison.compare(expected[0], old, new, lambda _: False))
        if one.verdict == "rounding":
            last = min(last, old.position * comparison.ROUNDING_STEPS)
        if one.verdict == "differs" or 2 * old.position > last:
            break
    return differences


def report(all_resumes):
    counts = defaultdict(Counter)
    for kind, _, expected, found in all_resumes:
        differences = judge(expected, found)
        if kind in HARMLESS and not any(one.paths for one in differences):
            continue  # No sampled bit has changed, so there was no chance of a false alarm.
        verdicts = {"last": differences[-1], "first": differences[0]}
        counts[kind].update({key: one.verdict == "differs" for key, one in verdicts.items()}, all=1)
    rows = [[kind, counts[kind]["all"], counts[kind]["last"]] for kind in HARMLESS]
    print(table(["harmless change", "resumes", "false alarms"], rows))
    rows = [
        [kind, own["all"], *(own["all"] - own[key] for key in ("last", "first"))]
        for kind, own in ((kind, counts[kind]) for kind in HARMFUL)
    ]
    print(table(["lost", "resumes", "missed", "missed at step 1"], rows))


def errors(_, __, rounds):
    """Each round is four seeds."""
    seeds = range(FIRST_SEED, FIRST_SEED + len(OPTIMIZERS) * rounds)
    report(itertools.chain.from_iterable(map(resumes, seeds)))
