"""Stable-Baselines3's SAC, with three optimizers, a learned temperature and a replay buffer."""

import sys

from digest import print_digest
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback

import keepstep
from keepstep import Attributes
from keepstep.policies import EverySteps

BUFFER = "observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos"


class SaveCallback(BaseCallback):
    def __init__(self, manager):
        super().__init__()
        self.manager = manager

    def _on_rollout_start(self):
        if self.model.num_timesteps:
            self.manager.save(self.model.num_timesteps)

    def _on_step(self):
        return True


def main(folder, total_timesteps=24):
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=0.003,
        buffer_size=100,
        learning_starts=2,
        batch_size=8,
        policy_kwargs={"net_arch": [8]},
        seed=0,
    )
    model.learn(0)  # This resets the environment, and creates the attributes that are restored.

    ckpt = keepstep.Checkpoint(
        policy=model.policy,
        actor_optimizer=model.actor.optimizer,
        critic_optimizer=model.critic.optimizer,  # tracked: model.critic.optimizer
        log_ent_coef=model.log_ent_coef,
        ent_coef_optimizer=model.ent_coef_optimizer,  # tracked: model.ent_coef_optimizer
        buffer=Attributes(model.replay_buffer, *BUFFER),  # tracked: model.replay_buffer
        progress=Attributes(model, "num_timesteps", "_n_updates", "_last_obs"),
        envs=[Attributes(monitor.env) for monitor in model.env.envs],  # tracked: model.env
        exploration=model.action_space.np_random,
        rng=keepstep.RandomState(),
    )
    with keepstep.CheckpointManager(ckpt, folder, when=EverySteps(5)) as manager:
        manager.restore_or_initialize()
        remaining = total_timesteps - model.num_timesteps
        model.learn(remaining, callback=SaveCallback(manager), reset_num_timesteps=False)
    print_digest(model.policy, model.log_ent_coef)


if __name__ == "__main__":
    main(sys.argv[1])
