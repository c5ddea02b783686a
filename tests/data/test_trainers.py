"""Trainers take so many batches, and never see an epoch's end. Their epochs are full even so."""

import contextlib
import itertools

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from keepstep import Checkpoint, ResumableLoader
from keepstep.integrations.lightning import ExactResume
from tests.data.pipelines import Augmented, Stream, hf_stream, plain
from tests.support.warns import warns

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*(LeafSpec|does not have many)"),
]

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
LOADERS = {
    "map": lambda: data.DataLoader(Augmented(), 3, True),
    "stream": lambda: data.DataLoader(Stream(), 3),
    "state": lambda: data.DataLoader(hf_stream(False), 3),
}


class Recording(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(())), [], 0

    def training_step(self, batch):
        self.seen.append((self.current_epoch, plain(batch)))
        return self.weight**2

    def validation_step(self, batch):
        self.validated += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_resumes_from_each_save(kind, limit, saves, tmp_path):
    def fit(callbacks=(), path=None):
        trainer = lightning.Trainer(
            max_epochs=3,
            limit_train_batches=limit,
            limit_val_batches=0,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **QUIET,
        )
        trainer.fit(model := Recording(), ResumableLoader(LOADERS[kind]()), ckpt_path=path)
        return model.seen

    unbroken = fit([ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saves)])
    assert [epoch for epoch, _ in unbroken] == sorted([0, 1, 2] * (limit or 4))
    paths = {int(path.stem.partition("=")[2]): path for path in tmp_path.glob("*.ckpt")}
    assert len(paths) >= 3
    for step, path in sorted(paths.items())[:-1]:
        assert fit(path=path) == unbroken[step:], step


def test_lightning_validates_on_whole_epochs_and_cycles_a_shorter_loader():
    trainer = lightning.Trainer(max_epochs=3, enable_checkpointing=False, **QUIET)
    loaders = {"long": ResumableLoader(range(5)), "short": ResumableLoader(range(3))}
    trainer.fit(model := Recording(), loaders, ResumableLoader(range(4)))
    assert [batch["long"] for _, batch in model.seen] == [*range(5)] * 3
    assert [batch["short"] for _, batch in model.seen] == [0, 1, 2, 0, 1] * 3
    assert model.validated == 2 + 3 * 4


@pytest.mark.parametrize(
    ("mode", "step", "is_exact"),
    [("max_size", 1, True), ("max_size", 3, False), ("max_size_cycle", 3, True)],
)
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`|Checkpoint directory")
def test_lightning_alone_warns_if_it_loses_the_place_of_a_shorter_loader(
    mode, step, is_exact, tmp_path
):
    def fit(path=None, *more):
        saves = ModelCheckpoint(
            tmp_path / str(len(more)), "{step}", None, save_top_k=-1, every_n_train_steps=1
        )
        trainer = lightning.Trainer(
            max_epochs=2, limit_val_batches=0, callbacks=[saves, *more], **QUIET
        )
        both = [ResumableLoader(range(5)), ResumableLoader(range(2))]
        trainer.fit(model := Recording(), CombinedLoader(both, mode), ckpt_path=path)
        return model.seen

    unbroken = fit()
    with contextlib.nullcontext() if is_exact else warns("data-position", "ExactResume"):
        assert (fit(tmp_path / f"0/step={step}.ckpt") == unbroken[step:]) == is_exact
    fit(None, ExactResume())
    assert fit(tmp_path / f"1/step={step}.ckpt", ExactResume()) == unbroken[step:]


def test_a_loop_of_ones_own_inside_lightning_is_left_alone():
    class Sampling(Recording):
        def training_step(self, batch):
            return super().training_step(next(iter(extra)))

    extra = ResumableLoader(range(10))
    trainer = lightning.Trainer(
        max_epochs=2, enable_checkpointing=False, limit_val_batches=0, **QUIET
    )
    trainer.fit(model := Sampling(), range(3))
    assert [batch for _, batch in model.seen] == list(range(6))


class Net(torch.nn.Linear):
    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": super().forward(x).square().mean()}


class Wrapping(transformers.Trainer):
    def get_train_dataloader(self):
        return ResumableLoader(super().get_train_dataloader())


class Resuming(Wrapping):
    def get_resumed_dataloader(self, loader, n):
        loader.set_epoch(int(self.state.epoch))
        loader.skip(n - loader.index)
        return loader


def train(cls, folder, path=None):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=3,
        per_device_train_batch_size=3,
        save_steps=1,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    net = Net(4, 1)
    net.seen = []
    trainer = cls(net, arguments, lambda rows: {"x": torch.stack(rows)}, train_dataset=Augmented())
    trainer.train(path and str(path))
    return net.seen


def test_trainer_resumes_from_each_step(tmp_path):
    unbroken = train(Resuming, tmp_path / "first")
    assert len(unbroken) == 12
    for step in range(1, 9):
        saved = tmp_path / f"first/checkpoint-{step}"
        assert train(Resuming, tmp_path / "second", saved) == unbroken[step:], step
    with warns("loader-rebuilt", "get_resumed_dataloader"):
        train(Wrapping, tmp_path / "second", tmp_path / "first/checkpoint-2")


@pytest.mark.parametrize("stateful", [False, True])
def test_accumulation_sees_the_end_of_the_epoch(stateful, path):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=4, dataloader_config=config
    )

    def build():
        return Checkpoint(data=ResumableLoader(accelerator.prepare(data.DataLoader(range(10)))))

    def steps(loader, count=None):
        for _ in itertools.islice(loader, count):
            with accelerator.accumulate():
                if accelerator.sync_gradients:
                    yield loader.index

    old, new = build(), build()
    assert list(steps(old.data)) == [4, 8, 10]
    assert list(steps(old.data, 4)) == [4]
    new.restore(old.write(path))
    old.data.set_epoch(9)
    assert list(steps(new.data)) == [8, 10]
    assert not accelerator.gradient_state.in_dataloader
