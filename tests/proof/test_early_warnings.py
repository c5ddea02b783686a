"""The first saves warn of a script's stateful variables that are not saved, and of nothing else."""

import collections
import copy
import gc
import re
import time
import weakref

import gymnasium
import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import EverySteps
from keepstep.proof import loops
from tests.support.forgetful import recorded
from tests.support.warns import ignoring, warns


class Average:
    def __init__(self):
        self.shadow, self.updates = {"w": torch.zeros(3)}, 0

    def update(self):
        self.shadow["w"].add_(1)
        self.updates += 1


def environment():
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=0)
    return env


def optimizer():
    weight = nn.Parameter(torch.rand(2))
    weight.grad = torch.ones(2)
    return torch.optim.Adam([weight])


# How to make each thing, how a step changes it, and what shows its state.
STATEFUL = {
    "model": (lambda: nn.BatchNorm1d(2), lambda m: m(torch.eye(2)), lambda m: m.running_mean),
    "optimizer": (optimizer, lambda o: o.step(), lambda o: o.param_groups[0]["params"]),
    "rng": (lambda: np.random.default_rng(0), lambda g: g.random(), lambda g: g.random()),
    "environment": (environment, lambda e: e.step([0.5]), lambda e: e.unwrapped.state),
    "plain object": (Average, Average.update, vars),
    "loader": (lambda: keepstep.ResumableLoader(range(99)), lambda d: next(iter(d)), repr),
}


@pytest.mark.parametrize(("make", "change", "state"), STATEFUL.values(), ids=STATEFUL)
def test_the_first_save_warns_and_the_advice_makes_the_resume_exact(tmp_path, make, change, state):
    def train(folder, stop, advice="dict()"):
        torch.manual_seed(0)
        thing = make()
        ckpt = Checkpoint(step=0, **eval(advice, {"keepstep": keepstep, "thing": thing}))
        manager = CheckpointManager(ckpt, tmp_path / folder, when=EverySteps(4))
        manager.restore_or_initialize()
        while ckpt.step < stop:
            change(thing)
            ckpt.step += 1
            manager.save(ckpt.step)
        return str(state(thing))

    with warns("untracked-object", "test_early_warnings.py", paths=["thing"]) as caught:
        train("forgetful", 4)
    advice = f"dict({re.search('Add (.*) to the Checkpoint', str(caught[0].message))[1]})"
    train("broken", 6, advice)
    assert train("broken", 9, advice) == train("unbroken", 9, advice)


def test_objects_in_attributes_and_containers_are_named_as_the_script_spells_them(run):
    class Trainer:
        def __init__(self):
            self.optimizers = {"critic": optimizer(), "actor": optimizer()}
            self.manager = CheckpointManager(Checkpoint(actor=self.optimizers["actor"]), run)

        def fit(self):
            for step in range(1, 4):
                for one in self.optimizers.values():
                    one.step()
                self.manager.save(step)

    with warns("untracked-object", paths=['self.optimizers["critic"]']):
        Trainer().fit()


@pytest.mark.parametrize("wrap", [lambda x: x, enumerate, lambda x: tqdm(x, disable=True)])
def test_a_loop_over_a_bare_loader_warns_even_if_its_wrapper_is_tracked(run, wrap):
    loader = DataLoader(range(4))
    manager = CheckpointManager(Checkpoint(data=keepstep.ResumableLoader(loader)), run)

    def train():
        for _ in wrap(loader):
            manager.save()

    with warns("untracked-object", "ResumableLoader(loader)", paths=["loader"]):
        train()


def test_an_iterator_of_a_bare_loader_warns(run):
    def train():
        batches, manager = iter(DataLoader(range(9))), CheckpointManager(Checkpoint(), run)
        for step in range(4):
            next(batches)
            manager.save(step)

    with warns("untracked-object", "ResumableLoader", paths=["batches"]):
        train()


def test_state_dicts_that_were_taken_once_warn(run):
    def train():
        adam = optimizer()
        manager = CheckpointManager(Checkpoint(adam=adam.state_dict()), run)
        for step in range(3):
            adam.step()
            manager.save(step)

    with warns("untracked-object", paths=["adam"]):
        train()


def test_jax_values_that_the_loop_carries_are_named(run):
    def train():
        params, key, adam = {"w": jax.numpy.ones(3)}, jax.random.key(0), optax.adam(0.1)
        opt_state = adam.init(params)
        ckpt = Checkpoint(params=params)
        manager = CheckpointManager(ckpt, run)
        for step in range(3):
            key, subkey = jax.random.split(key)
            grads = {"w": jax.random.normal(subkey, (3,))}
            updates, opt_state = adam.update(grads, opt_state)
            ckpt.params = params = optax.apply_updates(params, updates)
            manager.save(step)

    with warns("untracked-object", paths=["key", "opt_state"]):
        train()


