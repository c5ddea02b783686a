import argparse
import dataclasses
import enum
import functools
import json
import os
import pathlib
import subprocess
import sys
import types

import lightning
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from omegaconf import OmegaConf

import keepstep
from keepstep.integrations.lightning import KeepstepIO, load_from_checkpoint
from tests.support.compare import assert_same
from tests.support.files import data_files, entries, flip
from tests.support.optimizers import Blocks, LowRank
from tests.support.processes import run_python
from tests.support.warns import warns
from tests.trainers import with_lightning

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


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
    assert entries(run / "a") == ["epoch=3.ckpt", "epoch=4.ckpt", "last.ckpt"]
    loaded = KeepstepIO().load_checkpoint(run / "a/last.ckpt")
    assert loaded["hyper_parameters"] == {"width": 4}
    assert loaded["state_dict"]._metadata == Net().state_dict()._metadata


def test_a_run_moves_over_from_lightnings_own_files(run):
    fit(run / "a", 2, 0, plugin=False)
    assert_same(fit(run / "new", 4, 1, run / "a/last.ckpt"), fit(run / "b", 4, 0))


def test_what_the_plugin_of_a_release_stored_loads_and_resumes(run):
    stored = pathlib.Path(__file__).parent / "stored/release-0.1.0.ckpt"
    in_file = safetensors.torch.load_file(data_files(stored)[0])["state_dict/layers.0.weight"]
    assert_same(load_from_checkpoint(Net, stored).layers[0].weight, in_file)
    assert fit(run, 3, 0, stored)[1] == 9
    assert entries(run) == ["epoch=2.ckpt", "last.ckpt"]


def test_damage_never_loads(run):
    fit(run, 1, 0)
    flip(data_files(run / "epoch=0.ckpt")[0], -1)
    with pytest.raises(keepstep.CorruptError):
        fit(run, 2, 0, run / "epoch=0.ckpt")
    flip(data_files(run / "last.ckpt")[0], -1)
    with warns("damaged-checkpoint"), pytest.raises(keepstep.CorruptError):
        fit(run, 2, 0, "last")


def leave_unfinished(path):
    """What a kill leaves of a save that has begun."""
    script = """
        import keepstep, os, sys
        os.replace = os.link = os.rename = lambda *_, **__: os._exit(9)
        keepstep.save(sys.argv[1], [1])
    """
    run_python(script, path, status=9)


def damage(path):
    flip(data_files(path)[0], -1)


def unfinish(path):
    keepstep.delete(path)
    leave_unfinished(path)


@pytest.mark.parametrize("harm", [damage, unfinish, lambda path: os.remove(path / "manifest.json")])
def test_a_bad_last_checkpoint_leads_to_the_newest_good_one(harm, run):
    fit(run / "a", 2, 0)
    harm(run / "a/last.ckpt")
    with warns("damaged-checkpoint", "epoch=1.ckpt"):
        resumed = fit(run / "a", 4, 1, "last")
    assert_same(resumed, fit(run / "b", 4, 0))


def test_a_bad_hpc_checkpoint_leads_to_the_callbacks_folder_but_not_to_weights_alone(run):
    unbroken = with_lightning.fit(run / "a", max_epochs=1)
    weights = lightning.Trainer(plugins=[KeepstepIO()], **with_lightning.QUIET)
    weights.validate(with_lightning.Net(), with_lightning.loaders()[1], verbose=False)
    weights.save_checkpoint(run / "a/weights.ckpt", weights_only=True)
    leave_unfinished(run / "root/hpc_ckpt_1.ckpt")
    with warns("damaged-checkpoint", "step=3.ckpt"):
        resumed = with_lightning.fit(run / "a", run / "root/hpc_ckpt_1.ckpt", max_epochs=1, seed=1)
    assert_same(resumed, unbroken)


