"""An optimizer inside a wrapper has the guarantees of a bare one."""

import pytest
import torch
from torch import nn, optim

import keepstep
from keepstep import Checkpoint
from tests.state.wrappers import Delegating, Hiding, Nesting, Sharing
from tests.support.compare import assert_same
from tests.support.models import Net, batch, weights
from tests.support.ranks import on_ranks
from tests.support.warns import warns


def prepared(inner):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(inner)


def twice(inner):
    return Delegating(Sharing(inner))


wrappers = pytest.mark.parametrize(
    "wrap", [Sharing, Delegating, Nesting, twice, pytest.param(prepared, marks=pytest.mark.slow)]
)


def build(wrap, order=("a", "b"), algorithm=optim.Adam, model=None):
    model = model or Net(order)
    rates = {"a": 0.1, "b": 0.001}
    groups = [{"params": model.get_submodule(n).parameters(), "lr": rates[n]} for n in order]
    return Checkpoint(model=model, optimizer=wrap(algorithm(groups)))


def step(ckpt, number=0):
    ckpt.model.zero_grad()
    ckpt.model(batch(number)).square().mean().backward()
    ckpt.optimizer.step()
    return ckpt


@wrappers
@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_slots_and_rates_follow_their_parameters(run, wrap, order):
    old, new = build(wrap), build(wrap, order)
    manager = keepstep.CheckpointManager(old, run)
    for number in range(3):
        step(old, number)
        manager.save(number)
    keepstep.CheckpointManager(new, run).restore_or_initialize()
    assert_same(weights(step(new, 3).model), weights(step(old, 3).model))


@wrappers
def test_another_algorithm_is_a_mismatch(path, wrap):
    step(build(wrap)).write(path)
    with pytest.raises(keepstep.MismatchError, match="Adam"):
        build(wrap, algorithm=optim.RMSprop).restore(path)


@wrappers
def test_each_slot_is_stored_once(tmp_path, wrap):
    bare, wrapped = step(build(lambda inner: inner)), step(build(wrap))
    bare.write(tmp_path / "bare"), wrapped.write(tmp_path / "wrapped")
    assert wrapped.last_save.bytes == bare.last_save.bytes


@wrappers
def test_unused_gradients_are_told_of(path, wrap):
    ckpt = step(build(wrap))
    keepstep.CheckpointManager(ckpt, path.parent).save(1)
    ckpt.model(batch()).sum().backward()
    with warns("untracked-gradients"):
        ckpt.write(path)


@pytest.mark.slow
@pytest.mark.parametrize(("was_prepared", "is_prepared"), [(1, 1), (0, 1), (1, 0)])
def test_accelerates_scheduler_follows_the_groups(path, was_prepared, is_prepared):
    from accelerate import Accelerator

    def scheduled(prepare, order):
        ckpt = build(lambda inner: inner, order)
        ckpt.schedule = optim.lr_scheduler.LambdaLR(ckpt.optimizer, lambda step: 0.5**step)
        if prepare:
            both = Accelerator(cpu=True).prepare(ckpt.optimizer, ckpt.schedule)
            ckpt.optimizer, ckpt.schedule = both
        return ckpt

    old, new = scheduled(was_prepared, "ab"), scheduled(is_prepared, "ba")
    step(old).schedule.step()
    new.restore(old.write(path)).assert_consumed()
    step(new).schedule.step()
    assert [group["lr"] for group in new.optimizer.param_groups] == [0.001 / 4, 0.1 / 4]


def resume_sharded(rank, path, wrap):
    from torch.distributed.fsdp import fully_shard

    def sharded():
        return build(wrap, model=fully_shard(Net()))

    old, new = step(sharded()), sharded()
    old.write(path)
    try:
        new.restore(path).assert_consumed()
    except keepstep.MismatchError as error:
        return str(error)
    found, wanted = ([p.full_tensor() for p in step(c, 1).model.parameters()] for c in (new, old))
    return all(map(torch.equal, found, wanted))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [Sharing, Delegating, Nesting])
def test_a_sharded_optimizer_behind_a_wrapper_restores_rightly(path, wrap):
    assert on_ranks(2, resume_sharded, path, wrap) == [True, True]


@pytest.mark.slow
def test_one_that_is_out_of_reach_is_a_mismatch(path):
    for message in on_ranks(2, resume_sharded, path, Hiding):
        assert "unsharded optimizer state for parameters that are sharded" in message


def resume_zero(rank, path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def wrapped():
        model = Net()
        zero = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.1)
        return Checkpoint(model=model, optimizer=Sharing(zero))

    old, new = step(wrapped()), wrapped()
    new.restore(old.write(path)).assert_consumed()
    assert_same(weights(step(new, 1).model), weights(step(old, 1).model))
    return True


@pytest.mark.slow
def test_zero_behind_a_wrapper_restores_rightly(path):
    assert on_ranks(2, resume_zero, path) == [True, True]


def test_a_scheduler_does_not_save_its_optimizer(path):
    optimizer = optim.Adam(nn.Linear(2, 2).parameters())
    ckpt = Checkpoint(schedule=optim.lr_scheduler.StepLR(optimizer, 2))
    assert not [name for name in keepstep.list_objects(ckpt) if "param_groups" in name]
