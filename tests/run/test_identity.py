"""Which run a checkpoint belongs to, which one a restart takes, and what a manager may delete."""

import argparse
import errno
import itertools
import json
import multiprocessing
import os
import shutil
import threading
import time
import warnings

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, KeepstepWarning, Mirror
from keepstep.formats import leases
from keepstep.formats.native import checkpoint_copy, commit
from keepstep.policies import Best, EverySteps
from keepstep.run.mirror import copier
from keepstep.storage.local import LocalStore
from tests.support import runs
from tests.support.command import as_json, keepstep_command
from tests.support.files import data_files, edit_manifest, entries, flip, manifest, names, snapshot
from tests.support.runs import month
from tests.support.warns import warns

_buckets = itertools.count()


@pytest.fixture(params=["disk", "bucket", "tensorflow"])
def place(request, run):
    """A run folder, and the settings of a manager for it."""
    if request.param == "bucket":
        return f"memory://identity-{next(_buckets)}/run", {}
    return run, {
        "options": CheckpointOptions("tensorflow")
    } if request.param == "tensorflow" else {}


def started(run, max_to_keep=2, **settings):
    manager = runs.manager_for(run, max_to_keep, **settings)
    manager.restore_or_initialize()
    return manager


def train(manager, *steps, offset=0):
    with manager:
        for step in steps:
            runs.save(manager, step, step + offset)
    return manager


def stray(run, *steps, **settings):
    """Its versions are 1000 above its steps."""
    with warns("not-resumed"):
        return train(runs.manager_for(run, 2, **settings), *steps, offset=1000)


def versions(run):
    return sorted(runs.version_of(keepstep.load(path)) for path in keepstep.list_checkpoints(run))


def test_the_id_is_known_after_the_start_and_outlasts_restarts_moves_and_copies(run, path):
    first = runs.manager_for(run)
    assert first.run_id is None
    first.restore_or_initialize()
    run_id = first.run_id
    assert train(first, 1).run_id == train(started(run), 2).run_id == run_id
    keepstep_command("copy", run, path / "copied")
    run.rename(path / "moved")
    assert {started(path / name).run_id for name in ("copied", "moved")} == {run_id}
    assert len(list(path.glob("copied/.keepstep/*.json"))) == 2
    assert started(run).run_id not in (run_id, None)


def test_a_stray_costs_nothing_and_the_restart_asks_which_run_is_meant(place):
    run, how = place
    real, other = train(started(run, **how), 1, 2, 3, 4), stray(run, 1, 2, 3, **how)
    assert versions(run) == [3, 4, 1002, 1003]
    assert names(other.checkpoints)[0] == "ckpt-2"
    assert names(other.checkpoints)[1].startswith("ckpt-alt")
    readers = (lambda: started(run, **how), lambda: keepstep.latest_checkpoint(run))
    for read in (*readers, lambda: keepstep.load(run)):
        with pytest.raises(keepstep.KeepstepError, match=f"{other.run_id}.*{real.run_id}.*run_id="):
            read()
    assert names(keepstep.checkpoints_iterator(run, timeout=0)) == ["ckpt-4"]


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("chosen", [0, 1])
def test_a_choice_is_remembered_and_draws_no_more_warnings(place, chosen, saves):
    run, how = place
    run_id = [train(started(run, **how), 8, 9), stray(run, 1, **how)][chosen].run_id
    manager = runs.manager_for(run, 1, **how)
    manager.restore_or_initialize(run_id=run_id)
    if saves:
        runs.save(manager, 2, 77)
    again = started(run, 1, **how)
    assert (again.run_id, again.checkpoint.version) == (run_id, 77 if saves else [9, 1001][chosen])
    train(again, 3, 4)
    assert versions(run) == [[4, 1001], [4, 8, 9]][chosen]


def test_a_run_that_was_passed_over_does_not_come_back_by_saving_again(run):
    real = train(started(run), 8, 9)
    other = stray(run, 1)
    resumed = runs.manager_for(run)
    resumed.restore_or_initialize(run_id=real.run_id)
    train(resumed, 10)
    with warns("another-writer"):
        train(other, 50, offset=1000)
    assert runs.resume(run) == 10


