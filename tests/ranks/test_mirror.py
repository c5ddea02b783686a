"""Ranks with a mirror: on one disk, and each node on a disk of its own."""

import os
import shutil
import signal
import time
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, Mirror
from keepstep.formats.native.commit import Commit
from keepstep.policies import EverySteps
from tests.support import codes
from tests.support.files import data_files, entries, flip, names
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fully_shard}


def manager_on(rank, top, disks, layout="fsdp", max_to_keep=2, **how):
    model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 600))
    model[0].requires_grad_(False)
    ckpt = Checkpoint(model=WRAPPERS[layout](model), step=0)
    mirror = Mirror(top / "safe", when=EverySteps(2), options=CheckpointOptions(retry_seconds=0.2))
    return CheckpointManager(ckpt, top / disks[rank], max_to_keep, mirror=mirror, **how)


def held(ckpt):
    trained = [weight.detach() for weight in ckpt.model.parameters() if weight.requires_grad]
    return [getattr(weight, "to_local", weight.detach)() for weight in trained]


def save(manager, step, value=None):
    manager.checkpoint.step = value or step
    for weight in held(manager.checkpoint):
        weight.fill_(value or step)
    manager.save(step)


def resume(manager):
    with warnings.catch_warnings():
        codes.ignore("world-size-changed")
        path = manager.restore_or_initialize()
    ckpt = manager.checkpoint
    assert path is None or all((weight == ckpt.step).all() for weight in held(ckpt))
    return path and (os.path.basename(os.path.dirname(path)), ckpt.step)


def job(rank, top, disks, steps=(), layout="fsdp", dies=False, how=None):
    """Resumes and saves. If it `dies`, only what `when` asks for is in the mirror."""
    manager = manager_on(rank, top, disks, layout, **(how or {}))
    found = resume(manager)
    for step in steps:
        save(manager, step)
        if step % 2 == 0:
            manager.wait_for_mirror()
    manager.wait() if dies else manager.close()
    return found


def steps_in(folder):
    return sorted(int(name[5:]) for name in entries(folder))


@pytest.mark.parametrize("disks", ["aa", "ab", "aab"])
@pytest.mark.parametrize("layout", WRAPPERS)
def test_the_same_nodes_go_on_from_their_own_disks(layout, disks, tmp_path):
    how = {"blocking": layout == "ddp"}
    assert not any(on_ranks(len(disks), job, tmp_path, disks, [1, 2, 3], layout, True, how))
    assert steps_in(tmp_path / "safe") == [2]
    # The launcher need not give a node the same ranks again.
    found = on_ranks(len(disks), job, tmp_path, disks[::-1], [], layout)
    assert found == [(disk, 3) for disk in disks[::-1]]
    assert steps_in(tmp_path / "safe") == [2, 3]
    assert keepstep.load(tmp_path / "safe")["step"] == 3
    sizes = [sum(f.stat().st_size for f in data_files(tmp_path / d / "ckpt-3")) for d in set(disks)]
    assert sum(sizes) == sum(f.stat().st_size for f in data_files(tmp_path / "safe/ckpt-3"))
    assert all(sizes)
    assert all(steps_in(tmp_path / disk) == [2, 3] for disk in disks)


@pytest.mark.parametrize(("disks", "step"), [("ac", 2), ("cb", 2), ("cd", 2), ("a", 2), ("cab", 3)])
def test_other_nodes_agree_on_the_newest_step_that_is_complete(disks, step, tmp_path):
    on_ranks(2, job, tmp_path, "ab", [1, 2, 3], "fsdp", True)
    found = on_ranks(len(disks), job, tmp_path, disks, [step + 1, step + 2])
    assert [one[1] for one in found] == [step] * len(disks)
    assert keepstep.load(tmp_path / "safe")["step"] == step + 2
    assert all(steps_in(tmp_path / disk) == [step + 1, step + 2] for disk in disks)


def test_a_node_that_is_left_reads_its_own_files_and_damage_there_falls_back(tmp_path):
    on_ranks(2, job, tmp_path, "ab", [2])
    [own] = data_files(tmp_path / "a/ckpt-2")
    flip(tmp_path / "safe/ckpt-2" / own.name, -1)
    assert on_ranks(2, job, tmp_path, "ac") == [("a", 2), ("c", 2)]
    for file in (own, tmp_path / "safe/ckpt-2" / own.name):
        flip(file, -1)
    assert on_ranks(2, _with_a_warning, tmp_path) == [("safe", 2)] * 2


