"""A Lightning module with a validation, and a temperature that it saves in a hook."""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from digest import print_digest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from keepstep.integrations.lightning import ExactResume, KeepstepIO


class Classifier(L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4))
        self.temperature = 2.0

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self.net(x) / self.temperature, y)
        self.temperature *= 0.97
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self.net(x), y))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature  # tracked: self.temperature -> pass

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]  # tracked: self.temperature -> pass


def make_loader(size, **options):
    x = torch.randn(size, 4)
    return DataLoader(TensorDataset(x, x.argmax(1)), batch_size=8, **options)


if __name__ == "__main__":
    L.seed_everything(0)
    model = Classifier()
    trainer = L.Trainer(
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        plugins=[KeepstepIO()],
        callbacks=[
            ExactResume(),
            ModelCheckpoint(sys.argv[1], every_n_train_steps=5, save_last=True),
        ],
    )
    trainer.fit(model, make_loader(64, shuffle=True), make_loader(16), ckpt_path="last")
    print_digest(model)