def test_a_choice_between_two_runs_does_not_help_a_third(run):
    train(started(run), 9)
    chosen = runs.manager_for(run)
    chosen.restore_or_initialize(run_id=stray(run, 1).run_id)
    train(chosen, 2)
    stray(run, 3)
    with pytest.raises(keepstep.KeepstepError, match=r"ckpt-3.*ckpt-9"):
        runs.resume(run)


def test_a_save_with_nan_leaves_each_branch_of_a_fork_its_finite_checkpoint(run):
    train(started(run), 1)
    hung = started(run, 1)
    train(started(run, 1), 2)
    with warns("another-writer"):
        train(hung, 3)
    with warns("forked-run"):
        manager = started(run, 1)
    with warns("not-finite"):
        train(manager, 4, offset=np.nan)
    assert sorted(names(keepstep.list_checkpoints(run))) == ["ckpt-2", "ckpt-3", "ckpt-4"]


def test_a_stray_does_not_win_by_rolling_back(run):
    month(run)
    (other := stray(run, 1, 2)).rollback(before=2)
    train(other, 2)
    with pytest.raises(keepstep.KeepstepError, match="more than one run"):
        runs.resume(run)


def test_without_steps_the_count_of_saves_tells_which_run_is_behind(run):
    real = started(run)
    [real.save() for _ in range(5)]
    with warns("not-resumed"):
        assert names([runs.manager_for(run).save()]) == ["ckpt-6"]
    with pytest.raises(keepstep.KeepstepError, match="more than one run"):
        runs.resume(run)


def test_the_last_run_is_taken_if_it_is_not_behind_and_an_unknown_id_is_an_error(run, path):
    real, other = train(started(run), 1), stray(run, 1, 2)
    assert started(run).run_id == other.run_id
    for folder, known in ((run, real.run_id), (path, "none")):
        with pytest.raises(keepstep.NotFoundError, match=f"'typo'.*{known}"):
            runs.manager_for(folder, init_fn=pytest.fail).restore_or_initialize(run_id="typo")


@pytest.mark.parametrize("way", ["manager", "latest_checkpoint", "before the manager"])
@pytest.mark.parametrize("step", [2, 30])
def test_a_hung_job_that_wakes_up_neither_prunes_nor_replaces_its_successor(place, way, step):
    run, how = place
    train(started(run, **how), 1)
    hung = runs.manager_for(run, 1, **how)
    if way == "manager":
        hung.restore_or_initialize()
    elif way == "latest_checkpoint":
        hung.checkpoint.restore(hung.latest_checkpoint)
    else:
        ckpt = runs.manager_for("unused").checkpoint
        ckpt.restore(run)
    train(started(run, **how), 20, 30, 40)
    if way == "before the manager":
        hung = CheckpointManager(ckpt, run, 1, **how)
    with warns("another-writer"):
        train(hung, step, offset=1000)
    assert versions(run) == [30, 40, 1000 + step]
    with warns("forked-run", "ckpt-40"):
        successor = started(run, 1, **how)
    assert (successor.checkpoint.version, successor.run_id) == (40, hung.run_id)
    train(successor, 50)
    assert (versions(run), runs.resume(run)) == ([50], 50)


def test_a_hung_job_whose_clock_is_ahead_does_not_count_as_having_seen_more(run, monkeypatch):
    train(started(run), 1)
    hung = runs.manager_for(run)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 3600)
        hung.checkpoint.restore(hung.latest_checkpoint)
    train(started(run), 20)
    with warns("another-writer"):
        train(hung, 2)
    assert versions(run) == [2, 20]


def test_two_jobs_that_race_for_one_name_both_keep_their_checkpoint(place, monkeypatch):
    run, how = place
    managers, barrier = (
        [started(run, **how) for _ in range(2)],
        threading.Barrier(2),
    )
    conclude, waited = keepstep.run.destination.RunDestination.conclude, set()

    def together(destination, *arguments):
        if id(destination) not in waited:
            waited.add(id(destination))
            barrier.wait(30)
        return conclude(destination, *arguments)

    monkeypatch.setattr(keepstep.run.destination.RunDestination, "conclude", together)
    with warnings.catch_warnings(action="ignore", category=KeepstepWarning):
        other = threading.Thread(target=train, args=(managers[1], 1), kwargs={"offset": 1000})
        other.start()
        train(managers[0], 1)
        other.join()
    assert versions(run) == [1, 1001]
    assert [keepstep.load(m.last_save.path)["version"] for m in managers] == [1, 1001]


