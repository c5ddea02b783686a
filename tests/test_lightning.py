import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import keepstep
from keepstep.integrations.lightning import KeepstepIO
from tests.support.compare import assert_same
from tests.support.files import data_files, flip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


class Net(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        loss = (self.layers(batch) - batch[:, :1]).square().mean()
        self.log("loss", loss, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(folder, epochs, seed, resume=None, save_last=True, plugin=True):
    torch.manual_seed(seed)
    keep = ModelCheckpoint(folder, "{epoch}", monitor="loss", save_top_k=2, save_last=save_last)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[KeepstepIO()] if plugin else [],
        callbacks=[keep, EarlyStopping("loss", patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    trainer.fit(model := Net(), torch.utils.data.DataLoader(data, 4), ckpt_path=resume)
    return dict(model.state_dict()), trainer.global_step, trainer.early_stopping_callback.best_score


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_trainer_resumes_on_the_same_bits_and_old_checkpoints_go(run, save_last):
    fit(run / "a", 2, 0, save_last=save_last)
    assert_same(fit(run / "a", 5, 1, "last", save_last), fit(run / "b", 5, 0))
    assert sorted(os.listdir(run / "a")) == ["epoch=3.ckpt", "epoch=4.ckpt", "last.ckpt"]
    loaded = KeepstepIO().load_checkpoint(run / "a/last.ckpt")
    assert loaded["hyper_parameters"] == {"width": 4}
    assert loaded["state_dict"]._metadata == Net().state_dict()._metadata


def test_a_run_moves_over_from_lightnings_own_files(run):
    fit(run / "a", 2, 0, plugin=False)
    assert_same(fit(run / "new", 4, 1, run / "a/last.ckpt"), fit(run / "b", 4, 0))


def test_damage_never_loads(run):
    fit(run, 1, 0)
    flip(data_files(run / "last.ckpt")[0], -1)
    with pytest.raises(keepstep.CorruptError):
        fit(run, 2, 0, "last")
