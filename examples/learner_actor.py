"""A learner publishes a recurrent policy, and an actor without its source keeps picking it up.

The task is to remember: the policy sees a cue, then noise, and has to name the cue at the end.
The actor is another process, started from the text below, which defines no network.
"""

import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import keepstep

CUES, DELAY, STEPS = 4, 5, 80

ACTOR = f"""
import sys, time, torch, keepstep

torch.set_num_threads(1)
seen = None
while seen != {STEPS}:
    policy = keepstep.load_snapshot(sys.argv[1])
    if policy.step == seen:
        time.sleep(0.05)
        continue
    seen, cue = int(policy.step), torch.randint({CUES}, (500,))
    with torch.no_grad():
        action, state = policy(torch.eye({CUES})[cue], policy.initial_state(500))
        for _ in range({DELAY}):
            action, state = policy(0.1 * torch.randn(500, {CUES}), state)
    right = (action.sample() == cue).float().mean()
    print(f"The policy of step {{seen}} is right {{right:.0%}} of the time.", flush=True)
"""


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(CUES, 32), nn.LazyLinear(CUES)
        self.register_buffer("step", torch.tensor(0))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 32), torch.zeros(batch_size, 32)

    def forward(self, observation, state):
        state = self.cell(observation, state)
        return torch.distributions.Categorical(logits=self.head(state[0])), state


def learn(policy, optimizer):
    cue = torch.randint(CUES, (64,))
    action, state = policy(torch.eye(CUES)[cue], policy.initial_state(64))
    for _ in range(DELAY):
        action, state = policy(0.1 * torch.randn(64, CUES), state)
    optimizer.zero_grad()
    (-action.log_prob(cue).mean()).backward()
    optimizer.step()
    policy.step += 1


def main(folder):
    torch.set_num_threads(1)  # A core for each of the two.
    torch.manual_seed(0)
    policy = Policy()
    keepstep.create_variables(policy, [torch.empty(CUES)])
    optimizer = torch.optim.Adam(policy.parameters(), 0.005)
    snapshotter = keepstep.Snapshotter(
        {"policy": policy}, directory=folder, time_delta_minutes=0.005
    )
    snapshotter.save()
    command = [sys.executable, "-c", ACTOR, f"{snapshotter.directory}/policy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as actor:
        try:
            print(actor.stdout.readline(), end="")  # The actor is up.
            for step in range(1, STEPS + 1):
                learn(policy, optimizer)
                time.sleep(0.02)  # A real task would take its time.
                snapshotter.save(force=step == STEPS)
            print(actor.stdout.read(), end="")
        except BaseException:
            actor.kill()
            raise
    sys.exit(actor.returncode)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