def test_a_step_that_got_another_name_is_replaced_under_that_name(run):
    month(run)
    first = stray(run, 100).last_save.path
    assert train(started(run), 100).last_save.path == first
    assert versions(run) == [98, 99, 100, 100]


@pytest.mark.parametrize("was_in_this_run", [False, True])
def test_objects_that_were_restored_from_another_folder_start_a_new_run(run, path, was_in_this_run):
    real, elsewhere = train(started(run), 8, 9), train(started(path), 5)
    manager = started(run, 1) if was_in_this_run else runs.manager_for(run)
    manager.checkpoint.restore(path)
    with warns("not-resumed|another-writer"):
        train(manager, 6, 7)
    assert manager.run_id not in (real.run_id, elsewhere.run_id)
    assert versions(run) == [7, 8, 9]


@pytest.mark.parametrize("source", ["an export", "a part of another run", "a lone save beside it"])
def test_other_restores_leave_the_objects_in_their_run(run, path, source):
    manager = train(started(run, 1), 1)
    run_id = manager.run_id
    if source == "an export":
        manager.checkpoint.restore(manager.checkpoint.write(path))
    elif source == "a part of another run":
        manager.checkpoint.restore(train(started(path), 5).directory, keep_live="version")
    else:
        manager.checkpoint.write(run / "final")
        (manager := runs.manager_for(run)).checkpoint.restore(run)
    assert train(manager, 2).run_id == run_id
    assert not (run / "ckpt-1").exists()


@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_second_manager_of_the_same_objects_continues_its_run_too(run, path, is_made_first):
    for step, loss in enumerate([0.5, 0.2, 0.9, 0.8], 1):
        recent = runs.manager_for(run)
        make_best = lambda: CheckpointManager(recent.checkpoint, path, 1, keep=Best("loss"))  # noqa: B023, E731
        best = make_best() if is_made_first else None
        recent.restore_or_initialize()
        (best := best or make_best()).save(step, metrics={"loss": loss})
        recent.save(step)
    assert (entries(path), names([best.best_checkpoint])) == (["ckpt-2", "ckpt-4"], ["ckpt-2"])


def test_a_new_manager_of_the_same_objects_and_folder_continues_the_run(run):
    first = train(runs.manager_for(run), 1)
    assert train(CheckpointManager(first.checkpoint, run, 1), 2).run_id == first.run_id
    assert entries(run) == ["ckpt-2"]


def test_a_forked_child_does_not_prune_what_its_parent_saves_later(run):
    parent, go = train(started(run, 1), 1), multiprocessing.get_context("fork").Event()

    def save_late():
        warnings.simplefilter("ignore")
        go.wait(60)
        train(parent, 2, offset=1000)

    (child := multiprocessing.get_context("fork").Process(target=save_late)).start()
    train(parent, 5)
    go.set(), child.join()
    assert versions(run) == [5, 1002]


def without_ids(run):
    for folder in run.glob("ckpt-*"):
        edit_manifest(folder, lambda head, _: head.pop("lineage"))
    shutil.rmtree(run / ".keepstep")


def test_checkpoints_without_an_id_are_one_run_which_a_resume_adopts(run):
    month(run), without_ids(run)
    run_id = started(run).run_id
    assert train(started(run, 3), 101).run_id == started(run).run_id == run_id
    assert as_json("ls", run)["runs"] == [run_id]
    assert versions(run) == [99, 100, 101]


def test_a_stray_does_not_adopt_them(run):
    month(run), without_ids(run)
    stray(run, 1, 2, 3)
    with pytest.raises(keepstep.KeepstepError, match="more than one run"):
        runs.resume(run)
    assert versions(run) == [98, 99, 100, 1002, 1003]


