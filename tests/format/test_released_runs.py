"""Run folders that a release wrote are resumed, continued and pruned as one run."""

import shutil

import pytest

import keepstep
from tests.format import released_runs as released
from tests.support.files import data_files, names
from tests.support.ranks import on_ranks


@pytest.fixture
def top(tmp_path):
    return shutil.copytree(released.STORED, tmp_path / "moved")


def listed(folder):
    return names(keepstep.list_checkpoints(folder))


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_mirrored_run_goes_on_from_either_place(top, has_disk):
    if not has_disk:
        shutil.rmtree(top / "mirror/scratch")
    assert released.train(released.mirrored(top), 0).checkpoint.weights.tolist() == [6] * 3
    released.train(released.mirrored(top), 8)
    assert listed(top / "mirror/scratch") == ["ckpt-8"]
    assert listed(top / "mirror/safe") == ["ckpt-2", "ckpt-3", "ckpt-6", "ckpt-7", "ckpt-8"]


def test_an_incremental_run_goes_on_linking_its_files(top):
    released.train(released.incremental(top), 5)
    run = top / "incremental"
    assert listed(run) == ["ckpt-3", "ckpt-4", "ckpt-5"]
    assert data_files(run / "ckpt-5")[0].samefile(data_files(run / "ckpt-4")[0])
    assert keepstep.load(run)["base"].tolist() == list(range(64))


@pytest.mark.slow
def test_a_run_on_several_disks_goes_on_from_them(top):
    assert on_ranks(2, released.on_own_disk, top, 0) == [([0, 0], 3), ([1, 1], 3)]
    on_ranks(2, released.on_own_disk, top, 4)
    assert listed(top / "disks/safe") == ["ckpt-4"]
    assert listed(top / "disks/node-0") == listed(top / "disks/node-1") == ["ckpt-3", "ckpt-4"]


@pytest.mark.slow
@pytest.mark.matrix
def test_a_trainers_run_goes_on(top):
    trainer = released.with_trainer(top, 4, resume=True)
    assert "model/layers/0/weight" in trainer.checkpoint_manager.restore_status.restored
    assert listed(top / "trainer") == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_lightning_run_goes_on(top):
    assert released.with_lightning(top, 3, "last")[2] == 3
    saved = [
        keepstep.load(top / "lightning" / name, select="global_step")
        for name in listed(top / "lightning")
    ]
    assert saved[-2:] == [3, 3]
    assert saved.count(1) == 0
