"""A run that is out of reach is an error, and a fresh start beside checkpoints is a warning."""

import errno
import os

import numpy as np
import pytest
import torch

import keepstep
from keepstep.storage.local import LocalStore
from tests.support import runs
from tests.support.files import names
from tests.support.processes import run_python
from tests.support.runs import month
from tests.support.warns import warns


@pytest.mark.parametrize("link", ["runs", "runs/a", "runs/a/b"])
def test_a_link_to_nothing_at_any_level_is_an_error(tmp_path, link):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "volume")
    run = tmp_path / "runs/a/b"
    for look in (runs.resume, keepstep.latest_checkpoint, lambda r: runs.manager_for(r).save(1)):
        with pytest.raises(OSError, match="dangling symlink") as caught:
            look(run)
        assert caught.value.filename == str(tmp_path / link)
    (tmp_path / "volume").mkdir()
    assert runs.resume(run) is None


@pytest.mark.parametrize("step", [5, 500])
def test_a_checkpoint_that_links_to_nothing_stops_a_resume_unless_it_is_old(run, step):
    month(run)
    (run / "latest").symlink_to(run / "pruned")  # Which is no checkpoint of the run.
    assert runs.resume(run) == 100
    (run / f"ckpt-{step}").symlink_to(run / "unmounted")
    if step < 100:
        with warns("unreadable-checkpoint", "ckpt-5"):
            assert runs.resume(run) == 100
    else:
        with pytest.raises(OSError, match="dangling symlink.*ckpt-500"):
            runs.resume(run)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EACCES, errno.ENOTCONN])
@pytest.mark.parametrize("below", ["", "/ckpt-100"])
def test_a_stale_mount_or_no_permission_is_an_error(run, monkeypatch, code, below):
    def refuse(path, real=os.listdir):
        if str(path) == f"{run}{below}":
            raise OSError(code, os.strerror(code), path)
        return real(path)

    month(run)
    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(OSError, match=os.strerror(code)):
        runs.resume(run)


LOOKALIKES = {
    "ckpt-7": lambda path: path.mkdir(),
    "ckpt-8": lambda path: path.mkdir() or (path / f"unfinished-{'0' * 24}").touch(),
    "other-3": lambda path: keepstep.save(path, 1),
    "final": lambda path: keepstep.save(path, 1),
    "checkpoints": month,
    "100.orbax-checkpoint-tmp": lambda path: path.mkdir(),
    "sharded": lambda path: path.mkdir() or (path / ".metadata").touch(),
    "checkpoint-500": lambda path: path.mkdir(),
    "global_step20": lambda path: path.mkdir(),
    "epoch=3-step=40.ckpt": lambda path: path.touch(),
    "best.pt": lambda path: torch.save({}, path),
    "net.keras": lambda path: path.touch(),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_starting_afresh_beside_what_looks_like_a_checkpoint_warns(run, name):
    run.mkdir()
    LOOKALIKES[name](run / name)
    with warns("unrecognized-checkpoints", name):
        assert runs.resume(run) is None


def test_starting_afresh_beside_logs_and_data_does_not(run):
    for name in ("logs/events.out.tfevents.1", "samples/epoch_1.png", "2026/notes", "step-1.log"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("text")
    np.savez(run / "statistics.npz", mean=np.ones(2))
    np.zeros(9).tofile(run / "train.bin")
    (run / "empty").mkdir()
    assert runs.resume(run) is None


def test_verify_fails_where_there_is_nothing_to_restore(run):
    month(run)
    script = "from keepstep.cli import main; main()"
    run_python(script, "verify", run)
    (run / "ckpt-1").symlink_to(run / "unmounted")
    assert "ckpt-1    unreadable" in run_python(script, "verify", run, status=2).stdout
    (run / "ckpt-1").unlink()
    for file in run.glob("*/*"):
        file.unlink()
    assert "nothing to restore" in run_python(script, "verify", run, status=1).stdout


@pytest.mark.parametrize("opener", ["load", "manager"])
def test_whoever_loses_the_race_with_a_pruner_looks_again(run, monkeypatch, opener):
    writer, real, steps = runs.manager_for(run), LocalStore.open, list(range(60, 1, -1))
    runs.save(writer, 1, 1)

    def newer_restores(store, path):
        if steps and path.endswith(".safetensors"):
            step = steps.pop()
            runs.save(writer, step, step)
        return real(store, path)

    monkeypatch.setattr(LocalStore, "open", newer_restores)
    assert (runs.version_of(keepstep.load(run)) if opener == "load" else runs.resume(run)) == 60
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-60"]
