"""The optimizers in a checkpoint."""

import pytest
import torch
from torch import nn

import keepstep
from keepstep import optim
from tests.support.compare import assert_same

X = torch.arange(6.0).reshape(2, 3)


def net(lazy=False):
    layers = (nn.LazyLinear(3) if lazy else nn.Linear(3, 3) for _ in range(2))
    return nn.Sequential(*layers)


def train(ckpt, steps=2, backwards=False):
    def variables():
        return list(ckpt.model.parameters())[:: -1 if backwards else 1]

    for _ in range(steps):
        ckpt.optimizer.minimize(lambda: ckpt.model(X).tanh(), variables)


def saved_run(path, optimizer, model=None):
    """Save after two steps, and return the run two steps later."""
    ckpt = keepstep.Checkpoint(model=model or net(), optimizer=optimizer)
    train(ckpt)
    ckpt.write(path)
    train(ckpt)
    return ckpt


SETTINGS = {
    optim.Adam: {"lr": optim.CosineDecay(0.1, 9), "beta_1": 0.5, "amsgrad": True, "decay": 0.1},
    optim.SGD: {"lr": torch.tensor(0.125), "momentum": 0.5, "nesterov": True, "variant": "tf1"},
    optim.RMSprop: {"lr": lambda: 0.01, "momentum": 0.5, "centered": True, "epsilon": 0.1},
}


@pytest.mark.parametrize("cls", SETTINGS)
@pytest.mark.parametrize("how", ["given", "bound late", "lazy model", "stepped"])
def test_slots_count_and_hyperparameters_resume_exactly(path, cls, how):
    first = saved_run(path, cls(**SETTINGS[cls]))
    model = net(lazy=how == "lazy model")
    second = keepstep.Checkpoint(
        model=model, optimizer=cls(model.parameters() if how == "given" else None)
    )
    train(second, 3 * (how == "stepped"))
    second.restore(path).assert_consumed()
    assert second.optimizer.iterations == 2
    assert len(second.optimizer.variables()) == len(first.optimizer.variables())
    train(second, backwards=True)
    assert_same(model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize("late", ["model", "optimizer"])
def test_either_may_be_attached_after_the_restore(path, late):
    first = saved_run(path, optim.Adam(lr=0.1))
    objects = {"model": net(), "optimizer": optim.Adam()}
    second = keepstep.Checkpoint(**{k: v for k, v in objects.items() if k != late})
    status = second.restore(path)
    setattr(second, late, objects[late])
    train(second, backwards=True)
    status.assert_consumed()
    assert_same(second.model.state_dict(), first.model.state_dict())


def test_slots_wait_for_variables_that_only_minimize_brings(path):
    model = net()
    first = saved_run(path, optim.Adam(model[0].parameters(), 0.1), model)
    model = net()
    second = keepstep.Checkpoint(model=model, optimizer=optim.Adam(model[0].parameters()))
    status = second.restore(path)
    assert "optimizer/state/model/1/bias/m" in status.pending
    train(second)
    status.assert_consumed()
    assert_same(model.state_dict(), first.model.state_dict())


def test_a_save_from_before_the_first_step_empties_a_stepped_optimizer(path):
    ckpt = keepstep.Checkpoint(model=net(), optimizer=optim.Adam(lr=0.1))
    ckpt.write(path)
    train(ckpt)
    expected = [p.clone() for p in ckpt.model.parameters()]
    ckpt.optimizer.lr = 5.0
    ckpt.restore(path).assert_consumed()
    assert len(ckpt.optimizer.variables()) == 1
    train(ckpt)
    assert_same(list(ckpt.model.parameters()), expected)


def test_the_users_tensors_are_filled_and_functions_stay(path):
    saved_run(path, optim.Adam(lr=0.25, beta_1=0.5))
    rate, step, beta = torch.tensor(1.0), torch.tensor(9), lambda: 0.75
    adam = optim.Adam(lr=rate, beta_1=beta)
    adam.iterations = step
    keepstep.Checkpoint(model=net(), optimizer=adam).restore(path).assert_consumed()
    assert (rate.item(), step.item()) == (0.25, 2)
    assert (adam.lr, adam.iterations, adam.beta_1) == (rate, step, beta)


def test_saving_calls_no_function_among_the_settings(path):
    rates = iter([0.5, 0.25, 0.125, 0.0625])
    saved_run(path, optim.SGD(lr=lambda: next(rates)))
    assert keepstep.load(path)["optimizer"]["param_groups"][0]["learning_rate"] == 0.25


def test_a_scheduler_resumes_beside_it(path):
    def build():
        adam = optim.Adam(lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(adam, 0.1, total_steps=10)
        return keepstep.Checkpoint(model=net(), optimizer=adam, scheduler=scheduler)

    def advance(ckpt):
        for _ in range(3):
            train(ckpt, 1)
            ckpt.scheduler.step()

    first, second = build(), build()
    advance(first)
    second.restore(first.write(path)).assert_consumed()
    advance(first)
    advance(second)
    assert_same(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize("other", [torch.optim.Adam, optim.RMSprop])
def test_another_algorithms_state_is_refused(path, other):
    model = net()
    keepstep.Checkpoint(model=model, optimizer=other(model.parameters())).write(path)
    with pytest.raises(keepstep.MismatchError, match="optimizer"):
        keepstep.Checkpoint(model=model, optimizer=optim.Adam(model.parameters())).restore(path)


@pytest.mark.parametrize("listed", [keepstep.get_optimizer_variables, optim.Adam.variables])
def test_a_saver_repeats_the_step_after_a_restore(path, listed):
    ckpt = keepstep.Checkpoint(model=net(), optimizer=optim.Adam(lr=0.1))
    train(ckpt)
    variables = listed(ckpt.optimizer)
    saver = keepstep.Saver([*ckpt.model.named_parameters(), *variables])
    saver.save(path)
    train(ckpt)
    expected = [p.clone() for p in ckpt.model.parameters()]
    saver.restore(path)
    train(ckpt)
    assert_same(list(ckpt.model.parameters()), expected)
