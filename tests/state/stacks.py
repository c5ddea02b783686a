"""Small training runs around other libraries' objects: one for each row of a table in the manual.

Each function builds a `Checkpoint`, and returns it with a function that takes one step. What a step
returns depends on all of the state that its row is about.
"""

import argparse
import collections
import importlib
import importlib.util
import sys
import types
import warnings

import numpy as np
import torch
from torch import nn

from keepstep import Attributes, Checkpoint, Gradients
from tests.support.models import batch

STACKS = {}


def row(title):
    def register(function):
        STACKS[title] = function
        return function

    return register


def timm_part(name):
    """A module of timm, without the `__init__` files that import torchvision."""
    folder = importlib.util.find_spec("timm").submodule_search_locations[0]
    packages = {"timm": folder, "timm.optim": f"{folder}/optim"}
    for package, path in packages.items():
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [path]
    try:
        return importlib.import_module(name)
    finally:
        for package in packages:  # Other libraries would take timm for installed.
            del sys.modules[package]


def mlp():
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64))


def tracked(model, make_optimizer=None, **more):
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = make_optimizer(trained) if make_optimizer else torch.optim.Adam(trained, 0.01)
    return Checkpoint(model=model, optimizer=optimizer, **more)


def loss_of(model, number):
    return model(batch(number)).square().mean()


def learn(ckpt, number):
    ckpt.optimizer.zero_grad()
    loss = loss_of(ckpt.model, number)
    loss.backward()
    ckpt.optimizer.step()
    return loss.item()


@row("torchmetrics: `MeanMetric`, `CatMetric` and a `MetricCollection`")
def metrics():
    import torchmetrics
    from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

    ckpt = Checkpoint(
        mean=torchmetrics.MeanMetric(),
        all=torchmetrics.CatMetric(),
        scores=torchmetrics.MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()]),
    )

    def step(ckpt, number):
        values = batch(number).flatten()
        ckpt.mean(values), ckpt.all.update(values)
        ckpt.scores.update(values.sigmoid(), torch.arange(20) % 2)
        found = [ckpt.mean.compute(), ckpt.all.compute().sum(), *ckpt.scores.compute().values()]
        return [value.item() for value in found]

    return ckpt, step


@row("timm: `Lookahead` around Adam")
def lookahead():
    wrapper = timm_part("timm.optim.lookahead").Lookahead
    return tracked(mlp(), lambda params: wrapper(torch.optim.Adam(params, 0.01), k=3)), learn


@row("timm: `PlateauLRScheduler`")
def plateau():
    ckpt = tracked(mlp())
    scheduler = timm_part("timm.scheduler.plateau_lr").PlateauLRScheduler
    ckpt.schedule = scheduler(ckpt.optimizer, patience_t=6, mode="min")

    def step(ckpt, number):
        with warnings.catch_warnings(action="ignore"):  # PyTorch's, of how timm calls it.
            ckpt.schedule.step(number, metric=1.0)
        return learn(ckpt, number)

    return ckpt, step


@row('The same, with `Attributes(schedule, "lr_scheduler")`')
def whole_plateau():
    ckpt, step = plateau()
    ckpt.plateau = Attributes(ckpt.schedule, "lr_scheduler")
    return ckpt, step


@row("accelerate: a prepared model, optimizer and scheduler")
def accelerated():
    from accelerate import Accelerator

    bare = tracked(mlp())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(bare.optimizer, 10)
    model, optimizer, schedule = Accelerator(cpu=True).prepare(bare.model, bare.optimizer, schedule)

    def step(ckpt, number):
        loss = learn(ckpt, number)
        ckpt.schedule.step()
        return loss

    return Checkpoint(model=model, optimizer=optimizer, schedule=schedule), step


@row("schedulefree: `AdamWScheduleFree`")
def schedule_free():
    from schedulefree import AdamWScheduleFree

    def step(ckpt, number):
        ckpt.optimizer.train()
        loss = learn(ckpt, number)
        ckpt.optimizer.eval()
        return loss

    return tracked(mlp(), lambda params: AdamWScheduleFree(params, 0.01, warmup_steps=3)), step


@row("diffusers: `EMAModel`")
def moving_average():
    from diffusers.training_utils import EMAModel

    ckpt = tracked(mlp())
    ckpt.ema = EMAModel(ckpt.model.parameters(), use_ema_warmup=True)

    def step(ckpt, number):
        learn(ckpt, number)
        ckpt.ema.step(ckpt.model.parameters())
        return [shadow.sum().item() for shadow in ckpt.ema.shadow_params]

    return ckpt, step


