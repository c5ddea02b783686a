"""What a `Run` does by default, at the end of a loop, and when its script changes or fails."""

import contextlib
import copy
import dataclasses
import os
import signal
import threading
import time
from collections import namedtuple
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import keepstep
from keepstep.policies import Best, EverySteps
from keepstep.run import save_flow, timing
from tests.loop import scripts
from tests.loop.scripts import parts, train
from tests.loop.support import assert_resumes_from_each_save, final_state, runs_in
from tests.support.command import as_json
from tests.support.warns import warns


class StopError(Exception):
    pass


@pytest.fixture
def seconds(monkeypatch):
    """A list whose sum is the time, as the manager's policies see it."""
    passed = []
    for module in (timing, save_flow):
        clock = SimpleNamespace(monotonic=lambda: sum(passed), perf_counter=time.perf_counter)
        monkeypatch.setattr(module, "time", clock)
    return passed


def saved_steps(folder):
    return [int(path.rpartition("-")[2]) for path in keepstep.list_checkpoints(folder)]


def counting(folder, epochs, stop_at=None, **checkpointing):
    """A run that lists its batches. It raises in the middle of step `stop_at`."""
    run = keepstep.Run(folder, checkpointing={"max_to_keep": None} | checkpointing, seen=[])
    try:
        for epoch in run.epochs(epochs):
            for letter in run.batches("abc"):
                run.seen.append(f"{epoch}{letter}")
                if run.step == stop_at:
                    raise StopError
    except StopError:
        run.manager.wait()
    return run


def test_by_default_it_saves_after_the_first_step_then_each_minute_and_at_the_end(
    tmp_path, seconds
):
    reports = []
    run = keepstep.Run(tmp_path, checkpointing={"on_save": reports.append}, x=np.zeros(2))
    for _ in run.steps(10):
        run.manager.wait()
        seconds.append(59)
    assert [report.step for report in reports] == [1, 3, 5, 7, 9, 10]
    assert "blocking=False" in repr(run.manager)


def test_by_default_saves_take_at_most_a_hundredth_of_the_time(tmp_path, seconds):
    class Slow:
        def state_dict(self):
            seconds.append(100 * (run.step == 1))
            return {}

        def load_state_dict(self, state):
            pass

    run = keepstep.Run(tmp_path, slow=Slow())
    for _ in run.steps(4):
        run.manager.wait()
        seconds.append(1000)
    assert saved_steps(tmp_path) == [1, 4]


def test_a_mistake_shows_after_the_first_step(tmp_path):
    run = keepstep.Run(tmp_path, thing=object())
    with pytest.raises(keepstep.UnsupportedError, match="thing"):
        list(run.steps(100))
    assert run.step == 1


def test_a_finished_script_trains_no_further_and_more_epochs_continue_it(tmp_path):
    counting(tmp_path, 2)
    files = sorted(tmp_path.rglob("*"))
    for epochs in (2, 1):
        assert counting(tmp_path, epochs, stop_at=0).seen == ["0a", "0b", "0c", "1a", "1b", "1c"]
    assert sorted(tmp_path.rglob("*")) == files
    assert counting(tmp_path, 3).seen == counting(tmp_path / "other", 3).seen


def test_creating_the_run_loads_the_trained_weights(tmp_path):
    trained = scripts.plain(runs_in(tmp_path))
    model, optimizer, _ = parts()
    run = keepstep.Run(tmp_path, model=model, optimizer=optimizer)
    assert (run.epoch, run.step) == (3, 15)
    assert torch.equal(model[0].weight, trained.model[0].weight)


@pytest.mark.parametrize("stop_at", range(6))
def test_an_exception_saves_no_half_finished_step(tmp_path, stop_at):
    counting(tmp_path, 2, stop_at, when=EverySteps(1))
    assert saved_steps(tmp_path) == list(range(1, stop_at + 1))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert counting(tmp_path, 2).seen == ["0a", "0b", "0c", "1a", "1b", "1c"]


