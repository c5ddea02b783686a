"""Policies that cannot miss, what stays kept, whose metric it is, and what counts as damage."""

import os
import random
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions, Mirror
from keepstep.policies import Best, EveryMinutes, EverySteps
from keepstep.storage.local import LocalStore
from tests.support import runs
from tests.support.command import keepstep_command
from tests.support.files import data_files, entries, flip, names
from tests.support.runs import until
from tests.support.warns import ignoring, warns

FORMATS = [{}, {"options": CheckpointOptions("tensorflow")}]


def steps(folder):
    return [int(path.rpartition("-")[2]) for path in keepstep.list_checkpoints(folder)]


def go_on(run, numbers, max_to_keep=1, **settings):
    """Returns the steps at which it has saved."""
    with runs.resumed_manager(run, max_to_keep, **settings) as manager:
        return [step for step in numbers if runs.save(manager, step, step)]


def test_every_steps_saves_once_for_each_multiple_that_is_passed(run):
    assert go_on(run, range(3, 260, 4), when=EverySteps(100)) == [103, 203]
    assert go_on(run, [*range(207, 310, 4), 950, 951], when=EverySteps(100)) == [303, 950]


def test_every_steps_counts_from_a_restore_or_a_rollback(run):
    go_on(run, [95, 195], None)
    manager = runs.manager_for(run, None, when=EverySteps(100))
    manager.checkpoint.restore(run)
    assert [manager.should_save(step) for step in (199, 203)] == [False, True]
    manager.rollback(before=100)
    assert [manager.should_save(step) for step in (99, 103)] == [False, True]


def test_any_policy_of_a_list_can_ask_for_a_save(run, path):
    when = [EverySteps(4), EverySteps(6), EveryMinutes(60)]
    assert go_on(run, range(1, 14), when=when) == [4, 6, 8, 12]
    with runs.manager_for(path / "local", mirror=Mirror(path / "safe", when=when)) as manager:
        for step in (3, 5):
            manager.save(step)
        until(lambda: manager.mirror_status.step == 5)
    with pytest.raises(TypeError, match="list of them"):
        runs.manager_for(run, when=[])


@pytest.mark.parametrize("how", FORMATS, ids=["keepstep", "tensorflow"])
def test_the_first_save_past_each_multiple_is_a_milestone_for_good(run, how):
    go_on(run, [7, 14], keep=EverySteps(10), **how)
    go_on(run, [17, 21, 21], keep=EverySteps(10), **how)
    go_on(run, [21, 28, 35, 42], **how)
    assert steps(run) == [14, 21, 42]
    keepstep.delete(run / "ckpt-14")
    assert not any("ckpt-14" in name for name in entries(run))


@pytest.mark.parametrize(
    "policy", [{"keep": EveryMinutes(60)}, {"keep_checkpoint_every_n_hours": 1}]
)
def test_what_was_kept_by_the_clock_stays_too(run, monkeypatch, policy):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    manager = runs.resumed_manager(run, **policy)
    for step in range(1, 7):
        now[0] += 31 * 60
        manager.save(step)
    kept = steps(run)[:-1]
    go_on(run, [7, 8])
    assert len(kept) >= 2
    assert [step for step in steps(run) if step < 6] == kept


def test_a_policy_that_is_added_later_pins_what_it_spares_and_a_copy_has_the_pins(run, path):
    go_on(run, [10, 15], 5)
    go_on(run, [16], keep=EverySteps(10))
    keepstep_command("copy", run, path)
    go_on(path, [17])
    assert steps(path) == [10, 17]
    (path / "ckpt-10/keep-milestone").unlink()
    go_on(path, [18])
    assert steps(path) == [18]


def test_the_best_stays_without_its_policy_and_goes_when_it_is_beaten(run):
    for keep, step, loss, left in (
        (Best("loss"), 1, 0.5, [1]),
        ((), 2, 0.1, [1, 2]),
        (Best("accuracy", "max"), 3, 0.9, [1, 3]),
        (Best("loss"), 4, 0.2, [3, 4]),
    ):
        runs.resumed_manager(run, keep=keep).save(step, metrics={"loss": loss, "accuracy": loss})
        assert steps(run) == left


def test_a_mirror_keeps_what_its_manager_does_unless_it_has_its_own_policies(run, path):
    for name, keep, left in (
        ("a", None, [2, 4, 7]),
        ("b", (), [7]),
        ("c", EverySteps(3), [3, 6, 7]),
    ):
        mirror, how = Mirror(path / name, 1, keep=keep), {"keep": [EverySteps(4), Best("loss")]}
        with runs.manager_for(run / name, mirror=mirror, **how) as manager:
            for step in range(1, 8):
                manager.save(step, metrics={"loss": abs(step - 2)})
        assert (steps(run / name), steps(path / name)) == ([2, 4, 7], left)
        shutil.rmtree(run / name)
        go_on(run / name, [9], mirror=Mirror(path / name, 1))
        assert steps(path / name) == [*left[:-1], 9]


