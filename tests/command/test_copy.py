"""`keepstep copy`: each checkpoint appears verified and whole, or not at all."""

import itertools
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import keepstep
from keepstep.convert.run_copy import copy as copy_checkpoints
from keepstep.formats.native import checkpoint_copy, commit
from keepstep.storage.locate import locate
from tests.support import runs
from tests.support.command import as_json, keepstep_command
from tests.support.disk import Disk, materialise
from tests.support.files import data_files, entries, flip, names, snapshot


def test_a_run_is_copied_newest_first_and_only_once(run, path):
    runs.month(run)
    done = as_json("copy", run, path)["checkpoints"]
    assert names(one["target"] for one in done) == ["ckpt-100", "ckpt-99", "ckpt-98"]
    assert snapshot(path) == snapshot(run)
    assert keepstep_command("copy", run, path).output.count("is there already") == 3


def test_one_checkpoint_goes_to_a_bucket_and_back_with_progress(run, path):
    runs.month(run)
    keepstep_command("copy", run / "ckpt-99", "memory://copies/one")
    done = keepstep_command("copy", "memory://copies/one", path, "--progress")
    assert "Copying one" in done.stderr
    assert snapshot(path) == snapshot(run / "ckpt-99")


def test_checkpoints_of_each_release_are_copied(path):
    stored = Path(__file__).parents[1] / "format/stored"
    for number, manifest in enumerate(sorted(stored.rglob("manifest.json"))):
        if any(manifest.parent.glob("part-*")):
            continue  # One disk's part opens only through a manager.
        keepstep_command("copy", manifest.parent, path / str(number))
        keepstep_command("verify", path / str(number))
    assert number > 2


def test_nothing_is_replaced_without_force_and_nothing_but_a_checkpoint_with_it(run, path):
    runs.month(run)
    keepstep.save(path / "ckpt-98", {"other": 1})
    before = snapshot(path)
    assert "--force" in keepstep_command("copy", run, path, status=2).stderr
    assert snapshot(path) == before
    keepstep_command("copy", run, path, "--force")
    assert snapshot(path) == snapshot(run)
    assert "other things" in keepstep_command("copy", run / "ckpt-98", path, "-f", status=2).stderr
    assert "is a run" in keepstep_command("copy", run, path / "ckpt-98", "-f", status=2).stderr


def test_what_is_not_keepsteps_is_named(run, path, tmp_path):
    runs.month(run)
    (run / "ckpt-99/notes.txt").touch()
    assert "notes.txt" in keepstep_command("copy", run, path).stderr
    np.savez(tmp_path / "w.npz", w=np.ones(1))
    assert "convert" in keepstep_command("copy", tmp_path / "w.npz", path / "w", status=2).stderr


def test_a_copy_sees_damage_in_any_byte(run, tmp_path):
    source = Path(keepstep.save(run, {"a": np.arange(700_000), "b": np.ones(3), "c": np.ones(0)}))
    [file], count = data_files(source), itertools.count()
    size = file.stat().st_size
    for offset in (0, 9, 4095, 4096, (4 << 20) - 1, 4 << 20, size - 25, size - 24, size - 1):
        flip(file, offset)
        target = tmp_path / str(next(count))
        assert "damaged" in keepstep_command("copy", source, target, status=1).output
        assert not target.exists()
        flip(file, offset)


def test_a_checkpoint_that_is_pruned_meanwhile_is_passed_over(run, path, monkeypatch):
    manager, write = runs.resumed_manager(run), checkpoint_copy._Copy.write
    runs.save(manager, 1, 1)

    def newer_restores(copy, mine):
        monkeypatch.undo()
        runs.save(manager, 2, 2)
        return write(copy, mine)

    monkeypatch.setattr(checkpoint_copy._Copy, "write", newer_restores)
    keepstep_command("copy", run, path)
    assert snapshot(path) == snapshot(run)


def test_a_live_run_is_copied(run, tmp_path):
    manager, stop = runs.manager_for(run, 2, 100_000), threading.Event()
    runs.save(manager, 0, 0)

    def train():
        for version in itertools.takewhile(lambda _: not stop.wait(0.01), itertools.count(1)):
            runs.save(manager, version // 2, version)

    (thread := threading.Thread(target=train)).start()
    try:
        for number in range(15):
            keepstep_command("copy", run, target := tmp_path / str(number))
            for copied in keepstep.list_checkpoints(target):
                runs.version_of(keepstep.load(copied))
            runs.assert_no_litter(target)
    finally:
        stop.set(), thread.join()


def test_a_power_cut_at_any_point_leaves_a_copy_that_can_be_made_again(run, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    runs.save(runs.manager_for(run), 1, 1)
    disk, states = Disk(tmp_path / "disk"), set()
    disk.before_each = lambda: states.update(disk.outcomes())
    with disk.installed():
        copy_checkpoints(run, disk.root / "run", force=False, progress=False)
    assert len(states) > 10
    for tree in states:
        materialise(tree, after := tmp_path / "after")
        assert runs.resume_after_crash(after / "run") in (None, 1)
        keepstep_command("copy", run, after / "run")
        assert runs.resume(after / "run") == 1
        runs.save(runs.resumed_manager(after / "run"), 2, 2)
        assert entries(after / "run") == ["ckpt-2"]


def test_in_a_bucket_the_copy_of_an_old_save_has_a_lease_of_its_own(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 10**18)
        runs.save(runs.manager_for(run), 1, 1)
    (store, target), publish = locate("memory://copies/old"), commit.Commit.prepare

    def swept_first(one, *arguments):
        commit.remove_leftovers(store, target)
        publish(one, *arguments)

    with monkeypatch.context() as patch, suppress(SystemExit):  # A first copy is killed.
        patch.setattr(commit.Commit, "publish", lambda _: exit())
        patch.setattr(commit.Commit, "finish", lambda _: None)
        copy_checkpoints(run / "ckpt-1", target, force=False, progress=False)
    monkeypatch.setattr(commit.Commit, "prepare", swept_first)
    keepstep_command("copy", run / "ckpt-1", target)
    assert store.names(target) == sorted(names((run / "ckpt-1").iterdir()))
