"""A fit with each of Lightning's callbacks, and with each kind of training data."""

import torch
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from tests.trainers.with_lightning import Net, Samples, Stream, fit, loaders

# The batches before which a run is killed. An epoch has 5.
KILLS = (8, 9)
EXEMPT = {
    "BasePredictionWriter": "It runs only in predict.",
    "Callback": "It is a base class.",
    "Checkpoint": "It is a base class.",
    "ProgressBar": "It is a base class.",
}


def stock_callbacks():
    return set(callbacks.__all__)


class Plain(Net):
    """It has one scheduler, as several callbacks need, and a backbone with batch norm."""

    def __init__(self):
        super().__init__()
        self.backbone, self.lr = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 0.05

    def loss(self, batch):
        return super().loss(self.backbone(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(
            [one for one in self.parameters() if one.requires_grad], self.lr
        )
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Sized(Net):
    batch_size = 1

    def train_dataloader(self):
        return DataLoader(Samples(20), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loaders()[1]


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


def halve_rate(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


def of(name, *args, module=Net, settings=None, **kwargs):
    """Old versions of Lightning lack some callbacks, so the class is looked up late."""
    return {
        "callbacks": lambda: [getattr(callbacks, name)(*args, **kwargs)],
        "module": module,
        **(settings or {}),
    }


def pruning(*args, module=Net, **kwargs):
    class OnlyWeights(callbacks.ModelPruning):
        def filter_parameters_to_prune(self, found):
            # Lightning 2.5 also finds the attribute `weight` of a metric.
            return [pair for pair in found if isinstance(getattr(*pair), nn.Parameter)]

    return {"callbacks": lambda: [OnlyWeights(*args, **kwargs)], "module": module}


LOGS = {"logger": True, "log_every_n_steps": 1}
BAR = {"enable_progress_bar": True}
CALLBACKS = {
    "BackboneFinetuning": of("BackboneFinetuning", 1, train_bn=False, module=Plain),
    "BaseFinetuning": {"callbacks": lambda: [Unfreezing()], "module": Plain},
    "BatchSizeFinder": of(
        "BatchSizeFinder", steps_per_trial=1, max_trials=2, module=Sized, settings={"data": tuple}
    ),
    "DeviceStatsMonitor": of("DeviceStatsMonitor", settings=LOGS),
    "EMAWeightAveraging": of("EMAWeightAveraging", decay=0.5),
    "EarlyStopping": of("EarlyStopping", "val_loss", 9, 2, settings={"max_epochs": 9}),
    "GradientAccumulationScheduler": of(
        "GradientAccumulationScheduler", {0: 2, 1: 3}, settings={"accumulate_grad_batches": 1}
    ),
    "LambdaCallback": of("LambdaCallback", on_train_epoch_start=halve_rate),
    "LearningRateFinder": of("LearningRateFinder", 1e-3, 0.1, 15, module=Plain),
    "LearningRateMonitor": of("LearningRateMonitor", settings=LOGS),
    "ModelCheckpoint": {},
    "ModelPruning": pruning("l1_unstructured", amount=0.2),
    "ModelSummary": of("ModelSummary"),
    "OnExceptionCheckpoint": {},
    "RichModelSummary": of("RichModelSummary"),
    "RichProgressBar": of("RichProgressBar", settings=BAR),
    "SpikeDetection": of("SpikeDetection", window=3, rtol=1e6),
    "StochasticWeightAveraging": of(
        "StochasticWeightAveraging", 0.01, 2, annealing_epochs=2, device=None, module=Plain
    ),
    "TQDMProgressBar": of("TQDMProgressBar", settings=BAR),
    "ThroughputMonitor": of("ThroughputMonitor", len, settings=LOGS),
    "Timer": of("Timer", {"hours": 1}),
    "WeightAveraging": of("WeightAveraging"),
}


class Combining(Net):
    def loss(self, batch):
        if isinstance(batch, dict):
            batch = torch.cat(
                [part * len(name) for name, part in batch.items() if part is not None]
            )
        return super().loss(batch)


def combined(mode, *, with_stream=False):
    def data():
        long = DataLoader(Stream(), 2) if with_stream else loaders()[0]
        both = {"short": DataLoader(Samples(4), 2, shuffle=True), "long": long}
        return CombinedLoader(both, mode), loaders()[1]

    return {"module": Combining, "data": data, "max_epochs": 6 if mode == "min_size" else 3}


class Reloading(Combining):
    def train_dataloader(self):
        samples = Samples()
        samples.x = samples.x * (1 + self.current_epoch + self.global_step) + torch.rand(())
        return {"short": DataLoader(Samples(4), 2, shuffle=True), "long": DataLoader(samples, 2)}

    def val_dataloader(self):
        return DataLoader(Samples(4 + 2 * self.current_epoch, augmented=False), 2)


def reloading(epochs):
    return {"module": Reloading, "data": tuple, "reload_dataloaders_every_n_epochs": epochs}


DATA = {
    'CombinedLoader(mode="max_size")': combined("max_size"),
    'CombinedLoader(mode="min_size")': combined("min_size"),
    "a dict of loaders with a stream": combined("max_size_cycle", with_stream=True),
    "reload_dataloaders_every_n_epochs=2": reloading(2),
}
CASES = CALLBACKS | DATA


def train(name, folder, seed, before_batch):
    def hook(trainer, *_):
        before_batch(trainer.fit_loop.total_batch_idx)

    case = {"max_epochs": 3} | CASES[name]
    others = case.pop("callbacks", list)()
    if name == "OnExceptionCheckpoint":
        others = [callbacks.OnExceptionCheckpoint(folder)]
    if case.get("logger"):
        case["logger"] = loggers.CSVLogger(folder)
    return fit(
        folder,
        "last",
        seed=seed,
        saves={"every_n_train_steps": 1, "save_last": True},
        callbacks=lambda: [*others, callbacks.LambdaCallback(on_train_batch_start=hook)],
        **case,
    )
