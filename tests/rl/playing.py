"""Playing any kind of environment with actions from its own action space."""

import copy

import gymnasium as gym
import numpy as np


def start(env, seed=0):
    """Seed and reset an environment, and return it."""
    env.action_space.seed(seed)
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        env.reset(seed=seed)
    else:
        env.seed(seed)
        env.reset()
    return env


def play(env, steps):
    """Return everything that some steps and the resets between them return, except the times."""
    seen = []
    for _ in range(steps):
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            result = env.step(env.action_space.sample())
        else:
            result = env.step(np.stack([env.action_space.sample() for _ in range(env.num_envs)]))
        result = _without_times(result)
        resets_itself = not isinstance(env, gym.Env) or isinstance(env, gym.wrappers.Autoreset)
        if not resets_itself and (result[2] or result[3]):
            result.append(_without_times(env.reset()))
        seen.append(result)
    return seen


def _without_times(value):
    if isinstance(value, dict):
        return {key: _without_times(item) for key, item in value.items() if key != "t"}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return [_without_times(item) for item in value]
    return copy.copy(value)
