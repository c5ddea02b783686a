"""A small loop under accelerate, with dropout, augmentation and accumulation."""

import accelerate
import torch
from torch.utils.data import DataLoader

import keepstep
from keepstep.integrations.accelerate import checkpoint
from tests.trainers.sharding import deepspeed_config, turn_on_fsdp, whole_weights
from tests.trainers.with_trainer import Net, Samples


class Count:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def prepare(accelerator, samples=14):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(Samples(samples), 2, shuffle=True)
    return accelerator.prepare(model, optimizer, scheduler, loader)


def train(folder, *, seed=0, until=None, samples=14, accelerator=None, **managing):
    """Saves after each batch. Returns the weights, the rate and the number of steps."""
    accelerate.utils.set_seed(seed)
    accelerator = accelerator or accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer, scheduler, loader = prepare(accelerator, samples)
    accelerator.register_for_checkpointing(count := Count())
    ckpt = checkpoint(accelerator, data=keepstep.ResumableLoader(loader), batches=0)
    with keepstep.CheckpointManager(ckpt, folder, 2, **managing) as manager:
        manager.restore_or_initialize()
        while ckpt.data.epoch < 2:
            for batch in ckpt.data:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                count.steps += accelerator.sync_gradients
                ckpt.batches += 1
                manager.save(ckpt.batches)
                if ckpt.batches == until:
                    ckpt.data.set_epoch(2)  # Which tells accelerate that the loop has ended.
                    break
    assert hasattr(next(model.parameters()), "full_tensor") == accelerator.is_fsdp2
    return whole_weights(accelerator.unwrap_model(model)), scheduler.get_last_lr(), count.steps


def sharding(*, sync_each_batch, version=2):
    plugin = accelerate.utils.GradientAccumulationPlugin(3, sync_each_batch=sync_each_batch)
    return turn_on_fsdp(
        accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin), version
    )


def resume_or_start(folder, layout):
    """The job that `killing.py` kills."""
    accelerator = None
    if layout.startswith("fsdp"):
        accelerator = sharding(sync_each_batch=True, version=1 if layout == "fsdp1" else 2)
    elif layout.startswith("zero"):
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config(int(layout[-1]), 1))
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    return train(folder, samples=28, accelerator=accelerator, blocking=layout != "one")
