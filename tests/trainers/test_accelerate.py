"""One call tracks all that an accelerator holds, and tells of what it cannot."""

import os

import accelerate
import pytest
import torch
from accelerate import Accelerator, DistributedType
from torch.utils.data import DataLoader

import keepstep
from keepstep import ResumableLoader
from keepstep.integrations.accelerate import checkpoint, private
from tests.support import processes
from tests.support.compare import assert_same, bits
from tests.support.ranks import on_ranks
from tests.support.versions import needs
from tests.support.warns import warns
from tests.trainers.with_accelerate import Count, prepare, sharding, train
from tests.trainers.with_trainer import KilledError, Net, Samples


def with_scaler():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    return accelerator


@pytest.mark.parametrize("make", [lambda: None, with_scaler], ids=["plain", "scaler"])
def test_a_loop_resumes_from_each_batch(make, run):
    unbroken = train(run / "a", accelerator=make())
    assert unbroken[2] == 6
    for batch in range(1, 15):
        train(run / f"b{batch}", until=batch, accelerator=make())
        assert_same(train(run / f"b{batch}", seed=1, accelerator=make()), unbroken)


def names(ckpt, path):
    return set(keepstep.load(ckpt.write(path)))


def test_all_is_tracked_also_what_is_prepared_later(path):
    ckpt = checkpoint(accelerator := with_scaler())
    assert names(ckpt, path) == {"scaler", "accumulation", "rng"}
    *_, loader = prepare(accelerator)
    ckpt.data = ResumableLoader(loader)
    accelerator.prepare(Net())
    accelerator.register_for_checkpointing(Count())
    assert names(ckpt, path) == {
        *("model", "model_1", "model_gradients", "model_1_gradients", "optimizer", "scheduler"),
        *("registered", "scaler", "accumulation", "rng", "data"),
    }


def test_named_models_do_not_depend_on_the_order_of_preparing(path):
    accelerator = Accelerator(cpu=True)
    critic, actor = accelerator.prepare(Net(), Net())
    ckpt = checkpoint(accelerator, actor=actor, critic=critic)
    assert names(ckpt, path) == {"actor", "critic", "accumulation", "rng"}
    accelerator = Accelerator(cpu=True)
    new_actor, new_critic = accelerator.prepare(Net(), Net())
    checkpoint(accelerator, actor=new_actor, critic=new_critic).restore(path).assert_consumed()
    assert_same(new_actor.state_dict(), actor.state_dict())


def test_an_untracked_loader_is_warned_about_once_if_a_save_comes_in_its_loop(path):
    *_, loader = prepare(accelerator := Accelerator(cpu=True))
    ckpt = checkpoint(accelerator)
    next(batches := iter(loader))
    with warns("untracked-data", "1 of 1", "Samples"):
        ckpt.write(path)
    ckpt.write(path)
    list(batches)


def test_an_idle_loader_is_not_warned_about_even_if_it_shuffles_or_was_left_early(path):
    *_, loader = prepare(accelerator := Accelerator(cpu=True))
    evaluation = accelerator.prepare(DataLoader(Samples(), 2, shuffle=True))
    ckpt = checkpoint(accelerator, data=ResumableLoader(loader))
    ckpt.write(path)
    next(iter(evaluation))
    for _ in ckpt.data:
        ckpt.write(path)
    assert "data" in keepstep.load(path)


def test_a_bare_loader_and_a_wrong_first_argument_are_refused():
    *_, loader = prepare(accelerator := Accelerator(cpu=True))
    with pytest.raises(TypeError, match=r"data=keepstep.ResumableLoader\(loader\)"):
        checkpoint(accelerator, data=loader)
    with pytest.raises(TypeError, match="takes an Accelerator first"):
        checkpoint(Net())


def test_what_a_hook_of_save_state_saves_is_tracked_in_its_place(path):
    def save_average(models, weights, folder):
        raise AssertionError

    (accelerator := Accelerator(cpu=True)).register_save_state_pre_hook(save_average)
    assert "average" in names(checkpoint(accelerator, average=Net()), path)


def _save_between_sharded_batches(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    with warns("unreachable-gradients", "FSDP"):
        train(folder, until=1, accelerator=sharding(sync_each_batch=False))


@needs("accelerate", "1.16")  # Older versions cannot shard on a CPU.
def test_gradients_that_fsdp_holds_back_are_told_of(run):
    assert on_ranks(2, _save_between_sharded_batches, run) == [None, None]


@pytest.mark.parametrize("kind", ["MEGATRON_LM", "XLA"])
def test_state_that_is_out_of_reach_is_refused(kind):
    (accelerator := Accelerator(cpu=True)).state.distributed_type = DistributedType(kind)
    with pytest.raises(keepstep.UnsupportedError, match=kind):
        checkpoint(accelerator)


@pytest.mark.parametrize("hook", [name for name in private.HOOKS if "." not in name])
def test_a_version_that_lacks_a_hook_is_refused(hook):
    delattr(accelerator := Accelerator(cpu=True), hook)
    with pytest.raises(keepstep.UnsupportedError, match=f"lacks {hook}.*accelerate=="):
        checkpoint(accelerator)


def test_accelerates_own_save_holds_nothing_that_is_unknown():
    used = set(accelerate.Accelerator.save_state.__code__.co_names)
    assert {name for name in used if name in vars(Accelerator(cpu=True))} == {
        *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "scaler"),
        *("_save_model_state_pre_hook", "step", "state", "project_configuration"),
    }


def train_in_run(folder, seed=0, kill=None, *, is_prepared_first=True, **named):
    accelerate.utils.set_seed(seed)
    accelerator = with_scaler()
    prepared = prepare(accelerator) if is_prepared_first else None
    saves = {"when": keepstep.policies.EverySteps(1), "blocking": True}
    named = {name: prepared[place] for name, place in named.items()}
    run = keepstep.Run(folder, checkpointing=saves, accelerator=accelerator, **named)
    model, optimizer, scheduler, loader = prepared or prepare(accelerator)
    for _ in run.epochs(2):
        for batch in run.batches(loader):
            if run.step == kill:
                raise KilledError
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return bits([model.state_dict(), scheduler.get_last_lr(), accelerator.scaler.get_scale()])


@pytest.mark.parametrize(
    "how", [{}, {"model": 0}, {"is_prepared_first": False}], ids=["alone", "and model", "early"]
)
def test_a_run_that_takes_the_accelerator_resumes_from_each_batch(how, run):
    unbroken = train_in_run(run / "a", **how)
    assert set(keepstep.load(run / "a", select="accelerator")) == {
        *("model", "optimizer", "scheduler", "scaler", "accumulation")
    }
    for batch in range(1, 14):
        with pytest.raises(KilledError):
            train_in_run(run / str(batch), kill=batch, **how)
        assert train_in_run(run / str(batch), 1, **how) == unbroken, batch


def _run_on_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    with pytest.raises(KilledError):
        train_in_run(folder / "b", kill=5)
    return train_in_run(folder / "b", 1) == train_in_run(folder / "a")


def test_a_run_that_takes_the_accelerator_resumes_on_two_ranks(run):
    assert on_ranks(2, _run_on_rank, run) == [True, True]


def test_a_run_takes_an_accelerator_with_no_import_of_the_integration(run):
    script = """
import sys, accelerate, torch, keepstep
accelerator = accelerate.Accelerator(cpu=True)
accelerator.prepare(torch.nn.Linear(1, 1))
keepstep.Run(sys.argv[1], accelerator=accelerator).save()
"""
    processes.run("-c", script, run)
    assert list(keepstep.load(run, select="accelerator/model")) == ["weight", "bias"]
