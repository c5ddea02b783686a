"""After a resume, `spawn` gives the streams that an unbroken run would get."""

import numpy as np
import pytest

import keepstep

MAKERS = {
    "generator": np.random.default_rng,
    "unseeded": lambda _: np.random.default_rng(),
    "child": lambda seed: np.random.default_rng(np.array([seed, 2**40])).spawn(2)[1],
    "bits": np.random.Philox,
    "twister": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "sequence": lambda seed: np.random.SeedSequence([seed, 1], pool_size=8),
}


def spawned(source):
    return np.random.default_rng(source.spawn(1)[0]).random()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_spawn_goes_on_where_it_was(path, make, seed):
    old, new = make(0), make(seed)
    spawned(old)
    keepstep.Checkpoint(rng=new).restore(keepstep.save(path, {"rng": old})).assert_consumed()
    assert spawned(new) == spawned(keepstep.load(path)["rng"]) == spawned(old)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_generator_still_shares_its_sequence(path, seed):
    def build(seed):
        sequence = np.random.SeedSequence(seed)
        return keepstep.Checkpoint(rng=np.random.default_rng(sequence), sequence=sequence)

    old, new = build(0), build(seed)
    spawned(old.rng)
    new.restore(old.write(path))
    assert [spawned(new.rng), spawned(new.sequence)] == [spawned(old.rng), spawned(old.sequence)]


def test_the_global_generator_spawns_as_it_would_have(path):
    usual, ckpt = np.random.get_bit_generator(), keepstep.Checkpoint(rng=keepstep.RandomState())
    try:
        np.random.set_bit_generator(np.random.PCG64(0))
        ckpt.write(path)
        expected = np.random.rand(), spawned(np.random.get_bit_generator())
        np.random.set_bit_generator(np.random.PCG64(1))
        ckpt.restore(path)
        assert (np.random.rand(), spawned(np.random.get_bit_generator())) == expected
    finally:
        np.random.set_bit_generator(usual)


def test_an_untracked_sequence_with_another_seed_is_left_alone(path):
    sequence = np.random.SeedSequence(1)
    keepstep.save(path, {"rng": np.random.default_rng(0)})
    keepstep.Checkpoint(rng=np.random.default_rng(sequence)).restore(path)
    assert sequence.entropy == 1