def test_a_loop_that_is_run_again_after_an_exception_goes_back_to_the_last_save(tmp_path):
    def cell(run, loader, fails_at=None):
        for _ in run.epochs(3):
            run.optimizer.param_groups[0]["lr"] *= 0.5
            for batch in run.batches(loader):
                run.model(batch).sum().backward()
                if run.step == fails_at:
                    raise StopError
                run.optimizer.step()
                run.optimizer.zero_grad()

    states = []
    for name in ("unbroken", "broken"):
        model, optimizer, loader = parts()
        run = runs_in(tmp_path / name, when=EverySteps(3))(model=model, optimizer=optimizer)
        if name == "broken":
            with pytest.raises(StopError):
                cell(run, loader, 7)
        cell(run, loader)
        states.append(final_state(run))
    assert states[0] == states[1]


def test_a_requested_save_waits_for_the_end_of_the_step(tmp_path):
    run = runs_in(tmp_path, when=EverySteps(100))(count=0)
    for step in run.steps(9):
        if step == 4:
            run.save()
        run.count += 1
    assert saved_steps(tmp_path) == [5, 9]
    assert keepstep.load(tmp_path / "ckpt-5")["count"] == 5


def test_a_setting_that_the_script_newly_edits_before_the_loop_is_kept(tmp_path):
    def script(stop_at, lr=None):
        model, optimizer, loader = parts()
        run, rates = runs_in(tmp_path)(model=model, optimizer=optimizer), []
        if lr:
            optimizer.param_groups[0]["lr"] = lr
        for _ in run.epochs(3):
            optimizer.param_groups[0]["lr"] /= 2
            for batch in run.batches(loader):
                if run.step == stop_at:
                    run.manager.wait()
                    return rates
                rates.append(optimizer.param_groups[0]["lr"])
                train(model, optimizer, batch)
        return rates

    assert script(3) == [0.025] * 3
    assert script(7, lr=0.5) == [0.5, 0.5, 0.25, 0.25]
    assert script(11, lr=0.5) == [0.25, 0.25, 0.25, 0.125]


def test_it_says_when_it_undoes_setup_code_and_restores_only_once_otherwise(tmp_path, logged):
    def script(steps, initializes):
        model, optimizer, _ = parts()
        run = keepstep.Run(tmp_path, model=model, optimizer=optimizer)
        if initializes:
            torch.nn.init.zeros_(model[0].weight)
        for _ in run.steps(steps):
            train(model, optimizer, torch.randn(2, 3))
        return [line for line in logged if line.startswith("Restored")]

    script(2, initializes=False)
    assert len(script(4, initializes=False)) == 1
    assert "model/0/weight" not in "".join(logged)
    assert len(script(6, initializes=True)) == 3
    assert "model/0/weight" in "".join(logged)


@pytest.mark.parametrize(
    "name", ["step", "epoch", "log", "manager", "save", "loop", "root", "when"]
)
def test_a_name_that_clashes_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        keepstep.Run(tmp_path, **{name: 0})
    with pytest.raises(ValueError, match=name):
        setattr(keepstep.Run(tmp_path), name, 0)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"'max_keep'.*max_to_keep"):
        keepstep.Run(tmp_path, checkpointing={"max_keep": 1})
    run = keepstep.Run(tmp_path)
    with pytest.raises(TypeError, match=r"run\.steps"):
        run.batches(10)
    with pytest.raises(ValueError, match="at least 0"):
        run.epochs(-1)
    with pytest.raises(TypeError, match="'loss'"):
        run.log(loss=torch.zeros(2))
    with pytest.raises(AttributeError, match="params"):
        _ = run.params


