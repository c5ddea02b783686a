"""An edited learning rate is reported when a fit resumes, and `keep_live` keeps it."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from keepstep.integrations.lightning import ExactResume, KeepstepIO
from tests.support.codes import ours
from tests.support.warns import warns
from tests.trainers.with_lightning import QUIET

SCHEDULES = {
    "none": None,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9, eta_min=0.01),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 20),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, 2, 0.5)],
        [2],
    ),
}
KEPT = ["optimizer/param_groups/*/*lr", "scheduler/*lr*"]
pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter in")


def rates(folder, rate, steps, schedule="lambda", **keywords):
    """Return the learning rates of the steps that a fit runs, and its callback."""

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            used.append(self.optimizers().param_groups[0]["lr"])
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer, make = torch.optim.Adam(self.parameters(), rate), SCHEDULES[schedule]
            return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}] if make else []

    used, exact = [], ExactResume(**keywords)
    saves = callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    trainer = lightning.Trainer(
        plugins=[KeepstepIO()],
        callbacks=[exact, saves],
        max_steps=steps,
        accelerator="cpu",
        **QUIET,
    )
    trainer.fit(Net(), DataLoader(torch.ones(4, 1)), ckpt_path="last")
    return used, exact


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_kept_rate_continues_at_the_runs_place_in_the_schedule(schedule, run):
    expected = rates(run / "a", 0.3, 8, schedule)[0]
    rates(run / "b", 0.1, 3, schedule)
    used, exact = rates(run / "b", 0.3, 5, schedule, keep_live=KEPT)
    assert exact.resume_check.reason == "The restore used keep_live=."
    # The edit is now part of the run.
    assert used + rates(run / "b", 0.3, 8, schedule)[0] == expected[3:]


def test_an_overwritten_edit_warns_until_its_advice_is_followed(run):
    old, new = rates(run / "old", 0.1, 6)[0], rates(run / "new", 0.3, 6)[0]
    rates(run / "b", 0.1, 2)
    for steps in (3, 4):
        with warns("overwritten-edit", "optimizer/param_groups/0/lr", "ExactResume") as caught:
            assert rates(run / "b", 0.3, steps)[0] == [old[steps - 1]]
    assert rates(run / "b", 0.3, 5, harmless="overwritten-edit")[0] == [old[4]]
    assert rates(run / "b", 0.3, 6, keep_live=ours(caught)[0].paths)[0] == [new[5]]


@pytest.mark.parametrize("path", ["optimizer", "model/layer", "optimiser/param_groups/0/lr"])
def test_keep_live_refuses_what_is_no_setting(path, run):
    with pytest.raises(ValueError, match="only settings.*optimizer/param_groups/0/lr"):
        rates(run, 0.1, 1, keep_live=path)