STATES = {
    "an array": (lambda: np.zeros(2), lambda value: value + 1),
    "a parameter": (lambda: torch.nn.Parameter(torch.zeros(2)), lambda value: value.detach() + 1),
    "counts": (lambda: np.zeros(2, int), lambda value: value + 1),
    "a plain number": (lambda: 0.5, lambda value: value + 1),
    "two that swap": (lambda: [np.zeros(2), np.ones(2)], lambda value: value[::-1]),
}


@pytest.mark.parametrize("how", [*FORMATS, {"blocking": False}, {"incremental": True}], ids=str)
@pytest.mark.parametrize("state", STATES)
def test_a_metric_stays_with_the_weights_that_it_was_measured_on(run, state, how):
    make, change = STATES[state]
    with CheckpointManager(
        ckpt := Checkpoint(w=make()), run, 1, keep=Best("loss"), **how
    ) as manager:
        best = manager.save(2, metrics={"loss": 0.1})
        assert manager.save(2) == best
        measured, ckpt.w = keepstep.load(best), change(ckpt.w)
        later = manager.save(2)
        assert manager.save(2) == later
    assert (manager.best_checkpoint, manager.latest_checkpoint) == (best, later)
    np.testing.assert_equal(keepstep.load(best), measured)
    with keepstep.load_checkpoint(later) as reader:
        assert reader.metrics == {}


def test_a_metric_outlasts_a_change_of_the_rng_and_an_ordinary_save_is_replaced(run):
    ckpt = Checkpoint(w=np.zeros(2), rng=keepstep.RandomState())
    manager = CheckpointManager(ckpt, run)
    for change, metrics in ((random.random, {"loss": 1}), (lambda: ckpt.w.fill(1), {})):
        manager.save(1, metrics={"loss": 1})
        change()
        with keepstep.load_checkpoint(manager.save(1)) as reader:
            assert (reader.metrics, entries(run)) == (metrics, ["ckpt-1"])


def test_a_better_result_replaces_the_best_of_the_same_step(run):
    manager = runs.manager_for(run, keep=Best("loss"))
    for version, loss in ((1, 0.5), (2, 0.4)):
        manager.checkpoint.moving[:] = version
        manager.save(1, metrics={"loss": loss})
    assert entries(run) == ["ckpt-1"]


def test_a_save_with_nan_does_not_replace_the_newest_finite_one(run):
    manager = runs.manager_for(run, 2)
    runs.save(manager, 1, 1), runs.save(manager, 2, 2)
    with warns("not-finite"):
        runs.save(manager, 2, np.nan)
    manager.rollback()
    assert manager.checkpoint.version == 2


def test_what_a_run_has_rolled_back_to_stays_until_it_has_saved_something_finite(run):
    manager = runs.manager_for(run, 2)
    runs.save(manager, 1, 1), runs.save(manager, 2, 2)
    manager.rollback(before=2)
    with warns("not-finite"):
        [runs.save(manager, step, np.nan) for step in (3, 4, 5)]
    assert names([manager.rollback()]) == ["ckpt-1"]


@pytest.mark.parametrize("between", ["safetensors", "torch", "keepstep", "a second manager"])
@ignoring("not-finite")
def test_the_verdict_on_nan_is_each_runs_own(run, path, between):
    ckpt = Checkpoint(w=np.ones(2))
    manager = CheckpointManager(ckpt, run, 1)
    manager.save(1)
    ckpt.w[0] = np.nan
    if between == "a second manager":
        CheckpointManager(ckpt, path, harmless="w").save(1)
    else:
        ckpt.write(path, CheckpointOptions(between))
    manager.save(2)
    assert (manager.last_save.finite, names([manager.rollback()])) == (False, ["ckpt-1"])


