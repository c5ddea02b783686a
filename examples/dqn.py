"""DQN on CartPole. Kill it at any time and start it again: it goes on within the same episode."""

import argparse
import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import keepstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--directory", default="runs/dqn")
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

random.seed(args.seed)
torch.manual_seed(args.seed)
env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=20)
env.action_space.seed(args.seed)
q = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))
target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=0.001)
replay = deque(maxlen=20_000)


def update(transitions):
    observation, action, reward, following, is_final = (
        torch.as_tensor(np.array(column)) for column in zip(*transitions, strict=True)
    )
    with torch.no_grad():
        wanted = reward.float() + 0.99 * target(following).amax(1) * ~is_final
    loss = nn.functional.smooth_l1_loss(q(observation).gather(1, action[:, None])[:, 0], wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# The observation is carried from one step to the next, so it lives on the run too.
run = keepstep.Run(
    args.directory,
    q=q,
    target=target,
    optimizer=optimizer,
    env=env,
    replay=replay,
    observation=env.reset(seed=args.seed)[0],
)
for step in run.steps(args.steps):
    if random.random() < max(0.05, 1 - 3 * step / args.steps):
        action = int(env.action_space.sample())
    else:
        action = int(q(torch.as_tensor(run.observation)).argmax())
    following, reward, terminated, truncated, info = env.step(action)
    replay.append((run.observation, action, reward, following, terminated))
    run.observation = following
    if terminated or truncated:
        run.log(episode_return=info["episode"]["r"])
        run.observation = env.reset()[0]
    if len(replay) >= 64 and step % 4 == 0:
        update(random.sample(replay, 64))
    if step % 200 == 0:
        target.load_state_dict(q.state_dict())

print(f"Mean return of the last 20 episodes: {np.mean(env.return_queue):.1f}")
