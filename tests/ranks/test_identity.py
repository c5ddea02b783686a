"""All ranks agree on the run, on the name of a save, and on a request to stop."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, Mirror
from keepstep.policies import Best, EveryMinutes, EverySteps
from tests.support import codes, runs
from tests.support.files import data_files, entries, flip, names
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
RELAYED = {"options": CheckpointOptions(io_device="/job:localhost")}


def job(rank, folders, steps, how, start="resume", **as_resume):
    """Returns the version that it began with, its run's id, and the names of its saves."""
    with runs.manager_for(folders[rank], 2, **how) as manager:
        try:
            if start == "resume":
                manager.restore_or_initialize(**as_resume)
            elif start == "rollback":
                manager.rollback(before=steps.pop(0))
        except keepstep.KeepstepError as error:
            return str(error)
        began = manager.checkpoint.version
        with warnings.catch_warnings():
            if start == "stray":
                codes.ignore("not-resumed")
            saved = [runs.save(manager, step, step + 1000 * (start == "stray")) for step in steps]
            manager.wait_for_mirror()
    return began, manager.run_id, names(saved)


def choose(rank, folders, how, run_id):
    return job(rank, folders, [], how, run_id=run_id)


@pytest.mark.parametrize("layout", ["shared", "background", "relayed", "own disks"])
def test_a_stray_a_choice_and_a_rollback(tmp_path, layout):
    folders = [
        tmp_path / ("ab"[rank] if layout in ("relayed", "own disks") else "a") for rank in (0, 1)
    ]
    how = {"background": {"blocking": False}, "relayed": RELAYED}.get(layout, {})
    how = {"mirror": Mirror(tmp_path / "safe")} if layout == "own disks" else how
    real, other = on_ranks(2, job, folders, [2, 3], how)
    assert real == other
    stray, other = on_ranks(2, job, folders, [2], how, "stray")
    assert stray == other
    assert stray[2][0].startswith("ckpt-alt")
    assert all("more than one run" in error for error in on_ranks(2, job, folders, [], how))
    assert on_ranks(2, choose, folders, how, real[1]) == [(3, real[1], [])] * 2
    assert on_ranks(2, job, folders, [3], how, "rollback") == [(2, real[1], [])] * 2
    again = folders[::-1] if layout == "own disks" else folders
    assert on_ranks(2, job, again, [4, 5], how) == [(2, real[1], ["ckpt-4", "ckpt-5"])] * 2
    assert entries(folders[0]) == ["ckpt-4", "ckpt-5", stray[2][0]]


def test_leftovers_on_one_nodes_disk_keep_their_names_and_their_files(tmp_path):
    with runs.manager_for(tmp_path / "b", mirror=Mirror(tmp_path / "theirs")) as other:
        runs.save(other, 2, 77)
    how = {"mirror": Mirror(tmp_path / "safe")}
    on_ranks(2, job, [tmp_path / "c", tmp_path / "d"], [1], how)
    found = on_ranks(2, job, [tmp_path / "a", tmp_path / "b"], [2], how)
    assert found[0] == found[1]
    assert keepstep.load(tmp_path / "b/ckpt-2")["version"] == 77
    assert keepstep.load(tmp_path / "safe/ckpt-2")["version"] == 2
    assert on_ranks(2, job, [tmp_path / "b", tmp_path / "a"], [], how)[0][0] == 2


def start_on(rank, hosts, way):
    os.chdir(hosts[rank])
    how = RELAYED if way != "no shared disk" else {}
    with pytest.raises(keepstep.NotFoundError, match="run/ckpt-100"):  # noqa: PT012
        if way == "restore":
            runs.manager_for("unused").checkpoint.restore(keepstep.latest_checkpoint("run"), **how)
        runs.manager_for("run", init_fn=pytest.fail, **how).restore_or_initialize()


@pytest.mark.parametrize("way", ["io_device", "restore", "no shared disk"])
def test_a_run_that_only_another_rank_sees_is_not_started_again(tmp_path, way):
    runs.month(tmp_path / "b/run")
    (tmp_path / "a").mkdir()
    on_ranks(2, start_on, [tmp_path / "a", tmp_path / "b"], way)
    assert os.listdir(tmp_path / "a") == []


def restored_on_the_first_rank_alone(rank, run):
    manager = runs.manager_for(run, when=EverySteps(7))
    if rank == 0:
        manager.checkpoint.restore(run, CheckpointOptions(local=True))
    return [step for step in (101, 102, 106) if manager.save(step)], manager.run_id


def test_a_restore_on_the_first_rank_alone_continues_the_run(run):
    runs.month(run)
    run_id = runs.resumed_manager(run).run_id
    assert on_ranks(2, restored_on_the_first_rank_alone, run) == [([101, 106], run_id)] * 2
    assert entries(run) == ["ckpt-106"]


def preempted(rank, run, when):
    with runs.manager_for(run, when=when) as manager:
        manager.restore_or_initialize()
        try:
            for step in range(1, 50):
                if (rank, step) == (1, 5):
                    manager.preempt()
                torch.distributed.barrier()
                manager.save(step)
        except SystemExit as leaving:
            return leaving.code, step


@pytest.mark.parametrize(
    "when", [None, EverySteps(1000), [EverySteps(2), EveryMinutes(60)]], ids=str
)
def test_preempt_on_one_rank_stops_all_at_one_saved_step(run, when):
    first, second = on_ranks(2, preempted, run, when)
    assert first == second
    assert first[0] == 143
    assert 5 <= first[1] <= 7
    assert entries(run) == [f"ckpt-{first[1]}"]


def sharded(run, **how):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.Linear(4, 4))
    return CheckpointManager(Checkpoint(model=fully_shard(model), step=0), run, 1, **how)


def save_twice(rank, run):
    manager = sharded(run, incremental=True)
    for manager.checkpoint.step in (1, 2):
        manager.save(manager.checkpoint.step)


def resume_past_damage(rank, run):
    manager = sharded(run, incremental=True)
    with warns("damaged-shared-file"):
        manager.restore_or_initialize()
    with warnings.catch_warnings(action="ignore"):
        manager.save(3)
    return manager.checkpoint.step


@pytest.mark.parametrize("offset", [20, 100_000], ids=["header", "data"])
@pytest.mark.parametrize("owner", [0, 1])
def test_each_ranks_live_shards_stand_in_for_damaged_frozen_ones(run, owner, offset):
    on_ranks(2, save_twice, run)
    flip([f for f in data_files(run / "ckpt-2") if f.stat().st_size > 1 << 20][owner], offset)
    assert on_ranks(2, resume_past_damage, run) == [2, 2]
    with keepstep.load_checkpoint(run / "ckpt-3") as reader:
        reader.verify()


def change_one_shard(rank, run):
    manager = sharded(run, keep=Best("loss"))
    paths = [manager.save(1, metrics={"loss": 0.5} if rank == 0 else None), manager.save(1)]
    manager.checkpoint.model[1].weight.to_local().data += rank
    return names([*paths, manager.save(1), manager.best_checkpoint])


def test_a_metric_does_not_follow_weights_that_have_changed_on_any_rank(run):
    first, second = on_ranks(2, change_one_shard, run)
    assert first == second
    assert [name == "ckpt-1" for name in first] == [True, True, False, True]
