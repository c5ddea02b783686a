"""Which changing attributes of a callback get a warning. `test_start_hooks.py` has the trainers."""

import random
import time

import pytest
import torch

from keepstep.checks.untracked_state.callback_state import matters


class Stopping:
    def on_evaluate(self, control, loss):
        self.last = loss
        if loss < self.best:
            self.best, self.bad = loss, 0
        else:
            self.bad += 1
        control.should_training_stop = self.bad > 3


class Warming:
    def on_epoch_begin(self, epoch):
        self.epoch, self.seen = epoch, []
        if epoch == 2:
            self.is_late = True

    def on_step_begin(self):
        self.began = time.time()

    def on_step_end(self, optimizer, loss):
        self.seen.append(loss)
        self.took = time.time() - self.began
        optimizer.param_groups[0]["lr"] = self.epoch * len(self.seen) * self.is_late


class Timing:
    def on_step_end(self, logs):
        self.total += time.time() - self.last
        self.last, self.loss, logs["total"] = time.time(), torch.tensor(1.0), self.total


class Holding:
    def __init__(self):
        self.mean, self.rng, self.outputs = torch.ones(1), random.Random(), [torch.ones(2)]
        self.state = {"mean": torch.ones(2)}


class Saving(Stopping):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = self.best


@pytest.mark.parametrize(
    ("cls", "reported", "quiet"),
    [
        (Stopping, "best bad", "last"),
        (Warming, "seen is_late", "epoch began took"),
        (Timing, "", "total last loss"),
        (Holding, "mean rng outputs state", ""),
        (Saving, "bad", "best"),
    ],
)
def test_only_state_that_a_resume_would_miss_matters(cls, reported, quiet):
    names = [*reported.split(), *quiet.split()]
    assert [name for name in names if matters(cls(), name)] == reported.split()
