"""Replay buffers of many layouts, and a comparison that also covers what is shared."""

import contextlib
import enum
import random
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

import keepstep
from keepstep.graph import capture
from tests.support import files
from tests.support.compare import bits

LENGTH = 1200
Step = namedtuple("Step", "obs action reward next_obs done info")
Phase = enum.Enum("Phase", "EXPLORE EXPLOIT")


@dataclass
class Record:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object
    info: object


@dataclass(frozen=True, slots=True)
class Frozen:
    obs: object
    action: object
    reward: object
    next_obs: object
    done: object
    info: object


keepstep.register_adapter(Record)
keepstep.register_adapter(Frozen)


class Plain:
    def __init__(self, *fields):
        vars(self).update(zip(Step._fields, fields, strict=True))


class Agent:
    def __init__(self, replay, obs=None):
        self.replay, self.obs = replay, obs


RECORDS = {
    "tuple": lambda *fields: fields,
    "list": lambda *fields: list(fields),
    "namedtuple": Step,
    "dict": lambda *fields: dict(zip(Step._fields, fields, strict=True)),
    "OrderedDict": lambda *fields: OrderedDict(zip(Step._fields, fields, strict=True)),
    "dataclass": Record,
    "frozen": Frozen,
    "plain": Plain,
}


def transitions(count=LENGTH, seed=0, record=Step, array=np.copy):
    """Episodes of seven steps, in which each `next_obs` is the following `obs`."""
    rng = np.random.default_rng(seed)
    states = list(map(array, rng.standard_normal((count + 1, 4), np.float32)))
    made = []
    for at, number in enumerate(rng.random(count).tolist()):
        done = at % 7 == 6
        info = {"episode": {"r": number, "l": 7}, "why": f"limit {at % 3}"} if done else {}
        action, reward = np.int64(number * 5), -1 if done else number
        made.append(
            record(states[at], action, reward, None if done else states[at + 1], done, info)
        )
    return made


def described(tree):
    """A form of a tree that is equal only for the same types, bits and shared mutable objects."""
    numbers = {}

    def describe(value):
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        if is_array or isinstance(value, dict | list | deque | Record | Plain | Agent):
            if id(value) in numbers:
                return "same as", numbers[id(value)]
            numbers[id(value)] = len(numbers)
        if isinstance(value, list | tuple | deque):
            return type(value), getattr(value, "maxlen", None), list(map(describe, value))
        if isinstance(value, Frozen):
            return Frozen, [describe(getattr(value, name)) for name in Step._fields]
        if isinstance(value, dict | Record | Plain | Agent):
            items = value if isinstance(value, dict) else vars(value)
            return type(value), {key: describe(item) for key, item in items.items()}
        return bits(value)

    return describe(tree)


def assert_alike(found, expected):
    # A plain `assert` would have pytest spend minutes on printing the difference.
    if described(found) != described(expected):
        raise AssertionError(f"{found!r:.500} is not like {expected!r:.500}")


def has_columns(path):
    return files.manifest(path)["head"]["version"] == 2


def write(path, **named):
    """Save objects, of which some must be stored as columns."""
    keepstep.Checkpoint(**named).write(path)
    assert has_columns(path)
    return path


@contextlib.contextmanager
def columns_from(length):
    with mock.patch.object(capture, "is_long", lambda items: len(items) >= length):
        yield


def without_columns():
    return columns_from(2**62)


def random_state(layout_seed, seed):
    """A buffer whose kinds of field depend on `layout_seed`, and a few values that are in it too.

    Also returns the untracked arrays that the buffer has views of.
    """
    layout, rng = random.Random(layout_seed), random.Random(seed)
    data = np.random.default_rng(seed).random((64, 3))
    lent, made = data + 1, []

    def kept(value):
        made.append(value)
        return value

    def vector(dtype="f4"):
        return np.array([rng.random() * 9 for _ in range(3)], dtype)

    def view(of):
        # Consecutive seeds have different rows, so that no view keeps its position by chance.
        row = rng.randrange(20) * 3 + seed % 3
        # Views of one row are one object, since a save without columns would make them one.
        return views.setdefault((of, row), getters[of](row))

    views, getters = {}, [data.__getitem__, torch.from_numpy(lent).__getitem__]
    leaves = [
        rng.random,
        lambda: rng.choice([None, True, 0, -1, 300, 2**63, -(2**63), 1.0, float("nan"), -0.0, 1j]),
        lambda: rng.choice(["", "é", "\udcff", "a/b", str(rng.random()), b"\0"]),
        lambda: rng.choice([np.float32, np.int8, np.bool_, np.float64])(rng.random() * 9),
        lambda: rng.choice(list(Phase)),
        lambda: None,
        lambda: kept(vector()),
        lambda: kept(vector("i2")),
        lambda: kept(np.array(rng.random())),
        lambda: kept(np.full((2, 3), rng.random()).T),
        lambda: kept(vector().reshape(1, 3)),
        lambda: kept(np.ones(0)),
        lambda: kept(np.array([str(rng.randrange(10))] * 2)),
        lambda: kept(torch.tensor(vector())),
        lambda: kept(torch.from_numpy(vector()).unsqueeze(0)),
        lambda: kept(torch.tensor(rng.random(), dtype=torch.bfloat16)),
        lambda: view(0),
        lambda: view(1),
    ]

    def sometimes_again(make):
        earlier = []

        def again():
            earlier.append(rng.choice(earlier) if earlier and rng.random() < 0.3 else make())
            return earlier[-1]

        return again

    def field(depth):
        kind = layout.randrange(10) if depth < 3 else 0
        if kind < 5:
            return layout.choice(leaves)
        first, second = field(depth + 1), field(depth + 1)
        share, sequence = layout.choice([0.03, 0.5]), layout.choice([list, tuple])
        return [
            lambda: first() if rng.random() < share else second(),
            sometimes_again(first),
            lambda: sequence(first() for _ in range(rng.randrange(3))),
            lambda: kept({key: first() for key in ("a", 1, "a/b") if rng.random() > share}),
            lambda: (first(), second()),
        ][kind - 5]

    record = layout.choice([make for make in RECORDS.values() if make is not Plain])
    states, others = sometimes_again(field(0)), [field(0) for _ in range(4)]
    fields = states, *others[:2], states, *others[2:]
    item = sometimes_again(lambda: record(*(make() for make in fields)))
    items = [item() for _ in range(rng.choice([0, 5, 40, 70] if seed != layout_seed else [40, 70]))]
    beside = rng.sample(made, min(len(made), 2)) + items[-1:]
    replay = deque(items, 100) if layout.random() < 0.5 else items
    state = {"replay": replay, "recent": items[-30:] if layout.random() < 0.3 else []}
    return state | {"beside": beside if layout.random() < 0.5 else []}, [data, lent]
