"""Random object graphs that can be built twice, with the same structure and other values.

A `Part` is one node. It knows how to read its object and how to take a training step with it,
without any of keepstep's code. The structure depends on one seed, and the values on another.
"""

import argparse
import collections
import dataclasses
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import keepstep
from tests.support.compare import bits
from tests.support.optimizers import LowRank, SharedCount

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Record:
    a: object
    b: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object


class Plain:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Tally:
    def __init__(self, total):
        self.total = total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total[...] = state["total"]


class Hooked(nn.Linear):
    """A module that goes through its own state dict, and gives copies."""

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return type(state)((key, value.detach().clone()) for key, value in state.items())


@dataclasses.dataclass
class Part:
    """`read` and `step` are given the object that now has the part's place."""

    obj: object
    read: Callable = bits
    step: Callable = lambda obj: None


def values_of(array):
    """The values of an array, whatever its class and its layout."""
    return bits(np.array(array.detach() if torch.is_tensor(array) else array, order="C"))


def _grow(array):
    array *= 1.5
    array += 1


class World:
    """A `Checkpoint` of random objects, and the memory around it.

    Attributes:
        held: Ways to read what the program reaches through references of its own.
        untracked: Arrays that no restore may change.
        draws: For each random generator, what the steps have drawn from it.
    """

    def __init__(self, structure, values, folder):
        self.shape, self.rng = random.Random(structure), np.random.default_rng([structure, values])
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self.held, self.untracked, self.draws, self._shared = [], [], [], []
        self._datasets = {}
        self.parts = {f"part{n}": self._part(3) for n in range(self.shape.randint(1, 4))}
        self.ckpt = keepstep.Checkpoint(**{name: part.obj for name, part in self.parts.items()})

    def read(self):
        tracked = {name: part.read(getattr(self.ckpt, name)) for name, part in self.parts.items()}
        return tracked, [read() for read in self.held]

    def read_untracked(self):
        return [values_of(array) for array in self.untracked]

    def step(self):
        for name, part in self.parts.items():
            part.step(getattr(self.ckpt, name))

    def _part(self, depth):
        if self._shared and self.shape.random() < 0.12:
            return self.shape.choice(self._shared)
        leaves = (
            *(self._number, self._array, self._flat_views, self._flat_views, self._same_memory),
            *(self._window, self._samples, self._samples, self._generator, self._tally),
            *(self._training, self._training, self._state_dict),
        )
        if depth and self.shape.random() < 0.6:
            return self._container(depth - 1)
        return self.shape.choice(leaves)()

    def _random(self, *shape, kind=None):
        array = self.rng.random(shape)
        return torch.tensor(array) if (kind or self.shape.choice("nt")) == "t" else array

    def _hold(self, obj, read=values_of):
        self.held.append(lambda: read(obj))

    def _share(self, part):
        self._shared.append(part)
        return part

    def _number(self):
        number = int(self.rng.integers(1000))
        return Part(self.shape.choice([number, number / 7, str(number), {number, -1}]))

    def _array(self):
        array = self._random(*self.shape.choice([(), (3,), (2, 3)]))
        array = array if torch.is_tensor(array) else np.asarray(array)
        if array.ndim == 2:
            array = self.shape.choice([array, array.T, array.reshape(-1)])
        self._hold(array)
        return self._share(Part(array, values_of, _grow))

    def _flat_views(self):
        """State that lies in one buffer, through which the program reads it."""
        flat = self._random(12)
        cuts = [slice(0, 3), slice(3, 9, 2), slice(9, 11)][: self.shape.randint(1, 3)]
        wrap = self.shape.choice([None, None, torch.as_tensor, np.asarray])
        views = [wrap(flat[cut]) if wrap else flat[cut] for cut in cuts]
        parts = [Part(view, values_of, _grow) for view in views]
        for cut in cuts:
            self._hold(flat[cut])
        if self.shape.random() < 0.3:
            parts.insert(self.shape.randint(0, len(parts)), Part(flat, values_of, _grow))
        else:
            self.untracked.append(flat[11:])
        return self._collection(parts)

    def _same_memory(self):
        array = self._random(2, 2)
        self._hold(array)
        others = [array.T, array.reshape(4), array[0], array[:, 1]]
        arrays = self.shape.sample([array, self.shape.choice(others)], 2)
        return self._collection([Part(one, values_of, _grow) for one in arrays])

    def _dataset(self):
        """A function from an index to a sample. Both builds have the same data."""
        kind = self.shape.choice(["numpy", "torch", "from_numpy", "memmap", "mapped tensor"])
        if kind not in self._datasets:
            data = np.arange(80.0).reshape(40, 2)
            if kind in ("memmap", "mapped tensor"):
                data.tofile(self._folder / kind)
                data = np.memmap(self._folder / kind, float, shape=(40, 2))
            self._datasets[kind] = torch.tensor(data) if kind == "torch" else data
            self.untracked.append(self._datasets[kind])
        data, is_lent = self._datasets[kind], kind in ("from_numpy", "mapped tensor")
        return lambda index: torch.from_numpy(data[index]) if is_lent else data[index]

    def _window(self):
        start = int(self.rng.integers(4))
        return Part(self._dataset()(slice(start, start + 3)), values_of)

    def _samples(self):
        """A replay buffer. Its items share memory by chance, and its length varies."""
        sample, form = self._dataset(), self.shape.choice(["row", "window", "transition", "copy"])

        def item(at):
            if form == "transition":
                return sample(at), at, sample(at + 1)
            is_copy = form == "copy" and self.rng.random() < 0.5
            return (
                sample(at) + 0 if is_copy else sample(slice(at, at + 3) if form == "window" else at)
            )

        items = [item(int(at)) for at in self.rng.integers(5, size=self.rng.integers(1, 5))]
        items += items[:1] * int(self.rng.integers(2))

        def read(buffer):
            parts = (one if type(one) is tuple else (one,) for one in buffer)
            return [[values_of(part) for part in one] for one in parts]

        return Part(self.shape.choice([list, collections.deque, tuple])(items), read)

    def _generator(self):
        seed, drawn = int(self.rng.integers(1000)), []
        generator, draw = self.shape.choice([
            (np.random.default_rng(seed), lambda g: (g.random(), g.spawn(1)[0].random())),
            (np.random.SeedSequence(seed), lambda g: g.spawn(1)[0].generate_state(1).tolist()),
            (np.random.RandomState(seed), lambda g: g.standard_normal()),
            (random.Random(seed), lambda g: g.gauss()),
            (torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g).item()),
        ])  # fmt: skip
        self.draws.append(drawn)
        return self._share(
            Part(generator, lambda g: g is generator, lambda g: drawn.append(draw(g)))
        )

    def _tally(self):
        tally = Tally(self._random(2, kind="n"))
        self._hold(tally.total)
        return self._share(Part(tally, lambda t: values_of(t.total), lambda t: _grow(t.total)))

    def _model(self):
        first = self.shape.choice([nn.Linear, nn.Linear, Hooked])
        model = nn.Sequential(first(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).double()
        layout = self.shape.choice(["apart", "tied", "flat"])
        if layout == "tied":
            model[2].weight = model[0].weight
        flat = self._random(60, kind="t")
        # The buffer need not be laid out as it was at the save.
        offset = int(self.rng.integers(3))
        for param in model.parameters():
            values = flat[offset : offset + param.numel()].view_as(param)
            param.data, offset = (
                values if layout == "flat" else values.clone(),
                offset + param.numel(),
            )
        self.untracked.append(flat[50:])
        return model

    def _state_dict(self):
        model = self._model()
        model[0].__class__ = nn.Linear
        state = self.shape.choice([lambda s: s, dict, lambda s: list(s.values())])(
            model.state_dict()
        )
        self._hold(model, lambda m: bits(dict(m.state_dict())))
        return Part(state, lambda _: None)

    def _training(self):
        model = self._model()
        extra = nn.Parameter(self._random(3, kind="t"))
        weights = list(model.parameters())
        masters = [weight.detach().clone().requires_grad_() for weight in weights]
        mode = self.shape.choice(["model", "model and more", "masters", "no model"])
        params = masters if mode == "masters" else weights
        params = [*params, extra] if mode == "model and more" else params
        self.shape.shuffle(params := list(params))
        make = self.shape.choice([torch.optim.Adam, torch.optim.SGD, LowRank, SharedCount])
        optimizer = make([{"params": params[:2]}, {"params": params[2:]}], lr=0.01)
        batch = torch.arange(12.0, dtype=float).reshape(4, 3).sin()

        def step(_=None):
            model.zero_grad()
            optimizer.zero_grad()
            output = model(batch) * (extra if mode == "model and more" else 1)
            output.sin().sum().backward()
            for master, weight in zip(masters, weights, strict=True):
                master.grad = weight.grad
            optimizer.step()
            optimizer.zero_grad()
            model.zero_grad()
            for master, weight in zip(masters, weights, strict=True) if mode == "masters" else ():
                weight.data.copy_(master)

        for _ in range(self.rng.integers(3)):
            step()
        self._hold(params, lambda each: list(map(values_of, each)))
        parts = [Part(optimizer, lambda found: found is optimizer, step)]
        if mode != "no model":
            parts.insert(
                self.shape.randint(0, 1), Part(model, lambda m: bits(dict(m.state_dict())))
            )
        return self._share(self._collection(parts))

    def _collection(self, parts):
        kind = self.shape.choice([dict, collections.OrderedDict, list, tuple, collections.deque])
        is_dict = issubclass(kind, dict)
        keys = [f"key{n}" for n in range(len(parts))] if is_dict else range(len(parts))
        objs = [part.obj for part in parts]
        return _holder(
            kind(zip(keys, objs, strict=True) if is_dict else objs),
            dict(zip(keys, parts, strict=True)),
            lambda obj, key: obj[key],
        )

    def _container(self, depth):
        kind = self.shape.choice(
            [None, None, Pair, Record, Frozen, Plain, argparse.Namespace, "cycle"]
        )
        if kind is None:
            return self._collection([self._part(depth) for _ in range(self.shape.randint(1, 3))])
        parts = {"a": self._part(depth), "b": self._part(depth)}
        objs = {name: part.obj for name, part in parts.items()}
        if kind == "cycle":
            objs["again"] = [objs]
            part = _holder(objs, parts, lambda obj, key: obj["again"][0][key])
            return self._share(part)
        if kind is Plain:
            return _holder(
                keepstep.Attributes(Plain(**objs)), parts, lambda o, k: getattr(o.obj, k)
            )
        return _holder(kind(**objs), parts, getattr)


def _holder(obj, parts, get):
    def step(found):
        for key, part in parts.items():
            part.step(get(found, key))

    return Part(
        obj, lambda found: [type(found), *(p.read(get(found, k)) for k, p in parts.items())], step
    )
