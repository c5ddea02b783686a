import os
import shutil
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import Best, EveryMinutes, EverySteps, Overhead
from tests.support import files
from tests.support.files import entries, names
from tests.support.models import train, trained
from tests.support.warns import warns


def manager_at(run, *args, **settings):
    return CheckpointManager(Checkpoint(x=np.zeros(2)), run, *args, **settings)


def save_all(manager, *steps):
    for step in steps:
        manager.checkpoint.x[:] = step
        manager.save(step)
    return manager


def test_three_runs_on_one_folder_count_on(run):
    for count in (1, 2, 3):
        model, optimizer = trained(0)
        ckpt = Checkpoint(model=model, optimizer=optimizer)
        manager = CheckpointManager(ckpt, run, max_to_keep=2)
        assert (manager.latest_checkpoint is None) == (count == 1)
        ckpt.restore(manager.latest_checkpoint)
        train(model, optimizer, 10)
        assert manager.save() == str(run / f"ckpt-{count}")
        assert (optimizer.state[model.a.bias]["step"], ckpt.save_counter) == (10 * count, count)
    assert entries(run) == ["ckpt-2", "ckpt-3"]


def test_save_numbers_its_prefix_and_write_does_not_count(run):
    ckpt = Checkpoint(x=1)
    saved = [ckpt.save(run / "a"), ckpt.write(run / "best"), ckpt.save(f"{run}/")]
    assert names(saved) == ["a-1", "best", "ckpt-2"]
    assert keepstep.list_checkpoints(run) == saved
    ckpt.restore(run / "best")
    assert ckpt.save_counter == 1
    ckpt.x = object()
    with pytest.raises(keepstep.UnsupportedError):
        ckpt.save(run / "a")
    assert ckpt.save_counter == 1


def test_init_fn_runs_only_for_a_new_run_and_reading_creates_nothing(run):
    calls = []
    manager = manager_at(run, init_fn=lambda: calls.append(1))
    assert (manager.restore_or_initialize(), calls, run.exists()) == (None, [1], False)
    assert (keepstep.latest_checkpoint(run), keepstep.list_checkpoints(run)) == (None, [])
    with pytest.raises(keepstep.NotFoundError):
        manager.checkpoint.restore(run)
    save_all(manager, 4)
    assert (manager.restore_or_initialize(), calls) == (str(run / "ckpt-4"), [1])
    manager.restore_status.assert_consumed()


def test_order_is_that_of_saving_whatever_the_names_and_the_mtimes(run):
    save_all(manager_at(run, None), 900, 9900)
    for age, name in enumerate(["ckpt-900", "ckpt-9900"]):
        for entry in (run / name, *(run / name).iterdir()):
            os.utime(entry, (4e9 - age * 1e6,) * 2)
    manager = manager_at(run, 2)
    manager.restore_or_initialize()
    save_all(manager, 10000)
    assert names(manager.checkpoints) == ["ckpt-9900", "ckpt-10000"]

    manager.checkpoint.restore(run / "ckpt-9900")
    save_all(manager, 9950)
    assert names(manager.checkpoints) == ["ckpt-10000", "ckpt-9950"]
    assert keepstep.latest_checkpoint(run) == manager.latest_checkpoint == str(run / "ckpt-9950")
    assert keepstep.load(run)["x"][0] == 9950
    assert manager.save() == str(run / "ckpt-10001")


def test_nothing_else_is_ever_touched(run, tmp_path):
    parent = save_all(manager_at(tmp_path / "parent"), 1).latest_checkpoint
    (run / "ckpt-0").mkdir(parents=True)
    (run / "ckpt-0/manifest.json").write_text('{"name": "a web app"}')
    (run / "ckpt-7.log").write_text("log")
    (run / "empty").mkdir()
    (run / "ckpt-1").symlink_to(parent)
    shutil.copytree(parent, run / "ckpt-1-backup")
    save_all(manager_at(run, checkpoint_name="ema"), 1)
    before = files.snapshot(tmp_path)

    manager = manager_at(run, 1)
    manager.restore_or_initialize()
    save_all(manager, 2, 3, 4)
    for taken in (0, 1):
        with pytest.raises(FileExistsError):
            manager.save(taken)
    after = files.snapshot(tmp_path)
    new = {name for name in after.keys() - before.keys() if "ckpt-4" in name or ".keepstep" in name}
    assert {name: data for name, data in after.items() if name not in new} == before