def test_a_managers_run_is_taken_over_at_its_step(tmp_path):
    keepstep.CheckpointManager(keepstep.Checkpoint(x=np.ones(2)), tmp_path).save(7)
    run = keepstep.Run(tmp_path, checkpointing={"partial": True}, x=np.zeros(2))
    assert (list(run.steps(9)), run.x.tolist()) == ([7, 8], [1, 1])


def test_off_the_main_thread_it_works_without_signals(tmp_path):
    thread = threading.Thread(target=counting, args=(tmp_path, 2))
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [1, 6]


def test_the_loops_have_lengths_for_progress_bars(tmp_path):
    run = counting(tmp_path, 2)
    assert [len(run.epochs(5)), len(run.steps(10)), len(run.batches("abcd"))] == [3, 4, 4]


def test_a_loop_that_outlives_its_epoch_raises(tmp_path):
    run = keepstep.Run(tmp_path)
    batches = run.batches("abc")
    with pytest.raises(RuntimeError, match=r"run\.steps"):
        [next(batches) for _ in run.epochs(2)]


def interrupted(folder):
    counting(folder, 1, stop_at=1)
    return keepstep.Run(folder, seen=[])


def test_a_wrapper_that_starts_again_warns(tmp_path):
    run = interrupted(tmp_path / "enumerate")
    with warns("loop-restarts", "enumerate"):
        for _ in run.epochs(1):
            for _ in enumerate(tqdm(run.batches("abc"), disable=True)):
                pass
    for name, wrap in {
        "islice": lambda it: islice(it, 2),
        "zip": lambda it: zip(it, "xyz", strict=False),
    }.items():
        run = interrupted(tmp_path / name)
        with warns("loop-restarts", name):
            [list(wrap(run.batches("abc"))) for _ in run.epochs(1)]


def test_a_script_that_has_lost_its_loop_warns(tmp_path):
    run = interrupted(tmp_path)
    with warns("loop-restarts", "1 steps"):
        list(run.steps(3))


@pytest.mark.parametrize("stop_at", [3, 5])
def test_data_that_is_drawn_anew_warns(tmp_path, stop_at):
    def script(seed, stop_at):
        loader = DataLoader(torch.manual_seed(seed) and torch.randn(10, 3), 2)
        run = runs_in(tmp_path)()
        for _ in run.epochs(2):
            for _ in run.batches(loader):
                if run.step == stop_at:
                    run.manager.wait()
                    return

    script(0, stop_at)
    with warns("data-changed"):
        script(1, None)


def test_a_forgotten_scheduler_is_named_in_the_terms_of_a_run(tmp_path):
    model, optimizer, loader = parts()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    run = runs_in(tmp_path)(model=model, optimizer=optimizer)
    with warns("untracked-object", "Add scheduler=scheduler to the Run"):
        for batch in run.batches(loader):
            train(model, optimizer, batch)
            scheduler.step()


def process_id(_):
    return os.getpid()


@pytest.mark.slow
def test_persistent_workers_last_from_epoch_to_epoch(tmp_path):
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True, collate_fn=process_id)
    run = keepstep.Run(tmp_path)
    assert len({pid for _ in run.epochs(3) for pid in run.batches(loader)}) == 1


def test_each_pass_has_another_order(tmp_path):
    loader = DataLoader(range(30), 30, shuffle=True, generator=torch.Generator().manual_seed(0))
    run, orders = keepstep.Run(tmp_path), []
    for _ in run.epochs(2):
        for data in (loader, loader, DataLoader(range(30), 30, shuffle=True)):
            orders += [tuple(batch.tolist()) for batch in run.batches(data)]
    assert len(set(orders)) == 6


