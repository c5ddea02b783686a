import errno
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.storage.local import LocalStore
from tests.support import codes, files, runs
from tests.support.files import entries, names
from tests.support.warns import ignoring, warns

DAMAGE = {
    "first-byte": lambda file: files.flip(file, 0),
    "head": lambda file: files.flip(file, 120, 3),
    "middle": lambda file: files.flip(file, file.stat().st_size // 2, 7),
    "last-byte": lambda file: files.flip(file, -1),
    "cut": lambda file: os.truncate(file, file.stat().st_size - 1),
    "grown": lambda file: os.truncate(file, file.stat().st_size + 1),
    "emptied": lambda file: os.truncate(file, 0),
    "deleted": os.unlink,
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
each_file = pytest.mark.parametrize("pattern", ["manifest.json", "data-*"])


@pytest.fixture
def newest(run):
    manager = runs.manager_for(run, 2)
    runs.save(manager, 10, 1)
    return Path(runs.save(manager, 20, 2))


@each_damage
@each_file
def test_asking_for_a_damaged_checkpoint_raises_and_changes_nothing(run, newest, damage, pattern):
    file = next(newest.glob(pattern))
    damage(file)
    ckpt = runs.manager_for(run).checkpoint
    for path in (newest, run):
        with pytest.raises(keepstep.CorruptError) as caught:
            ckpt.restore(path)
        assert str(file) in str(caught.value)
        assert pattern == "manifest.json" or "the array '" in str(caught.value)
    assert (runs.version_of(vars(ckpt)), files.held_under(run)) == (0, [])


def restarted(run):
    with warnings.catch_warnings():
        codes.ignore("damaged-checkpoint", "ckpt-20")
        return runs.resumed_manager(run, 2)


@each_damage
@each_file
def test_the_manager_falls_back_flags_and_does_not_count_the_damaged(run, newest, damage, pattern):
    damage(next(newest.glob(pattern)))
    before, manager = files.snapshot(run), runs.manager_for(run, 2)
    manager.checkpoint.still[:] = -1  # Or the live values would stand in for the damaged ones.
    with warns("damaged-checkpoint", "ckpt-10", "ckpt-20"):
        assert manager.restore_or_initialize() == str(run / "ckpt-10")
    assert (runs.version_of(vars(manager.checkpoint)), files.snapshot(run)) == (1, before)

    runs.save(manager, 15, 3)
    assert entries(run) == ["ckpt-10", "ckpt-15", "ckpt-20"]
    assert "ckpt-20" in next(newest.glob("damaged-*.txt")).read_text()
    for step in (16, 17):  # By a later process, which has only the flag to go by.
        runs.save(restarted(run), step, step)
    assert entries(run) == ["ckpt-16", "ckpt-17", "ckpt-20"]
    assert (
        files.snapshot(run).items() >= {k: v for k, v in before.items() if "ckpt-20" in k}.items()
    )

    runs.save(manager := restarted(run), 20, 4)
    assert (runs.resume(run), names(manager.checkpoints)) == (4, ["ckpt-17", "ckpt-20"])
    runs.assert_no_litter(run)


def test_the_manager_verifies_values_that_stay_pending(run, newest):
    files.flip(files.data_files(newest)[0], -1)
    manager = keepstep.CheckpointManager(Checkpoint(version=0), run)
    with warns("damaged-checkpoint", "'still'"):
        manager.restore_or_initialize()
    assert names([manager.latest_checkpoint]) == ["ckpt-10"]


def test_an_unreadable_head_always_warns(run, newest):
    files.flip(run / "ckpt-10/manifest.json", 120)
    manager = runs.manager_for(run)
    for look in (keepstep.latest_checkpoint, keepstep.list_checkpoints, keepstep.load, runs.resume):
        with warns("damaged-checkpoint", "ckpt-10"):
            look(run)
    with warns("damaged-checkpoint", "ckpt-10"):
        assert manager.checkpoints == [str(newest)]


@ignoring("damaged-checkpoint")
@each_file
def test_a_run_that_is_all_damaged_is_an_error_and_never_a_fresh_start(run, newest, pattern):
    for file in run.glob(f"*/{pattern}"):
        file.unlink()
    before, manager = files.snapshot(run), runs.manager_for(run, init_fn=pytest.fail)
    for look in (manager.restore_or_initialize, lambda: manager.latest_checkpoint):
        with pytest.raises(keepstep.CorruptError, match="Every checkpoint .* is damaged"):
            look()
    with pytest.raises(keepstep.CorruptError):
        manager.checkpoint.restore(keepstep.latest_checkpoint(run))
    assert files.snapshot(run) == before


@pytest.mark.parametrize(
    ("method", "part"), [("names", "run"), ("names", "-20"), ("open", "json"), ("open", "tensors")]
)
@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_an_io_error_is_raised_rather_than_taken_for_absence(
    run, newest, monkeypatch, method, part, code
):
    real = getattr(LocalStore, method)

    def failing(store, path):
        if path.endswith(part):
            raise OSError(code, os.strerror(code), path)
        return real(store, path)

    before = files.snapshot(run)
    monkeypatch.setattr(LocalStore, method, failing)
    with pytest.raises(OSError, match=os.strerror(code)):
        runs.manager_for(run, init_fn=pytest.fail).restore_or_initialize()
    assert files.snapshot(run) == before


def test_a_mismatch_or_a_newer_format_never_causes_a_fallback(run, newest):
    manager = runs.resumed_manager(run, 9)
    manager.checkpoint.moving = np.zeros(3)
    runs.save(manager, 30, 3)
    with pytest.raises(keepstep.MismatchError, match="ckpt-30"):
        runs.resume(run)
    files.edit_manifest(run / "ckpt-30", lambda head, _: head.update(version=3))
    with pytest.raises(keepstep.UnsupportedError, match="version 3.*Upgrade keepstep"):
        runs.resume(run)


@pytest.mark.parametrize("noticed_by", ["its stamp", "hashing again"])
def test_a_file_that_changes_between_verifying_and_applying_is_caught(
    path, monkeypatch, noticed_by
):
    keepstep.save(path, {"x": np.ones(9)})
    file, verify = files.data_files(path)[0], OpenCheckpoint.verify
    os.utime(file, (0, 0))
    monkeypatch.setattr(
        OpenCheckpoint, "verify", lambda *args: verify(*args) or files.flip(file, -1)
    )
    if noticed_by == "hashing again":
        monkeypatch.setattr("keepstep.storage.buffers.cache_budget", lambda: 0)
        monkeypatch.setattr(OpenCheckpoint, "unchanged", lambda _: True)
    with pytest.raises(keepstep.PartialRestoreError, match="may have changed: x"):
        Checkpoint(x=np.zeros(9)).restore(path)


@pytest.mark.parametrize("offset", [4096, 9 << 20, (16 << 20) + 4096, -1])
def test_damage_anywhere_in_a_large_array_is_found(path, offset):
    keepstep.save(path, {"x": np.ones(5 << 20, np.float32)})
    files.flip(files.data_files(path)[0], offset)
    live = np.zeros(5 << 20, np.float32)
    for read in (Checkpoint(x=live).restore, keepstep.load):
        with pytest.raises(keepstep.CorruptError, match="'x'"):
            read(path)
    assert not live.any()
