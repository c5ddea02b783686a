"""Stable-Baselines3's agents and stock callbacks."""

import os

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from keepstep.integrations.sb3 import learn
from tests.rl.agents import AGENTS, OFTEN, TOTAL, Calling, agent, envs, normalized, result

gym.register_envs(ale_py)

KILLS = (38, 58)


def evaluation(folder, **options):
    env = normalized("Pendulum-v1", 1)
    env.training = False
    paths = {"log_path": str(folder), "best_model_save_path": str(folder)}
    return stock.EvalCallback(env, n_eval_episodes=1, eval_freq=5, verbose=0, **paths, **options)


def saving(folder, every=7):
    return stock.CheckpointCallback(every, str(folder), save_vecnormalize=True)


def no_improvement(folder):
    stop = stock.StopTrainingOnNoModelImprovement(3, min_evals=4)
    return evaluation(folder, callback_after_eval=stop)


CALLBACKS = {
    "CallbackList": lambda folder: stock.CallbackList([evaluation(folder), saving(folder)]),
    "CheckpointCallback": saving,
    "EvalCallback": evaluation,
    "EveryNTimesteps": lambda folder: stock.EveryNTimesteps(14, saving(folder, 2)),
    "LogEveryNTimesteps": lambda _: stock.LogEveryNTimesteps(14),
    "ProgressBarCallback": lambda _: stock.ProgressBarCallback(),
    "StopTrainingOnMaxEpisodes": lambda _: stock.StopTrainingOnMaxEpisodes(3),
    "StopTrainingOnNoModelImprovement": no_improvement,
    "StopTrainingOnRewardThreshold": lambda folder: evaluation(
        folder, callback_on_new_best=stock.StopTrainingOnRewardThreshold(1)
    ),
}
BASES = {"BaseCallback", "ConvertCallback", "EventCallback"}


def atari(seed):
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=seed), 2)
    small = {"features_extractor_kwargs": {"features_dim": 8}}
    return agent(DQN, env, seed, "CnnPolicy", policy_kwargs=small, train_freq=8)


SIMULATED = {
    "DQN on Breakout": atari,
    "PPO on Hopper": lambda seed: agent(PPO, normalized("Hopper-v5"), seed),
    "SAC on HalfCheetah": lambda seed: agent(SAC, envs("HalfCheetah-v5"), seed),
    "DQN on FrozenLake": lambda seed: agent(DQN, envs("FrozenLake-v1"), seed),
}
CASES = [*AGENTS, *SIMULATED, *CALLBACKS]


def train(name, folder, seed, before_batch):
    output, callbacks = folder / "output", [Calling(before_batch)]
    output.mkdir(parents=True, exist_ok=True)
    if name in CALLBACKS:
        model = AGENTS["PPO with VecNormalize"](seed)
        callbacks.append(CALLBACKS[name](output))
    else:
        model = (AGENTS | SIMULATED)[name](seed)
    learn(model, folder / "run", TOTAL, checkpointing=OFTEN, callback=callbacks)
    scores = [dict(np.load(path)) for path in output.glob("*.npz")]
    ending = result(model), sorted(os.listdir(output)), scores
    model.env.close()
    return ending
