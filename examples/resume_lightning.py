"""A Lightning `Trainer`, killed and resumed in the middle of an epoch."""

import lightning
import torch
from kill_and_resume import digits, prove
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from keepstep.integrations.lightning import ExactResume, KeepstepIO


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1].long())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def train(folder, tick):
    torch.manual_seed(0)
    model, data = Net(), torch.utils.data.TensorDataset(*map(torch.from_numpy, digits()))
    count = LambdaCallback(on_train_batch_end=lambda trainer, *_: tick(trainer.global_step))
    saves = ModelCheckpoint(folder, every_n_train_steps=10, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=3,
        plugins=[KeepstepIO()],
        callbacks=[ExactResume(), saves, count],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 32, shuffle=True), ckpt_path="last")
    return [tensor.cpu() for tensor in model.state_dict().values()]


if __name__ == "__main__":
    prove(train, kill_at=33)