def _with_a_warning(rank, top):
    with warns("damaged-checkpoint", top / "safe/ckpt-2"):
        return job(rank, top, "ab")


def test_a_part_is_neither_a_checkpoint_nor_a_new_run(tmp_path):
    on_ranks(2, job, tmp_path, "ab", [1], "fsdp", True)
    with pytest.raises(keepstep.UnsupportedError, match="one disk's part"):
        keepstep.load(tmp_path / "a")
    with pytest.raises(AssertionError, match="only parts of ckpt-1"):
        on_ranks(2, job, tmp_path, "ac")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert keepstep.load(tmp_path / "a")["step"] == 1
    assert on_ranks(1, job, tmp_path, "a") == [("a", 1)]


def test_each_disk_and_the_mirror_link_what_has_not_changed(tmp_path):
    on_ranks(2, job, tmp_path, "ab", [1, 2, 3, 4], "fsdp", False, {"incremental": True})
    for folder, count in (("a", 1), ("b", 1), ("safe", 2)):
        files = data_files(tmp_path / folder / "ckpt-4")
        assert sum(file.stat().st_nlink > 1 for file in files) == count


def _killed_between_manifests(rank, top, late):
    manager = manager_on(rank, top, "ab", max_to_keep=1)
    save(manager, 1)
    publish = Commit.publish

    def die(commit):
        if rank != late:
            publish(commit)
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    Commit.publish = die
    save(manager, 1, 5)


@pytest.mark.parametrize("late", [0, 1])
def test_a_save_that_died_between_two_manifests_is_finished_at_the_restart(late, tmp_path):
    on_ranks(2, _killed_between_manifests, tmp_path, late)
    assert on_ranks(2, job, tmp_path, "ab") == [("a", 5), ("b", 5)]
    assert len({(tmp_path / disk / "ckpt-1/manifest.json").read_bytes() for disk in "ab"}) == 1


def _preempted(rank, top):
    with manager_on(rank, top, "ab", signals=signal.SIGUSR1, blocking=False) as manager:
        try:
            for step in range(1, 50):
                if (rank, step) == (1, 5):
                    signal.raise_signal(signal.SIGUSR1)
                save(manager, step)
        except SystemExit as leaving:
            return leaving.code, step, manager.mirror_status.step


def test_a_signal_to_one_rank_ends_all_once_their_step_is_in_the_mirror(tmp_path):
    assert on_ranks(2, _preempted, tmp_path) == [(128 + signal.SIGUSR1, 5, 5)] * 2


def _in_an_outage(rank, top):
    manager = manager_on(rank, top, "ab")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for step in range(1, 8):
            save(manager, step)
            time.sleep(0.05)
        with pytest.raises(OSError, match="dangling symlink"):
            manager.close()
    torch.distributed.barrier()
    (top / "mount").mkdir(exist_ok=True)
    manager.close()
    return len(told), manager.mirror_status.step


def test_ranks_stay_in_step_through_an_outage(tmp_path):
    (tmp_path / "safe").symlink_to(tmp_path / "mount")
    assert on_ranks(2, _in_an_outage, tmp_path) == [(1, 7), (0, 7)]


def test_with_io_device_only_the_first_rank_touches_either_place(tmp_path):
    how = {"options": CheckpointOptions(io_device="/job:localhost")}
    on_ranks(2, job, tmp_path, "ab", [1], "fsdp", False, how)
    assert on_ranks(2, job, tmp_path, "cd", [], "fsdp", False, how) == [("safe", 1)] * 2
    assert sorted(names(tmp_path.iterdir())) == ["a", "safe"]


def _one_rank_fails(rank, top):
    keepstep.run.mirror.mirroring._FAILING_TIMEOUT = 0.5
    manager = manager_on(rank, top, "ab")
    save(manager, 1)
    if rank == 1:
        with pytest.raises(TimeoutError, match="Not every save"), manager:
            raise RuntimeError
    torch.distributed.barrier()


def test_a_rank_that_fails_does_not_wait_long_for_the_others(tmp_path):
    on_ranks(2, _one_rank_fails, tmp_path)
