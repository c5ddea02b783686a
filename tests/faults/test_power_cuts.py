"""Every state that a kill or a power cut can leave, at every file operation of a run."""

import contextlib
import itertools

import pytest

import keepstep
from tests.support import runs
from tests.support.disk import Disk, Killed, materialise
from tests.support.files import entries
from tests.support.warns import ignoring

# Pairs of a step and a version: a first save, a save that prunes, and two that overwrite.
SAVES = [(1, 1), (2, 2), (2, 3), (2, 4)]


def crash_states(disk, saves, **settings):
    """Run the saves. Gives each state of the disk, with the versions it may resume from."""
    states, allowed = {}, {None}

    def record():
        for tree in disk.outcomes():
            states[tree] = states.get(tree, allowed) & allowed

    manager = runs.manager_for(disk.root / "runs/a", **settings)
    disk.before_each = record
    with disk.installed():
        for step, version in saves:
            allowed = allowed | {version}
            runs.save(manager, step, version)
            allowed = {version}
            record()
    return states


def check(tree, allowed, root):
    """Warnings are errors here, so a crash may not even look like damage."""
    materialise(tree, root)
    run = root / "runs/a"
    assert runs.resume_after_crash(run) in allowed
    for path in keepstep.list_checkpoints(run):
        runs.version_of(keepstep.load(path))
    runs.save(runs.resumed_manager(run), 9, 9)
    assert entries(run) == ["ckpt-9"]
    runs.assert_no_litter(run)


@pytest.fixture(autouse=True)
def _no_real_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_crash_at_any_point_costs_only_the_save_in_flight(tmp_path, incremental):
    states = crash_states(Disk(tmp_path / "disk"), SAVES, incremental=incremental)
    assert len(states) > 50
    for tree, allowed in states.items():
        check(tree, allowed, tmp_path / "after")


def test_no_sync_can_be_left_out(tmp_path):
    disk = Disk(tmp_path / "disk")
    crash_states(disk, SAVES)
    # No checkpoint depends on the history. Its syncs are for a rollback, which is tested below.
    sites = [site for site in disk.sync_sites if not site.startswith("history.py")]
    assert len(sites) == 10
    for site in sorted(sites):
        states = crash_states(Disk(tmp_path / "disk", ignored_site=site), SAVES[:3])
        try:
            for tree, allowed in states.items():
                check(tree, allowed, tmp_path / "after")
        except (AssertionError, keepstep.CorruptError, keepstep.KeepstepWarning):
            continue
        pytest.fail(f"Nothing goes wrong without the sync at {site}.")


def test_a_rollback_and_a_milestone_outlast_a_power_cut_right_after_their_call(tmp_path):
    disk, run = Disk(tmp_path / "disk"), tmp_path / "after/runs/a"
    with disk.installed():
        manager = runs.manager_for(disk.root / "runs/a", 3, keep=keepstep.policies.EverySteps(3))
        for step in (1, 2, 3):
            runs.save(manager, step, step)
        manager.rollback(before=3)
    for tree in disk.outcomes():
        materialise(tree, tmp_path / "after")
        assert runs.resume(run) == 2
        runs.save(runs.resumed_manager(run), 9, 9)
        assert entries(run) == ["ckpt-3", "ckpt-9"]


@ignoring("cleanup-failed")
@pytest.mark.parametrize("kill", [True, False], ids=["kill", "full-disk"])
@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "prune"])
@pytest.mark.slow
def test_a_fault_at_any_operation_then_a_save_then_a_power_cut(tmp_path, step, kill):
    for after in itertools.count():
        disk, run = Disk(tmp_path / "disk"), tmp_path / "disk/runs/a"
        with disk.installed():
            manager = runs.manager_for(run, 2)
            runs.save(manager, 0, 1), runs.save(manager, 1, 1)
            manager = runs.resumed_manager(run, 2)
            disk.arm(after, kill=kill)
            with contextlib.suppress(Killed, OSError):
                runs.save(manager, step, 2)
            disk.disarm()
            assert runs.resume(run) in (1, 2)
            runs.save(runs.resumed_manager(run, 2), 3, 3)
            runs.assert_no_litter(run)
        for tree in disk.outcomes():
            check(tree, {3}, tmp_path / "after")
        if not disk.tripped:
            break
    assert after > 10
