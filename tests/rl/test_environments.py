"""An environment that is tracked as it is goes on as the saved one does."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import vector, wrappers
from stable_baselines3.common import vec_env

import keepstep
from tests.rl.environments import CONFIG, GOALS, START, VECTORS, WRAPPED, Maze, cart_pole, pendulum
from tests.rl.playing import play, start
from tests.support.compare import assert_same

CLASSIC = "CartPole-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0 Pendulum-v1"
TOY_TEXT = "Blackjack-v1 CliffWalking-v1 FrozenLake-v1 Taxi-v4"
MUJOCO = """
    Ant-v5 HalfCheetah-v5 Hopper-v5 Humanoid-v5 HumanoidStandup-v5 InvertedDoublePendulum-v5
    InvertedPendulum-v5 Pusher-v5 Reacher-v5 Swimmer-v5 Walker2d-v5
"""
ATARI = "ALE/Pong-v5 ALE/Breakout-v5 ALE/Seaquest-v5 ALE/SpaceInvaders-v5 PongNoFrameskip-v4"


def assert_resumes(build, folder, saves=(0, 7, 24), steps=40, track=lambda env: env):
    """Check several points of one run, and that the saves have not changed that run."""
    unbroken, old, new = start(build()), start(build()), start(build(), seed=5)
    expected, done = play(unbroken, saves[-1] + steps), 0
    for at in saves:
        assert_same(play(old, at - done), expected[done:at])
        path, done = keepstep.Checkpoint(env=track(old)).write(folder / str(at)), at
        keepstep.Checkpoint(env=track(new)).restore(path).assert_consumed()
        assert_same(play(new, steps), expected[at : at + steps])
    assert_same(play(old, steps), expected[done:])
    for env in (unbroken, old, new):
        env.close()


@pytest.mark.parametrize("name", f"{CLASSIC} {TOY_TEXT} {MUJOCO} {ATARI}".split())
def test_a_stock_environment_resumes(name, tmp_path):
    assert_resumes(lambda: gym.make(name, max_episode_steps=30), tmp_path)


@pytest.mark.parametrize("options", [{}, {"continuous": True}, {"frameskip": (2, 5)}], ids=str)
@pytest.mark.parametrize("name", ["ALE/Pong-v5", "ALE/Breakout-v5", "ALE/Boxing-v5"])
def test_a_sticky_action_is_repeated_after_a_restore(name, options, tmp_path):
    def build():
        return gym.make(name, obs_type="ram", repeat_action_probability=0.7, **options)

    assert_resumes(build, tmp_path, saves=range(20, 45), steps=4)


def test_randomized_mujoco_parameters_are_restored(tmp_path):
    class Randomized(gym.Wrapper):
        def reset(self, **options):
            result, model = super().reset(**options), self.unwrapped.model
            model.body_mass[1:] = self.np_random.uniform(2, 5, model.nbody - 1)
            model.opt.gravity[2] = self.np_random.uniform(-12, -8)
            return result

    assert_resumes(lambda: Randomized(gym.make("Hopper-v5", max_episode_steps=10)), tmp_path)


@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers_resume(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    assert_resumes(WRAPPED[name], tmp_path, saves=(0, 4, 9, 10, 24), steps=12)


@pytest.mark.parametrize(
    "track", [lambda env: env, keepstep.Attributes], ids=["bare", "Attributes"]
)
@pytest.mark.parametrize("name", VECTORS)
def test_a_vector_environment_resumes_also_with_a_reset_pending(name, track, tmp_path):
    assert_resumes(VECTORS[name], tmp_path, saves=(0, 8, 9, 10, 24), steps=12, track=track)


@pytest.mark.parametrize("name", [name for name in VECTORS if name != "vectorized"])
def test_a_vector_environment_need_not_be_reset_before_the_restore(name, tmp_path):
    old, new = start(VECTORS[name]()), VECTORS[name]()
    play(old, 9)
    keepstep.Checkpoint(env=new).restore(keepstep.save(tmp_path / "c", {"env": old}))
    assert_same(play(new, 12), play(old, 12))
    old.close(), new.close()


@pytest.mark.parametrize(
    "build",
    [
        Maze,
        lambda: vector.SyncVectorEnv([Maze] * 2),
        lambda: vec_env.SubprocVecEnv([Maze] * 2, "fork"),
    ],
    ids=["alone", "sync", "subproc"],
)
def test_a_users_environment_resumes_and_its_constants_stay(build, tmp_path):
    assert_resumes(build, tmp_path, saves=range(0, 30, 3), steps=15)
    assert_same([GOALS, START], [[[1, 2], [3, 4], [5, 6]], np.zeros(2)])


def test_the_rng_of_a_space_in_the_class_is_restored(tmp_path):
    env = Maze()
    env.observation_space.seed(0)
    ckpt = keepstep.Checkpoint(env=env)
    path, expected = ckpt.write(tmp_path / "c"), Maze.observation_space.sample()
    ckpt.restore(path)
    assert_same(Maze.observation_space.sample(), expected)


def test_a_global_that_the_environment_holds_is_restored_in_place(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIG, "difficulty", 7)
    path = keepstep.save(tmp_path / "c", {"env": start(Maze())})
    CONFIG["difficulty"], new = 1, Maze()
    keepstep.Checkpoint(env=new).restore(path)
    assert new.config is CONFIG
    assert CONFIG == {"difficulty": 7}


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.normal(size=3).astype("f4")


def test_a_workers_global_rng_is_restored(tmp_path):
    def build():
        np.random.seed(0)
        return vector.AsyncVectorEnv([lambda: Noisy(pendulum())] * 2, context="fork")

    assert_resumes(build, tmp_path)


def test_workers_outlive_a_signal_that_the_manager_catches(tmp_path):
    envs = start(VECTORS["async"]())
    with keepstep.CheckpointManager(
        keepstep.Checkpoint(envs=envs), tmp_path, signals=[signal.SIGUSR1]
    ) as manager:
        manager.restore_or_initialize()
        manager.save(0)
        for worker in envs.processes:
            os.kill(worker.pid, signal.SIGUSR1)
        play(envs, 3)
        assert manager.save(3).endswith("ckpt-3")
    envs.close()


@pytest.mark.parametrize("name", ["async", "subproc"])
def test_workers_that_cannot_answer_are_refused(name, tmp_path):
    envs = start(VECTORS[name]())
    envs.step_async(np.zeros((2, 1), "f4"))
    with pytest.raises(keepstep.UnsupportedError, match=r"'envs'.*Call step_wait first"):
        keepstep.save(tmp_path / "c", {"envs": envs})
    envs.step_wait()
    envs.close()
    with pytest.raises(keepstep.UnsupportedError, match="Save before you close it"):
        keepstep.save(tmp_path / "c", {"envs": envs})


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
@pytest.mark.parametrize(
    "around",
    [
        lambda f: f(),
        lambda f: vector.SyncVectorEnv([f] * 2),
        lambda f: vec_env.SubprocVecEnv([f], "fork"),
    ],
    ids=["alone", "sync", "subproc"],
)
@pytest.mark.parametrize("name", ["LunarLander-v3", "BipedalWalker-v3"])
def test_a_simulator_out_of_reach_is_refused_and_the_advice_works(name, around, tmp_path):
    def build():
        return start(around(lambda: wrappers.NormalizeObservation(gym.make(name))))

    old, new = build(), build()
    play(old, 5)
    with pytest.raises(keepstep.UnsupportedError, match=r"'env'.*'world' is a Box2D") as caught:
        keepstep.save(tmp_path / "c", {"env": old})
    code = str(caught.value).partition("track keepstep.")[2].partition(". The rest")[0]
    tracked = [eval(code, {"Attributes": keepstep.Attributes, "env": env}) for env in (old, new)]
    path = keepstep.save(tmp_path / "c", {"env": tracked[0]})
    keepstep.Checkpoint(env=tracked[1]).restore(path).assert_consumed()
    assert_same(new.action_space.sample(), old.action_space.sample())
    assert len(play(new, 5)) == 5
    old.close(), new.close()


def test_atari_s_own_vector_environment_is_refused_by_name(tmp_path):
    envs = gym.make_vec("ALE/Pong-v5", 1)
    with pytest.raises(keepstep.UnsupportedError, match=r"'ale' is a ale_py.*exclude="):
        keepstep.save(tmp_path / "c", {"envs": envs})


OTHERS = {
    "environment": (cart_pole, pendulum, "has a PendulumEnv.*has a CartPoleEnv|space of shape"),
    "wrappers": (pendulum, lambda: wrappers.NormalizeReward(pendulum()), "has a NormalizeReward"),
    "count": (VECTORS["sync_same_step"], lambda: vector.SyncVectorEnv([cart_pole] * 3), "has"),
    "workers": (
        lambda: vec_env.SubprocVecEnv([pendulum] * 2, "fork"),
        lambda: vec_env.SubprocVecEnv([pendulum] * 3, "fork"),
        "has 3 environments",
    ),
    "game": (lambda: gym.make("ALE/Pong-v5"), lambda: gym.make("ALE/Breakout-v5"), "another game"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_environments_state_is_refused_and_changes_nothing(name, tmp_path):
    saved, live, message = OTHERS[name]
    envs = old, new, twin = start(saved()), start(live(), 1), start(live(), 1)
    path = keepstep.save(tmp_path / "c", {"env": old})
    with pytest.raises(keepstep.MismatchError, match=message):
        keepstep.Checkpoint(env=new).restore(path)
    assert_same(play(new, 12), play(twin, 12))
    for env in envs:
        env.close()


def test_an_action_space_that_is_held_outside_stays_the_environments(tmp_path):
    old, new = start(cart_pole()), start(cart_pole(), 1)
    space, rng = new.action_space, new.np_random
    keepstep.Checkpoint(env=new).restore(keepstep.save(tmp_path / "c", {"env": old}))
    assert new.action_space is space
    assert new.np_random is rng
    assert [space.sample() for _ in range(30)] == [old.action_space.sample() for _ in range(30)]


def test_a_save_in_the_background_has_the_values_of_its_call(tmp_path):
    old, new = start(VECTORS["dummy"]()), VECTORS["dummy"]()
    with keepstep.CheckpointManager(
        keepstep.Checkpoint(env=old), tmp_path, blocking=False
    ) as manager:
        manager.save(0)
        expected = play(old, 20)
    keepstep.Checkpoint(env=new).restore(tmp_path / "ckpt-0")
    assert_same(play(new, 20), expected)
