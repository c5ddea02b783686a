"""Stable-Baselines3's PPO with VecNormalize. The model is tracked by its parts."""

import sys

from digest import print_digest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import keepstep
from keepstep import Attributes
from keepstep.policies import EverySteps

N_STEPS, TOTAL_TIMESTEPS = 4, 96


class SaveCallback(BaseCallback):
    def __init__(self, manager):
        super().__init__()
        self.manager = manager

    def _on_rollout_start(self):
        if self.model.num_timesteps:
            self.manager.save(self.model.num_timesteps // N_STEPS)

    def _on_step(self):
        return True


venv = make_vec_env("CartPole-v1", n_envs=1, seed=0)
env = VecNormalize(venv)
model = PPO(
    "MlpPolicy",
    env,
    n_steps=N_STEPS,
    batch_size=N_STEPS,
    n_epochs=1,
    policy_kwargs={"net_arch": [8]},
    seed=0,
)
model.learn(0)  # This resets the environment, and creates the attributes that are restored below.

ckpt = keepstep.Checkpoint(
    policy=model.policy,
    optimizer=model.policy.optimizer,  # tracked: model.policy.optimizer
    counters=Attributes(model, "num_timesteps", "_n_updates", "_last_episode_starts"),
    last_obs=Attributes(model, "_last_obs", "_last_original_obs"),  # tracked: model._last_obs
    normalization=Attributes(env, "obs_rms", "ret_rms", "returns"),  # tracked: env.obs_rms
    envs=[Attributes(monitor.env) for monitor in venv.envs],  # tracked: venv.envs
    rng=keepstep.RandomState(),
)
with keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5)) as manager:
    manager.restore_or_initialize()
    remaining = TOTAL_TIMESTEPS - model.num_timesteps
    model.learn(remaining, callback=SaveCallback(manager), reset_num_timesteps=False)

print_digest(model.policy, env.obs_rms.mean, env.obs_rms.var)
