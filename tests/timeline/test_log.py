"""What a run records in its timeline, as `keepstep log` shows it."""

import errno
import math
import shutil
import signal
import time
import uuid

import numpy as np
import pytest
import torch

import keepstep
from keepstep import CheckpointManager, Mirror
from keepstep.policies import EverySteps
from keepstep.storage.local import LocalStore
from keepstep.storage.object_store import ObjectStore
from keepstep.timeline import recorder
from tests.support.command import as_json, keepstep_command
from tests.support.files import snapshot
from tests.support.history import wait_for_history
from tests.support.processes import ROOT, run_python
from tests.support.ranks import on_ranks
from tests.support.warns import warns

SCRIPT = """
    import os, signal, sys, numpy as np, keepstep
    from tests.support.history import allow_for_slow_writes

    allow_for_slow_writes()
    ckpt, when = keepstep.Checkpoint(w=np.zeros(2), step=0), keepstep.policies.EverySteps(10)
    manager = keepstep.CheckpointManager(ckpt, sys.argv[1], 1, when=when, signals=signal.SIGTERM)
    manager.restore_or_initialize()
    for ckpt.step in range(ckpt.step + 1, int(sys.argv[2]) + 1):
        ckpt.w += np.random.rand(2)
        manager._run.timeline.record_metrics(ckpt.step, {"loss": 1 / ckpt.step})
        manager.save(ckpt.step)
    exec(sys.argv[3])
"""


def manager_of(run, **options):
    ckpt = keepstep.Checkpoint(w=np.zeros(2), step=0)
    manager = CheckpointManager(ckpt, run, **{"when": EverySteps(10), "max_to_keep": 2, **options})
    manager.restore_or_initialize()
    return manager


def advance(manager, until, metrics=lambda step: {"loss": step}):
    ckpt = manager.checkpoint
    while ckpt.step < until:
        ckpt.step += 1
        ckpt.w += 1
        manager._run.timeline.record_metrics(ckpt.step, metrics(ckpt.step))
        manager.save(ckpt.step)


def train(run, until, *metrics, **options):
    with manager_of(run, **options) as manager:
        advance(manager, until, *metrics)
    return manager


def log_of(run):
    [found] = as_json("log", run)["runs"]
    return found


def values(log, name="loss"):
    return [(point["last_step"], point["value"]) for point in log["metrics"][name]]


def columns(log, *names):
    return [tuple(attempt[name] for name in names) for attempt in log["attempts"]]


def timelines(run):
    return sorted([*run.glob(".keepstep/*-timeline-*"), *run.glob(".keepstep/*-archive-*")])


def test_a_killed_job_keeps_its_metrics_and_the_resume_shows_what_was_lost(run):
    run_python(SCRIPT, run, 25, "os.kill(os.getpid(), 9)", status=-9)
    log = log_of(run)
    assert columns(log, "began", "last_step", "ended") == [("start", 24, None)]
    assert values(log) == [(step, 1 / step) for step in range(1, 21)]
    run_python(SCRIPT, run, 95, "")  # This prunes the first job's checkpoints and probes.
    log = log_of(run)
    second = log["attempts"][1]
    assert columns(log, "step", "last_step", "ended") == [(None, 24, None), (20, 95, "exited")]
    assert second["lost"] == {"first_step": 21, "last_step": 24, "exact": False}
    assert second["repeated"] == {"first_step": 21, "last_step": 24}
    assert second["verdict"]["verdict"] == "exact"
    assert [one["last_step"] for one in second["saves"]] == list(range(30, 100, 10))
    assert all(one["seconds"] > 0 and one["bytes"] == 16 for one in second["saves"])
    assert values(log) == [(step, 1 / step) for step in range(1, 96)]
    text = keepstep_command("log", run).output
    assert "Resumed from step 20" in text
    assert "at least steps 21 to 24; all repeated" in text


@pytest.mark.parametrize(
    ("code", "status", "ended"),
    [
        ("signal.raise_signal(signal.SIGTERM); manager.save(15)", 143, "SIGTERM"),
        ("with manager: manager.preempt(); manager.save(15)", 143, "preempted"),
        ("with manager: 1 / 0", 1, "ZeroDivisionError"),
        ("{}[0]", 1, "KeyError"),
        ("manager.close()", 0, "closed"),
    ],
)
def test_how_a_job_ended(run, code, status, ended):
    run_python(SCRIPT, run, 15, code, status=status)
    log = log_of(run)
    assert columns(log, "last_step", "ended") == [(15, ended)]
    assert len(values(log)) == 15


