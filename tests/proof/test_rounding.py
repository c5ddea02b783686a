"""Telling rounding noise from lost state, through a real manager."""

import math
import time

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support.warns import warns

SAVED, LAST = 10, 19
EVERY_TENTH = keepstep.policies.EverySteps(SAVED)
BOTH_PRECISIONS = pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)


def train(run, precision=torch.float32, *, noisy=False, lost=None):
    """Run a job up to step `LAST`. `lost` is the sequence that starts over in a resumed job."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt = Checkpoint(model=model, optimizer=optimizer, step=0)
    with CheckpointManager(ckpt, run, when=EVERY_TENTH) as manager:
        manager.restore_or_initialize()
        while ckpt.step < LAST:
            ckpt.step += 1
            # No counter and no RNG state shows the loss, so only the sampled values can.
            batch = draw(ckpt.step - SAVED * (lost == "batch"), 32, 16)
            mask = draw(100 + ckpt.step - SAVED * (lost == "mask"), 32, 16) > -0.8
            with torch.autocast("cpu", torch.bfloat16, enabled=precision is torch.bfloat16):
                output = model(batch * mask)
            (output - batch[:, :4]).square().mean().backward()
            for param in model.parameters() if noisy else ():
                param.grad *= 1 + torch.finfo(precision).eps * draw(ckpt.step, *param.shape)
            optimizer.step()
            optimizer.zero_grad()
            manager.save(ckpt.step)
    return manager.resume_check


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_a_resume_without_noise_is_exact(run):
    train(run)
    assert train(run).verdict == "exact"


@BOTH_PRECISIONS
def test_noise_is_rounding_and_gives_no_warning(precision, run):
    train(run, precision)
    check = train(run, precision, noisy=True)
    assert check.verdict == "rounding"
    assert check.paths


@BOTH_PRECISIONS
@pytest.mark.parametrize("lost", ["batch", "mask"])
def test_lost_state_shows_under_noise(lost, precision, run):
    train(run, precision)
    with warns("resume-differs"):
        check = train(run, precision, noisy=True, lost=lost)
    assert (check.verdict, check.step) == ("differs", SAVED + 1)


def loop(run, change, **values):
    """Run a job in which each step moves some weights and then calls `change`."""
    ckpt = Checkpoint(weights=np.zeros(32), step=0, **values)
    with CheckpointManager(ckpt, run, when=EVERY_TENTH) as manager:
        manager.restore_or_initialize()
        while ckpt.step < LAST:
            ckpt.step += 1
            ckpt.weights += 1
            change(ckpt)
            manager.save(ckpt.step)
    return manager.resume_check


def after_the_save(name, value):
    """Return a change that gives an attribute of the checkpoint a value, after step `SAVED`."""
    new = np.full(32, value) if name == "weights" else value
    return lambda ckpt: ckpt.step > SAVED and setattr(ckpt, name, new)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["weights", "loss"])
class TestValuesThatAreNotFinite:
    def test_in_both_runs_are_equal(self, name, value, run):
        checks = [loop(run, after_the_save(name, value), loss=9.0) for _ in range(2)]
        assert checks[1].verdict == "exact"

    @pytest.mark.parametrize("order", [1, -1], ids=["interrupted", "resumed"])
    def test_in_one_run_differ(self, name, value, order, run):
        first, second = (value, 50.0)[::order]
        loop(run, after_the_save(name, first), loss=9.0)
        with warns("resume-differs", paths=[name]):
            assert loop(run, after_the_save(name, second), loss=9.0).verdict == "differs"


def test_a_best_loss_that_starts_at_infinity_is_compared(run):
    def reaching(loss):
        return lambda ckpt: setattr(ckpt, "best", loss if ckpt.step > SAVED else math.inf)

    loop(run, reaching(500.0), best=math.inf)
    with warns("resume-differs", paths=["best"]):
        loop(run, reaching(400.0), best=math.inf)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_tracked_elapsed_time_is_no_difference(accumulates, run):
    def timed(began):
        def change(ckpt):
            ckpt.elapsed = time.time() - began
            if accumulates and ckpt.step % 2:  # This step leaves the weights as they were.
                ckpt.weights -= 1

        return change

    checks = [loop(run, timed(time.time() - offset), elapsed=0.0) for offset in (0, 100)]
    assert checks[1].verdict == "exact"


def test_a_tracked_learning_rate_is_a_difference(run):
    loop(run, lambda ckpt: setattr(ckpt, "lr", 1e-4 * ckpt.step), lr=0.0)
    with warns("resume-differs", paths=["lr"]):
        loop(run, lambda ckpt: setattr(ckpt, "lr", 1e-4 * (ckpt.step - SAVED)), lr=0.0)
