"""A policy gradient on Pendulum, with wrappers that normalize observations and rewards."""

import sys

import gymnasium as gym
import numpy as np
import torch
from digest import print_digest
from torch import nn

import keepstep
from keepstep import Attributes
from keepstep.policies import EverySteps


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, observation):
        return torch.distributions.Normal(self.mean(observation), self.log_std.exp())


def train(folder, updates=24, rollout_length=4):
    torch.manual_seed(0)
    pendulum = gym.make("Pendulum-v1", max_episode_steps=9)
    normalized = gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(pendulum))
    scaled = gym.wrappers.NormalizeReward(normalized)
    env = gym.wrappers.TransformReward(scaled, lambda reward: np.clip(reward, -10, 10))
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.003)

    ckpt = keepstep.Checkpoint(
        agent=agent,
        optimizer=optimizer,
        observation=env.reset(seed=0)[0],
        physics=Attributes(env.unwrapped),  # tracked: env.unwrapped
        time_limit=Attributes(pendulum, "_elapsed_steps"),  # tracked: pendulum._elapsed_steps
        obs_rms=Attributes(normalized.obs_rms),  # tracked: normalized.obs_rms
        returns=Attributes(scaled, "return_rms", "discounted_reward"),  # tracked: scaled.return_rms
        rng=keepstep.RandomState(),
        update=0,
    )
    manager = keepstep.CheckpointManager(ckpt, folder, when=EverySteps(5))
    manager.restore_or_initialize()

    while ckpt.update < updates:
        log_probs, rewards = [], []
        for _ in range(rollout_length):
            distribution = agent(torch.tensor(ckpt.observation))
            action = distribution.sample()
            ckpt.observation, reward, terminated, truncated, _ = env.step(action.numpy())
            if terminated or truncated:
                ckpt.observation, _ = env.reset()
            log_probs.append(distribution.log_prob(action).sum())
            rewards.append(float(reward))
        returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
        loss = -(torch.stack(log_probs) * (returns - returns.mean())).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ckpt.update += 1
        manager.save(ckpt.update, metrics={"reward": np.mean(rewards)})

    print_digest(agent, normalized.obs_rms.mean, normalized.obs_rms.var)


if __name__ == "__main__":
    train(sys.argv[1])
