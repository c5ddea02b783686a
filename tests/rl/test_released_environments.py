"""Environments that release 0048a04 has stored through `Attributes` still resume.

To write the stored files, run this module with that release.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import keepstep
from tests.rl.playing import play, start
from tests.support.compare import assert_same

STORED = Path(__file__).with_name("stored-0048a04")


class Counter:
    def __init__(self):
        self.count = 0


class Walk(gym.Env):
    def __init__(self):
        self.observation_space = gym.spaces.Box(-99, 99, (2,))
        self.action_space, self.counter = gym.spaces.Discrete(3), Counter()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.trail = self.np_random.normal(size=2).astype("f4"), []
        return self.position, {}

    def step(self, action):
        self.counter.count += 1
        self.trail.append(int(action))
        self.position = self.position + np.float32(action)
        return self.position, float(self.counter.count), sum(self.trail) > 9, False, {}


def wrapped():
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=9))
    return gym.wrappers.NormalizeReward(env)


BUILDERS = {"cart_pole": lambda: gym.make("CartPole-v1"), "wrapped": wrapped, "walk": Walk}


def played(name):
    env = start(BUILDERS[name]())
    play(env, 5)
    return env


@pytest.mark.parametrize("name", BUILDERS)
def test_it_resumes(name):
    env = start(BUILDERS[name](), 1)
    keepstep.Checkpoint(env=keepstep.Attributes(env)).restore(STORED / name).assert_consumed()
    assert_same(play(env, 30), play(played(name), 30))


if __name__ == "__main__":
    for name in BUILDERS:
        keepstep.Checkpoint(env=keepstep.Attributes(played(name))).write(STORED / name)