def test_a_kill_in_the_very_first_save_starts_afresh(run):
    leave_unfinished(run / "a/last.ckpt")
    with pytest.raises(keepstep.NotFoundError, match="unfinished"):
        KeepstepIO().load_checkpoint(run / "a/last.ckpt")
    with warns("first-save-unfinished"):
        assert_same(fit(run / "a", 2, 0, "last"), fit(run / "b", 2, 0))


def test_last_finds_a_run_that_was_killed_before_its_last_checkpoint(run):
    with_lightning.fit(run / "b", max_steps=2)
    with warns("last-checkpoint-missing", "step=2.ckpt"):
        resumed = with_lightning.fit(run / "b", "last", seed=1)
    assert_same(resumed, with_lightning.fit(run / "a", "last"))


def test_ls_shows_each_with_its_step_and_metrics(run):
    fit(run, 2, 0)
    shown = subprocess.run(
        [sys.executable, "-m", "keepstep", "ls", "--json", run], capture_output=True, check=True
    )
    rows = json.loads(shown.stdout)["checkpoints"]
    assert [(row["name"], row["step"], list(row["metrics"])) for row in rows] == [
        ("epoch=0.ckpt", 3, ["loss"]),
        ("epoch=1.ckpt", 6, ["loss"]),
        ("last.ckpt", 6, ["loss"]),
    ]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Sizes:
    width: int = 4
    colour: Colour = Colour.RED


class OwnLayer(torch.nn.ReLU):
    pass


class Configured(Net):
    def __init__(self, config=None, sizes: Sizes | None = None, layer=OwnLayer):
        super(Net, self).__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Linear(3, 4)


def saved(module, path):
    trainer = lightning.Trainer(
        max_steps=1, plugins=[KeepstepIO()], enable_checkpointing=False, **with_lightning.QUIET
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.rand(4, 3), 4))
    trainer.save_checkpoint(path)
    return module