def test_harmless_exempts_a_path_from_the_verdict_also_in_what_was_saved_before(run):
    def start(**how):
        return CheckpointManager(Checkpoint(w=np.ones(1), log=np.zeros(2)), run, **how)

    (manager := start()).save(1)
    manager.checkpoint.log[0] = np.nan
    with warns("not-finite", "log", "harmless="):
        manager.save(2)
    (manager := start(harmless="log")).restore_or_initialize()
    assert names([manager.rollback()]) == ["ckpt-2"]
    manager.save(3)
    assert manager.last_save.finite
    manager.checkpoint.w[0] = np.nan
    with warns("not-finite", paths=["w"]):
        manager.save(4)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Spread(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


@pytest.mark.parametrize("cls", [Pair, Spread])
def test_a_tuple_with_a_constructor_of_its_own_comes_back(path, cls):
    ckpt = Checkpoint(span=cls(0, 0))
    ckpt.restore(Checkpoint(span=cls(1, 2)).write(path))
    assert (type(ckpt.span), ckpt.span) == (cls, (1, 2))


class Refusing:
    def __init__(self, error):
        self.error, self.count = error, 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        if state["count"]:
            raise self.error


class Window(tuple):
    def __new__(cls, items, limit=1):
        if len(items) > limit:
            raise ValueError("The window is too long.")
        (window := super().__new__(cls, items)).limit = limit
        return window


class Seeded(random.Random):
    def setstate(self, state):
        if state != self.getstate():
            raise ValueError("This generator is fixed.")


@pytest.mark.parametrize("cause", ["constructor", "ValueError", "CorruptError", "rng", "transform"])
def test_an_error_in_the_users_code_is_raised_and_marks_nothing_as_damaged(run, path, cause):
    flip(data_files(keepstep.save(path, np.ones(2)))[0], -1)
    error = keepstep.CorruptError("mine") if cause == "CorruptError" else ValueError("mine")

    def state(later):
        own = {"constructor": Window([1] * (1 + later), 2), "rng": Seeded(later)}
        refusing = Refusing(error)
        refusing.count = later * (cause != "transform")
        return Checkpoint(own=own.get(cause, refusing), w=np.full(2, later))

    manager = CheckpointManager(state(0), run)
    manager.save(1)
    vars(manager.checkpoint).update(vars(state(1)))
    manager.save(2)

    def transform(_, array, slot):
        return keepstep.load(path) if cause == "transform" and array.any() else array

    manager = CheckpointManager(state(0), run)
    with pytest.raises(ValueError, match="mine|too long|is fixed|is damaged") as caught:
        manager.restore_or_initialize(transform=transform)
    assert not isinstance(caught.value, keepstep.CorruptError)
    with warns("not-resumed"):
        manager.save(3)
    assert steps(run) == [1, 2, 3]


def lora(run, seed=0, name="base", **how):
    torch.manual_seed(seed)
    base = torch.nn.Linear(600, 600).requires_grad_(False)
    ckpt = Checkpoint(**{name: base}, adapter=torch.nn.Parameter(torch.zeros(4)))
    return CheckpointManager(ckpt, run, 2, incremental=True, **how)


def damage_the_base(run, damage, **how):
    with lora(run, **how) as manager:
        for step in (1, 2, 3):
            manager.checkpoint.adapter.data.fill_(step)
            manager.save(step)
    shared = max(data_files(run / "ckpt-3"), key=os.path.getsize)
    assert shared.stat().st_nlink == 2
    damage(shared)
    return manager


DAMAGE = {
    "a bit": lambda file: flip(file, 100_000),
    "the header": lambda file: flip(file, 20),
    "cut": lambda file: os.truncate(file, 100_000),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("way", ["restart", "rollback", "renamed", "mirrored"])
@pytest.mark.parametrize("damage", DAMAGE)
@ignoring("damaged-shared-file|mirror-failed")
def test_damage_to_frozen_weights_that_are_loaded_already_does_not_end_the_run(
    run, path, damage, way
):
    how = {"mirror": Mirror(path)} if way == "mirrored" else {}
    manager = damage_the_base(run, DAMAGE[damage], **how)
    name, rename = ("net", {"net": "base"}) if way == "renamed" else ("base", None)
    if way != "rollback":
        manager = lora(run, name=name, **how)
    with warns("damaged-shared-file", "ckpt-3"):
        manager.rollback() if way == "rollback" else manager.restore_or_initialize(rename=rename)
    assert manager.checkpoint.adapter.tolist() == [3] * 4
    with manager:
        manager.save(4), manager.save(5)
    assert entries(run) == ["ckpt-4", "ckpt-5"]
    keepstep_command("verify", run)
    assert torch.equal(
        keepstep.load(run, framework="torch")[name]["weight"], lora(run).checkpoint.base.weight
    )


def test_other_frozen_weights_do_not_stand_in_and_nor_does_a_plain_restore_repair(run):
    damage_the_base(run, DAMAGE["a bit"])
    manager = lora(run, seed=1)
    with pytest.raises(keepstep.CorruptError, match="Every checkpoint"):
        manager.restore_or_initialize()
    assert manager.checkpoint.adapter.tolist() == [0] * 4
    with pytest.raises(keepstep.CorruptError):
        lora(run).checkpoint.restore(run)


@pytest.mark.parametrize("call", ["close", "restore_or_initialize"])
@ignoring("mirror-failed")
def test_a_mounted_mirror_is_tried_again_during_an_outage(run, tmp_path, call):
    volume, away, link = (tmp_path / name for name in ("volume", "away", "link"))
    volume.mkdir(), link.symlink_to(volume)
    manager = runs.resumed_manager(run, mirror=Mirror(link))
    volume.rename(away)
    manager.save(1)
    (comeback := threading.Timer(0.3, away.rename, (volume,))).start()
    getattr(manager, call)()
    comeback.join(), manager.close()
    assert steps(link) == [1]


def test_catching_up_reads_each_checkpoint_a_fixed_number_of_times(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    calls, counts = [], []
    for owner, name in ((LocalStore, "names"), (EverySteps, "_reaches_multiple")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real: calls.append(1) or real(*a))
    for count in (15, 60):
        go_on(run := tmp_path / f"run-{count}", range(1, count + 1), None)
        calls.clear()
        go_on(run, [], mirror=Mirror(tmp_path / f"safe-{count}", keep=EverySteps(1)))
        counts.append(len(calls))
        assert len(steps(tmp_path / f"safe-{count}")) == count
    assert counts[1] <= 4.5 * counts[0]
