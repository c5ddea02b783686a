"""DQN in the style of CleanRL: one file, a vector environment and a replay buffer."""

import random
import sys
import time

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from digest import print_digest
from torch import nn

import keepstep
from keepstep.policies import EverySteps

seed, total_timesteps, learning_starts, batch_size, gamma = 1, 60, 2, 8, 0.99


class ReplayBuffer:
    def __init__(self, size):
        self.rows = np.zeros((size, 11), np.float32)
        self.count = 0

    def add(self, *transition):
        self.rows[self.count % len(self.rows)] = np.concatenate([np.ravel(x) for x in transition])
        self.count += 1

    def sample(self, n):
        chosen = np.random.randint(min(self.count, len(self.rows)), size=n)
        return torch.from_numpy(self.rows[chosen]).split([4, 4, 1, 1, 1], dim=1)


def make_network():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


if __name__ == "__main__":
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1")], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
    )
    envs.action_space.seed(seed)

    q_network, target_network = make_network(), make_network()
    target_network.load_state_dict(q_network.state_dict())
    optimizer = torch.optim.Adam(q_network.parameters(), lr=0.005)
    rb = ReplayBuffer(100)
    obs, _ = envs.reset(seed=seed)

    ckpt = keepstep.Checkpoint(
        q_network=q_network,
        target_network=target_network,  # tracked: target_network
        optimizer=optimizer,
        rb=keepstep.Attributes(rb),  # tracked: rb
        envs=[keepstep.Attributes(env) for env in envs.envs],  # tracked: envs
        exploration=envs.action_space.np_random,  # tracked: envs.action_space
        obs=obs,  # tracked: obs
        rng=keepstep.RandomState(),
        global_step=0,
    )
    manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(10))
    manager.restore_or_initialize()
    obs = ckpt.obs  # tracked: obs

    start_time = time.time()
    for global_step in range(ckpt.global_step + 1, total_timesteps + 1):
        epsilon = max(1 - 0.5 * global_step / total_timesteps, 0.05)
        if random.random() < epsilon:
            actions = envs.action_space.sample()
        else:
            actions = q_network(torch.tensor(obs)).argmax(1).numpy()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        rb.add(obs, next_obs, actions, rewards, terminations)
        obs = next_obs

        if global_step > learning_starts:
            before, after, action, reward, done = rb.sample(batch_size)
            with torch.no_grad():
                td_target = reward + gamma * target_network(after).amax(1, True) * (1 - done)
            loss = F.mse_loss(q_network(before).gather(1, action.long()), td_target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if global_step % 4 == 0:
            target_network.load_state_dict(q_network.state_dict())
        if global_step % 20 == 0:
            print("SPS:", int(global_step / (time.time() - start_time)))

        ckpt.obs = obs  # tracked: obs
        ckpt.global_step = global_step
        manager.save(global_step)

    print_digest(q_network, target_network)
