"""A manager deletes only what it can account for, and does not link damage for ever."""

import contextlib
import os
import time

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.formats.native import reader
from tests.support import runs
from tests.support.files import data_files, entries, flip, names
from tests.support.runs import month
from tests.support.warns import warns


def steps_in(run):
    return sorted(int(name.removeprefix("ckpt-")) for name in entries(run))


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("first", [1, 200])
def test_a_run_that_appears_later_is_spared_and_told_once(tmp_path, blocking, first):
    month(tmp_path / "volume")
    manager = runs.manager_for(tmp_path / "run", 2, blocking=blocking)
    assert manager.restore_or_initialize() is None
    (tmp_path / "run").symlink_to(tmp_path / "volume")
    with warns("another-writer", "ckpt-100", "ckpt-99") as told, manager:
        [manager.save(step) for step in range(first, first + 4)]
    assert len(told) == 1
    assert set(steps_in(tmp_path / "run")) == {98, 99, 100, first + 2, first + 3}


def test_two_writers_each_prune_only_their_own(run):
    first, second = runs.manager_for(run), runs.manager_for(run)
    assert (first.restore_or_initialize(), second.restore_or_initialize()) == (None, None)
    with warns("another-writer"):
        [manager.save(step) for step, manager in enumerate([first, second] * 3)]
    assert steps_in(run) == [4, 5]


def test_a_script_that_forgot_to_restore_prunes_only_its_own(run):
    month(run)
    manager = runs.manager_for(run, 2)
    with warns("not-resumed", "ckpt-100") as told:
        [manager.save(step) for step in range(4)]
    assert (len(told), steps_in(run)) == (1, [2, 3, 98, 99, 100])
    manager.save(101)
    assert steps_in(run) == [3, 98, 99, 100, 101]


@pytest.mark.parametrize("mirrored", [False, True])
def test_rolling_back_to_its_own_save_does_not_make_the_old_run_prunable(run, path, mirrored):
    month(run)
    manager = runs.manager_for(run, mirror=keepstep.Mirror(path) if mirrored else None)
    with warns("not-resumed"):
        manager.save(1)
    manager.rollback()
    with manager:
        manager.save(2)
    assert steps_in(run) == [2, 98, 99, 100]


@pytest.mark.parametrize("restores", [False, True])
def test_without_steps_the_numbers_go_on_above_those_of_any_run(run, restores):
    old, new = runs.manager_for(run, 2), runs.manager_for(run, 2)
    [old.save() for _ in range(6)]
    if restores:
        new.restore_or_initialize()
    warning = warns("not-resumed", "ckpt-5")
    with contextlib.nullcontext() if restores else warning:
        [new.save() for _ in range(3)]
    assert steps_in(run) == ([8, 9] if restores else [5, 6, 8, 9])


def test_restoring_another_librarys_file_does_not_count(run, tmp_path):
    month(run)
    manager, options = runs.manager_for(run), keepstep.CheckpointOptions("safetensors")
    manager.checkpoint.write(run / "ckpt-5", options)
    manager.checkpoint.restore(manager.checkpoint.write(tmp_path / "pretrained", options))
    with warns("not-resumed"):
        manager.save(6)


def test_a_run_that_vanishes_during_a_restore_is_not_taken_for_new(run, path, monkeypatch):
    month(run)
    manager, read = runs.manager_for(run), reader.read_manifest

    def after_the_mount_has_gone(*arguments):
        if run.exists():
            run.rename(path)
        return read(*arguments)

    monkeypatch.setattr(reader, "read_manifest", after_the_mount_has_gone)
    with pytest.raises(FileNotFoundError):
        manager.restore_or_initialize()


def test_delete_refuses_a_link_to_a_whole_run(run, path):
    month(run)
    path.symlink_to(run)
    with pytest.raises(keepstep.UnsupportedError, match="whole run"):
        keepstep.delete(path)
    assert path.is_symlink()


@pytest.mark.parametrize("way", ["manager", "checkpoint", "rollback"])
def test_a_run_that_goes_on_prunes_what_was_there_and_draws_no_warning(run, way):
    month(run)
    manager = runs.manager_for(run, 1)
    if way == "manager":
        manager.restore_or_initialize()
    elif way == "checkpoint":
        manager.checkpoint.restore(run / "ckpt-98")
    elif way == "rollback":
        manager.rollback(before=99)
    manager.save(50)
    assert len(steps_in(run)) == 1


def test_a_save_that_seemed_to_fail_is_still_the_managers_own(run, monkeypatch):
    def interrupted(source, target, real=os.replace):
        real(source, target)
        raise KeyboardInterrupt

    manager = runs.manager_for(run)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "replace", interrupted)
        manager.save(1)
    assert steps_in(run) == [1]
    manager.save(2)
    assert steps_in(run) == [2]


@pytest.mark.parametrize(("damage", "within"), [("cut", 1), ("flip", 100), ("flip-an-hour", 1)])
def test_a_damaged_linked_file_is_found_and_written_afresh(run, monkeypatch, damage, within):
    monkeypatch.setattr("os.fsync", lambda _: None)
    ckpt = Checkpoint(base=np.arange(1 << 17, dtype=np.float64), head=np.zeros(4))
    manager = CheckpointManager(ckpt, run, 2, incremental=True)

    def save(count):
        for _ in range(count):
            ckpt.head += 1
            manager.save()

    save(4)
    assert manager.last_save.bytes_written == 32
    linked = max(data_files(manager.latest_checkpoint), key=os.path.getsize)
    os.truncate(linked, 100_000) if damage == "cut" else flip(linked, 100_000)
    if damage == "flip-an-hour":
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3601)
    with warns("damaged-shared-file"):
        save(within)
    with keepstep.load_checkpoint(run) as reader:
        assert names([reader.path]) == [f"ckpt-{4 + within}"]
        reader.verify()