CONFIGS = {
    "namespace": argparse.Namespace(rate=1, inner=types.SimpleNamespace(kind=torch.nn.GELU)),
    "omegaconf": {"a": OmegaConf.create({"rate": 1, "twice": ["${rate}", "\\${oc.env:HOME}"]})},
    "classes": [torch.optim.AdamW, torch.optim.lr_scheduler.StepLR, torch.nn.functional.gelu],
    "values": (torch.bfloat16, torch.device("cpu"), pathlib.Path("data"), {1, 2}, Colour.RED),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_hyperparameters_come_back_as_they_were(kind, path):
    module = saved(Configured(CONFIGS[kind], Sizes(8)), path)
    loaded = load_from_checkpoint(Configured, path)
    assert loaded.hparams == module.hparams
    assert type(loaded.hparams.config) is type(CONFIGS[kind])
    assert_same(loaded.state_dict(), module.state_dict())
    assert load_from_checkpoint(Configured, path, sizes=None).hparams.sizes is None


def test_a_partial_comes_back(path):
    saved(Configured(functools.partial(torch.optim.SGD, lr=0.5)), path)
    made = load_from_checkpoint(Configured, path).hparams.config
    assert (made.func, made.keywords) == (torch.optim.SGD, {"lr": 0.5})


@pytest.mark.parametrize("config", [OmegaConf.create({"n": 2}), argparse.Namespace(n=2)])
def test_one_config_for_all_hyperparameters(config, path):
    class Whole(Net):
        def __init__(self, config):
            super(Net, self).__init__()
            self.save_hyperparameters(config)
            self.layers = torch.nn.Linear(3, config.n)

    module = saved(Whole(config), path)
    assert_same(load_from_checkpoint(Whole, path).state_dict(), module.state_dict())


@pytest.mark.parametrize(
    "config", [os.system, functools.partial(os.system, "id"), subprocess.Popen, [object()]]
)
def test_no_code_is_taken_by_a_name_in_the_file(config, path):
    saved(Configured(config), path)
    with pytest.raises(keepstep.UnsupportedError, match=r"Configured, path, config=\.\.\."):
        load_from_checkpoint(Configured, path)
    assert load_from_checkpoint(Configured, path, config=1).hparams.config == 1


def test_a_data_module_and_one_of_lightnings_own_files_load_too(run):
    class Data(lightning.LightningDataModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters("config")

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.rand(4, 3), 4)

    keep = ModelCheckpoint(run / "a")
    trainer = lightning.Trainer(
        max_epochs=1, plugins=[KeepstepIO()], callbacks=[keep], **with_lightning.QUIET
    )
    trainer.fit(Net(), datamodule=Data(torch.float16))
    assert load_from_checkpoint(Data, run / "a").hparams.config is torch.float16
    weights = fit(run / "own", 1, 0, plugin=False)[0]
    assert_same(dict(load_from_checkpoint(Net, run / "own/last.ckpt").state_dict()), weights)


@pytest.mark.parametrize(
    ("where", "device"), [({"cuda:0": "cpu"}, "cpu"), ({"cpu": "meta"}, "meta"), ("meta", "meta")]
)
def test_map_location(where, device, path):
    saved(Net(), path)
    loaded = KeepstepIO().load_checkpoint(path, where)
    assert {tensor.device.type for tensor in loaded["state_dict"].values()} == {device}
    assert loaded["state_dict"]._metadata == Net().state_dict()._metadata


def test_fabric(path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[KeepstepIO()])
    old, new = (fabric.setup(torch.nn.Linear(2, 2)) for _ in range(2))
    fabric.save(path, {"model": old, "step": 7})
    fabric.load(path, state := {"model": new, "step": 0})
    assert_same(new.state_dict(), old.state_dict())
    with keepstep.load_checkpoint(path) as reader:
        assert state["step"] == reader.step == 7


def test_one_of_lightnings_own_files_loads_though_a_hyperparameter_is_pickled(run):
    class Activated(lightning.LightningModule):
        def __init__(self, width, activation):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), activation())

    trainer, old = lightning.Trainer(**with_lightning.QUIET), Activated(5, torch.nn.GELU)
    trainer.strategy.connect(old)
    trainer.save_checkpoint(path := run / "own.ckpt")
    assert_same(dict(KeepstepIO().load_checkpoint(path)["state_dict"]), dict(old.state_dict()))
    with pytest.raises(keepstep.UnsupportedError, match="activation .a pickled object"):
        load_from_checkpoint(Activated, path)
    assert load_from_checkpoint(Activated, path, activation=torch.nn.ReLU).hparams.width == 5


@pytest.mark.parametrize("is_root", [True, False], ids=["default_root_dir", "dirpath"])
def test_a_url_that_lightning_takes_for_a_folder_is_refused(tmp_path, monkeypatch, is_root):
    monkeypatch.chdir(tmp_path)
    folder = pathlib.Path("memory://lightning/run")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=folder if is_root else None,
        plugins=[KeepstepIO()],
        callbacks=[ModelCheckpoint(None if is_root else folder)],
        logger=False,
        enable_progress_bar=False,
    )
    with pytest.raises(ValueError, match="memory://lightning/run.* as a str"):
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 3), 4))
    assert os.listdir() == []


class BlockProjector:
    def __init__(self, param, group):
        self.blocks = Blocks(param.grad)

    def update(self):
        self.blocks.statistics[0] += 1
        return 0.1 / self.blocks.statistics[0]


class BlockOptimizer(LowRank):
    helper = BlockProjector


def test_objects_in_an_optimizers_state_are_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(Net, "configure_optimizers", lambda net: BlockOptimizer(net.parameters()))
    fit(tmp_path / "broken", 1, 0)
    resumed = fit(tmp_path / "broken", 2, 1, tmp_path / "broken" / "last.ckpt")
    assert_same(resumed, fit(tmp_path / "whole", 2, 0))
