"""A small run under Hugging Face's Trainer, with dropout, augmentation and accumulation."""

import random

import numpy as np
import torch
import transformers
from torch import nn

from keepstep.integrations.transformers import KeepstepTrainer
from tests.trainers.sharding import Curriculum, deepspeed_config, turn_on_fsdp, whole_weights


class Samples(torch.utils.data.Dataset):
    scale = 1

    def __init__(self, count=14, augmented=True):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.augmented = augmented

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand() if self.augmented else 0
        return {
            "x": self.x[index] * self.scale + noise,
            "labels": self.x[index].sum(0, keepdim=True),
        }


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = Samples()
        return (samples[int(index)] for index in torch.randperm(len(samples)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def arguments(folder, cls=transformers.TrainingArguments, **changes):
    """With `Samples`, an epoch has 7 batches and 4 steps."""
    usual = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "save_steps": 1,
        "logging_steps": 3,
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
        "log_level": "error",
    }
    return cls(str(folder), **usual | changes)


def build(folder, cls=KeepstepTrainer, *, seed=0, model=Net, data=Samples, more=None, **changes):
    torch.manual_seed(seed)
    args, held_out = arguments(folder, **changes), Samples(6, augmented=False)
    trainer = cls(model(), args, train_dataset=data(), eval_dataset=held_out, **(more or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer):
    """The weights, and all that was logged but for times and for the summaries of calls."""
    logs = [
        {key: value for key, value in log.items() if key in ("step", "loss", "eval_loss")}
        for log in trainer.state.log_history
        if "train_loss" not in log
    ]
    return whole_weights(trainer.model), trainer.state.global_step, logs


def train(folder, cls=KeepstepTrainer, resume=None, **how):
    trainer = build(folder, cls, **how)
    trainer.train(resume)
    return outcome(trainer)


class Sharded(KeepstepTrainer):
    version = 2

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        turn_on_fsdp(self.accelerator, self.version)
        self.is_fsdp_enabled = True


class ShardedByFsdp1(Sharded):
    version = 1


def with_deepspeed(stage):
    return {
        "deepspeed": deepspeed_config(stage, 2),
        "use_cpu": False,
        "dataloader_pin_memory": False,
    }


class Advancing(Curriculum, transformers.TrainerCallback):
    def on_epoch_begin(self, *_, train_dataloader, optimizer, **__):
        self.advance(train_dataloader.dataset, optimizer)


def resume_or_start(folder, layout):
    """The job that `killing.py` kills."""
    trainer = build(
        folder,
        {"fsdp": Sharded, "fsdp1": ShardedByFsdp1}.get(layout, KeepstepTrainer),
        data=lambda: Samples(28),
        more={
            "checkpointing": {"blocking": layout != "ddp"},
            "callbacks": [curriculum := Advancing()],
        },
        eval_strategy="steps",
        eval_steps=1,
        logging_steps=1,
        load_best_model_at_end=True,
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        **with_deepspeed(int(layout[-1])) if layout.startswith("zero") else {},
    )
    trainer.train(resume_from_checkpoint=True)
    assert hasattr(next(trainer.model.parameters()), "full_tensor") == (layout == "fsdp")
    assert trainer.is_deepspeed_enabled == layout.startswith("zero")
    return outcome(trainer), curriculum.state_dict()


class KilledError(Exception):
    pass


class Kill(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KilledError


def killed(folder, step, cls=KeepstepTrainer, **how):
    """Train for so many steps, and then fail."""
    trainer = build(folder, cls, **how)
    trainer.add_callback(Kill(step))
    try:
        trainer.train()
    except KilledError:
        return trainer
    raise AssertionError("The run ended before that step.")