def test_after_a_rollback_only_the_surviving_steps_are_plotted(run):
    with manager_of(run, max_to_keep=None) as manager:
        advance(manager, 35)
        manager.rollback(before=20)
        advance(manager, 15, lambda step: {"loss": -step})
    log = log_of(run)
    assert columns(log, "began", "step", "last_step", "ended", "repeated") == [
        ("start", None, 35, "restored", None),
        ("rollback", 10, 15, "closed", {"first_step": 11, "last_step": 15}),
    ]
    assert log["attempts"][1]["lost"] == {"first_step": 11, "last_step": 35, "exact": True}
    assert values(log) == [(step, step if step <= 10 else -step) for step in range(1, 16)]
    with manager:  # It goes back to the branch that it had left.
        manager.checkpoint.restore(run / "ckpt-30")
        advance(manager, 32)
    assert values(log_of(run)) == [(step, step) for step in range(1, 33)]


def test_a_step_has_one_value_for_each_name(run):
    with manager_of(run) as manager:
        timeline = manager._run.timeline
        timeline.record_metrics(10, {"loss": torch.tensor(1.0), "lr": np.float32(0.5)})
        timeline.record_metrics(10, {"loss": np.array(2.0)})
        manager.save(10, metrics={"loss": 2.0, "accuracy": 1})
        timeline.record_metrics(10, {"lr": 0.25})
        manager.save(11, metrics={"accuracy": 0})  # It does not save.
        timeline.flush()
        log = log_of(run)
    assert {name: values(log, name) for name in log["metrics"]} == {
        "loss": [(10, 2)],
        "lr": [(10, 0.25)],
        "accuracy": [(10, 1)],
    }


def test_values_are_read_in_batches_and_one_that_fails_is_skipped(run, monkeypatch):
    monkeypatch.setattr(recorder, "_HOLD_SECONDS", math.inf)
    reads = []

    class OnDevice(int):
        def item(self):
            reads.append(self)
            return 1 / (self - 5)

    with manager_of(run, when=EverySteps(2000)) as manager:
        advance(manager, 1000, lambda step: {"loss": OnDevice(step)})
        assert reads == [1]
        advance(manager, 1999, lambda step: {"loss": OnDevice(step)})
        assert 1000 < len(reads) < 1999
        assert not run.exists()
        advance(manager, 2000, lambda step: {"loss": OnDevice(step)})
        assert len(reads) == 2000
    assert sum(point["count"] for point in log_of(run)["metrics"]["loss"]) == 1999


def test_a_million_steps_stay_small_and_keep_their_extremes_and_rare_metrics(run):
    with manager_of(run, when=None) as manager:
        record = manager._run.timeline.record_metrics
        for step in range(1, 1_000_001):
            record(step, {"loss": {123_457: 1e9, 654_321: math.nan}.get(step, step)})
            if step % 10_000 == 0:
                manager.checkpoint.w += 1
                manager.save(step, metrics={"val_loss": step})
    log = log_of(run)
    points = log["metrics"]["loss"]
    assert sum(file.stat().st_size for file in timelines(run)) < 64 << 10
    assert 170 <= len(points) <= 512
    assert [p["first_step"] for p in points] == [1, *(p["last_step"] + 1 for p in points[:-1])]
    assert sum(point["count"] for point in points) == 1_000_000
    assert max(point["max"] for point in points) == 1e9
    [odd] = [point for point in points if point["not_finite"]]
    assert odd["first_step"] <= 654_321 <= odd["last_step"]
    assert points[1]["mean"] == pytest.approx((points[1]["min"] + points[1]["max"]) / 2)
    assert values(log, "val_loss") == [(step, step) for step in range(10_000, 1_000_001, 10_000)]
    saves = log["attempts"][0]["saves"]
    assert len(saves) <= 64
    assert sum(one["count"] for one in saves) == 100


def test_many_restarts_stay_small_and_lost_steps_never_mix_in(run):
    for end in range(1000, 30_001, 1000):
        train(
            run,
            end + 77,
            lambda step, end=end: {"loss": 1.0 if step <= end else 9.0, "rare": 0.1},
            when=EverySteps(1000),
        )
    log = log_of(run)
    assert len(timelines(run)) <= 10
    assert len(log["attempts"]) == 30
    assert [one["verdict"]["verdict"] for one in log["attempts"][1:]] == ["exact"] * 29
    points = [point for point in log["metrics"]["loss"] if point["first_step"] <= 30_000]
    assert sum(point["count"] for point in points) == 30_000
    assert {point["max"] for point in points} == {1.0}
    assert max(file.stat().st_size for file in timelines(run)) < 64 << 10
    assert keepstep_command("log", run).output.count("Resumed") == 20
    assert keepstep_command("log", run, "--all").output.count("Resumed") == 29


def test_the_number_of_names_is_bounded(run):
    train(run, 300, lambda step: {f"{step}{'x' * 1000}": 1}, when=EverySteps(300))
    assert [len(name) for name in log_of(run)["metrics"]] == [200] * 100