def test_what_scripts_keep_for_logging_and_evaluation_draws_no_warning(run):
    model, teacher, eval_env = nn.Linear(2, 1), nn.Linear(2, 1), environment()
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader, validation = DataLoader(torch.rand(12, 2), 2), DataLoader(torch.rand(4, 2), 2)
    ckpt = Checkpoint(model=model, sgd=sgd, data=keepstep.ResumableLoader(loader))
    manager = CheckpointManager(ckpt, run, when=EverySteps(2))
    losses, outputs, by_step, recent = [], [], {}, collections.deque(maxlen=3)
    total, began, rollout = torch.zeros(()), time.time(), np.zeros((4, 2))
    batch = next(iter(loader))
    for step, batch in enumerate(tqdm(ckpt.data, total=len(loader), disable=True), 1):
        rng = np.random.default_rng(step)
        rollout[:] = rng.random()
        output = model(batch)
        loss = (output - teacher(batch).detach()).square().mean()
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        total += loss.detach()
        losses.append(loss.item()), outputs.append(output.detach()), recent.append(loss.item())
        by_step[step], began = output.detach(), time.time() - began
        if step % 3 == 0:
            best = copy.deepcopy(model)
            eval_env.reset(seed=step), [best(x) for x in validation]
        manager.save(step)
    assert manager.last_save.step == 6


def test_an_object_that_is_saved_through_another_draws_no_warning(run):
    class Everything:
        def state_dict(self):
            return copy.deepcopy({"adam": adam.state_dict(), "schedule": schedule.state_dict()})

        load_state_dict = print

    adam = optimizer()
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)
    ckpt = Checkpoint(all=Everything(), weight=adam.param_groups[0]["params"][0])
    manager = CheckpointManager(ckpt, run)
    for step in range(4):
        adam.step()
        schedule.step()
        manager.save(step)
    assert manager.last_save.step == 3


def test_no_variable_is_kept_alive(run):
    manager, batch = CheckpointManager(Checkpoint(), run), torch.ones(3)
    manager.save(1), manager.save(2)
    reference = weakref.ref(batch)
    gc.disable()
    try:
        del batch
        assert reference() is None
    finally:
        gc.enable()


def test_odd_variables_cost_no_save(run):
    class Odd:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    odd, cycle, deleted = Odd(), [], jax.numpy.ones(2)
    cycle += [cycle, odd]
    deleted.delete()
    manager = CheckpointManager(Checkpoint(), run)
    assert all(manager.save(step) for step in range(3))


def test_a_notebooks_variable_is_followed_from_cell_to_cell(run):
    cells = [
        "noise = np.random.default_rng(0); ckpt = Checkpoint(weights=np.zeros(2), step=0)",
        "manager = CheckpointManager(ckpt, run, when=EverySteps(4))",
        "manager.restore_or_initialize()",
        "while ckpt.step < 6:\n ckpt.weights += noise.random(2)\n ckpt.step += 1\n"
        " manager.save(ckpt.step)",
    ]
    for session in range(2):
        kernel = globals() | {"__name__": "__main__", "__file__": None, "run": run}
        with recorded() as found:
            for number, cell in enumerate(cells):
                exec(compile(cell, f"cell-{session}-{number}.py", "exec"), kernel)
    assert [warning.code for warning in found] == ["resume-differs"]
    assert "noise=noise" in kernel["manager"].resume_check.reason


def test_the_bytecode_shows_what_a_loop_carries():
    def loop(data, total=0):
        for _ in range(2):
            unused = count = 0
            for item in enumerate(data.train, len(data.test)):
                doubled = item * 2
                total, count = total + len(doubled), count + 1
                yield unused

    frame = (running := loop(collections.namedtuple("Data", "train test")("a", ""))).gi_frame
    next(running)
    found = loops.around(frame.f_code, frame.f_lasti)
    assert [found.carried[name] for name in ("total", "count", "item", "doubled")] == [1, 1, 0, 0]
    assert ("data", "train") in found.iterated
    assert ("data", "test") not in found.iterated


def idle(run, steps, change=lambda model: None, **as_manager):
    ckpt = Checkpoint(model=nn.Linear(200, 200))
    with CheckpointManager(ckpt, run, **as_manager) as manager:
        for step in range(1, steps + 1):
            change(ckpt.model)
            manager.save(step)
    return manager.last_save.step


@pytest.mark.parametrize("how", [{}, {"when": EverySteps(10)}, {"blocking": False}])
def test_steps_that_change_no_weight_warn_once(run, how):
    with warns("weights-unchanged") as caught:
        idle(run, 20, **how)
    assert len(caught) == 1


def test_a_change_of_a_single_weight_is_enough(run):
    assert idle(run, 20, lambda model: model.weight.data[77, 3].add_(1)) == 20


def test_a_few_skipped_steps_do_not_warn(run):
    assert idle(run, 5) == 5


@pytest.mark.parametrize("writes_back", [False, True])
def test_a_jax_state_must_be_written_back(run, writes_back):
    with recorded() as found:
        ckpt = Checkpoint(state={"w": jax.numpy.ones(3)})
        manager, state = CheckpointManager(ckpt, run), ckpt.state
        for step in range(1, 9):
            state = {"w": state["w"] + 1}
            ckpt.state = state if writes_back else ckpt.state
            manager.save(step)
    wanted = [] if writes_back else [("untracked-object", ("state",)), ("weights-unchanged", ())]
    assert [(warning.code, warning.paths) for warning in found] == wanted


@ignoring("weights-unchanged")
def test_a_model_that_was_created_again_is_named(run):
    def train():
        model = nn.Linear(2, 2)
        manager = CheckpointManager(Checkpoint(model=model), run)
        model = nn.Linear(2, 2)
        for step in range(3):
            model.weight.data += 1
            manager.save(step)

    with warns("untracked-object", paths=["model"]):
        train()
