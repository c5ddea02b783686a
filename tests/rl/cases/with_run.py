"""Loops of one's own with a `Run`: a policy on each kind of environment, and the DQN example."""

import runpy
import sys
from functools import partial
from unittest import mock

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import keepstep
from keepstep.policies import EverySteps
from tests.rl.environments import VECTORS, WRAPPED, Maze
from tests.rl.playing import play, start
from tests.rl.test_torchrl import TensorDict, data
from tests.support.processes import ROOT

KILLS = (38, 158)
STEPS, CHECKPOINTING = 200, {"when": EverySteps(16), "blocking": True}
STOCK = """
    Acrobot-v1 CartPole-v1 MountainCar-v0 Pendulum-v1 Blackjack-v1 FrozenLake-v1 Taxi-v4
    Ant-v5 Hopper-v5 Humanoid-v5 ALE/Breakout-v5 ALE/Pong-v5
"""
ENVIRONMENTS = {name: partial(gym.make, name, max_episode_steps=60) for name in STOCK.split()} | {
    "gymnasium.Env with plain attributes": Maze,
    "NormalizeObservation and NormalizeReward": WRAPPED["cleanrl"],
    "FrameStackObservation": WRAPPED["frame_stack"],
    "AtariPreprocessing": WRAPPED["atari_preprocessing"],
    "SyncVectorEnv": VECTORS["sync"],
    "AsyncVectorEnv": VECTORS["async_wrapped"],
    "DummyVecEnv": VECTORS["dummy"],
    "SubprocVecEnv": VECTORS["subproc"],
}


def random_policy(build, folder, seed, before_batch):
    env = start(build(), seed)
    run = keepstep.Run(folder, checkpointing=CHECKPOINTING, env=env)
    for step in run.steps(STEPS):
        before_batch(step)
        play(env, 1)
    ending = play(env, 30)
    env.close()
    return ending


def torchrl_buffer(folder, seed, before_batch):
    torch.manual_seed(seed)
    env, model = start(gym.make("Pendulum-v1"), seed), torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())
    replay = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(50), batch_size=4)
    run = keepstep.Run(
        folder, checkpointing=CHECKPOINTING, env=env, model=model, opt=optimizer, replay=replay
    )
    for step in run.steps(STEPS):
        before_batch(step)
        observation, reward, *_ = play(env, 1)[0]
        replay.add(TensorDict(observation=observation, reward=float(reward)))
        batch = replay.sample()
        optimizer.zero_grad()
        (model(batch["observation"])[:, 0] - batch["reward"]).square().mean().backward()
        optimizer.step()
    return model.state_dict(), replay.sample()["observation"]


def dqn_example(folder, seed, before_batch):
    runs, real_run, real_step = [], keepstep.Run, CartPoleEnv.step

    def often_saved(*arguments, **tracked):
        runs.append(real_run(*arguments, checkpointing=CHECKPOINTING, **tracked))
        return runs[0]

    def step(env, action):
        before_batch(runs[0].step)
        return real_step(env, action)

    sys.argv = ["dqn.py", f"--directory={folder}", "--steps=1500", f"--seed={seed}"]
    with mock.patch("keepstep.Run", often_saved), mock.patch.object(CartPoleEnv, "step", step):
        found = runpy.run_path(str(ROOT / "examples/dqn.py"))
    return found["q"].state_dict(), found["replay"], found["env"].return_queue


CASES = {name: partial(random_policy, build) for name, build in ENVIRONMENTS.items()}
CASES |= {"TensorDictReplayBuffer": torchrl_buffer, "examples/dqn.py": dqn_example}


def train(name, *arguments):
    return CASES[name](*arguments)
