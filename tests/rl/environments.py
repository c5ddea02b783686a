"""Wrapped, vectorized and home-made environments."""

import threading

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import vector, wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

gym.register_envs(ale_py)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=9)


def like_cleanrl():
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(pendulum()))
    env = wrappers.NormalizeObservation(wrappers.FlattenObservation(env))
    env = wrappers.TransformObservation(env, lambda o: np.clip(o, -9, 9), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -9, 9))


def atari():
    return gym.make("BreakoutNoFrameskip-v4")


WRAPPED = {
    "cleanrl": like_cleanrl,
    "autoreset": lambda: wrappers.Autoreset(cart_pole()),
    "delay": lambda: wrappers.DelayObservation(pendulum(), 3),
    "frame_stack": lambda: wrappers.FrameStackObservation(pendulum(), 4),
    "max_and_skip": lambda: wrappers.MaxAndSkipObservation(pendulum(), 2),
    "sticky": lambda: wrappers.StickyAction(cart_pole(), 0.5, (1, 3)),
    "time_aware": lambda: wrappers.TimeAwareObservation(pendulum(), flatten=False),
    "rescale": lambda: wrappers.RescaleAction(pendulum(), np.float32(0), np.float32(1)),
    "rendering": lambda: wrappers.AddRenderObservation(
        gym.make("CartPole-v1", render_mode="rgb_array")
    ),
    "atari_preprocessing": lambda: wrappers.AtariPreprocessing(atari(), terminal_on_life_loss=True),
    "sb3_atari": lambda: AtariWrapper(Monitor(atari()), action_repeat_probability=0.25),
}


def vector_wrappers(envs):
    envs = wrappers.vector.RecordEpisodeStatistics(envs)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs))


def sb3_wrappers(envs):
    return vec_env.VecFrameStack(vec_env.VecNormalize(vec_env.VecMonitor(envs)), 3)


VECTORS = {
    "sync": lambda: vector.SyncVectorEnv([like_cleanrl] * 2),
    "sync_same_step": lambda: vector.SyncVectorEnv([cart_pole] * 2, autoreset_mode="SameStep"),
    "sync_wrapped": lambda: vector_wrappers(vector.SyncVectorEnv([pendulum] * 2)),
    "vectorized": lambda: gym.make_vec("CartPole-v1", 3, max_episode_steps=9),
    "async": lambda: vector.AsyncVectorEnv([like_cleanrl] * 2, context="fork"),
    "async_pipes": lambda: vector.AsyncVectorEnv([cart_pole] * 2, False, context="fork"),
    "async_wrapped": lambda: vector_wrappers(vector.AsyncVectorEnv([pendulum] * 2, context="fork")),
    "async_mujoco": lambda: vector.AsyncVectorEnv(
        [lambda: gym.make("Hopper-v5")] * 2, context="fork"
    ),
    "async_atari": lambda: vector.AsyncVectorEnv(
        [lambda: gym.make("ALE/Pong-v5")] * 2, context="fork"
    ),
    "dummy": lambda: sb3_wrappers(vec_env.DummyVecEnv([pendulum] * 2)),
    "subproc": lambda: sb3_wrappers(vec_env.SubprocVecEnv([pendulum] * 2, "fork")),
}


GOALS = [[1, 2], [3, 4], [5, 6]]
START = np.zeros(2)
CONFIG = {"difficulty": 1}


class Enemy:
    def __init__(self, position):
        self.position, self.trail = position, []


class Maze(gym.Env):
    """It has constants, a view, helper objects that come and go, and two names for one of them."""

    observation_space = gym.spaces.Box(-99, 99, (4,))

    def __init__(self):
        self.action_space = gym.spaces.Discrete(3)
        self.grid, self.enemies, self.visited = np.zeros((2, 2)), [], set()
        self.row, self.config, self.lock = self.grid[0], CONFIG, threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.position = GOALS[self.np_random.integers(3)], START
        self.enemies.clear()
        self.target = None
        return np.zeros(4, "f4"), {}

    def step(self, action):
        self.position = self.position + action
        self.row += action
        self.visited.add(int(self.position[0]))
        if action == 1:
            self.enemies.append(Enemy(self.np_random.normal(size=2)))
            self.target = self.enemies[self.np_random.integers(len(self.enemies))]
        if self.target:
            self.target.position += 1
            self.target.trail.append(int(action))
        seen = sum(enemy.position.sum() + len(enemy.trail) for enemy in self.enemies)
        observation = [self.position[0] + self.goal[0], self.grid.sum(), seen, len(self.visited)]
        return np.array(observation, "f4"), 0.0, bool(self.position[0] > 12), False, {}
