"""Leaving a `Run`'s loop early: by `break`, by `return`, through a wrapper, or by an exception."""

import io
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from tqdm import tqdm

import keepstep
from keepstep.policies import EverySteps
from tests.loop.scripts import parts, train
from tests.loop.support import final_state, runs_in
from tests.support.command import as_json
from tests.support.warns import ignoring, warns


class StopError(Exception):
    pass


def failing():
    yield "a"
    raise StopError


def passing_on(items):
    yield from items


def with_a_bar(loop):
    return tqdm(loop, file=io.StringIO())


@pytest.mark.parametrize("wrap", [iter, with_a_bar, passing_on])
@pytest.mark.parametrize("where", ["call", "raise", "plain loop", "loader", "finally", "generator"])
def test_no_exception_is_taken_for_a_break(tmp_path, wrap, where):
    def epochs(run, where):
        for _ in wrap(run.epochs(3)):
            for _ in run.batches(failing() if where == "loader" else "ab"):
                pass
            run.done += 1
            list(failing() if where == "call" else "")
            for _ in failing() if where == "plain loop" else "":
                pass
            if where == "raise":
                raise StopError
            try:
                list(failing() if where == "finally" else "")
            finally:
                run.done += 0

    def as_generator(run):
        for epoch in wrap(run.epochs(3)):
            list(run.batches("ab"))
            run.done += 1
            yield epoch
            list(failing())

    run = keepstep.Run(tmp_path, done=0)
    with pytest.raises(StopError):
        for _ in as_generator(run) if where == "generator" else [epochs(run, where)]:
            pass
    run = keepstep.Run(tmp_path, checkpointing={"harmless": "data-position"}, done=0)
    epochs(run, "")
    assert (run.done, run.step) == (3, 6)


def at_the_bottom(run, loader, args):
    for _ in run.epochs(9):
        run.optimizer.param_groups[0]["lr"] *= 0.5
        for index, batch in enumerate(run.batches(loader)):
            train(run.model, run.optimizer, batch * index)
            run.updates += 1
            if run.updates >= args.limit:
                break
        print("The epoch has ended after", run.updates, "updates")
        if run.updates >= args.limit:
            break
        run.optimizer.param_groups[0]["weight_decay"] *= 2


def at_the_top(run, loader, args):
    done = False
    for _ in run.epochs(9):
        run.optimizer.param_groups[0]["lr"] *= 0.5
        for batch in with_a_bar(run.batches(loader)):
            if run.step == args.limit:
                done = True
                break
            train(run.model, run.optimizer, batch)
        if done:
            break


def by_return(run, loader, args):
    config = {"limit": args.limit}
    for _ in run.epochs(9):
        for batch in run.batches(loader):
            train(run.model, run.optimizer, batch)
            if run.step + 1 == config["limit"]:
                return


def with_a_kept_bar(run, loader, args):
    for _ in run.epochs(9):
        bar = with_a_bar(enumerate(run.batches(loader)))
        for index, batch in bar:
            train(run.model, run.optimizer, batch * index)
            run.updates += 1
            if run.updates == args.limit:
                break
        else:
            continue
        break


def out_of_steps(run, _, args):
    limit = args.limit
    for step in run.steps(99):
        train(run.model, run.optimizer, torch.randn(2, 3))
        if step + 1 == limit:
            break
        if step < 0:
            return


def out_of_epochs_alone(run, _, args):
    for epoch in run.epochs(99):
        train(run.model, run.optimizer, torch.randn(2, 3))
        if epoch + 1 == args.limit:
            break


def through_islice(run, _, args):
    for _ in islice(run.steps(99), args.limit - run.step):
        train(run.model, run.optimizer, torch.randn(2, 3))


def through_zip(run, _, args):
    for _ in zip(run.steps(99), range(run.step, args.limit), strict=False):
        train(run.model, run.optimizer, torch.randn(2, 3))


def through_zip_as_the_last(run, _, args):
    for _ in zip(range(run.step, args.limit), run.steps(99), strict=False):
        train(run.model, run.optimizer, torch.randn(2, 3))


LIMITED = [
    at_the_bottom,
    at_the_top,
    by_return,
    with_a_kept_bar,
    out_of_steps,
    out_of_epochs_alone,
]


@pytest.mark.parametrize("first_limit", [5, 7])
@pytest.mark.parametrize("loop", LIMITED)
def test_a_break_between_steps_saves_and_a_raised_limit_continues(
    tmp_path, loop, first_limit, logged
):
    def script(folder, limit):
        model, optimizer, loader = parts()
        run = keepstep.Run(tmp_path / folder, model=model, optimizer=optimizer, updates=0)
        loop(run, loader, SimpleNamespace(limit=limit))
        assert run.manager.latest_checkpoint.endswith(f"ckpt-{limit}")
        return final_state(run)

    assert script("a", first_limit) == script("a", first_limit)
    assert "has already left" in "".join(logged)
    assert script("a", 12) == script("unbroken", 12)
    assert {one["ended"] for one in as_json("log", tmp_path / "a")["runs"][0]["attempts"]} == {
        "closed"
    }


