"""A run folder: the order of its checkpoints, its siblings, its queue, and deleting from it."""

import errno
import os
import shutil
import threading
import time

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.formats.native.commit import Commit
from keepstep.storage.local import LocalStore
from tests.support import runs
from tests.support.files import FORMATS, edit_manifest, entries, manifest, names, snapshot
from tests.support.warns import warns


def order_of(path):
    return manifest(path)["head"]["order"]


@pytest.mark.parametrize("given", [True, False], ids=["step", "no-step"])
def test_a_save_lists_the_run_folder_once(run, monkeypatch, given):
    manager, listed, real = runs.manager_for(run, 2), [], LocalStore.names
    for step in (1, 2):
        manager.save(step)
    monkeypatch.setattr(LocalStore, "names", lambda s, path: listed.append(path) or real(s, path))
    manager.save(3 if given else None)
    assert listed.count(str(run)) == 1
    assert entries(run) == ["ckpt-2", "ckpt-3"]


@pytest.mark.parametrize("clock", [0, -3600], ids=["true-clock", "slow-clock"])
def test_a_later_checkpoint_that_is_copied_into_a_run_is_its_latest(tmp_path, monkeypatch, clock):
    home, away = runs.manager_for(tmp_path / "home", 3), runs.manager_for(tmp_path / "away")
    for step in (10, 20, 30):
        runs.save(home, step, step)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + clock)
        away.checkpoint.restore(tmp_path / "home")
        shutil.copytree(runs.save(away, 40, 40), tmp_path / "home/ckpt-40")
    assert runs.resume(tmp_path / "home") == 40
    runs.save(home := runs.resumed_manager(tmp_path / "home", 3), 50, 50)
    assert names(home.checkpoints) == ["ckpt-40", "ckpt-50"]
    assert len(keepstep.list_checkpoints(tmp_path / "home")) == 5  # It is another run.


def test_a_saves_order_is_above_its_siblings_and_what_was_restored(tmp_path):
    ahead = keepstep.save(tmp_path / "a/x", {"w": np.ones(1)})
    edit_manifest(ahead, lambda head, _: head.update(order=1 << 60))
    ckpt, saver = Checkpoint(w=np.ones(1)), keepstep.Saver({"w": np.ones(1)})
    ckpt.restore(ahead)
    saver.restore(ahead)
    saved = [
        ckpt.write(tmp_path / "b/x"),
        saver.save(tmp_path / "c/x"),
        runs.manager_for(tmp_path / "a").save(1),
    ]
    assert list(map(order_of, saved)) == [(1 << 60) + 1] * 3


def break_sibling(kind, path, monkeypatch):
    if kind == "loop":
        os.symlink(path, path)
    elif kind == "long-link":
        os.symlink("x" * 300, path)
    elif kind == "index":
        os.symlink(f"{path}.index", f"{path}.index")
    elif kind == "newer-version":
        edit_manifest(keepstep.save(path, 1), lambda head, _: head.update(version=99))
    else:
        keepstep.save(path, 1)
        for method in ("names", "open"):

            def stale(store, target, real=getattr(LocalStore, method)):  # noqa: B008
                if target.startswith(str(path)):
                    raise OSError(errno.ESTALE, "Stale file handle", target)
                return real(store, target)

            monkeypatch.setattr(LocalStore, method, stale)


SIBLINGS = ["loop", "long-link", "index", "newer-version", "stale-mount"]


@pytest.mark.parametrize("kind", SIBLINGS)
@pytest.mark.parametrize("format", FORMATS)
def test_no_sibling_fails_a_save(tmp_path, monkeypatch, format, kind):
    break_sibling(kind, tmp_path / "other", monkeypatch)
    options = CheckpointOptions(format)
    assert keepstep.load(keepstep.save(tmp_path / "new", {"x": np.ones(1)}, options=options))
    if format in ("keepstep", "tensorflow"):
        assert runs.manager_for(tmp_path, options=options).save().endswith("ckpt-1")


@pytest.mark.parametrize("kind", SIBLINGS)
def test_an_unreadable_checkpoint_of_the_run_is_told_once_and_stops_only_a_resume(
    run, monkeypatch, kind
):
    run.mkdir()
    break_sibling(kind, run / "ckpt-7", monkeypatch)
    manager = runs.manager_for(run)
    with warns("unreadable-checkpoint", "ckpt-7"):
        manager.save()
    assert names([manager.save()]) == ["ckpt-9"]
    assert [name.removesuffix(".index") for name in entries(run)] == ["ckpt-7", "ckpt-9"]
    with pytest.raises((OSError, keepstep.UnsupportedError), match="ckpt-7"):
        manager.restore_or_initialize()


def test_a_slow_and_failing_folder_holds_up_no_other_manager(tmp_path, monkeypatch):
    gate, create = threading.Event(), LocalStore.create

    def slow_create(store, path, size):
        if "far-away" in path and gate.wait(30):
            raise OSError(errno.EIO, "The line is down")
        return create(store, path, size)

    monkeypatch.setattr(LocalStore, "create", slow_create)
    ckpt = Checkpoint(w=np.ones(3))
    slow = CheckpointManager(ckpt, tmp_path / "far-away", blocking=False)
    with CheckpointManager(ckpt, tmp_path / "near", blocking=False) as fast:
        slow.save(1)
        fast.save(1)
        fast.wait()
        gate.set()
        fast.save(2)
    assert names(fast.checkpoints) == ["ckpt-1", "ckpt-2"]
    with pytest.raises(OSError, match="line is down"):
        ckpt.wait()
    slow.close()


@pytest.mark.parametrize("format", FORMATS)
def test_delete_removes_one_checkpoint_and_nothing_else(tmp_path, format):
    options = CheckpointOptions(format)
    keepstep.save(tmp_path / "ckpt-10", {"w": np.ones(1)}, options=options)
    before = snapshot(tmp_path)
    path = Checkpoint(w=np.ones(1)).write(tmp_path / "ckpt-1", blocking=False, options=options)
    keepstep.delete(path)
    assert snapshot(tmp_path) == before
    with pytest.raises(keepstep.NotFoundError, match="ckpt-1"):
        keepstep.delete(path)


def test_delete_takes_a_damaged_checkpoint_and_spares_links_targets_and_strangers(run):
    path = runs.manager_for(run).save(1)
    os.symlink(path, run / "latest")
    keepstep.delete(run / "latest")
    assert names(keepstep.list_checkpoints(run)) == entries(run) == ["ckpt-1"]
    (run / "ckpt-1/manifest.json").write_bytes(b"")
    (run / "ckpt-1/notes.txt").write_text("mine")
    keepstep.delete(path)
    assert os.listdir(path) == ["notes.txt"]


@pytest.mark.parametrize("target", ["run", "run/ckpt-1/manifest.json", "model", "notes.txt"])
def test_delete_refuses_what_is_not_one_checkpoint(tmp_path, run, target):
    runs.manager_for(run).save(1)
    keepstep.save(
        tmp_path / "model/model.safetensors", {}, options=CheckpointOptions("safetensors")
    )
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(keepstep.KeepstepError, match=target):
        keepstep.delete(tmp_path / target)
    assert snapshot(tmp_path) == before


def test_delete_refuses_a_checkpoint_that_another_writer_is_replacing(path):
    writer = Commit(LocalStore(), keepstep.save(path, {"x": 1}))
    with pytest.raises(OSError, match="another save"):
        keepstep.delete(path)
    writer.finish()
    assert keepstep.load(path) == {"x": 1}
