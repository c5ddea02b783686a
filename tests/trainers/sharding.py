"""FSDP and DeepSpeed on the CPU, for the trainers' tests."""

import os

import accelerate
import torch

from tests.support import engines


def turn_on_fsdp(accelerator, version=2):
    """accelerate chooses FSDP only on accelerators, though its code for that runs on the CPU."""
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type, state.device = accelerate.DistributedType.FSDP, torch.device("cpu")
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=version, auto_wrap_policy="size_based_wrap", min_num_params=10
    )
    return accelerator


def deepspeed_config(stage, accumulation):
    """Start DeepSpeed, and return a config for a trainer."""
    engines.start()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    # Without an accelerator, accelerate would find no backend, and count only one process.
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_: backend
    return engines.config(stage, "fp32", gradient_accumulation_steps=accumulation)


def whole_weights(module):
    if any(hasattr(param, "ds_tensor") for param in module.parameters()):
        with engines.start().zero.GatheredParameters(list(module.parameters())):
            return {name: value.clone() for name, value in module.state_dict().items()}
    weights = module.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights}


class Curriculum:
    """A callback's part that changes its small and its large state, and an unsaved dataset."""

    def __init__(self):
        self.level, self.table = 0, torch.zeros(100)

    def state_dict(self):
        return {"level": self.level, "table": self.table}

    def load_state_dict(self, state):
        self.level, self.table = state["level"], state["table"]

    def advance(self, samples, optimizer):
        self.level, self.table = self.level + 1, self.table + 1
        samples.scale = 1 + self.level / 4 + torch.rand(()).item()
        optimizer.param_groups[0]["eps"] *= 10