@pytest.mark.parametrize("width", [40, 100])
def test_plots_fit_the_terminal_and_show_what_is_not_finite(run, width):
    odd = {3: math.nan, 4: math.inf, 5: -math.inf, 6: 1.7e308, 7: -1.7e308}
    train(run, 20, lambda s: {"loss": odd.get(s, s), "\x1b[2J": math.nan, "flat": 1, "up": s})
    log = log_of(run)
    assert values(log)[2:5] == [(3, "nan"), (4, "inf"), (5, "-inf")]
    assert log["metrics"]["loss"][2]["mean"] is None
    text = keepstep_command("log", run, env={"COLUMNS": str(width)}).output
    assert "\x1b" not in text
    assert "NaN at 1 step, inf at 1 step, -inf at 1 step" in text
    axes = [line for line in text.splitlines() if "└" in line]
    assert [len(line) for line in axes] == [width] * 4
    assert ["!" in line for line in axes] == [True, False, True, False]
    rising = [line[12:] for line in text.splitlines()[-9:-3]]
    starts = [len(line) - len(line.lstrip()) for line in rising]
    assert starts == sorted(set(starts), reverse=True)
    assert (starts[-1], len(rising[0])) == (0, width - 12)


def test_warnings_are_recorded_and_counted_unless_they_are_harmless(run):
    with warns("on-save-failed"):
        train(run, 200, on_save=lambda _: 1 / 0)
    train(run, 220, on_save=lambda _: 1 / 0, harmless="on-save-failed")
    with CheckpointManager(keepstep.Checkpoint(w=np.zeros(2), step=0), run) as manager:
        with warns("pattern-unmatched"):
            manager.restore_or_initialize(keep_live="stpe")
        advance(manager, 221)
    first, silenced, restored = (attempt["warnings"] for attempt in log_of(run)["attempts"])
    assert [(one["code"], one["step"], one["count"]) for one in first] == [
        ("on-save-failed", 10, 1),
        ("on-save-failed", 20, 1),
        ("on-save-failed", 30, 18),
    ]
    assert "ZeroDivisionError" in first[0]["message"]
    assert (silenced, [one["code"] for one in restored]) == ([], ["pattern-unmatched"])
    assert "[pattern-unmatched]" in keepstep_command("log", run).output


def test_an_evaluator_and_a_job_that_never_saves_leave_no_trace(run):
    train(run, 9)
    assert not run.exists()
    train(run, 15)
    before = snapshot(run)
    with manager_of(run) as manager:
        manager.checkpoint.restore(run)
        manager._run.timeline.flush()
    keepstep_command("log", run)
    assert snapshot(run) == before


def test_a_finished_run_can_log_an_evaluation(run):
    train(run, 20)
    with manager_of(run) as manager:
        manager._run.timeline.record_metrics(20, {"test_loss": 3})
    log = log_of(run)
    assert (values(log, "test_loss"), len(values(log))) == ([(20, 3)], 20)


def test_a_second_manager_of_the_same_objects_continues_the_attempt(run):
    first = train(run, 15, blocking=False)
    with CheckpointManager(first.checkpoint, run, when=EverySteps(10)) as second:
        advance(second, 25)
    log = log_of(run)
    assert (columns(log, "last_step", "ended"), len(values(log))) == ([(25, "closed")], 25)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_the_timeline_reaches_the_mirror_and_continues_on_a_new_disk(tmp_path, in_bucket):
    place = f"memory://{uuid.uuid4().hex}/run" if in_bucket else tmp_path / "mirror"
    train(tmp_path / "disk", 15)
    train(tmp_path / "disk", 25, mirror=Mirror(place))
    shutil.rmtree(tmp_path / "disk")
    train(tmp_path / "disk", 35, mirror=Mirror(place))
    log = log_of(place)
    assert columns(log, "last_step", "ended") == [(15, "closed"), (25, "closed"), (35, "closed")]
    assert values(log) == [(step, step) for step in range(1, 36)]


def test_a_bucket_is_written_by_time_and_not_at_each_save(monkeypatch):
    place, puts, put = f"memory://{uuid.uuid4().hex}/run", [], ObjectStore.put
    monkeypatch.setattr(ObjectStore, "put", lambda *given: (puts.append(given[1]), put(*given)))
    for name in ("_SOON_SECONDS", "_IDLE_SECONDS"):
        monkeypatch.setattr(recorder, name, math.inf)
    train(place, 200)
    assert 1 <= sum("timeline" in path for path in puts) <= 2
    assert len(values(log_of(place))) == 200