@pytest.mark.parametrize("spike", [4, 6, 7])
@pytest.mark.parametrize("shape", ["epochs", "steps"])
def test_a_loop_follows_a_rollback_and_keeps_an_edit(tmp_path, spike, shape):
    run = runs_in(tmp_path, when=EverySteps(2), blocking=True)(seen=[], scale=1)

    def step(item):
        if run.step == spike and run.scale == 1:
            run.manager.rollback(before=spike - 1)
            run.scale = 2
        else:
            run.seen.append(item)

    if shape == "steps":
        for number in run.steps(9):
            step(number)
        assert run.seen == list(range(9))
    else:
        for epoch in run.epochs(3):
            run.seen.append("top")
            for letter in run.batches("abc"):
                step(f"{epoch}{letter}")
            run.seen.append("end")
        assert run.seen == [x for e in range(3) for x in ("top", f"{e}a", f"{e}b", f"{e}c", "end")]
    assert (run.scale, run.step) == (2, 9)


def test_the_best_epoch_is_saved_and_kept(tmp_path):
    def script(epochs):
        keep = {"keep": Best("val"), "max_to_keep": 1}
        run = keepstep.Run(tmp_path, checkpointing=keep, weights=np.zeros(1))
        for epoch in run.epochs(epochs):
            for _ in run.batches("ab"):
                run.weights += 1
                run.log(loss=torch.ones((), requires_grad=True))
            run.log(val=[5, 3, 4, 6, 3.5, 7][epoch])
        return run.manager.best_checkpoint

    assert script(4) == script(6) == str(tmp_path / "ckpt-4")
    assert keepstep.load(tmp_path / "ckpt-4")["weights"] == 4
    assert saved_steps(tmp_path) == [4, 12]


def test_a_metric_belongs_to_its_own_step_only(tmp_path):
    run = runs_in(tmp_path, when=EverySteps(4), keep=Best("val"), max_to_keep=None)()
    for step in run.steps(9):
        run.log(loss=step)
        if step in (2, 5):
            run.log(val=step)
    metrics = {}
    for path in keepstep.list_checkpoints(tmp_path):
        with keepstep.load_checkpoint(path) as reader:
            metrics[reader.step] = reader.metrics
    assert metrics == {3: {"loss": 2, "val": 2}, 4: {"loss": 3}, 8: {"loss": 7}, 9: {"loss": 8}}


def test_gradients_are_only_in_the_checkpoints_that_need_them(tmp_path):
    scripts.accumulation_across_epochs(runs_in(tmp_path, max_to_keep=None))
    with_gradients = []
    for step in range(1, 9):
        with keepstep.load_checkpoint(tmp_path / f"ckpt-{step}") as reader:
            assert not any(key.startswith("loop/") for key in reader.keys())  # noqa: SIM118
            with_gradients += [step] * any("grad" in key for key in reader.keys())  # noqa: SIM118
    assert with_gradients == [1, 2, 3, 5, 6, 7]


def test_a_loop_that_replaces_its_own_variable_is_told_to_use_the_runs(tmp_path):
    def script(folder, uses_run):
        state = np.zeros(3)
        run = runs_in(folder)(state=state)
        for _ in run.steps(4):
            if uses_run:
                run.state = run.state + 1
            else:
                state = state + 1
        return keepstep.load(folder)["state"].tolist()

    with warns("untracked-object", "run.state in place of state"):
        script(tmp_path / "local", uses_run=False)
    assert script(tmp_path / "advised", uses_run=True) == [4, 4, 4]


def test_the_log_has_each_step_once_after_a_resume(tmp_path):
    def script(stop_at):
        run = runs_in(tmp_path, when=EverySteps(4), max_to_keep=1)()
        for epoch in run.epochs(3):
            for _ in run.batches("abc"):
                run.log(loss=torch.tensor(run.step))
                if run.step == stop_at:
                    run.manager.close()
                    raise StopError
            run.log(val=epoch)

    with pytest.raises(StopError):
        script(5)
    script(None)
    [logged] = as_json("log", tmp_path)["runs"]
    points = {
        name: [(p["last_step"], p["value"]) for p in found]
        for name, found in logged["metrics"].items()
    }
    assert points == {"loss": [(n + 1, n) for n in range(9)], "val": [(3, 0), (6, 1), (9, 2)]}
    assert logged["attempts"][1]["verdict"]["verdict"] == "exact"


