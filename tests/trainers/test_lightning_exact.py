"""With ExactResume, a fit resumes on the same bits from wherever Lightning saves."""

import datetime
import os
import signal
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

import keepstep
from keepstep.integrations.lightning import ExactResume, KeepstepIO, private
from tests.support.compare import assert_same
from tests.support.versions import has, needs
from tests.support.warns import warns
from tests.trainers.with_lightning import (
    EPOCH_END,
    QUIET,
    Estimating,
    Net,
    Samples,
    SavingEachBatch,
    Training,
    assert_resumes_from_each_save,
    fit,
    loaders,
    streams,
)

EACH_BATCH = {"train_time_interval": datetime.timedelta(microseconds=1)}
VALIDATION_END = {"every_n_epochs": 1, "save_on_train_epoch_end": False}


class ByTrainingLoss(Net):
    monitor = "loss_epoch"


class ByMetric(Net):
    monitor = "mean"


class WithHooks(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("trace", torch.zeros(()))

    def note(self, *_):
        self.trace.mul_(0.9).add_(torch.rand(()))

    on_train_epoch_end = on_train_batch_start = on_train_batch_end = note

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note()

    def on_train_epoch_start(self):
        self.note()
        self.layers[1].train(self.current_epoch == 0)
        self.layers[0].requires_grad_(self.current_epoch == 0)


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 1, sparse=True)

    def loss(self, batch):
        return super().loss(batch) + self.table((batch[:, 0] > 1).long()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Reloading(Net):
    def train_dataloader(self):
        return DataLoader(Samples(8 + 2 * self.current_epoch), 2, shuffle=True)

    def val_dataloader(self):
        return loaders()[1]


class OfOtherPackage(Training, pytorch_lightning.LightningModule):
    pass


def two_loaders():
    return {"long": loaders()[0], "short": DataLoader(Samples(6), 2, shuffle=True)}, loaders()[1]


def with_workers():
    lasting = {"num_workers": 1, "persistent_workers": True}
    return DataLoader(Samples(), 2, True, **lasting), DataLoader(Samples(4, False), 2, **lasting)


def each_batch():
    return [SavingEachBatch()]


FITS = {
    "steps": {},
    "each batch": {"callbacks": each_batch, "saves": EPOCH_END},
    "validation's end": {"saves": VALIDATION_END, "val_check_interval": 2},
    "validation within": {"val_check_interval": 2},
    "training loss": {"module": ByTrainingLoss, "callbacks": each_batch, "saves": EPOCH_END},
    "metric": {"module": ByMetric, "callbacks": each_batch, "saves": EPOCH_END},
    "hooks": {"module": WithHooks, "callbacks": each_batch, "saves": VALIDATION_END},
    "manual": {"module": Manual, "callbacks": each_batch, "accumulate_grad_batches": 1},
    "sparse gradients": {"module": Sparse, "callbacks": each_batch, "saves": EPOCH_END},
    "stream": {"data": streams, "callbacks": each_batch, "saves": EPOCH_END},
    "estimating": {"module": Estimating},
    "estimating a stream": {"module": Estimating, "data": streams, "max_steps": 5},
    "reloading": {"module": Reloading, "data": tuple, "reload_dataloaders_every_n_epochs": 1},
    "two loaders": {"data": two_loaders, "callbacks": each_batch, "saves": EPOCH_END},
    "workers": {"data": with_workers, "saves": {"every_n_train_steps": 2}},
    "limit": {"limit_train_batches": 3, "max_epochs": 3},
    "max_steps": {"max_steps": 5, "max_epochs": None},
    "progress bar": {"enable_progress_bar": True},
    "other package": {"module": OfOtherPackage, "package": pytorch_lightning},
    "no plugin": {"plugins": []},
    "scheduled accumulation": {
        "callbacks": lambda: [callbacks.GradientAccumulationScheduler({0: 2, 1: 3})],
        "accumulate_grad_batches": 1,
    },
    "stops early": {
        "callbacks": lambda: [callbacks.EarlyStopping("val_loss", mode="max", patience=1)],
        "saves": EPOCH_END,
        "max_epochs": 20,
    },
}
if has("lightning", "2.6"):
    FITS["averaging"] = {"callbacks": lambda: [callbacks.EMAWeightAveraging(decay=0.5)]}


@pytest.mark.parametrize("kind", FITS)
def test_a_fit_resumes_from_each_save(kind, run):
    assert_resumes_from_each_save(run, **FITS[kind])


def test_saves_in_the_background_resume_too(run):
    unbroken = fit(run / "a", plugins=[AsyncCheckpointIO(KeepstepIO())])
    assert private.async_io_copies(lightning.Trainer(**QUIET)) == has("lightning", "2.6")
    assert_same(fit(run / "b", run / "a/step=2.ckpt", seed=1), unbroken)


class Pausing(callbacks.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 4


@pytest.mark.parametrize("stop", [{"max_steps": 4}, {"callbacks": lambda: [Pausing()]}])
@pytest.mark.parametrize("saves", [EPOCH_END, {"every_n_train_steps": 2}])
def test_a_fit_that_was_stopped_within_an_epoch_goes_on_from_there(stop, saves, run):
    saves = saves | {"save_last": True}
    assert fit(run / "b", saves=saves, **stop)[2] == 4
    assert_same(fit(run / "b", "last", seed=1, saves=saves), fit(run / "a"))


@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
def test_slurms_signal_waits_until_a_step_has_ended(hook, run):
    class Signalled(Net):
        def loss(self, batch):
            is_there = self.global_step == 3 and self.training == (hook == "training_step")
            if is_there and not (run / "b/hpc_ckpt_1.ckpt").exists():
                signal.raise_signal(signal.SIGUSR1)
            return super().loss(batch)

    job = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    requeue = "lightning.pytorch.trainer.connectors.signal_connector.call"
    with mock.patch.dict(os.environ, job), mock.patch(requeue, return_value=0) as scontrol:
        unbroken = fit(run / "b", module=Signalled, plugins=[KeepstepIO(), SLURMEnvironment()])
    assert scontrol.call_count == 1
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert_same(fit(run / "c", run / "b/hpc_ckpt_1.ckpt", seed=1), unbroken)


@needs("lightning", "2.6")
def test_a_save_in_the_middle_of_a_step_is_told_of(run):
    class Failing(Net):
        def on_before_optimizer_step(self, optimizer):
            assert self.global_step < 2

    with pytest.raises(AssertionError):
        fit(run, module=Failing, saves={"save_on_exception": True, "save_last": True})
    with warns("saved-mid-step"):
        assert fit(run, "last")[2] == 6


def test_a_checkpoint_from_before_the_callback_is_told_of(run):
    keep = callbacks.ModelCheckpoint(run, save_last=True)
    trainer = lightning.Trainer(max_epochs=1, plugins=[KeepstepIO()], callbacks=[keep], **QUIET)
    trainer.fit(Net(), *loaders())
    with warns("state-not-saved", "ExactResume"):
        fit(run, "last")


def test_an_attribute_that_changes_unsaved_is_told_of(run):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.count, self.outputs = 0, []

        def on_train_batch_start(self, *_):
            self.count += 1
            self.outputs.append(self.count)

    class Saving(Counting):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = self.count

    class SavingSomethingElse(Counting):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["outputs"] = len(self.outputs)

    with warns("untracked-state", "harmless=['count']"):
        fit(run / "a", module=Counting)
    fit(run / "b", module=Saving)
    with warns("untracked-state", paths=["count"]):
        fit(run / "d", module=SavingSomethingElse)
    both = [ExactResume(harmless="count"), callbacks.ModelCheckpoint(run / "c")]
    lightning.Trainer(max_epochs=2, callbacks=both, **QUIET).fit(Counting(), *loaders())


def test_nothing_is_left_on_the_trainer_and_it_can_go_on(run):
    trainer = lightning.Trainer(
        max_epochs=1,
        default_root_dir=run,
        plugins=[KeepstepIO()],
        callbacks=[ExactResume()],
        **QUIET,
    )
    trainer.fit(model := WithHooks(), *loaders())
    trainer.save_checkpoint(run / "final.ckpt")
    trainer.validate(model, loaders()[1], ckpt_path=run / "final.ckpt", verbose=False)
    parts = trainer, model, trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop
    assert [name for part in parts for name in vars(part) if hasattr(type(part), name)] == []
    resumed = fit(run / "b", run / "final.ckpt", module=WithHooks, accumulate_grad_batches=1)
    assert resumed[2] == 10


@pytest.mark.parametrize("hook", ["_should_check_val_fx", "on_advance_end", "_should_accumulate"])
def test_a_version_that_lacks_a_hook_is_refused(hook, monkeypatch, run):
    assert f"fit_loop.epoch_loop.{hook}" in private.HOOKS
    monkeypatch.delattr(lightning.pytorch.loops._TrainingEpochLoop, hook)
    with pytest.raises(keepstep.UnsupportedError, match=f"{hook}.*lightning=="):
        fit(run)
