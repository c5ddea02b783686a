"""A small model that DeepSpeed trains and saves on the ranks of a gloo job.

`python -m tests.foreign.deepspeed_runs` writes the folders in `stored/deepspeed/`.
"""

import os
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from tests.support.ranks import on_ranks

STORED = Path(__file__).with_name("stored") / "deepspeed"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Net(nn.Module):
    """Has tied, frozen and scalar parameters, buffers, and a module with two names."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.blocks = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        self.conv = nn.Conv1d(5, 5, 3, padding=1)
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.alias = self.norm
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.blocks(self.frozen(self.embed(tokens)))
        logits = self.head(self.norm(self.conv(hidden.mT).mT)) * self.gain
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def build(seed=0, kind=torch.optim.AdamW):
    """Return a model, its optimizer with two parameter groups, and its scheduler."""
    torch.manual_seed(seed)
    net = Net()
    trained = [p for p in net.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    optimizer = kind(groups, lr=0.01)
    return net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def batch(step):
    return torch.randint(7, (4, 6), generator=torch.Generator().manual_seed(step))


class Case(NamedTuple):
    """One run. `tags` has the tag of each step's save, in which `None` is DeepSpeed's default."""

    stage: int
    precision: str = "fp32"
    zero: tuple = ()
    option: str = ""
    tags: tuple = ("early", None)

    @property
    def name(self):
        words = [f"stage{self.stage}", self.precision, *dict(self.zero), self.option]
        return "-".join(filter(None, words))


def _config(case):
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if case.stage == 3:
        small |= {"stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": case.stage, **small, **dict(case.zero)},
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if case.precision == "bf16":
        config["bf16"] = {"enabled": True}
    if case.precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 4}
    if case.option == "bf16_optimizer":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _start(rank):
    size = torch.distributed.get_world_size()
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    warnings.simplefilter("ignore")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def train(rank, folder, cases):
    """Run each case. Beside its folder, save the state that the live engine had at the end."""
    deepspeed = _start(rank)
    for case in cases:
        kind = torch.optim.NAdam if case.option == "nadam" else torch.optim.AdamW
        net, optimizer, scheduler = build(kind=kind)
        # DeepSpeed flattens the groups of its FusedAdam, which needs a compiler.
        fused = kind if case.option == "fused" else deepspeed.runtime.engine.FusedAdam
        with mock.patch.object(deepspeed.runtime.engine, "FusedAdam", fused):
            engine, *_ = deepspeed.initialize(
                model=net, optimizer=optimizer, lr_scheduler=scheduler, config=_config(case)
            )
        for step, tag in enumerate(case.tags):
            engine.backward(engine(batch(step)))
            engine.step()
            engine.save_checkpoint(
                folder / case.name,
                tag,
                client_state={"epoch": step, "seen": torch.arange(3)},
                exclude_frozen_parameters=case.option == "no_frozen",
            )
        expected = _live_state(deepspeed, engine, case)
        if rank == 0:
            torch.save(expected, folder / f"{case.name}.pt")


def _live_state(deepspeed, engine, case):
    """Return the weights and the moments by name, as DeepSpeed's own accessors give them."""
    named = dict(engine.module.named_parameters())
    with deepspeed.zero.GatheredParameters(list(named.values())):
        model = {key: value.clone() for key, value in engine.module.state_dict().items()}
    masters, state = {}, {}
    for name, param in named.items():
        if param.requires_grad:
            get = _full if case.stage else _unpartitioned
            shape = model[name].shape
            masters[param] = get(engine, param, None).detach().reshape(shape).clone()
            keys = ("exp_avg", "exp_avg_sq")
            state[name] = {key: get(engine, param, key).reshape(shape).clone() for key in keys}
    for name, param in engine.module.named_parameters(remove_duplicate=False):
        model[name] = masters.get(param, model[name])
        if case.option == "no_frozen" and not param.requires_grad:
            del model[name]
    return {"model": model, "state": state}


def _full(engine, param, key):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if key is None:
        return safe_get_full_fp32_param(param)
    if engine.zero_optimization_stage() == 3:
        return safe_get_full_optimizer_state(param, key)
    # That function raises at the other stages, so join the ranks' fragments here.
    whole = torch.zeros(param.numel())
    if (mapping := param._hp_mapping) is not None:
        inner, own, flat = (
            engine.optimizer.optimizer,
            mapping.lp_fragment_address,
            mapping.hp_fragment_address,
        )
        [partition] = inner.param_groups[mapping.param_group_index]["params"]
        part = inner.state[partition][key].narrow(0, flat.start, flat.numel)
        whole.narrow(0, own.start, own.numel).copy_(part)
    torch.distributed.all_reduce(whole)
    return whole


def _unpartitioned(engine, param, key):
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp16_groups"):
        return wrapper.state[param][key] if key else param
    [(group, at)] = [
        (group, at)
        for group, params in enumerate(wrapper.fp16_groups)
        for at, other in enumerate(params)
        if other is param
    ]
    is_flat = hasattr(wrapper, "fp32_groups_flat")
    master = wrapper.fp32_groups_flat[group] if is_flat else wrapper.fp32_groups[group][at]
    held = wrapper.optimizer.state[master][key] if key else master
    return held.split([p.numel() for p in wrapper.fp16_groups[group]])[at] if is_flat else held


def _store():
    shutil.rmtree(STORED, ignore_errors=True)
    on_ranks(2, train, STORED, [Case(0, "bf16", tags=(None,)), Case(2), Case(3, "fp16")])
    for script in STORED.glob("*/*.py"):
        script.unlink()


if __name__ == "__main__":
    from tests.foreign import deepspeed_runs  # The ranks cannot import `__main__`.

    deepspeed_runs._store()
