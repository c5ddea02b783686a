"""A save between two optimizer steps holds the gradients, or warns that it does not."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn, optim

import keepstep
from keepstep import Checkpoint, CheckpointManager, Gradients
from tests.support.compare import assert_same
from tests.support.models import Net, batch
from tests.support.warns import ignoring, warns

algorithms = pytest.mark.parametrize("algorithm", [optim.SGD, optim.Adam, optim.Adagrad])


def build(algorithm=optim.Adam, model=None):
    model = Net() if model is None else model
    return Checkpoint(model=model, optimizer=algorithm(model.parameters(), lr=0.01))


def backward(model, number=0):
    model(batch(number)).square().mean().backward()


def gradients(model):
    return {name: param.grad for name, param in sorted(model.named_parameters())}


@pytest.mark.parametrize("track", [lambda model: model, nn.Module.parameters])
def test_gradients_follow_their_parameters(path, track):
    old, new = Net(), Net(order=("b", "a"))
    backward(old), backward(new, 1)
    old.b.bias.grad = new.a.bias.grad = None
    Checkpoint(model=old, grads=Gradients(track(old))).write(path)
    Checkpoint(model=new, grads=Gradients(track(new))).restore(path).assert_consumed()
    assert_same(gradients(new), gradients(old))


def test_sparse_gradients_come_back(path):
    old, new = nn.Embedding(5, 2, sparse=True), nn.Embedding(5, 2, sparse=True)
    old(torch.tensor([1, 3, 1])).sum().backward()
    Checkpoint(model=old, grads=Gradients(old)).write(path)
    Checkpoint(model=new, grads=Gradients(new)).restore(path).assert_consumed()
    assert_same(gradients(new), gradients(old))


def test_a_checkpoint_without_them_restores_with_no_partial(path):
    new = build()
    new.grads = Gradients(new.model)
    new.restore(build().write(path)).assert_consumed()
    assert new.model.a.weight.grad is None


def test_infinite_gradients_are_no_divergence(run):
    ckpt = build()
    ckpt.accumulated = Gradients(ckpt.model)
    manager = CheckpointManager(ckpt, run)
    backward(ckpt.model)
    manager.save(1)
    ckpt.model.a.bias.grad[:2] = torch.tensor([torch.inf, torch.nan])
    manager.save(2)
    assert manager.last_save.finite


@pytest.mark.parametrize("given", [None, [], [1.0], {"w": 1}])
def test_what_has_no_gradients_is_refused(given):
    with pytest.raises(TypeError, match="Gradients takes a PyTorch module"):
        Gradients(given)


@algorithms
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_save_between_accumulated_batches_warns_once(run, algorithm, set_to_none, steps_before):
    ckpt = build(algorithm)
    manager = CheckpointManager(ckpt, run)
    for _ in range(steps_before):
        backward(ckpt.model)
        ckpt.optimizer.step()
        ckpt.optimizer.zero_grad(set_to_none)
    backward(ckpt.model)
    with warns("untracked-gradients", "optimizer", "keepstep.Gradients"):
        manager.save(1)
    backward(ckpt.model)
    manager.save(2)


def test_a_save_without_a_manager_warns_too(tmp_path):
    ckpt = build()
    backward(ckpt.model)
    with warns("untracked-gradients", "optimizer", "keepstep.Gradients"):
        ckpt.write(tmp_path / "a")
    model = Net()
    backward(model)
    with warns("untracked-gradients", "optimizer", "keepstep.Gradients"):
        keepstep.save(tmp_path / "b", {"model": model, "optimizer": optim.Adam(model.parameters())})


def test_there_is_no_warning_when_they_are_tracked(run):
    ckpt = build()
    ckpt.grads = Gradients(ckpt.model)
    backward(ckpt.model)
    assert CheckpointManager(ckpt, run).save(1)


@algorithms
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("order", ["zero back step", "back step zero", "zero back back clip step"])
def test_the_usual_loops_draw_no_warning(run, algorithm, set_to_none, order):
    ckpt = build(algorithm)
    actions = {
        "zero": lambda: ckpt.optimizer.zero_grad(set_to_none),
        "back": lambda: backward(ckpt.model),
        "clip": lambda: nn.utils.clip_grad_norm_(ckpt.model.parameters(), 0.01),
        "step": ckpt.optimizer.step,
    }
    manager = CheckpointManager(ckpt, run)
    for number in range(3):
        for action in order.split():
            actions[action]()
        assert manager.save(number)


def test_a_gan_draws_no_warning(run):
    maker, critic = build(), build()
    manager = CheckpointManager(Checkpoint(maker=maker, critic=critic), run)
    for number in range(3):
        critic.optimizer.zero_grad()
        backward(critic.model)
        critic.optimizer.step()
        maker.optimizer.zero_grad()
        backward(nn.Sequential(maker.model, critic.model))
        maker.optimizer.step()
        assert manager.save(number)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_step_draws_no_warning(run):
    ckpt = build()
    manager = CheckpointManager(ckpt, run)
    step = torch.compile(lambda: ckpt.optimizer.step(), backend="eager")
    for number in range(3):
        ckpt.optimizer.zero_grad()
        backward(ckpt.model)
        step()
        assert manager.save(number)


def test_watching_the_steps_keeps_nothing_alive_and_lets_an_optimizer_be_copied(path):
    ckpt = build()
    backward(ckpt.model)
    ckpt.optimizer.step()
    ckpt.write(path)
    copy.deepcopy(ckpt.optimizer).step()
    weight = ckpt.model.a.weight
    references = [weakref.ref(obj) for obj in (ckpt.optimizer, weight, weight.grad)]
    del ckpt, weight
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def deep():
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(12)))


def loss_of(*models):
    return nn.Sequential(*models)(torch.ones(2)).square().sum()


@pytest.mark.parametrize("position", [0, 1, 23, 24, 29])
@pytest.mark.parametrize("variant", ["plain", "fused", "clipped by value", "scaler not tracked"])
@ignoring("untracked-object")  # One variant leaves the scaler out.
def test_a_step_that_the_scaler_skips_does_not_warn(run, position, variant):
    models, scaler = [deep(), deep()], torch.amp.GradScaler("cpu")
    optimizers = [optim.AdamW(m.parameters(), fused=variant == "fused") for m in models]
    ckpt = Checkpoint(models=models, optimizers=optimizers)
    if variant != "scaler not tracked":
        ckpt.scaler = scaler
    manager, params = CheckpointManager(ckpt, run), list(nn.Sequential(*models).parameters())
    for step in range(4):
        nn.Sequential(*models).zero_grad()
        scaler.scale(loss_of(*models)).backward()
        if step % 2:
            params[position].grad.view(-1)[0] = torch.inf
        for model, optimizer in zip(models, optimizers, strict=True):
            if variant == "clipped by value":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 1)
            scaler.step(optimizer)
        scaler.update()
        manager.save(step)
    assert scaler.get_scale() == 2.0**14
    nn.Sequential(*models).zero_grad()
    loss_of(*models).backward()
    with warns("untracked-gradients", "optimizers"):
        manager.save(4)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("zeroes_first", "steps"), [(False, 1), (False, 5), (True, 4), (True, 8)])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_slower_optimizers_accumulation_warns(run, set_to_none, zeroes_first, steps, is_tracked):
    fast, slow = build(model=deep()), build(model=deep())
    ckpt = Checkpoint(fast=fast, slow=slow, grads=Gradients(slow.model) if is_tracked else None)
    manager = CheckpointManager(ckpt, run)
    for step in range(1, steps + 1):
        if zeroes_first:
            fast.optimizer.zero_grad(set_to_none)
        loss_of(fast.model, slow.model).backward()
        fast.optimizer.step()
        if not zeroes_first:
            fast.optimizer.zero_grad(set_to_none)
        if step % 3 == 0:
            slow.optimizer.step()
            slow.optimizer.zero_grad(set_to_none)
            assert manager.save(step)
    if is_tracked:
        assert manager.save(steps)
    else:
        with warns("untracked-gradients", paths=["slow/optimizer"]):
            manager.save(steps)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("detaches", [True, False])
@pytest.mark.parametrize("critic_steps", [1, 3])
@ignoring("untracked-object")  # The scaler is left out.
def test_gradients_that_a_gan_discards_do_not_warn(run, set_to_none, detaches, critic_steps):
    maker, critic = build(model=deep()), build(model=deep())
    manager = CheckpointManager(Checkpoint(maker=maker, critic=critic), run)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(1, 10):
        critic.model.zero_grad(set_to_none)
        fake = maker.model(torch.ones(2))
        critic.model(fake.detach() if detaches else fake).sum().backward()
        loss_of(critic.model).backward()
        critic.optimizer.step()
        if step % critic_steps == 0:
            maker.model.zero_grad(set_to_none)
            scaler.scale(loss_of(maker.model, critic.model)).backward()
            if step == 6:
                maker.model[0].bias.grad[0] = torch.inf
            scaler.step(maker.optimizer)
            scaler.update()
        assert manager.save(step)
