"""Checkpoints that earlier releases wrote. They are never regenerated, and must always open."""

import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import nn

import keepstep
from tests.support.compare import assert_same
from tests.support.models import slots, weights

STORED = Path(__file__).parent / "stored"

Pair = namedtuple("Pair", "a b")
Phase = enum.Enum("Phase", "WARM MAIN")


@dataclass
class Config:
    pair: Pair
    phase: Phase


def values():
    return {
        "numbers": [None, True, -1, 2**70, -0.0, float("inf"), 1j, np.float16(0.5)],
        "texts": ("é", "\udcff", b"\0", bytearray(b"x"), PurePosixPath("a/b"), torch.bfloat16),
        "containers": [Counter(a=1), OrderedDict(b=2), defaultdict(list), deque([1], 2), {3}],
        (0, "key"): {0: np.arange(6).reshape(2, 3).T, "a/b": np.array(["ab"]), "": np.ones((4, 0))},
        "tensors": [torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()],
    }


def state(filled):
    """What the stored checkpoint holds, or else the same objects with other values."""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), 0.5 if filled else 9)
    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 3 if filled else 9),
        data=keepstep.ResumableLoader(torch.utils.data.DataLoader(range(8), 2, shuffle=True)),
        generators=[random.Random(filled), np.random.default_rng(filled)],
        config=Config(Pair(filled, 2), Phase(1 + filled)),
        values=values() if filled else None,
    )
    if filled:
        for number, tensor in enumerate(model.state_dict().values()):
            tensor.fill_(number)
        for param in model.parameters():
            optimizer.state[param] = {"exp_avg": param.detach() / 4, "step": torch.tensor(7.0)}
        next(iter(ckpt.data))
    return ckpt


def test_version_1_opens_whole():
    expected, ckpt = state(1), state(0)
    manager = keepstep.CheckpointManager(ckpt, STORED / "version-1")
    manager.restore_or_initialize()
    manager.restore_status.assert_consumed()
    assert_same(weights(ckpt.model), weights(expected.model))
    assert_same(slots(ckpt.model, ckpt.optimizer), slots(expected.model, expected.optimizer))
    assert_same((ckpt.values, ckpt.config), (expected.values, expected.config))
    assert (ckpt.optimizer.param_groups[0]["lr"], ckpt.scheduler.step_size) == (0.5, 3)
    assert [g.random() for g in ckpt.generators] == [g.random() for g in expected.generators]
    assert [batch.tolist() for batch in ckpt.data] == [[1, 7], [0, 6], [5, 3]]
    with keepstep.load_checkpoint(STORED / "version-1") as reader:
        reader.verify()
        assert (reader.step, reader.save_counter, reader.metadata) == (7, 1, {"note": (1, "a")})
        assert reader.metrics == {"loss": 0.25, "norm": float("inf")}
