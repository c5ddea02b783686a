"""A replay buffer in a trainer's state is stored as columns, and comes back."""

from collections import deque

import lightning
import pytest
import torch
from accelerate import Accelerator

from keepstep.integrations.accelerate import checkpoint
from keepstep.integrations.lightning import ExactResume, KeepstepIO
from tests.columns.buffers import RECORDS, assert_alike, has_columns, transitions

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def played():
    return deque(transitions(record=RECORDS["tuple"], array=torch.tensor), 2000)


class Learner(lightning.LightningModule):
    def __init__(self, replay):
        super().__init__()
        self.layer, self.replay = torch.nn.Linear(4, 1), replay

    def training_step(self, batch):
        return self.layer(batch + self.replay[self.global_step][0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["replay"] = self.replay

    def on_load_checkpoint(self, checkpoint):
        self.replay = checkpoint["replay"]


def test_lightning(path):
    def fit(model, steps, **rest):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_steps=steps,
            accelerator="cpu",
            plugins=[KeepstepIO()],
            callbacks=[ExactResume()],
            enable_checkpointing=False,
            **quiet,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 4)), **rest)
        return trainer

    fit(Learner(played()), 2).save_checkpoint(path)
    assert has_columns(path)
    fit(model := Learner(deque()), 4, ckpt_path=path)
    assert_alike(model.replay, played())


def test_accelerate(path):
    accelerator, live = Accelerator(cpu=True), deque(maxlen=2000)
    accelerator.prepare(torch.nn.Linear(4, 1))
    checkpoint(accelerator, replay=played()).write(path)
    assert has_columns(path)
    checkpoint(accelerator, replay=live).restore(path).assert_consumed()
    assert_alike(live, played())