def test_a_copy_has_the_log_and_each_run_in_a_folder_has_its_own(run):
    first = train(run, 15).run_id
    with CheckpointManager(keepstep.Checkpoint(w=np.ones(2)), run) as other, warns("not-resumed"):
        other.save(100, metrics={"other": 1})
    keepstep_command("copy", run, run.with_name("copy"))
    logs = as_json("log", run)["runs"]
    assert as_json("log", run.with_name("copy"))["runs"] == logs
    assert {log["run"]: list(log["metrics"]) for log in logs} == {
        first: ["loss"],
        other.run_id: ["other"],
    }
    keepstep_command("rm", run, "--run", first)
    assert [first in file.name for file in timelines(run)] == [False]


def test_a_history_that_cannot_be_written_costs_nothing(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStore, "put", full)
    with manager_of(run, when=None) as manager:
        for step in (1, 2, 3):
            manager.checkpoint.w += 1
            manager.save(step, metrics={"loss": step})
    assert not timelines(run)
    assert values(log_of(run)) == [(2, 2), (3, 3)]


@pytest.mark.parametrize("call", ["save", "rollback", "restore_or_initialize", "restore"])
def test_a_blocking_call_leaves_no_write_running_on_a_slow_disk(run, call, monkeypatch):
    manager, put, ended = manager_of(run), LocalStore.put, []
    advance(manager, 25)
    monkeypatch.setattr("keepstep.proof.files._WAIT_SECONDS", 0)
    monkeypatch.setattr("keepstep.proof.files._SETTLE_SECONDS", 60)
    monkeypatch.setattr(LocalStore, "put", lambda *a: (time.sleep(0.1), ended.append(put(*a))))
    if call == "save":
        manager.save(25, force=True)
    elif call == "restore":
        manager.checkpoint.restore(manager.latest_checkpoint)
    else:
        getattr(manager, call)()
    at_return = len(ended)
    wait_for_history()
    assert at_return == len(ended) > 0


def test_a_kill_while_the_timeline_is_rewritten_costs_nothing(run):
    cut_short = """
from keepstep.storage.local import LocalStore
def put(store, path, data, whole=LocalStore.put):
    if path.endswith("timeline-0.jsonl"):
        whole(store, path, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    whole(store, path, data)
LocalStore.put = put
manager.close()"""
    run_python(SCRIPT, run, 15, cut_short, status=-signal.SIGKILL)
    assert len(values(log_of(run))) == 15


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"[" * 100_000, lambda data: data.replace(b"7", b"8")]
)
def test_damaged_history_files_are_skipped(run, damage):
    train(run, 15)
    train(run, 25)
    for file in (run / ".keepstep").glob("*.jsonl"):
        file.write_bytes(damage(file.read_bytes()))
    log = log_of(run)
    assert columns(log, "began", "step", "last_time") == [
        ("start", None, None),
        ("resume", 10, None),
    ]
    keepstep_command("log", run)


@pytest.mark.parametrize("name", ["runs-0048a04/incremental", "release-0.1.0/incremental"])
def test_a_run_of_an_earlier_release_has_a_log_of_its_checkpoints(name):
    folder = ROOT / "tests/format/stored" / name
    steps = [row["step"] for row in as_json("ls", folder)["checkpoints"]]
    [attempt] = log_of(folder)["attempts"]
    assert [one["last_step"] for one in attempt["saves"]] == steps != []
    assert "saves" in keepstep_command("log", folder).output


def test_a_folder_without_a_run_is_an_error(tmp_path):
    assert as_json("log", tmp_path, status=2)["type"] == "NotFoundError"


def save_with_a_slow_rank(rank, run):
    class Slow:
        def state_dict(self):
            time.sleep(2 if rank == 1 and not manager.last_save and is_saving else 0)
            return {}

        def load_state_dict(self, _):
            pass

    def fail(_):
        raise RuntimeError

    is_saving, ckpt = False, keepstep.Checkpoint(w=np.zeros(2), slow=Slow())
    with CheckpointManager(ckpt, run, on_save=fail if rank == 2 else None) as manager:
        manager.restore_or_initialize()
        manager._run.timeline.record_metrics(1, {"rank": rank})
        is_saving = True
        if rank == 2:
            with warns("on-save-failed"):
                manager.save(1), manager.save(1)
        else:
            manager.save(1), manager.save(1)


@pytest.mark.slow
def test_rank_0_records_the_slowest_rank_and_the_warnings_of_the_others(run):
    on_ranks(3, save_with_a_slow_rank, run)
    log = log_of(run)
    [attempt] = log["attempts"]
    assert (attempt["world_size"], values(log, "rank"), len(timelines(run))) == (3, [(1, 0)], 1)
    assert attempt["saves"][0]["slowest_rank"]["rank"] == 1
    assert [(one["code"], one["ranks"]) for one in attempt["warnings"]] == [("on-save-failed", [2])]
    assert "slowest rank: 1," in keepstep_command("log", run).output
