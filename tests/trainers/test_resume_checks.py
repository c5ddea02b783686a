"""A trainer's run that stops some steps after a save checks its own resume."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import transformers

from keepstep.integrations.lightning import ExactResume
from tests.support.warns import ignoring, warns
from tests.trainers import with_lightning, with_trainer
from tests.trainers.with_trainer import KilledError


def average(model, into):
    with torch.no_grad():
        for mean, weight in zip(into.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.5)


def train(folder, stop=None, *, has_ema=False, tracks_ema=False, **changes):
    """Saves at step 3 of 8, and evaluates at each. Returns the verdict."""
    stopping = transformers.EarlyStoppingCallback(100)
    usual = {"save_steps": 3, "eval_strategy": "steps", "eval_steps": 1}
    more = {"callbacks": [stopping, with_trainer.Kill(stop)]} | changes.pop("more", {})
    trainer = with_trainer.build(folder, more=more, metric_for_best_model="loss", **usual | changes)
    if has_ema:
        ema = copy.deepcopy(trainer.model)
        trainer.tracked |= {"ema": ema} if tracks_ema else {}

        class Averaging(transformers.TrainerCallback):
            def on_step_end(self, *_, model, **__):
                average(model, into=ema)

        trainer.add_callback(Averaging())
    trainer.train(resume_from_checkpoint=True)
    return trainer.checkpoint_manager.resume_check


def interrupted(job, *arguments, **how):
    with pytest.raises(KilledError):
        job(*arguments, **how)


@pytest.mark.parametrize(
    ("how", "stop", "last_compared"),
    [
        ({}, 5, 5),
        ({"save_strategy": "epoch"}, 7, 6),
        ({"save_steps": 4}, 7, 6),
        ({"has_ema": True, "tracks_ema": True}, 5, 5),
        ({"more": {"checkpointing": {"blocking": False}}}, 5, 5),
    ],
    ids=["steps", "after an epoch", "before an epoch's end", "average", "background"],
)
def test_an_intact_trainer_is_exact(how, stop, last_compared, run):
    interrupted(train, run, stop, **how)
    check = train(run, **how)
    assert (check.verdict, check.step) == ("exact", last_compared)


def test_a_trainer_names_an_average_in_a_variable(run):
    interrupted(train, run, 5, has_ema=True)
    with warns("resume-differs", "trainer.tracked", "= ema"):
        check = train(run, has_ema=True)
    assert (check.verdict, check.step, check.paths) == ("differs", 4, ("ema",))


def test_a_trainer_that_skips_no_data_is_unchecked(run):
    interrupted(train, run, 5)
    assert train(run, ignore_data_skip=True).verdict == "unchecked"


class Stop(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise KilledError


def fit(folder, resume=None, stop=None, *, more=list, saves=None, **how):
    """An epoch has 3 steps, and the run saves at step 4 of 9. Returns the verdict."""
    trainers = []

    class Find(pl.Callback):
        def setup(self, trainer, *_, **__):
            trainers.append(trainer)

    # These are variables of the script, and Lightning saves them in its own way.
    stopping, timer = pl.callbacks.EarlyStopping("val_loss", patience=9), pl.callbacks.Timer()
    with_lightning.fit(
        folder,
        resume,
        saves={"every_n_train_steps": 4, "save_last": True} | (saves or {}),
        callbacks=lambda: [Find(), Stop(stop), stopping, timer, *more()],
        max_epochs=3,
        **how,
    )
    return next(one for one in trainers[0].callbacks if isinstance(one, ExactResume)).resume_check


@pytest.mark.parametrize("name", ["last.ckpt", "step=4.ckpt"])
@pytest.mark.parametrize("save_last", [True, "link"])
def test_each_save_of_a_step_of_an_intact_fit_is_exact(name, save_last, run):
    interrupted(fit, run, stop=7, saves={"save_last": save_last})
    check = fit(run, run / name, saves={"save_last": save_last})
    assert (check.verdict, check.step) == ("exact", 6)


class Cooling(with_lightning.Net):
    def __init__(self):
        super().__init__()
        self.temperature = 4.0

    def loss(self, batch):
        self.temperature *= 0.8
        return super().loss(batch * self.temperature)


class SavedCooling(Cooling):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]


@ignoring("untracked-state")
def test_a_fit_names_a_lost_attribute_and_its_advice_works(run):
    interrupted(fit, run / "a", stop=7, module=Cooling)
    with warns("resume-differs", "module.temperature", "on_save_checkpoint"):
        check = fit(run / "a", "last", module=Cooling)
    assert (check.verdict, check.step) == ("differs", 5)
    interrupted(fit, run / "b", stop=7, module=SavedCooling)
    assert fit(run / "b", "last", module=SavedCooling).verdict == "exact"


class Averaging(pl.Callback):
    def __init__(self):
        self.ema = with_lightning.Net().layers

    def on_train_batch_end(self, trainer, module, *_):
        average(module.layers, into=self.ema)


def test_a_fit_notices_a_callbacks_lost_average(run):
    interrupted(fit, run, stop=7, more=lambda: [Averaging()])
    with warns("resume-differs", "Averaging/ema"):
        assert fit(run, "last", more=lambda: [Averaging()]).verdict == "differs"


class OneScheduler(with_lightning.Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def test_weight_averaging_that_resumes_in_mid_epoch_is_exact(run):
    swa = pl.callbacks.StochasticWeightAveraging
    how = {"module": OneScheduler, "more": lambda: [swa(0.01, swa_epoch_start=1)]}
    interrupted(fit, run, stop=7, **how)
    assert fit(run, "last", **how).verdict == "exact"


def test_a_fit_from_another_folder_is_unchecked(run):
    interrupted(fit, run / "a", stop=7)
    assert fit(run / "b", run / "a" / "last.ckpt").verdict == "unchecked"


def test_a_save_of_only_weights_does_not_end_the_probes(run):
    def weights():
        return [
            pl.callbacks.ModelCheckpoint(
                run / "weights", every_n_train_steps=5, save_weights_only=True
            )
        ]

    interrupted(fit, run, stop=7, more=weights)
    check = fit(run, run / "step=4.ckpt", more=weights)
    assert (check.verdict, check.step) == ("exact", 6)