def test_a_plain_loader_in_a_generator_warns(tmp_path):
    model, optimizer, loader = parts()

    def forever():
        while True:
            yield from loader

    run, batches = keepstep.Run(tmp_path, model=model, optimizer=optimizer), forever()
    with warns("untracked-object", "run.batches(loader)", "checkpointing="):
        for _ in run.steps(3):
            train(model, optimizer, next(batches))


def test_a_mismatch_says_where_the_keywords_go(tmp_path):
    keepstep.Run(tmp_path).save()
    with pytest.raises(keepstep.MismatchError, match="checkpointing="):
        keepstep.Run(tmp_path, new=np.zeros(2))


def test_a_kill_during_the_first_save_is_no_reason_to_warn(tmp_path):
    (tmp_path / "ckpt-1").mkdir()
    assert keepstep.Run(tmp_path).step == 0
    (tmp_path / ".keepstep").mkdir()  # The run had saved, so something has emptied the folder.
    with pytest.warns(keepstep.KeepstepWarning, match="ckpt-1"):
        keepstep.Run(tmp_path)


def test_a_parameter_group_that_an_epoch_adds_gets_its_state(tmp_path):
    def script(new_run):
        model, _, loader = parts(4)
        optimizer = torch.optim.AdamW(model[3].parameters(), 0.05)
        run = new_run(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            if epoch >= 1 and len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
            for batch in run.batches(loader):
                model.zero_grad()
                train(model, optimizer, batch)
        return run

    def weights(run):
        return {path: value for path, value in final_state(run).items() if "optimizer" not in path}

    assert_resumes_from_each_save(script, tmp_path, weights)


def test_a_mode_that_the_loops_have_left_alone_follows_the_script(tmp_path):
    def modes_in_training(epochs, *, freezes_norm):
        model, optimizer, loader = parts(4)
        run = keepstep.Run(tmp_path, model=model, optimizer=optimizer)
        model[1].train(not freezes_norm)
        for epoch in run.epochs(epochs):
            if epoch == 0:
                model[2].eval()
            for batch in run.batches(loader):
                train(model, optimizer, batch)
        return [module.training for module in model]

    assert modes_in_training(1, freezes_norm=False) == [True, True, False, True]
    assert modes_in_training(2, freezes_norm=True) == [True, False, False, True]


def test_an_evaluation_between_an_interruption_and_the_same_loop_changes_nothing(tmp_path):
    def script(folder, stop_at):
        model, optimizer, loader = parts(8)
        run = keepstep.Run(folder, model=model.eval(), optimizer=optimizer)

        def loop():
            for _ in run.epochs(2):
                model.train()
                for batch in run.batches(loader):
                    train(model, optimizer, batch)
                    if run.step == stop_at:
                        signal.raise_signal(signal.SIGINT)

        if stop_at:
            with pytest.raises(KeyboardInterrupt):
                loop()
            model.eval()
        loop()
        return final_state(run)

    assert script(tmp_path / "interrupted", 5) == script(tmp_path / "unbroken", None)


def with_targets(folder, stop_at=None, *, on_the_run=False):
    model, optimizer, loader = parts(6)
    run = runs_in(folder, blocking=True)(model=model, optimizer=optimizer)
    with contextlib.suppress(StopError):
        for _ in run.epochs(3):
            began, counts, noise = time.time(), torch.zeros(3), torch.randn(6, 3)
            parameters = list(model.parameters())
            if on_the_run:
                run.targets = model(loader.dataset).detach()
            else:
                targets = model(loader.dataset).detach()
            for index in run.batches(range(3)):
                if run.step == stop_at:
                    raise StopError
                rows = slice(2 * index, 2 * index + 2)
                train(
                    model, optimizer, noise[rows] * (run.targets if on_the_run else targets)[rows]
                )
                counts[index] += parameters[0].detach().norm()
                run.log(seconds=time.time() - began)
    return run


def test_an_array_that_the_top_computes_from_the_weights_warns(tmp_path):
    with_targets(tmp_path, 4)
    with warns("untracked-object", "run.targets", paths=["targets"]):
        with_targets(tmp_path, 5)
    assert with_targets(tmp_path, on_the_run=True).step == 9


def test_such_an_array_resumes_exactly_on_the_run(tmp_path):
    expected = final_state(with_targets(tmp_path / "unbroken", on_the_run=True))
    with_targets(tmp_path / "stopped", 4, on_the_run=True)
    assert final_state(with_targets(tmp_path / "stopped", on_the_run=True)) == expected


Pair = namedtuple("Pair", ["count", "total"])


@pytest.mark.parametrize("zero", [0, np.int64(0), np.float32(0)], ids=repr)
@pytest.mark.parametrize(
    "cls",
    [
        Pair,
        dataclasses.make_dataclass("Frozen", Pair._fields, frozen=True),
        dataclasses.make_dataclass("Mutable", Pair._fields),
        SimpleNamespace,
    ],
)
def test_the_top_of_an_epoch_sees_its_counter_in_any_container(tmp_path, cls, zero):
    def script(new_run):
        run = new_run(state=(cls(count=zero, total=np.zeros(5)),))
        for _ in run.epochs(2):
            first = run.state[0].count
            assert (type(run.state[0]), type(first)) == (cls, type(zero))
            for _ in run.batches("ab"):
                (state,) = run.state
                run.state = (cls(count=state.count + 1, total=state.total + first),)
        return run

    assert_resumes_from_each_save(script, tmp_path)


@pytest.mark.parametrize("without", [{}, {"teacher": None}])
def test_a_model_that_a_loop_replaces_needs_a_first_one(tmp_path, without):
    def script(new_run, *, has_first=True):
        model, optimizer, loader = parts(4)
        first = {"teacher": copy.deepcopy(model)} if has_first else without
        run = new_run(model=model, optimizer=optimizer, **first)
        for _ in run.epochs(3):
            run.teacher = copy.deepcopy(model).eval()
            for batch in run.batches(loader):
                train(model, optimizer, batch + run.teacher(batch).detach())
        return run

    with warns("restored-late", "teacher=", paths=["teacher"]):
        script(runs_in(tmp_path / "late"), has_first=False)
    assert_resumes_from_each_save(script, tmp_path)


@pytest.mark.parametrize(
    ("first", "update"),
    [
        (0, lambda total, number: total + torch.ones(3) * number),
        (torch.zeros(1), lambda total, number: total + torch.ones(2, 3) * number),
        (np.zeros(2, int), lambda total, number: total + number / 7),
        (np.zeros(0), np.append),
    ],
    ids=["number", "shape", "dtype", "length"],
)
def test_a_sum_that_the_top_resets_may_change_its_shape(tmp_path, first, update):
    def script(new_run):
        sums = {}
        run = new_run(sums=sums)
        for _ in run.epochs(2):
            run.total, sums["total"] = copy.copy(first), copy.copy(first)
            for number in run.batches([1.0, 2.0, 3.0]):
                run.total, sums["total"] = update(run.total, number), update(sums["total"], -number)
        return run

    assert_resumes_from_each_save(script, tmp_path)


def test_a_token_that_an_epoch_fetches_and_no_state_dict_has_is_not_stored(tmp_path):
    class Client:
        def __init__(self):
            self.token = None

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    often = {"when": keepstep.policies.EverySteps(1), "harmless": "client/token"}
    run = keepstep.Run(tmp_path, checkpointing=often, client=(client := Client()))
    for _ in run.epochs(1):
        client.token = "hunter2"
        for _ in run.steps(3):
            pass
    files = [path for path in tmp_path.glob("ckpt-*/*") if path.is_file()]
    assert files
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
