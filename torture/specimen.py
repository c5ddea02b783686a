"""A state with one of every kind of node and value, which needs no framework."""

import dataclasses
import enum
import random
from collections import Counter, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np

import keepstep
from keepstep.graph.adapter import Group, OptimizerAdapter

Pair = namedtuple("Pair", "a b")
Phase = enum.Enum("Phase", "WARM MAIN", module=__name__)


@dataclasses.dataclass
class Record:
    values: np.ndarray
    phase: Phase


class Meter:
    def __init__(self):
        self.state = {"seen": np.arange(3), "pair": Pair(1, 2.5)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Momentum:
    def __init__(self, params):
        self.params, self.settings = params, {"rate": 0.1}
        self.slots = {id(param): {"m": np.ones_like(param), "n": 1} for param in params}


class MomentumAdapter(OptimizerAdapter):
    def groups(self, obj):
        return [Group(obj.params, None, obj.settings)]

    def slots(self, obj, param):
        return obj.slots[id(param)]

    def set_slots(self, obj, param, slots):
        obj.slots[id(param)] = slots

    def set_settings(self, obj, group, settings):
        obj.settings |= settings

    def extras(self, obj):
        return {}

    def set_extras(self, obj, extras):
        pass

    def placement(self, obj, param, group, name):
        return param

    def is_counter(self, name):
        return False


keepstep.register_adapter(Momentum, MomentumAdapter())


def specimen():
    weights = {
        "w": np.ones((2, 3), np.float32).T,
        0: np.zeros((), np.float16),
        (1, "a"): np.array(["ab"]),
    }
    weights["self"] = weights
    return keepstep.Checkpoint(
        weights=weights,
        optimizer=Momentum([weights["w"], weights[0], np.ones(2)]),
        grown=[
            np.ones((0, 2)),
            {2**70, "a"},
            bytearray(b"x"),
            deque([1j], 2),
            np.random.default_rng(0),
        ],
        records=[Record(np.ones(1, bool), Phase.MAIN), Pair(b"b", frozenset([1]))],
        values={
            "c": Counter(a=1),
            "d": defaultdict(list),
            "p": Path("a"),
            "n": np.float32(1),
            "i": float("inf"),
        },
        meter=Meter(),
        generator=random.Random(0),
    )