# keepstep cannot know that these wrappers allow for the steps that have been made.
@ignoring("loop-restarts")
@pytest.mark.parametrize("loop", [through_islice, through_zip, through_zip_as_the_last])
def test_a_wrapper_that_ends_the_loop_counts_its_steps(tmp_path, loop):
    def script(folder, limit):
        model, optimizer, _ = parts()
        run = keepstep.Run(tmp_path / folder, model=model, optimizer=optimizer)
        loop(run, None, SimpleNamespace(limit=limit))
        assert run.manager.latest_checkpoint.endswith(f"ckpt-{limit}")
        return final_state(run)

    script("a", 5)
    assert script("a", 12) == script("unbroken", 12)


def test_a_limit_for_each_epoch_still_holds_when_the_run_goes_on(tmp_path):
    def script(last_epoch):
        run = keepstep.Run(tmp_path, seen=[])
        for epoch in run.epochs(9):
            for letter in run.batches("abcd"):
                run.seen.append(letter)
                if letter == "b":
                    break
            if epoch == last_epoch:
                break
        return "".join(run.seen)

    assert [script(0), script(2)] == ["ab", "ababab"]


def test_an_edited_condition_continues_the_run(tmp_path):
    for step in keepstep.Run(tmp_path).steps(9):
        if step == 3:
            break
    for expected in ([4, 5], []):
        seen = []
        for step in keepstep.Run(tmp_path).steps(9):
            seen.append(step)
            if step == 5:
                break
        assert seen == expected


@pytest.mark.parametrize("wrap", [iter, enumerate, with_a_bar, passing_on])
@pytest.mark.parametrize("at_top", [False, True])
def test_early_stopping_finishes_the_run(tmp_path, wrap, at_top):
    def script(epochs, patience):
        run = keepstep.Run(tmp_path, bad=0)
        for _ in wrap(run.epochs(epochs)):
            if at_top and run.bad >= patience:
                break
            list(run.batches("ab"))
            run.bad += 1
            if not at_top and run.bad >= patience:
                break
            run.log(bad=run.bad)
        assert keepstep.load(tmp_path)["bad"] == run.epoch
        return run.step

    assert [script(10, 2), script(10, 2), script(10, 3)] == [4, 4, 6]


@pytest.mark.parametrize("loop", ["steps", "epochs"])
def test_a_break_within_a_step_saves_nothing(tmp_path, loop):
    def script(stop_at):
        run = runs_in(tmp_path)(halves=0)
        for step in getattr(run, loop)(6):
            run.halves += 1
            if step == stop_at:
                break
            run.halves += 1
        return run

    script(3)
    assert keepstep.load(tmp_path)["halves"] == 6
    assert script(None).halves == 12


def test_a_break_that_skips_an_else_branch_is_within_the_step(tmp_path):
    run = runs_in(tmp_path)(halves=0)
    for _ in run.epochs(2):
        for letter in run.batches("abc"):
            run.halves += 1
            if letter == "b":
                break
            run.halves += 1
        break
    assert keepstep.load(tmp_path)["halves"] == 2


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_save_after_a_break_within_a_step_finishes_the_run(tmp_path, is_kept):
    def script():
        run = keepstep.Run(tmp_path, count=0)
        steps = enumerate(run.steps(100)) if is_kept else None
        for step, _ in steps or enumerate(run.steps(100)):
            run.count += 1
            if step == 4:
                break
            run.log(count=run.count)
        run.count *= 2
        run.save()
        return run

    assert [script().count, script().count, keepstep.load(tmp_path)["count"]] == [10, 10, 10]


def test_a_loop_that_a_zip_ends_saves(tmp_path):
    run = keepstep.Run(tmp_path)
    for _ in zip(run.steps(99), run.batches("abcd"), strict=False):
        pass
    assert run.manager.latest_checkpoint.endswith("ckpt-4")


def test_a_count_that_ends_the_loop_warns_until_it_is_tracked(tmp_path):
    def forgetful(run):
        bad = 0
        for _ in run.epochs(9):
            bad += 1  # noqa: SIM113
            if bad == 3:
                break

    def copied(run):
        bad = run.bad
        for _ in run.epochs(9):
            run.bad = bad = bad + 1
            bad += 0
            if bad == 3:
                break

    with warns("untracked-object", paths=["bad"]):
        forgetful(keepstep.Run(tmp_path / "forgetful"))
    run = keepstep.Run(tmp_path / "copied", bad=0)
    run.manager.preempt()
    with pytest.raises(SystemExit):
        copied(run)
    copied(run := keepstep.Run(tmp_path / "copied", bad=0))
    assert run.epoch == 3


def test_a_hidden_count_saves_only_whole_updates(tmp_path):
    def script(folder, stop_at):
        model, optimizer, loader = parts(18)
        run = runs_in(tmp_path / folder, when=EverySteps(1))(model=model, optimizer=optimizer)
        for index, batch in enumerate(with_a_bar(run.batches(loader))):
            model(batch).sum().backward()
            if run.step == stop_at:
                run.manager.preempt()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return final_state(run)

    with pytest.raises(SystemExit):
        script("a", 3)
    with warns("loop-restarts", "after 6 iterations"):
        resumed = script("a", None)
    assert resumed == script("unbroken", None)
