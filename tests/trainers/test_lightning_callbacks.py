"""A fit resumes exactly from each of its saves with Lightning's callbacks, and with its tuner."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner

import keepstep
from keepstep.integrations.lightning import ExactResume, KeepstepIO
from keepstep.integrations.lightning.fit import Fit
from tests.support.compare import assert_same
from tests.support.warns import warns
from tests.trainers.cases.with_lightning import CALLBACKS, Plain, Sized, halve_rate, of, pruning
from tests.trainers.with_lightning import (
    EPOCH_END,
    QUIET,
    Net,
    SavingEachBatch,
    assert_resumes_from_each_save,
    fit,
    loaders,
    streams,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|SWA is currently)")
PRUNING = {"pruning_fn": "l1_unstructured", "amount": 0.2}
STATEFUL = (
    *("BackboneFinetuning", "BaseFinetuning", "BatchSizeFinder", "LambdaCallback"),
    *("LearningRateFinder", "ModelPruning", "StochasticWeightAveraging"),
)
FITS = {name: CALLBACKS[name] for name in STATEFUL} | {
    "pruning with no reset": pruning(use_lottery_ticket_hypothesis=False, **PRUNING),
    "pruning that keeps its masks": pruning(make_pruning_permanent=False, **PRUNING),
    "pruning after validation": pruning(prune_on_train_epoch_end=False, **PRUNING),
    "pruning whole rows": pruning("random_structured", (), ["weight"], False, 0.2, pruning_dim=0),
    "averaging with no batch norm": of(
        "StochasticWeightAveraging",
        0.01,
        2,
        annealing_epochs=2,
        module=type(
            "NoNorm", (Net,), {"lr": 0.05, "configure_optimizers": Plain.configure_optimizers}
        ),
    ),
}


@pytest.mark.parametrize("kind", FITS)
def test_a_fit_resumes_from_each_save(kind, run):
    case = {"max_epochs": 3, "saves": EPOCH_END} | FITS[kind]
    case["callbacks"] = lambda: [*FITS[kind]["callbacks"](), SavingEachBatch()]
    assert_resumes_from_each_save(run, **case)


def test_pruned_weights_stay_pruned_when_a_start_hook_makes_the_fit_restore_again(run):
    class Shrinking(Net):
        def on_train_epoch_start(self):
            next(self.parameters()).data.mul_(0.9)

    case = pruning(module=Shrinking, use_lottery_ticket_hypothesis=False, **PRUNING)
    assert_resumes_from_each_save(run, **case)


def test_spike_detection_keeps_its_running_mean(run):
    def window(folder, resume=None):
        detection = callbacks.SpikeDetection(window=9, rtol=1e6)
        fit(folder, resume, callbacks=lambda: [detection])
        return detection.running_mean.compute()

    unbroken = window(run / "a")
    assert_same(window(run / "b", run / "a/step=4.ckpt"), unbroken)


def test_a_save_among_the_start_hooks_resumes_before_them(run):
    def save(trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/start={trainer.current_epoch}.ckpt")

    def hooks():
        return [callbacks.LambdaCallback(on_train_epoch_start=one) for one in (halve_rate, save)]

    assert_resumes_from_each_save(run, callbacks=hooks)
    assert not list((run / "step=4").glob("start=*"))  # The hook ran again, but did not save.


def test_an_attribute_that_each_epochs_start_sets_is_not_reported(run):
    class Annealing(Net):
        def on_train_epoch_start(self):
            self.layers[1].p = 0.1 * self.current_epoch

    class Setting(callbacks.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.layers[1].p = 0.1 * trainer.current_epoch

    assert_resumes_from_each_save(run / "module", module=Annealing)
    assert_resumes_from_each_save(run / "callback", callbacks=lambda: [Setting()])


@pytest.mark.parametrize(
    ("search", "module", "length"),
    [("lr_find", Plain, {"num_training": 15}), ("scale_batch_size", Sized, {"max_trials": 1})],
)
def test_the_tuner_is_no_part_of_the_run(search, module, length, run):
    def tune_and_fit(folder, epochs):
        torch.manual_seed(0)
        saves = callbacks.ModelCheckpoint(folder, save_last=True)
        trainer = lightning.Trainer(
            plugins=[KeepstepIO()],
            callbacks=[ExactResume(), saves],
            default_root_dir=folder,
            max_epochs=epochs,
            accelerator="cpu",
            **QUIET,
        )
        model, data = module(), loaders() if module is Plain else ()
        getattr(Tuner(trainer), search)(model, *data, **length)
        trainer.fit(model, *data, ckpt_path="last")
        return model.state_dict()

    tune_and_fit(run / "b", 1)
    assert_same(tune_and_fit(run / "b", 2), tune_and_fit(run / "a", 2))
    assert not list((run / "b").glob(".*.ckpt"))
    assert keepstep.load(run / "b/last.ckpt", select="epoch") == 1


def test_a_checkpoint_from_before_start_hooks_were_recorded_resumes(run, monkeypatch):
    def capture_as_before(self, capture=Fit.capture):
        state = capture(self)
        del state["began_with"], state["callbacks"]
        state["counters"].pop("validation_loaded_in", None)
        for own in state["ranks"]:
            del own["replays"], own["fetching"]
        return state

    monkeypatch.setattr(Fit, "capture", capture_as_before)
    assert_resumes_from_each_save(run, data=streams, **CALLBACKS["LambdaCallback"])
    fit(run / "pruned", **CALLBACKS["ModelPruning"])
    with warns("state-not-saved", "ModelPruning"):
        fit(run / "resumed", run / "pruned/step=4.ckpt", **CALLBACKS["ModelPruning"])


def test_a_checkpoint_that_is_replaced_before_its_second_read_is_refused(run):
    class Replacing(Net):
        def on_train_epoch_start(self):
            next(self.parameters()).data.mul_(0.9)

        def on_train_start(self):
            if self.global_step:
                keepstep.delete(run / "step=1.ckpt")
                (run / "step=2.ckpt").rename(run / "step=1.ckpt")

    fit(run, module=Replacing)
    with pytest.raises(keepstep.MismatchError, match="had step 1.*now has step 2"):
        fit(run, run / "step=1.ckpt", module=Replacing)


class Logging(Net):
    def on_train_epoch_start(self):
        self.mean.reset()
        self.log("drawn", torch.rand(()))
        self.layers[1].p = float(self.trainer.callback_metrics.get("val_loss", 1)) % 0.5


class Restarting(Net):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class Rescheduling(Plain):
    def on_train_epoch_start(self):
        config = self.trainer.lr_scheduler_configs[0]
        config.scheduler = torch.optim.lr_scheduler.LinearLR(self.trainer.optimizers[0])
        config.interval = "step"


@pytest.mark.parametrize("module", [Logging, Restarting, Rescheduling])
def test_a_start_hook_may_log_read_metrics_and_replace_optimizers(module, run):
    assert_resumes_from_each_save(run, module=module, max_epochs=3, val_check_interval=2)
