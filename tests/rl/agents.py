"""Small agents of Stable-Baselines3, and all that their training determines."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise

from keepstep.policies import EverySteps

TOTAL = 96
# No episode of 11 steps ends at a multiple of 16.
OFTEN = {"when": EverySteps(16)}
SMALL = {"net_arch": [8]}
OFF_POLICY = {"buffer_size": 60, "learning_starts": 12, "batch_size": 8}


def envs(name, count=1, cls=vec_env.DummyVecEnv):
    options = {"start_method": "fork"} if cls is vec_env.SubprocVecEnv else {}
    return make_vec_env(
        lambda: gym.make(name, max_episode_steps=11),
        count,
        0,
        vec_env_cls=cls,
        vec_env_kwargs=options,
    )


def falling(progress_remaining):
    return 0.01 * progress_remaining + 0.001


def agent(cls, env, seed, policy="MlpPolicy", **options):
    usual = {PPO: {"n_steps": 4, "batch_size": 4, "n_epochs": 2}, A2C: {"n_steps": 4}}
    options = {"policy_kwargs": dict(SMALL), **usual.get(cls, OFF_POLICY), **options}
    return cls(policy, env, seed=seed, device="cpu", **options)


def ppo(seed=0, **options):
    return agent(PPO, envs("CartPole-v1"), seed, **options)


def dqn(seed=0, **options):
    options = {"target_update_interval": 10, "exploration_fraction": 0.8, **options}
    return agent(DQN, envs("CartPole-v1"), seed, **options)


def her(cls, seed, **buffer_options):
    env = BitFlippingEnv(5, continuous=cls is not DQN, max_steps=11)
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": buffer_options}
    return agent(cls, env, seed, "MultiInputPolicy", **options)


def normal():
    return NormalActionNoise(np.zeros(1), np.full(1, 0.3))


def correlated():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.3))


def normalized(name, count=2, cls=vec_env.DummyVecEnv):
    return vec_env.VecNormalize(envs(name, count, cls))


AGENTS = {
    "PPO": ppo,
    "A2C": lambda seed: agent(A2C, envs("CartPole-v1", 2), seed),
    "DQN": dqn,
    "SAC": lambda seed: agent(SAC, envs("Pendulum-v1"), seed),
    "TD3": lambda seed: agent(TD3, envs("Pendulum-v1"), seed),
    "DDPG": lambda seed: agent(DDPG, envs("Pendulum-v1"), seed),
    "PPO with VecNormalize": lambda seed: agent(PPO, normalized("Pendulum-v1"), seed),
    "SAC with VecNormalize": lambda seed: agent(SAC, normalized("Pendulum-v1"), seed),
    "PPO with SubprocVecEnv": lambda seed: agent(
        PPO, normalized("Pendulum-v1", cls=vec_env.SubprocVecEnv), seed
    ),
    "DDPG with NormalActionNoise": lambda seed: agent(
        DDPG, envs("Pendulum-v1"), seed, action_noise=normal()
    ),
    "TD3 with OrnsteinUhlenbeckActionNoise": lambda seed: agent(
        TD3, envs("Pendulum-v1", 2), seed, action_noise=correlated()
    ),
    "PPO with gSDE": lambda seed: agent(
        PPO, envs("Pendulum-v1"), seed, use_sde=True, sde_sample_freq=3
    ),
    "SAC with gSDE": lambda seed: agent(SAC, envs("Pendulum-v1"), seed, use_sde=True, train_freq=4),
    "PPO with schedules": lambda seed: ppo(seed, learning_rate=falling, clip_range=falling),
    "DQN with schedules": lambda seed: dqn(seed, learning_rate=falling),
    "SAC with schedules": lambda seed: agent(SAC, envs("Pendulum-v1"), seed, learning_rate=falling),
    "DQN with HER": lambda seed: her(DQN, seed),
    "SAC with HER and copy_info_dict": lambda seed: her(SAC, seed, copy_info_dict=True),
    "DQN with optimize_memory_usage": lambda seed: dqn(
        seed, optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}
    ),
    "TD3 with an update after each episode": lambda seed: agent(
        TD3, envs("Pendulum-v1"), seed, train_freq=(1, "episode"), gradient_steps=2
    ),
}


class Calling(BaseCallback):
    """Calls a function with the step, and stops the run if that returns `False`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.num_timesteps) is not False


class Crash(Exception):
    pass


def crash_at(at):
    def crash(step):
        if step == at:
            raise Crash

    return Calling(crash)


class Rows(KVWriter):
    """Keeps what a logger writes by its step, except the times."""

    def __init__(self):
        self.rows = {}

    def write(self, values, excluded, step=0):
        timed = ("time/fps", "time/time_elapsed")
        self.rows[step] = sorted(pair for pair in values.items() if pair[0] not in timed)


def result(model):
    """Return an agent's weights, optimizers, counters and statistics, and what it does next."""
    buffer = vars(model.replay_buffer) if hasattr(model, "replay_buffer") else {}
    stored = [buffer.get(name) for name in ("observations", "actions", "rewards", "pos", "full")]
    episodes = [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]
    counters = model.num_timesteps, model._n_updates, model._episode_num
    following = model.env.step(model.predict(model._last_obs)[0])[:3]
    draws = torch.rand(1), np.random.rand(), model.action_space.sample()
    weights = model.get_parameters()
    for group in (group for state in weights.values() for group in state.get("param_groups", ())):
        group.pop("decoupled_weight_decay", None)  # PyTorch 2.6's Adam gains this at any load.
    return weights, stored, episodes, counters, following, draws
