"""A library's own attributes get no warning, unless they hold a stateful object that is unsaved."""

import itertools

import pytest
import torch
from torch import nn

import keepstep
from keepstep import Attributes, Checkpoint, CheckpointManager
from keepstep.checks.untracked_state.check import UntrackedStateCheck
from keepstep.graph.readonly import ReadOnlyCapture
from tests.support.warns import ignoring, warns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*site-packages")


def unsaved(checkpoint):
    """The owner and name of each unsaved attribute, as a new check sees them."""
    check = UntrackedStateCheck()
    check.inspect_all(ReadOnlyCapture.of(checkpoint))
    return {(one.owner, one.name) for one in check.unsaved(10_000)}


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_ignites_state_is_quiet_except_for_what_the_user_adds(run):
    from ignite.engine import Engine, Events

    def train(folder, step):
        engine = Engine(step)
        manager = CheckpointManager(Checkpoint(engine=engine), folder)
        engine.on(Events.ITERATION_COMPLETED)(lambda: manager.save(engine.state.iteration))
        engine.run(list(torch.arange(3)), max_epochs=3)

    train(run / "a", lambda engine, batch: batch * 2)
    with warns("untracked-state", paths=["engine/state/seen"]):
        train(run / "b", lambda engine, _: setattr(engine.state, "seen", engine.state.iteration))


@ignoring("untracked-object")  # It rightly names the variable `env` too.
def test_stable_baselines_is_quiet_once_its_environments_are_tracked(run):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def train(folder, tracks_environments):
        env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
        model = PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(0)
        ckpt = Checkpoint(policy=model.policy, optimizer=model.policy.optimizer)
        ckpt.agent = Attributes(model, "num_timesteps")
        if tracks_environments:
            ckpt.envs = [Attributes(monitor.env) for monitor in env.venv.envs]
        manager = CheckpointManager(ckpt, folder)
        for _ in range(3):
            manager.save(model.learn(16, reset_num_timesteps=False).num_timesteps)
        return ckpt

    with warns("untracked-state") as caught:
        train(run / "a", tracks_environments=False)
    assert "agent/env/venv/envs/0/env/env/env/env/state" in caught[0].message.paths
    assert ("agent.obj", "_last_obs") in unsaved(train(run / "b", tracks_environments=True))


def test_litdatas_own_loader_is_quiet(run):
    import litdata

    (run / "data").mkdir(parents=True)
    cache = litdata.streaming.Cache(str(run / "data"), chunk_size=8)
    for index in range(16):
        cache[index] = index
    cache.done(), cache.merge()
    for epochs in (1, 2):
        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(str(run / "data")))
        manager = CheckpointManager(ckpt := Checkpoint(data=loader, step=0), run / "run")
        manager.restore_or_initialize()
        for _ in range(epochs):
            for _ in itertools.islice(loader, 5):
                ckpt.step += 1
                manager.save(ckpt.step)
    assert keepstep.load(run / "run", select="step") == 15


@ignoring("untracked-object")  # It rightly names the variable `generator` too.
def test_opacus_is_quiet_except_for_a_noise_generator_of_its_own(run):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def train(folder, generator):
        model = GradSampleModule(nn.Linear(2, 1))
        noise = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 2}
        optimizer = DPOptimizer(torch.optim.SGD(model.parameters()), **noise, generator=generator)
        manager = CheckpointManager(Checkpoint(model=model, optimizer=optimizer), folder)
        for step in range(3):
            model(torch.randn(2, 2, requires_grad=True)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
            manager.save(step)

    train(run / "a", None)
    with warns("untracked-state", paths=["optimizer/generator"]):
        train(run / "b", torch.Generator())
