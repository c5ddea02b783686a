"""A small run under Lightning, with dropout, augmentation, accumulation and validation."""

import os
import random

import lightning.pytorch
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from keepstep.integrations.lightning import ExactResume, KeepstepIO
from tests.support.compare import assert_same
from tests.trainers.sharding import Curriculum, whole_weights

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
EPOCH_END = {"every_n_epochs": 1, "save_on_train_epoch_end": True}


class Samples(torch.utils.data.Dataset):
    scale = 1

    def __init__(self, count=10, augmented=True):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.augmented = augmented

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand() if self.augmented else 0
        return self.x[index] * self.scale + noise


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = Samples()
        return (samples[int(index)] for index in torch.randperm(len(samples)))


class Training:
    """What a module of either package does. Its rate depends on what it has logged."""

    monitor = "val_loss"

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))
        self.mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def loss(self, batch):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, index):
        self.mean(loss := self.loss(batch))
        self.log("loss", loss, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch):
        self.val_mean(self.loss(batch) + torch.rand(()))
        self.log("val_loss", self.val_mean)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": plateau, "monitor": self.monitor},
        ]


class Net(Training, lightning.LightningModule):
    pass


class Estimating(Net):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def loaders():
    """An epoch has 5 batches."""
    return DataLoader(Samples(), 2, shuffle=True), DataLoader(Samples(4, augmented=False), 2)


def streams():
    return DataLoader(Stream(), 2), loaders()[1]


def fit(
    folder,
    resume=None,
    *,
    seed=0,
    module=Net,
    data=loaders,
    saves=None,
    callbacks=list,
    package=lightning.pytorch,
    **changes,
):
    """Returns the weights, the schedulers' states, the step and the last metrics."""
    package.seed_everything(seed, verbose=False)
    keeping = {"filename": "{step}", "save_top_k": -1} | (saves or {"every_n_train_steps": 1})
    usual = {"max_epochs": 2, "accumulate_grad_batches": 2, "plugins": [KeepstepIO()], **QUIET}
    usual["accelerator"] = "cpu"
    trainer = package.Trainer(
        default_root_dir=folder,
        callbacks=[
            ExactResume(),
            package.callbacks.ModelCheckpoint(folder, **keeping),
            *callbacks(),
        ],
        **usual | changes,
    )
    trainer.fit(model := module(), *data(), ckpt_path=resume)
    whole = whole_weights(model)
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return whole, schedulers, trainer.global_step, dict(sorted(trainer.callback_metrics.items()))


class SavingEachBatch(lightning.pytorch.callbacks.Checkpoint):
    """Also between accumulated batches, where ModelCheckpoint saves only after a resume."""

    def on_train_batch_end(self, trainer, *_):
        name = f"batch={trainer.fit_loop.total_batch_idx}.ckpt"
        trainer.save_checkpoint(os.path.join(trainer.default_root_dir, name))


def assert_resumes_from_each_save(folder, **how):
    unbroken = fit(folder / "a", **how)
    assert 0 < unbroken[2] < 30
    paths = sorted((folder / "a").glob("*.ckpt"))
    assert len(paths) >= 2
    for path in paths:
        try:
            assert_same(fit(folder / path.stem, path, seed=1, **how), unbroken)
        except AssertionError as error:
            raise AssertionError(f"It differs after {path.name}.") from error


def seen_batches(module, data, *, with_keepstep=False, **settings):
    """The batches of two epochs, each a dict of lists."""

    def record(trainer, module, batch, index):
        seen.append({name: None if part is None else part.tolist() for name, part in batch.items()})

    seen, hook = [], lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=record)
    trainer = lightning.Trainer(
        callbacks=[hook, *[ExactResume()] * with_keepstep],
        max_epochs=2,
        limit_val_batches=0,
        enable_checkpointing=False,
        accelerator="cpu",
        **QUIET | settings,
    )
    model = module()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 1e-4)
    trainer.fit(model, *data())
    return seen


class Sharded(Net):
    def configure_model(self):
        for part in (self.layers[0], self.layers):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Advancing(Curriculum, lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.advance(trainer.train_dataloader.dataset, trainer.optimizers[0])


def resume_or_start(folder, layout):
    """The job that `killing.py` kills."""
    strategies = lightning.pytorch.strategies
    how = {
        "one": {},
        "ddp": {"devices": 2, "strategy": "ddp"},
        "fsdp": {
            "devices": 2,
            "strategy": strategies.ModelParallelStrategy(2, 1),
            "module": Sharded,
        },
    }
    # The latest two, and last.ckpt.
    saves = {"every_n_train_steps": 1, "save_last": True, "save_top_k": 2}
    saves |= {"monitor": "step", "mode": "max"}
    hooks = [Advancing()]
    ended = fit(folder, "last", saves=saves, max_epochs=3, callbacks=hooks.copy, **how[layout])
    return ended, hooks[0].state_dict()
