"""DQN with TorchRL's loss, target updater, exploration module and replay buffer."""

import sys

import torch
from digest import print_digest
from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import keepstep
from keepstep.policies import EverySteps

torch.manual_seed(0)
env = GymEnv("CartPole-v1")

actor = QValueActor(MLP(4, 2, num_cells=[16]), in_keys=["observation"], spec=env.action_spec)
exploration = EGreedyModule(env.action_spec, annealing_num_steps=24, eps_init=0.9)
policy = TensorDictSequential(actor, exploration)
loss_module = DQNLoss(actor, action_space=env.action_spec, delay_value=True)
updater = SoftUpdate(loss_module, eps=0.9)
optim = torch.optim.Adam(loss_module.parameters(), lr=0.01)


@torch.no_grad()
def collect(episode):
    # Each episode has its own seed, so the environment has no state between two of them.
    env.set_seed(episode)
    return env.rollout(3, policy)


# The storage is lazy. A first episode gives it the layout that a restore fills.
buffer = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
buffer.extend(collect(0))

ckpt = keepstep.Checkpoint(
    loss=loss_module,
    optim=optim,  # tracked: optim
    exploration=exploration,  # tracked: exploration
    buffer=buffer,  # tracked: buffer
    rng=keepstep.RandomState(),
    episode=0,
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], when=EverySteps(5))
manager.restore_or_initialize()

while ckpt.episode < 22:
    ckpt.episode += 1
    buffer.extend(collect(ckpt.episode))
    losses = loss_module(buffer.sample())
    losses["loss"].backward()
    optim.step()
    optim.zero_grad()
    exploration.step()
    updater.step()
    manager.save(ckpt.episode)

print_digest(list(actor.parameters()), exploration.eps)
