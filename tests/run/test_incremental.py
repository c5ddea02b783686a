import errno
import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.formats.open_checkpoint import OpenCheckpoint
from tests.support import files
from tests.support.compare import assert_same
from tests.support.files import entries
from tests.support.models import weights
from tests.support.warns import warns


def fine_tuned():
    model = nn.Sequential(
        nn.Linear(1000, 5000).requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(5000, 1)
    )
    model[1].requires_grad_(False)
    return model


def step(model):
    model[2].weight.data.add_(1)
    model[1].running_mean.add_(1)


def written(folder):
    """The bytes in files that belong to this checkpoint alone."""
    return sum(f.stat().st_size for f in files.data_files(folder) if f.stat().st_nlink == 1)


@pytest.mark.parametrize("blocking", [True, False])
def test_later_saves_add_only_what_changed_and_each_folder_stands_alone(run, tmp_path, blocking):
    model, sizes = fine_tuned(), []
    for number in range(5):
        if number in (0, 3):  # A restart.
            manager = CheckpointManager(
                Checkpoint(model), run, 2, incremental=True, blocking=blocking
            )
            manager.restore_or_initialize()
        step(model)
        path = manager.save(number)
        manager.wait()
        sizes.append(written(path))
        shutil.copytree(path, tmp_path / "alone")
        assert_same(weights(keepstep.load(tmp_path / "alone", like=model)), weights(model))
        shutil.rmtree(tmp_path / "alone")
    assert sizes[0] > 20_000_000
    assert all(20_000 < size < 32_000 for size in sizes[1:])
    assert entries(run) == ["ckpt-3", "ckpt-4"]

    model[0].weight.data[4321, 987] += 1
    assert keepstep.load(manager.save(5))["0"]["weight"][4321, 987] == model[0].weight[4321, 987]


def test_arrays_without_a_flag_are_grouped_by_their_history(run):
    ckpt = Checkpoint(still=np.ones(1 << 18), moving=np.ones(9))
    manager, sizes = CheckpointManager(ckpt, run, incremental=True), []
    for _ in range(4):
        ckpt.moving += 1
        sizes.append(written(manager.save()))
    assert sizes[2:] == [4096 + 72] * 2


def test_the_same_bytes_under_another_name_shape_or_dtype_are_not_mistaken(run):
    ones = np.ones((2, 4), np.int32)
    manager = CheckpointManager(Checkpoint(), run, incremental=True)
    for tree in (
        {"a": ones},
        {"a": ones},
        {"b": ones},
        {"b": ones.reshape(8)},
        {"b": ones.reshape(8).view("f4")},
        {},
    ):
        manager.checkpoint.root = tree
        path = manager.save()
        assert_same(keepstep.load(path), tree)


def test_small_files_do_not_pile_up(run):
    manager = CheckpointManager(Checkpoint(history=[]), run, 1, incremental=True)
    for number in range(30):
        manager.checkpoint.history.append(torch.full((2,), number))
        path = manager.save()
    assert len(files.data_files(path)) <= 6
    assert [row[0] for row in keepstep.load(path)["history"]] == list(range(30))


def frozen_run(run):
    weight = nn.Parameter(torch.ones(1 << 19), requires_grad=False)
    return CheckpointManager(Checkpoint(w=weight), run, incremental=True)


@pytest.mark.parametrize("offset", [9, -1], ids=["header", "data"])
def test_a_damaged_file_is_not_linked(run, offset):
    manager = frozen_run(run)
    files.flip(files.data_files(manager.save(1))[0], offset)
    with warns("damaged-shared-file"):
        path = manager.save(2)
    assert keepstep.load(path)["w"].all()


def test_a_file_is_verified_before_its_first_link_in_each_process_and_only_then(run, monkeypatch):
    calls, verify = [], OpenCheckpoint.verify_file
    monkeypatch.setattr(
        OpenCheckpoint,
        "verify_file",
        lambda self, *a: calls.append(self.head.step) or verify(self, *a),
    )
    for steps in ((1, 2, 3), (4, 5)):
        manager = frozen_run(run)
        manager.restore_or_initialize()
        for number in steps:
            manager.save(number)
    assert calls == [1, 3]


def test_where_links_are_refused_each_folder_gets_its_own_copy(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    manager = frozen_run(run)
    paths = [manager.save(), manager.save()]
    assert written(paths[0]) == written(paths[1]) > 2_000_000
    assert keepstep.load(paths[1])["w"].all()