def test_a_head_stays_small_however_often_the_run_restarts(run, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    for step in range(1, 80):
        train(started(run, 1, keep=EverySteps(70)), step)
    assert len(json.dumps(manifest(run / "ckpt-79")["head"])) < 2500
    assert (versions(run), runs.resume(run)) == ([70, 79], 79)


def test_a_rollback_is_remembered_until_the_next_save(place):
    run, how = place
    manager = train(started(run, 3, **how), 1, 2, 3)
    manager.rollback(before=3)
    assert runs.resume(run) == keepstep.load(run)["version"] == 2
    assert names([keepstep.latest_checkpoint(run), manager.latest_checkpoint]) == ["ckpt-2"] * 2
    started(run, **how).rollback(before=2)
    assert runs.resume(run) == 1
    runs.save(started(run, 5, **how), 2, 22)
    assert runs.resume(run) == 22


@pytest.mark.parametrize(("step", "resumed"), [(2, 3), (4, 1004)])
def test_a_hung_job_that_saves_after_a_rollback_does_not_undo_it(run, step, resumed):
    train(started(run), 1)
    hung = started(run)
    train(started(run), 3, 9).rollback(before=9)
    with warns("another-writer"):
        train(hung, step, offset=1000)
    with warns("forked-run"):
        assert runs.resume(run) == resumed


def test_after_a_rollback_damage_falls_back_to_where_it_went_and_not_to_what_it_left(run):
    manager = train(started(run, 5), 1, 2, 3)
    manager.rollback(before=2)
    flip(data_files(runs.save(manager, 4, 4))[0], -1)
    with warns("damaged-checkpoint", "ckpt-1"):
        assert runs.resume(run) == 1


def test_a_rollback_that_cannot_be_recorded_warns(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    manager = train(started(run), 1, 2)
    monkeypatch.setattr(LocalStore, "create", full)
    with warns("history-not-written", "ckpt-1"):
        manager.rollback(before=2)
    assert manager.checkpoint.version == 1


def test_restoring_changes_no_file_and_a_readers_rollback_does_not_bind_the_writer(run):
    writer = train(started(run), 1, 2)
    before, reader = snapshot(run), started(run)
    assert snapshot(run) == before
    reader.rollback(before=2)
    train(writer, 3)
    assert (runs.resume(run), versions(run)) == (3, [2, 3])


@pytest.mark.parametrize("fate", ["deleted", "emptied", "garbled", "a file", "forbidden"])
def test_losing_the_history_costs_no_checkpoint(run, monkeypatch, fate):
    train(started(run, 3, keep=EverySteps(2)), 1, 2, 3).rollback(before=3)
    for file in (run / ".keepstep").iterdir():
        file.write_bytes(b"" if fate == "emptied" else b'{"lineage": [\xff')
    if fate in ("deleted", "a file"):
        shutil.rmtree(run / ".keepstep")
    if fate == "a file":
        (run / ".keepstep").touch()
    if fate == "forbidden":

        def listdir(path, real=os.listdir):
            if str(path).endswith(".keepstep"):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return real(path)

        monkeypatch.setattr(os, "listdir", listdir)
    assert runs.resume(run) == 3
    train(started(run, 1), 5)
    assert versions(run) == [2, 5]


def test_latest_checkpoint_warns_beside_another_prefix_but_not_beside_a_save_in_flight(run):
    unfinished = commit.Commit(LocalStore(), str(run / "ckpt-1"))
    assert runs.manager_for(run).latest_checkpoint is None
    unfinished.finish()
    train(runs.manager_for(run, checkpoint_name="model"), 1)
    with warns("unrecognized-checkpoints", "model-1", "checkpoint_name="):
        assert runs.manager_for(run).latest_checkpoint is None
    assert names([runs.manager_for(run, checkpoint_name="model").latest_checkpoint]) == ["model-1"]


def test_lone_saves_and_another_managers_checkpoints_beside_a_run_are_no_rivals(run):
    month(run)
    train(runs.manager_for(run, checkpoint_name="ema"), 1)
    assert names([keepstep.latest_checkpoint(run)]) == ["ema-1"]
    assert keepstep.save(run / "final", {}) == keepstep.latest_checkpoint(run)
    assert runs.resume(run) == 100


@pytest.mark.parametrize("by_manager", [False, True])
def test_a_save_does_not_publish_while_a_deletion_may_be_running(place, monkeypatch, by_manager):
    (run, how), stalled, go_on = place, threading.Event(), threading.Event()
    manager = train(started(run, **how), 1)
    target, store = manager.last_save.path, type(manager._run.tiers.local.store)

    def slow_delete(self, path, real=store.delete):
        if path.endswith(("manifest.json", ".index")) and not stalled.is_set():
            stalled.set()
            assert go_on.wait(60)
        real(self, path)

    monkeypatch.setattr(store, "delete", slow_delete)
    monkeypatch.setattr(leases, "_WAIT_FOR_DELETION", 0.05)
    (deleter := threading.Thread(target=keepstep.delete, args=(target,))).start()
    assert stalled.wait(60)
    try:
        if by_manager:
            assert runs.save(manager, 1, 2) != target
        else:
            with pytest.raises(OSError, match="has not finished deleting"):
                manager.checkpoint.write(target, **how)
    finally:
        go_on.set(), deleter.join()
    assert versions(run) == ([2] if by_manager else [])
    manager.checkpoint.write(target, **how)
    assert target in keepstep.list_checkpoints(run)


class TestWithAMirror:
    @pytest.fixture
    def safe(self, tmp_path):
        return tmp_path / "safe"

    @pytest.mark.parametrize("has_ids", [True, False])
    def test_leftovers_in_scratch_are_not_resumed_uploaded_or_pruned(
        self, run, safe, path, has_ids
    ):
        real = train(started(path / "node", mirror=Mirror(safe)), 1, 2)
        train(started(run, mirror=Mirror(path / "other")), 3, 50, offset=1000)
        if not has_ids:
            without_ids(run)
        manager = started(run, 1, mirror=Mirror(safe, 2, keep=EverySteps(50)))
        assert (manager.checkpoint.version, manager.run_id) == (2, real.run_id)
        assert manager.checkpoints == []
        train(manager, 3)
        assert (versions(run), versions(safe)) == ([3, 1003, 1050], [2, 3])
        assert entries(safe) == ["ckpt-2", "ckpt-3"]
        assert len(list(safe.glob(".keepstep/*.json"))) == 2
        assert train(started(run, mirror=Mirror(safe))).checkpoint.version == 3

    def test_an_empty_mirror_does_not_get_what_was_saved_for_another(self, run, safe, path):
        other = train(started(run, mirror=Mirror(path)), 7)
        manager = runs.manager_for(run, mirror=Mirror(safe), init_fn=pytest.fail)
        with pytest.raises(keepstep.KeepstepError, match=f"another mirror.*{other.run_id}"):
            manager.restore_or_initialize()
        assert not safe.exists()
        with manager:
            manager.restore_or_initialize(run_id=other.run_id)
        assert versions(safe) == [7]

    def test_a_stray_replaces_nothing_in_the_mirror(self, run, safe, path):
        train(started(path, mirror=Mirror(safe)), 1, 2)
        before = versions(safe)
        stray(run, 2, mirror=Mirror(safe, 1))
        assert versions(safe) == [*before, 1002]

    def test_a_rollback_outlasts_the_node(self, run, safe):
        with started(run, 3, mirror=Mirror(safe)) as manager:
            for step in (1, 2, 3):
                runs.save(manager, step, step), manager.wait_for_mirror()
            manager.rollback(before=3)
        shutil.rmtree(run)
        assert train(started(run, mirror=Mirror(safe))).checkpoint.version == 2

    def test_a_copy_that_ends_during_a_rollback_spares_where_it_goes(self, run, safe, monkeypatch):
        may_copy, copy = threading.Event(), copier.copy_checkpoint

        class SlowToLoad:
            def state_dict(self):
                return {"seed": 1}

            def load_state_dict(self, state):
                may_copy.set()
                manager.wait_for_mirror()

        def start():
            manager = runs.manager_for(run, 1, mirror=Mirror(safe, 1))
            manager.checkpoint.slow = SlowToLoad()
            manager.restore_or_initialize()
            return manager

        monkeypatch.setattr(copier, "copy_checkpoint", lambda job: may_copy.wait(60) and copy(job))
        with start() as manager:
            may_copy.set(), runs.save(manager, 1, 1), manager.wait_for_mirror()
            may_copy.clear(), runs.save(manager, 2, 2)
            assert manager.rollback(before=2) == str(safe / "ckpt-1")
            assert train(start()).checkpoint.version == 1
            runs.save(manager, 3, 3)
        assert versions(run) == versions(safe) == [3]

    def test_a_rollback_finds_what_another_node_has_copied_meanwhile(self, run, safe, path):
        train(started(run, mirror=Mirror(safe)), 1)
        other = started(path, mirror=Mirror(safe))
        with started(run, 1, mirror=Mirror(safe, 1)) as manager:
            runs.save(manager, 5, 5), manager.wait_for_mirror()
            with warns("another-writer"):
                train(other, 3)
            assert names([manager.rollback(before=5)]) == ["ckpt-3"]

    def test_returning_to_an_old_node_is_no_fork(self, run, safe, path):
        for node, steps in ((run, [1]), (path / "b", [2]), (path / "c", [3]), (run, [4])):
            train(started(node, 1, mirror=Mirror(safe, 1)), *steps)
        assert versions(run) == versions(safe) == [4]

    def test_a_reader_with_the_same_mirror_prunes_nothing(self, run, safe):
        train(started(run, 3), 1, 2, 3)
        train(started(run, 3, mirror=Mirror(safe, 3, keep=EverySteps(1))))
        train(started(run, 3), 4)
        train(started(run, 1, mirror=Mirror(safe, 1)))
        assert (versions(run), versions(safe)) == ([2, 3, 4], [1, 2, 3, 4])

    def test_a_reader_that_copies_the_same_save_does_not_disturb_the_job(self, run, monkeypatch):
        safe = Mirror(f"memory://identity-{next(_buckets)}/safe")
        writer, write, readers = started(run, mirror=safe), checkpoint_copy._Copy.write, []

        def newer_restores(copy, mine):
            if not readers:
                readers.append(runs.manager_for(run, mirror=safe))
                with readers[0] as reader:
                    reader.restore_or_initialize()
            return write(copy, mine)

        monkeypatch.setattr(checkpoint_copy._Copy, "write", newer_restores)
        train(writer, 1)
        assert (readers[0].checkpoint.version, versions(safe.directory)) == (1, [1])


class TestTheCommand:
    def test_ls_shows_the_runs_and_rm_deletes_one(self, run):
        real = train(started(run, keep=EverySteps(2)), 2, 3)
        assert real.run_id not in keepstep_command("ls", run).output
        other = stray(run, 1, 2, keep=EverySteps(1))
        shown, listed = keepstep_command("ls", run).output, as_json("ls", run)
        assert "more than one run" in shown
        assert "milestone" in shown
        assert [row["run"] for row in listed["checkpoints"]] == [real.run_id] * 2 + [
            other.run_id
        ] * 2
        assert (listed["latest"], set(listed["runs"])) == (None, {real.run_id, other.run_id})
        doomed = other.checkpoints
        assert as_json("rm", run, "--run", other.run_id)["deleted"] == doomed
        assert (entries(run), len(list(run.glob(".keepstep/*.json")))) == (["ckpt-2", "ckpt-3"], 1)
        assert runs.resume(run) == 3

    def test_rm_deletes_one_checkpoint_and_never_a_whole_folder(self, run):
        train(started(run, keep=EverySteps(1)), 1, 2)
        before = snapshot(run)
        for arguments in (
            [run],
            [run, "--run", "typo"],
            [run / "ckpt-7"],
            [run / "ckpt-1", "--run", "x"],
        ):
            keepstep_command("rm", *arguments, status=2)
        assert snapshot(run) == before
        assert "Deleted" in keepstep_command("rm", run / "ckpt-1").output
        assert entries(run) == ["ckpt-2"]

    def test_an_id_from_a_file_stays_text(self, run):
        month(run), stray(run, 1)
        edit_manifest(run / "ckpt-1", lambda head, _: head["lineage"].update(run="\x1b[2J"))
        assert "\x1b[2J" not in keepstep_command("ls", run).output


def test_each_manager_keeps_its_own_harmless(run, path):
    def start(workers):
        ckpt = Checkpoint(config=argparse.Namespace(workers=workers), w=np.ones(1))
        manager = CheckpointManager(ckpt, run, harmless="config/workers")
        other = CheckpointManager(ckpt, path)
        return manager, other

    for manager in start(4):
        manager.save(1)
    start(8)[0].restore_or_initialize()
    with warns("overwritten-edit"):
        start(8)[1].restore_or_initialize()
