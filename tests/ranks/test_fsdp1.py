"""FSDP1, with unbroken runs and its own full state dicts as the reference."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType

import keepstep
from keepstep import Checkpoint, CheckpointManager
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks
from tests.support.warns import warns

pytestmark = pytest.mark.slow
HALF = fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
SETUPS = {
    "flat": {},
    "original": {"use_orig_params": True},
    "mixed precision": {
        "mixed_precision": HALF,
        "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP,
    },
    "replicated": {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True},
}
STATE_DICTS = {
    "flat": (StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(rank0_only=True)),
    "original": (StateDictType.SHARDED_STATE_DICT,),
    "mixed precision": (StateDictType.LOCAL_STATE_DICT,),
    "replicated": (StateDictType.FULL_STATE_DICT,),
}


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        self.middle = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.rand(5).bfloat16().float())

    def forward(self, tokens):
        logits = self.head(self.middle(self.embedding(tokens) + self.shift))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def build(setup, seed=0, device="cpu"):
    model = Net(seed)
    if setup is not None:
        warnings.filterwarnings("ignore", module="torch")
        options = SETUPS[setup] if isinstance(setup, str) else setup
        wrap = functools.partial(
            FullyShardedDataParallel, device_id=torch.device(device), **options
        )
        model.middle = wrap(model.middle)
        model = wrap(model)
    return Checkpoint(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.1))


def batch(number):
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(number))


def train(ckpt, first, last):
    losses = []
    for step in range(first, last):
        losses.append(ckpt.model(batch(step * 8 + dist.get_rank())))
        losses[-1].backward()
        ckpt.optimizer.step()
        ckpt.optimizer.zero_grad()
    return [loss.item() for loss in losses]


def full_state(ckpt):
    model, optimizer = ckpt.model, ckpt.optimizer
    on_all = fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, on_all):
        slots = model.optim_state_dict(model, optimizer)["state"]
        return as_numpy(model.state_dict(), slots)


def as_numpy(weights, slots):
    flat = dict(weights) | {f"{k}/{n}": v for k, own in slots.items() for n, v in own.items()}
    return {name: value.detach().float().numpy().copy() for name, value in sorted(flat.items())}


def resumes_exactly(rank, folder, setup, device="cpu"):
    def run(name, seed, first, last, **how):
        ckpt, losses = build(setup, seed, device), []
        if isinstance(setup, str):
            ckpt.model.set_state_dict_type(ckpt.model, *STATE_DICTS[setup])
        with CheckpointManager(ckpt, folder / name, **how) as manager:
            if manager.restore_or_initialize():
                manager.restore_status.assert_consumed()
            for step in range(first, last):
                losses += train(ckpt, step, step + 1)
                manager.save(step + 1)
        return ckpt, losses

    _, losses = run("unbroken", 0, 0, 6)
    run("stopped", 0, 0, 3, overlap=True)
    resumed, last = run("stopped", 1, 3, 6)
    assert last == losses[3:]
    with torch.no_grad():
        resumed.model(batch(0))  # This leaves the outer unit gathered.
    resumed.restore(folder / "unbroken" / "ckpt-4").assert_consumed()
    assert train(resumed, 4, 6) == losses[4:]


@pytest.mark.parametrize("setup", SETUPS)
def test_it_resumes_and_rolls_back_bit_for_bit_with_any_state_dict_type(setup, tmp_path):
    on_ranks(2, resumes_exactly, tmp_path, setup)


def _inner_unit_first(rank, path):
    ckpt = build("original")
    Checkpoint(middle=ckpt.model.middle).write(path)
    return len(train(ckpt, 0, 1))


def test_saving_an_inner_unit_does_not_make_it_the_root(path):
    assert on_ranks(2, _inner_unit_first, path) == [1, 1]


def _as_if_offloaded(rank, path, setup):
    train(saved := build(setup), 0, 1)
    resumed = build(setup, 1)
    assert resumed.model.check_is_root()  # This finishes FSDP1's setup.
    for unit in FullyShardedDataParallel.fsdp_modules(resumed.model):
        unit._flat_param._local_shard = unit._flat_param._local_shard.clone()  # As pinning does.
    resumed.restore(saved.write(path))
    assert train(resumed, 1, 3) == train(saved, 1, 3)


@pytest.mark.parametrize("setup", ["flat", "original"])
def test_the_first_step_uses_a_shard_that_offloading_has_copied(setup, path):
    on_ranks(2, _as_if_offloaded, path, setup)


def _pass_on(rank, source, target, setup):
    ckpt = build(setup, bool(source))
    ckpt.restore(source).assert_consumed() if source else train(ckpt, 0, 2)
    if source and setup == "original":  # A rank has no state for what it has no elements of.
        assert all(param.numel() for param in ckpt.optimizer.state)
    ckpt.write(target)
    return full_state(ckpt)


@pytest.mark.parametrize("first", ["flat", "original"])
def test_the_state_passes_through_other_layouts_and_world_sizes_to_plain_pytorch(first, tmp_path):
    expected = on_ranks(2, _pass_on, None, source := tmp_path / "first", first)[0]
    for size, setup in ((3, "original"), (3, "flat"), (2, "replicated")):
        assert_same(on_ranks(size, _pass_on, source, tmp_path / setup, setup)[0], expected)
        source = tmp_path / setup
    (plain := build(None, 1)).restore(source).assert_consumed()
    slots = {name: plain.optimizer.state[p] for name, p in plain.model.named_parameters()}
    found = as_numpy(plain.model.state_dict(), slots)
    assert sorted(found) == sorted(expected)
    assert_same(found, expected)


def _accumulating(rank, folder, setup):
    ckpt = build(setup)
    with CheckpointManager(ckpt, folder / "hidden") as manager:
        train(ckpt, 0, 1)
        manager.save(0)
        with ckpt.model.no_sync():
            ckpt.model(batch(0)).backward()
        with warns("unreachable-gradients", "FSDP"):
            manager.save(1)

    def script(name, seed, until):
        ckpt, every = build(setup, seed), {"when": keepstep.policies.EverySteps(1)}
        run = keepstep.Run(folder / name, checkpointing=every, **vars(ckpt))
        for step in run.steps(8):
            if step == until:
                run.manager.close()
                return None
            ckpt.model(batch(step * 8 + rank)).backward()
            if step % 2:
                ckpt.optimizer.step()
                ckpt.optimizer.zero_grad()
        return full_state(ckpt)

    script("stopped", 0, until=5)
    assert_same(script("stopped", 1, None), script("unbroken", 0, None))


@pytest.mark.parametrize("setup", ["flat", "original"])
def test_accumulated_gradients_are_never_lost_in_silence(setup, tmp_path):
    on_ranks(2, _accumulating, tmp_path, setup)