@row("peft: LoRA")
def lora():
    import peft

    return tracked(peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0", "2"]))), learn


@row("peft and bitsandbytes: QLoRA, with 4-bit weights")
def qlora():
    import bitsandbytes
    import peft

    model = mlp()
    model[2] = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32)
    model.is_loaded_in_4bit = True
    return tracked(
        peft.get_peft_model(model.to("cpu"), peft.LoraConfig(target_modules=["2"]))
    ), learn


@row("torchao: int8 weights under a trained layer")
def int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    body = mlp()
    quantize_(body, Int8WeightOnlyConfig())
    return tracked(nn.Sequential(body.requires_grad_(False), nn.Linear(64, 2))), learn


@row("torchao: `AdamW8bit`")
def eight_bit_slots():
    from torchao.optim import AdamW8bit

    def step(ckpt, number):
        with torch.compiler.set_stance("force_eager"):
            return learn(ckpt, number)

    return tracked(mlp(), AdamW8bit), step


@row("PyTorch: a dynamically quantized body")
def dynamically_quantized():
    with warnings.catch_warnings(action="ignore"):  # PyTorch means to move it to torchao.
        body = torch.ao.quantization.quantize_dynamic(mlp())
    return tracked(nn.Sequential(body, nn.Linear(64, 2))), learn


@row("PyTorch: a save between accumulated batches")
def accumulating():
    def step(ckpt, number):
        loss = loss_of(ckpt.model, number)
        loss.backward()
        if number % 3 == 0:
            ckpt.optimizer.step()
            ckpt.optimizer.zero_grad()
        return loss.item()

    return tracked(mlp()), step


@row("The same, with `Gradients(model)`")
def accumulating_with_gradients():
    ckpt, step = accumulating()
    ckpt.gradients = Gradients(ckpt.model)
    return ckpt, step


@row("PyTorch: a layer that is unfrozen during the run")
def thawing():
    ckpt = tracked(mlp())
    ckpt.model[0].requires_grad_(False)

    def step(ckpt, number):
        if number == 3:
            ckpt.model[0].requires_grad_(True)
        return learn(ckpt, number)

    return ckpt, step


@row("gymnasium: a `RunningMeanStd` that a module holds")
def normaliser():
    from gymnasium.wrappers.utils import RunningMeanStd

    ckpt = tracked(mlp())
    ckpt.model.normaliser = RunningMeanStd(shape=(4,))

    def step(ckpt, number):
        ckpt.model.normaliser.update(batch(number).numpy())
        return learn(ckpt, number), ckpt.model.normaliser.var.tolist()

    return ckpt, step


@row("The same, with `Attributes(model.normaliser)`")
def tracked_normaliser():
    ckpt, step = normaliser()
    ckpt.normaliser = Attributes(ckpt.model.normaliser)
    return ckpt, step


@row("A replay buffer whose items share arrays")
def replay():
    ckpt = Checkpoint(buffer=collections.deque(maxlen=8), rng=np.random.default_rng(0))
    warm_up = np.random.default_rng(torch.initial_seed())
    for episode_ends in warm_up.random(6) < 0.5:
        begins = episode_ends or not ckpt.buffer
        before = warm_up.random(2) if begins else ckpt.buffer[-1][1]
        ckpt.buffer.append((before, warm_up.random(2)))

    def step(ckpt, number):
        ckpt.buffer.append((ckpt.buffer[-1][1], ckpt.rng.random(2)))
        return np.array(ckpt.buffer).tolist()

    return ckpt, step


@row("Configs that the run changes: argparse, OmegaConf, pydantic, transformers")
def configs():
    import pydantic
    from omegaconf import OmegaConf
    from transformers import GPT2Config

    class Settings(pydantic.BaseModel):
        level: int = 0

    ckpt = Checkpoint(
        args=argparse.Namespace(level=0),
        hydra=OmegaConf.create({"level": 0, "same": "${level}"}),
        settings=Settings(),
        config=GPT2Config(level=0),
    )

    def step(ckpt, number):
        configs = ckpt.args, ckpt.hydra, ckpt.settings, ckpt.config
        for config in configs:
            config.level += number
        return [config.level for config in configs], ckpt.hydra.same

    return ckpt, step
