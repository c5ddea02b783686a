"""Seeding for a batch leaves NumPy's global generator exactly as it was."""

import dataclasses
import types

import numpy as np
import pytest
import torch

import keepstep
from keepstep.data import seeding
from tests.support.compare import assert_same


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("inside", [0, 1, 700])
@pytest.mark.parametrize("before", [0, 1, 2, 333])
def test_numpys_state_comes_back_with_a_waiting_normal_number(bits, before, inside):
    original = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(bits(0))
        np.random.standard_normal(before)
        state = np.random.get_state(legacy=False)
        with seeding.Seeded({"": 1}, 0, []):
            np.random.standard_normal(inside)
        assert_same(np.random.get_state(legacy=False), state)
    finally:
        np.random.set_bit_generator(original)


@dataclasses.dataclass(slots=True)
class NoiseInSlots:
    rng: np.random.Generator


def noise_among_many(rng):
    return types.SimpleNamespace(rng=rng, **{f"setting_{n}": n for n in range(100)})


@pytest.mark.parametrize("holder", [NoiseInSlots, noise_among_many])
def test_a_generator_is_found_wherever_a_transform_keeps_it(holder, path):
    class Dataset:
        def __init__(self):
            self.noise = holder(np.random.default_rng(0))

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.noise.rng.random()

    old, new = (keepstep.ResumableLoader(torch.utils.data.DataLoader(Dataset())) for _ in range(2))
    next(iter(old))
    keepstep.Checkpoint(data=new).restore(keepstep.Checkpoint(data=old).write(path))
    assert list(map(float, new)) == list(map(float, old))
