"""Random object graphs are restored into a twin that has other values.

Either the twin then behaves as the original does and no untracked memory has changed, or there is
an error and nothing has changed. Set `KEEPSTEP_GRAPHS` to try more of them.
"""

import os

import pytest

import keepstep
from tests.support.graphs import World

SEEDS = range(int(os.environ.get("KEEPSTEP_GRAPHS", "60")))


def future(world):
    """What two more steps do."""
    for drawn in world.draws:
        drawn.clear()
    states = [world.read()]
    for _ in range(2):
        world.step()
        states.append(world.read())
    return states, [list(drawn) for drawn in world.draws]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_twin_behaves_as_the_original(tmp_path, path, seed):
    original, twin = World(seed, 0, tmp_path), World(seed, 1, tmp_path)
    original.step()
    original.ckpt.write(path)
    untracked = twin.read_untracked()
    twin.ckpt.restore(path).assert_consumed()
    assert twin.read_untracked() == untracked
    assert future(twin) == future(original)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_resumed_twin_can_be_saved_and_resumed_and_rolled_back(tmp_path, run, seed):
    worlds = [World(seed, values, tmp_path) for values in range(3)]
    for world in worlds:
        untracked = world.read_untracked()
        # The twin's configs have other values, which count as edits.
        options = {"blocking": seed % 2 == 0, "harmless": "*"}
        with keepstep.CheckpointManager(world.ckpt, run, **options) as manager:
            manager.restore_or_initialize()
            manager.save()
        assert world.read_untracked() == untracked
    expected = future(worlds[0])
    assert future(world) == expected
    manager.rollback()
    assert world.read_untracked() == untracked
    assert future(world) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_another_graph_gets_an_error_that_changes_nothing(tmp_path, path, seed):
    original, other = World(seed, 0, tmp_path), World(seed + 1, 1, tmp_path)
    original.ckpt.write(path)
    other.ckpt.last = other.parts["part0"].obj, 1  # So that the restore cannot succeed.
    before = other.read(), other.read_untracked()
    with pytest.raises((keepstep.MismatchError, keepstep.UnsupportedError)):
        other.ckpt.restore(path)
    assert (other.read(), other.read_untracked()) == before
    assert future(other) == future(World(seed + 1, 1, tmp_path))