def test_a_users_file_in_a_checkpoint_outlives_overwriting_and_pruning(run):
    manager = save_all(manager_at(run, 1), 1)
    (run / "ckpt-1/notes.txt").write_text("mine")
    save_all(manager, 1, 2)
    assert os.listdir(run / "ckpt-1") == ["notes.txt"]
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-2"]


@pytest.mark.parametrize("name", ["lr=[1,2] *?", "naïve 模型", "-rf", "a\nb", "\udcff"])
def test_any_folder_name_works_and_its_siblings_are_untouched(tmp_path, name):
    save_all(manager_at(tmp_path / "lr=1 ab"), 1)
    before = files.snapshot(tmp_path / "lr=1 ab")
    save_all(manager_at(tmp_path / name, 1, checkpoint_name=name), 5, 6)
    os.rename(tmp_path / name, tmp_path / f"{name} moved")
    manager = manager_at(tmp_path / f"{name} moved", checkpoint_name=name)
    manager.restore_or_initialize()
    assert (manager.checkpoint.x[0], names(manager.checkpoints)) == (6, [f"{name}-6"])
    assert files.snapshot(tmp_path / "lr=1 ab") == before


def test_relative_paths_symlinks_and_the_home_folder(tmp_path, monkeypatch):
    (tmp_path / "disk/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/deep")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "disk"))
    manager = manager_at("link/../run/", 1)
    monkeypatch.chdir("/")
    save_all(manager, 1, 2)
    (tmp_path / "disk/run/latest").symlink_to("ckpt-2")
    assert keepstep.list_checkpoints("~/run") == [str(tmp_path / "disk/run/ckpt-2")]


