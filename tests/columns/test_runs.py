"""Columns in a run: background saves, rollbacks, checks of a resume, ranks and snapshots."""

import sys
import textwrap
from collections import deque

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import EverySteps
from tests.columns.buffers import LENGTH, Record, assert_alike, has_columns, transitions
from tests.support import files
from tests.support.command import keepstep_command
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("array", [np.copy, torch.tensor])
def test_a_background_save_holds_the_values_of_the_call(run, held_copy, array):
    replay = deque(transitions(record=Record, array=array))
    model = torch.nn.Linear(1024, 1024)
    ckpt = Checkpoint(replay=replay, model=model, optimizer=torch.optim.SGD(model.parameters()))
    with CheckpointManager(ckpt, run, blocking=False) as manager:
        path = manager.save(1)
        for record in replay:
            record.obs[...], record.reward = 0, None
        replay.clear()
        held_copy.set()
        manager.wait()
        assert has_columns(path)
        manager.rollback()
    assert_alike(replay, deque(transitions(record=Record, array=array)))


def test_a_run_goes_over_to_columns_as_its_buffer_grows_and_falls_back_from_damage(run):
    with CheckpointManager(Checkpoint(replay=(replay := [])), run, 5) as manager:
        paths = []
        for length in (10, LENGTH, LENGTH + 1):
            replay[:] = transitions(length)
            paths.append(manager.save(length))
    assert list(map(has_columns, paths)) == [False, True, True]
    files.flip(files.data_files(paths[-1])[0], -1)
    manager = CheckpointManager(Checkpoint(replay=(live := [])), run, 5)
    with manager, pytest.warns(keepstep.KeepstepWarning, match="ckpt-1201"):
        manager.restore_or_initialize()
    assert_alike(live, transitions())


def test_a_nan_among_pythons_numbers_is_no_divergence(run):
    replay = [(np.ones(2), 1.0) for _ in range(LENGTH)]
    with CheckpointManager(Checkpoint(replay=replay), run) as manager:
        manager.save(1)
        replay[5] = np.ones(2), float("nan")
        path = manager.save(2)
    assert files.manifest(path)["head"]["finite"] is True


SCRIPT = """
    import collections, sys
    import numpy as np
    import keepstep

    rng, weights = np.random.default_rng(0), np.zeros(4)
    replay = collections.deque(((rng.random(4), 1.0, None) for _ in range(1000)), 1003)
    ckpt = keepstep.Checkpoint(rng=rng, weights=weights, replay=replay, obs=rng.random(4), step=0)
    with keepstep.CheckpointManager(ckpt, "run") as manager:
        manager.restore_or_initialize()
        while ckpt.step < 12:
            replay.append((ckpt.obs, rng.random(), rng.random(4)))
            ckpt.obs = replay[-1][2]
            weights += replay[-rng.integers(1, 4)][0]
            ckpt.step += 1
            manager.save(ckpt.step)
"""


@pytest.mark.slow
def test_the_check_command_finds_an_exact_resume(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    done = keepstep_command("check", "--", sys.executable, "train.py", cwd=tmp_path)
    assert "exact" in done.output


def test_the_resume_check_compares_a_restored_buffer(run):
    def train(stop):
        ckpt = Checkpoint(replay=deque(maxlen=LENGTH), obs=np.zeros(4, "f4"), step=0)
        with CheckpointManager(ckpt, run, when=EverySteps(10)) as manager:
            manager.restore_or_initialize()
            while ckpt.step < stop:
                ckpt.replay.extend(transitions(600, ckpt.step))
                ckpt.obs, ckpt.step = ckpt.replay[-1].next_obs, ckpt.step + 1
                manager.save(ckpt.step)
            return manager.resume_check.verdict

    train(14)
    assert has_columns(keepstep.latest_checkpoint(run))
    assert train(14) == "exact"


def with_a_buffer_on_one_rank(rank, path):
    saved = transitions(rank * LENGTH + 3, rank)
    Checkpoint(own=saved, same=transitions(rank and LENGTH)).write(path)
    Checkpoint(own=(live := []), same=[]).restore(path).assert_consumed()
    assert_alike(live, saved)


@pytest.mark.slow
def test_each_rank_gets_its_own_buffer(path):
    on_ranks(2, with_a_buffer_on_one_rank, str(path))
    assert has_columns(path)
    assert len(keepstep.load(path, rank=1, select="own")) == LENGTH + 3


def test_a_snapshot_of_an_agent_has_only_its_network(path):
    class Policy(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.replay = transitions()

    policy, x = Policy(), torch.ones(3, 4)
    keepstep.save_snapshot(path, policy, x)
    assert not has_columns(path)
    assert torch.equal(keepstep.load_snapshot(path)(x), policy(x))
