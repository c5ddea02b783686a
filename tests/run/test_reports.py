"""What users can see of a save and of the manager: reports, the log, and `repr`s."""

import logging
import os
import signal
import threading

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.policies import EverySteps
from keepstep.storage.local import LocalStore
from tests.support import runs
from tests.support.clock import LONG
from tests.support.files import FORMATS, data_files, flip, names
from tests.support.processes import run_python
from tests.support.warns import warns

PHASES = ["capture", "plan", "copy", "write", "commit", "tidy"]


@pytest.fixture
def logged():
    records, logger = [], logging.getLogger("keepstep")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield records
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_a_report_accounts_for_the_bytes_and_the_time(path, monkeypatch, clock, format, blocking):
    create = LocalStore.create
    monkeypatch.setattr(LocalStore, "create", lambda *args: clock.jump() or create(*args))
    ckpt = Checkpoint(a=np.ones(1000), b=torch.ones(3))
    assert ckpt.last_save is None
    ckpt.write(path, blocking=blocking, options=CheckpointOptions(format))
    ckpt.wait()
    report = ckpt.last_save
    assert isinstance(report, keepstep.SaveReport)
    assert (report.path, report.step) == (str(path), None)
    assert report.bytes == report.bytes_written == 8012
    assert list(report.phases) == PHASES
    assert LONG <= report.phases["write"] <= sum(report.phases.values()) <= report.seconds
    if blocking:
        assert report.held_seconds == report.seconds
    else:
        assert 0 < report.held_seconds <= report.seconds - report.phases["write"]
    assert keepstep.load(path)["a"].sum() == 1000


def test_waiting_for_the_save_before_is_told_apart(run, monkeypatch, clock):
    gate, create, reports = threading.Event(), LocalStore.create, []
    monkeypatch.setattr(LocalStore, "create", lambda *args: gate.wait() and create(*args))
    with runs.manager_for(run, blocking=False, on_save=reports.append) as manager:
        manager.save(1)
        assert manager.last_save is None
        began = clock.read()
        clock.jump_during_wait_for(gate)
        manager.save(2)
        took = clock.read() - began
    assert [report.step for report in reports] == [1, 2]
    assert manager.last_save is manager.checkpoint.last_save is reports[1]
    assert LONG < reports[1].waited_seconds <= took - reports[1].held_seconds


def test_an_incremental_save_reports_what_it_did_not_link(run):
    base = torch.nn.Parameter(torch.rand(1 << 19), requires_grad=False)
    manager = CheckpointManager(Checkpoint(base=base, head=torch.zeros(3)), run, incremental=True)
    manager.save()
    manager.checkpoint.head += 1
    manager.save()
    assert (manager.last_save.bytes, manager.last_save.bytes_written) == ((2 << 20) + 12, 12)
    assert "2.0 MiB (12 B written)" in repr(manager.last_save)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_failed_save_is_neither_reported_nor_logged(run, monkeypatch, logged, blocking):
    reports = []
    manager = runs.manager_for(run, blocking=blocking, on_save=reports.append)
    monkeypatch.setattr(LocalStore, "replace", lambda *_: os.stat("/no/such/file"))
    with pytest.raises(FileNotFoundError), manager:
        manager.save(1)
    assert (reports, logged, manager.last_save, manager.checkpoint.last_save) == (
        [],
        [],
        None,
        None,
    )


@pytest.mark.parametrize("blocking", [True, False])
def test_on_save_can_use_the_checkpoint_and_the_manager(run, tmp_path, blocking):
    seen = []

    def on_save(report):
        manager.wait()
        seen.append((keepstep.load(report.path)["version"], names(manager.checkpoints)))
        manager.checkpoint.write(tmp_path / "copy")

    with runs.manager_for(run, blocking=blocking, on_save=on_save) as manager:
        runs.save(manager, 1, 1)
        runs.save(manager, 2, 2)
    assert seen == [(1, ["ckpt-1"]), (2, ["ckpt-2"])]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_failing_on_save_warns_and_costs_no_save(run, blocking):
    manager = runs.manager_for(run, blocking=blocking, on_save=lambda _: 1 / 0)
    with warns("on-save-failed", "ZeroDivisionError", "ckpt-1"), manager:
        manager.save(1)
    assert (names(manager.checkpoints), manager.checkpoint.save_counter) == (["ckpt-1"], 1)
    with pytest.raises(TypeError, match="on_save="):
        runs.manager_for(run, on_save="print")


@pytest.mark.parametrize("blocking", [True, False])
def test_there_is_one_line_for_each_save_deletion_restore_and_fallback(run, logged, blocking):
    with runs.manager_for(run, 2, blocking=blocking) as manager:
        for step in (1, 2, 3):
            manager.save(step)
    flip(data_files(run / "ckpt-3")[0], -1)
    manager.checkpoint.still[:] = -1  # Or the live values would stand in for the damaged ones.
    with warns("damaged-checkpoint", "ckpt-3"):
        manager.restore_or_initialize()
    keepstep.delete(run / "ckpt-3")
    assert {record.levelname for record in logged} == {"INFO"}
    lines = [record.getMessage().replace(f"{run}/", "") for record in logged]
    starts = [
        *("Saved ckpt-1: 128 B in", "Saved ckpt-2:", "Saved ckpt-3:", "Deleted ckpt-1"),
        *("Restored ckpt-2 in", "Fell back to ckpt-2, since ckpt-3", "Deleted ckpt-3"),
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_a_path_stays_text_in_the_log_and_in_reprs(tmp_path, logged):
    manager = runs.manager_for(tmp_path / "a\n%s\x1b[2J")
    manager.save(1)
    for text in (logged[0].getMessage(), repr(manager), repr(manager.last_save)):
        assert "a\\n%s\\x1b[2J" in text


def test_nothing_is_printed_unless_logging_is_set_up(path):
    done = run_python("import sys, keepstep; keepstep.load(keepstep.save(sys.argv[1], 1))", path)
    assert done.stdout + done.stderr == ""


def test_preempted_tells_of_a_signal_until_the_run_goes_on(run):
    with runs.manager_for(run, when=EverySteps(9), signals=signal.SIGUSR1) as manager:
        assert manager.preempted is False
        signal.raise_signal(signal.SIGUSR1)
        assert manager.preempted is True
        with pytest.raises(SystemExit):
            manager.save(1)
        assert manager.preempted is True
        assert (manager.save(2), manager.preempted) == (None, False)


def test_reprs_say_what_an_object_is_at(run):
    manager = runs.manager_for(run, 3, when=EverySteps(2), blocking=False)
    manager.save(2)
    manager.wait()
    assert repr(manager) == (
        f"<CheckpointManager of {run}: max_to_keep=3, when=EverySteps(n=2), blocking=False, "
        "last saved step 2>"
    )
    loader = keepstep.ResumableLoader([1, 2, 3])
    next(iter(loader))
    assert repr(loader) == "<ResumableLoader of a list: epoch 0, batch 1>"
    assert repr(keepstep.Saver({"w:0": np.ones(1)})) == "<Saver of w>"
    assert "numpy" in repr(keepstep.RandomState())
    snapshotter = keepstep.Snapshotter(
        {"net": torch.nn.ReLU()}, directory=run, example_inputs=(torch.ones(1),)
    )
    assert repr(snapshotter).startswith(f"<Snapshotter of net in {run}")