def test_a_save_honours_the_umask_and_writes_only_in_its_target(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    earlier = os.umask(0o027)
    try:
        keepstep.save(tmp_path / "a/b", np.zeros(1 << 18))
    finally:
        os.umask(earlier)
    modes = {
        p.relative_to(tmp_path).parts[:2]: stat.S_IMODE(p.stat().st_mode)
        for p in tmp_path.rglob("*")
        if p.is_dir()
    }
    assert modes == {("a",): 0o750, ("a", "b"): 0o750}
    assert [stat.S_IMODE(p.stat().st_mode) for p in tmp_path.rglob("*") if p.is_file()] == [
        0o640
    ] * 2


@pytest.mark.parametrize("entry", ["thesis.tex", "manifest.json", "sub/file"])
def test_a_save_never_replaces_what_is_not_a_checkpoint(path, entry):
    (path / entry).parent.mkdir(parents=True)
    (path / entry).write_text('{"years": "of work"}')
    before = files.snapshot(path)
    for target in (path, path / entry, path / entry / "below"):
        with pytest.raises(FileExistsError, match="Choose a new path"):
            Checkpoint(x=1).write(target, blocking=False)
    assert files.snapshot(path) == before


def test_the_best_survives_nan_and_a_restart(run):
    manager = manager_at(run, 1, keep=[Best("loss")])
    manager.save(metrics={"loss": float("nan")})
    assert manager.best_checkpoint is None
    manager.save(metrics={"loss": np.float32(0.5)})
    manager.save(metrics={"loss": torch.tensor(0.2, requires_grad=True)})
    manager = manager_at(run, 1, keep=Best("loss"))
    manager.restore_or_initialize()
    manager.save(metrics={"loss": 0.4, "grad": float("inf")})
    assert names([manager.best_checkpoint, manager.latest_checkpoint]) == ["ckpt-3", "ckpt-4"]
    assert names(manager.checkpoints) == ["ckpt-3", "ckpt-4"]
    with keepstep.load_checkpoint(run) as reader:
        assert (reader.step, reader.metrics) == (4, {"loss": 0.4, "grad": float("inf")})


def test_policies_for_keeping_add_up(run):
    manager = manager_at(run, 1, keep=[EverySteps(4), Best("acc", "max", n=2)])
    for step, acc in enumerate([3, 9, 1, 1, 7, 7, 2], 1):
        manager.save(step, metrics={"acc": acc})
    assert names(manager.checkpoints) == ["ckpt-2", "ckpt-4", "ckpt-5", "ckpt-7"]


def test_a_misspelt_metric_is_pointed_out_before_pruning(run):
    manager = manager_at(run, 1, keep=Best("los"))
    manager.save(metrics={"loss": 1})
    with warns("metric-missing", "'los'", "loss"):
        manager.save(metrics={"loss": 2})


def test_every_steps_means_multiples(run):
    manager = manager_at(run, when=EverySteps(3))
    assert [manager.should_save(step) for step in (2, 3)] == [False, True]
    assert [step for step in range(1, 8) if manager.save(step)] == [3, 6]
    assert names([manager.save(7, force=True)]) == ["ckpt-7"]
    counting = manager_at(run / "other", when=EverySteps(2))
    assert [bool(counting.save()) for _ in range(4)] == [False, True, False, True]


@pytest.fixture
def clock(monkeypatch):
    now = [1.8e9]
    for name in ("monotonic", "time"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def test_every_minutes_saves_and_keeps_by_the_clock(run, clock):
    manager, saved = manager_at(run, 1, when=EveryMinutes(2), keep=EveryMinutes(5)), []
    for step in range(1, 13):
        clock[0] += 60
        saved += [step] * bool(manager.save(step))
    assert saved == [2, 4, 6, 8, 10, 12]
    assert names(manager.checkpoints) == ["ckpt-2", "ckpt-8", "ckpt-12"]


@pytest.mark.parametrize("cost", [1, 7])
def test_overhead_spends_its_share_of_the_time_whatever_a_save_costs(run, clock, cost):
    class Slow:
        def state_dict(self):
            clock[0] += cost

        load_state_dict = print

    manager, began = CheckpointManager(Checkpoint(slow=Slow()), run, when=Overhead(0.1)), clock[0]
    for step in range(90 * cost):
        manager.save(step)
        clock[0] += 1
    # The resume check calls a slow `state_dict` once, and never again.
    seconds = clock[0] - began - cost
    assert manager.checkpoint.save_counter * cost / seconds == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: manager_at(run, 0), "at least 1"),
        (lambda run: manager_at(run, when=Best("loss")), "when= takes"),
        (lambda run: manager_at(run, keep=[Overhead(0.1)]), "keep= takes"),
        (lambda run: manager_at(run, checkpoint_name="../x"), "plain file name"),
        (lambda run: CheckpointManager({}, run), "needs a Checkpoint"),
        (lambda run: manager_at(run).save(1.5), "step must be a whole number"),
        (lambda run: manager_at(run).save(metrics={"m": torch.ones(2)}), "'m' is a Tensor"),
        (lambda run: EverySteps(0), "above 0"),
        (lambda run: Overhead(5), "below 1"),
        (lambda run: Best("loss", "lowest"), "'min' or 'max'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(run)
    assert not run.exists()


def test_a_run_that_is_not_what_it_seems_is_not_started_afresh_in_silence(run, tmp_path):
    path = save_all(manager_at(run), 1).latest_checkpoint
    with pytest.raises(ValueError, match="is a checkpoint, not a run folder"):
        manager_at(path).restore_or_initialize()
    (tmp_path / "unmounted").symlink_to(tmp_path / "gone")
    with pytest.raises(OSError, match="dangling symlink"):
        manager_at(tmp_path / "unmounted").restore_or_initialize()
    Path(tmp_path, "ckpt-5.index").touch()
    with warns("unrecognized-checkpoints", "ckpt-5.index"):
        manager_at(tmp_path).restore_or_initialize()


def test_the_iterator_yields_each_new_latest_and_stops_on_timeout(run):
    manager, found = manager_at(run), keepstep.checkpoints_iterator(run, timeout=60)
    writer = threading.Timer(0.1, save_all, (manager, 1))
    writer.start()
    assert names([next(found)]) == ["ckpt-1"]
    writer.join()
    save_all(manager, 2, 3)
    assert names([next(found)]) == ["ckpt-3"]
    save_all(manager, 3)
    assert names([next(found)]) == ["ckpt-3"]
    assert names(keepstep.checkpoints_iterator(run, timeout=0.05)) == ["ckpt-3"]


def test_saving_the_last_step_once_more_keeps_its_metrics(run):
    for restart in (False, True):
        manager = manager_at(run, 1, keep=Best("loss"))
        manager.restore_or_initialize() if restart else manager.save(2, metrics={"loss": 0.1})
        manager.save(2, force=True)
    manager.save(3, metrics={"loss": 0.5})
    assert names([manager.best_checkpoint]) == ["ckpt-2"]
