"""`learn` trains as `model.learn` does, and a crash changes nothing about how it ends."""

import ast
import logging
import os
import signal
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keepstep
from keepstep.integrations.sb3 import learn
from keepstep.policies import Best, EverySteps
from tests.rl.agents import (
    AGENTS,
    OFTEN,
    TOTAL,
    Calling,
    Crash,
    Rows,
    agent,
    crash_at,
    dqn,
    envs,
    ppo,
    result,
)
from tests.support import processes
from tests.support.command import keepstep_command
from tests.support.compare import bits
from tests.support.warns import warns

IN_PROCESS = [name for name in AGENTS if "Subproc" not in name]


def crash(model, run, at=42, total=TOTAL, callbacks=(), checkpointing=OFTEN, **as_learn):
    callbacks = [*callbacks, crash_at(at)]
    with pytest.raises(Crash):
        learn(model, run, total, checkpointing=checkpointing, callback=callbacks, **as_learn)


def resume(model, run, total=TOTAL, callbacks=(), checkpointing=OFTEN, **as_learn):
    callbacks = [*callbacks, crash_at(None)]
    return learn(model, run, total, checkpointing=checkpointing, callback=callbacks, **as_learn)


def stored_bytes(run):
    return b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", IN_PROCESS)
def test_a_resumed_run_ends_as_the_agents_own_learn_does(name, run):
    expected = bits(result(AGENTS[name](0).learn(TOTAL)))
    crash(AGENTS[name](0), run)
    assert bits(result(resume(AGENTS[name](1), run))) == expected


@pytest.mark.parametrize("build", [ppo, dqn])
@pytest.mark.parametrize("log_interval", [1, 3, None])
def test_the_logger_writes_the_same_rows_at_the_same_steps(build, log_interval, run):
    def logged(seed, rows):
        model = build(seed)
        model.set_logger(Logger(None, [rows]))
        return model

    expected, found = Rows(), Rows()
    logged(0, expected).learn(TOTAL, log_interval=log_interval)
    crash(logged(0, found), run, log_interval=log_interval)
    resume(logged(1, found), run, log_interval=log_interval)
    assert found.rows == expected.rows
    assert bool(found.rows) == bool(log_interval)


def test_a_resumed_run_goes_on_in_its_tensorboard_folder(run, tmp_path):
    def losses(folder):
        events = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
        return {event.step: event.value for event in events}

    logs = tmp_path / "logs"
    crash(ppo(tensorboard_log=logs), run)
    ppo(tensorboard_log=logs).learn(TOTAL)
    resume(ppo(1, tensorboard_log=logs), run)
    assert sorted(os.listdir(logs)) == ["PPO_1", "PPO_2"]
    assert losses(logs / "PPO_1") == losses(logs / "PPO_2")


@pytest.mark.parametrize("build", [ppo, dqn])
def test_a_finished_run_is_restored_and_trains_no_more(build, run):
    expected = bits(result(learn(build(0), run, TOTAL)))
    seen = []
    assert bits(result(learn(build(1), run, TOTAL, callback=Calling(seen.append)))) == expected
    assert not seen


@pytest.mark.parametrize("at", [20, 70])
@pytest.mark.parametrize("options", [{}, {"reset_num_timesteps": False}], ids=["usual", "no_reset"])
@pytest.mark.parametrize("build", [ppo, AGENTS["SAC"]], ids=["PPO", "SAC"])
def test_a_script_with_two_calls_resumes_in_either(build, options, at, run):
    def script(model, at):
        for total in (48, TOTAL):
            learn(model, run, total, checkpointing=OFTEN, callback=crash_at(at), **options)
        return model

    expected = bits(result(build(0).learn(48).learn(TOTAL - 48, reset_num_timesteps=False)))
    with pytest.raises(Crash):
        script(build(0), at)
    assert bits(result(script(build(1), None))) == expected


def test_a_loaded_agent_goes_on_from_its_own_steps(run, tmp_path):
    def loaded(seed):
        return PPO.load(tmp_path / "first", envs("CartPole-v1"), seed=seed)

    ppo().learn(16).save(tmp_path / "first")
    expected = bits(result(loaded(0).learn(TOTAL - 16, reset_num_timesteps=False)))
    crash(loaded(0), run, reset_num_timesteps=False)
    assert bits(result(resume(loaded(1), run, reset_num_timesteps=False))) == expected


@pytest.mark.parametrize("build", [ppo, dqn])
def test_a_run_that_a_callback_has_ended_stays_ended_until_the_total_grows(build, run):
    def train(total):
        return learn(build(0), run, total, callback=Calling(lambda step: step != 30)).num_timesteps

    with mock.patch.object(logging.getLogger("keepstep"), "warning") as notices:
        assert [train(TOTAL), train(TOTAL)] == [30, 30]
    assert "raise total_timesteps" in str(notices.call_args)
    assert train(2 * TOTAL) >= 2 * TOTAL


def test_a_function_can_be_the_callback(run):
    seen = []
    learn(ppo(), run, 8, callback=lambda variables, _: seen.append(variables["n_steps"]) or True)
    assert seen == [0, 1, 2, 3] * 2


class Curriculum(stock.BaseCallback):
    """It has state in a counter, in a setting, in a helper and in the environment."""

    def __init__(self, strength=1.0, token="none"):
        super().__init__()
        self.strength, self.token, self.rng = strength, token, np.random.default_rng(0)
        self.url, self.client = f"https://{token}@example.com", {"key": token}

    def _on_training_start(self):
        self.draws = []

    def _on_step(self):
        self.draws.append(self.rng.random())
        self.strength *= 1.01
        self.model.ent_coef = 0.001 * len(self.draws)
        self.training_env.envs[0].unwrapped.force_mag = self.strength * (5 + self.draws[-1])
        return True


def test_what_a_users_callback_holds_and_changes_is_restored(run):
    expected = bits(result(ppo().learn(TOTAL, Curriculum())))
    crash(ppo(), run, callbacks=[Curriculum()])
    crash(ppo(1), run, 70, callbacks=[Curriculum()])
    assert bits(result(resume(ppo(2), run, callbacks=[Curriculum()]))) == expected


def test_a_callbacks_settings_stay_out_of_the_run_folder_and_can_be_edited(run):
    crash(ppo(), run, callbacks=[Curriculum(token="hunter2")])
    resume(ppo(), run, callbacks=[callback := Curriculum(token="hunter3")])
    assert b"hunter" not in stored_bytes(run)
    assert (callback.token, callback.client) == ("hunter3", {"key": "hunter3"})


class Broker:
    def __init__(self, key):
        self.key, self.orders = key, 0


class Market(gym.Wrapper):
    """It has settings that are secret, one that training changes, and text that is state."""

    def __init__(self, config, level="easy"):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=11))
        self.config, self.level, self.broker = config, level, Broker(config["key"])
        self.header = f"Bearer {os.environ['MARKET_TOKEN']}"
        self.mood = str(np.random.default_rng().choice(["up", "down"]))

    def step(self, action):
        self.broker.orders += 1
        self.level = "harder" if self.broker.orders == 19 else self.level
        observation, reward, *rest = super().step(action)
        return observation, reward * len(self.level) + len(self.mood), *rest


@pytest.mark.parametrize("start_method", [None, "fork"], ids=["here", "worker"])
def test_an_environments_settings_stay_out_of_the_run_folder(start_method, run, monkeypatch):
    def train(start, secret):
        monkeypatch.setenv("MARKET_TOKEN", secret)
        builders = [lambda: Market({"key": secret + "!", "fee": 0.1})]
        env = SubprocVecEnv(builders, start_method) if start_method else DummyVecEnv(builders)
        evaluation = stock.EvalCallback(Monitor(builders[0]()), n_eval_episodes=1, warn=False)
        start(agent(PPO, env, 0), run, callbacks=[] if start_method else [evaluation])
        found = [env.get_attr(name)[0] for name in ("config", "header", "level", "mood")]
        env.close()
        return found

    mood = train(crash, "hunter-one")[3]
    expected = [{"key": "hunter-two!", "fee": 0.1}, "Bearer hunter-two", "harder", mood]
    assert train(resume, "hunter-two") == expected
    assert b"hunter" not in stored_bytes(run)


@pytest.mark.parametrize("build", [ppo, dqn])
def test_a_kill_during_the_first_save_is_no_reason_to_warn(build, run):
    crash(build(), run / "real", 6, checkpointing={})
    (first,) = run.glob("real/ckpt-*")
    (run / "killed" / first.name).mkdir(parents=True)
    assert resume(build(), run / "killed").num_timesteps == TOTAL


@pytest.mark.parametrize("at", [18, 22, 42])
def test_the_agent_that_has_crashed_can_be_passed_again(at, run, monkeypatch):
    def build():
        env = Market({"key": "k"})
        env.mood = "up"
        return agent(PPO, env, 0)

    monkeypatch.setenv("MARKET_TOKEN", "a long token")
    expected = bits(result(build().learn(TOTAL)))
    crash(model := build(), run, at)
    assert bits(result(resume(model, run))) == expected


def test_callbacks_can_be_added_and_removed_between_starts(run):
    expected = bits(result(ppo().learn(TOTAL)))
    crash(ppo(), run, callbacks=[stock.StopTrainingOnMaxEpisodes(99)])
    assert bits(result(resume(ppo(), run, callbacks=[stock.LogEveryNTimesteps(9)]))) == expected


@pytest.mark.parametrize("build", [ppo, dqn])
def test_an_edited_setting_takes_effect(build, run):
    crash(build(), run)
    model = resume(build(gamma=0.5, learning_rate=0.125), run)
    assert (model.gamma, model.policy.optimizer.param_groups[0]["lr"]) == (0.5, 0.125)


def test_an_edited_noise_scale_takes_effect(run):
    def build(sigma):
        model = AGENTS["DDPG with NormalActionNoise"](0)
        model.action_noise._sigma[:] = sigma
        return model

    crash(build(0.25), run)
    assert resume(build(0.5), run).action_noise._sigma == [0.5]


def test_state_that_is_kept_elsewhere_is_reported_and_the_advice_works(run):
    def train(start, folder, keeps):
        drawn = np.random.default_rng(0)

        def disturb(_):
            model.ent_coef = drawn.random()

        model, callback = ppo(), Calling(disturb)
        if keeps:
            callback.drawn = drawn
        return start(model, folder, callbacks=[callback])

    train(crash, run / "lost", False)
    with warns("resume-differs", "drawn", "Keep it in an attribute of a callback"):
        train(resume, run / "lost", False)
    train(crash, run / "kept", True)
    kept = bits(result(train(resume, run / "kept", True)))
    assert kept == bits(result(train(resume, run / "unbroken", True)))


@pytest.mark.parametrize("name", ["PPO with VecNormalize", "SAC"])
def test_the_history_says_that_the_resume_was_exact(name, run):
    crash(AGENTS[name](0), run, 46)
    resume(AGENTS[name](0), run)
    assert "exact" in keepstep_command("log", run).stdout


def test_the_best_checkpoint_by_episode_reward_is_kept(run):
    model, means = agent(A2C, envs("Pendulum-v1"), 0), {}

    class Means(Calling):
        def _on_rollout_end(self):
            means[self.num_timesteps] = np.mean([e["r"] for e in model.ep_info_buffer] or [-1e9])

    keywords = {"when": EverySteps(4), "max_to_keep": 1, "keep": Best("ep_rew_mean", mode="max")}
    learn(model, run, TOTAL, checkpointing=keywords, callback=Means(lambda _: True))
    kept = [int(path.name.removeprefix("ckpt-")) for path in run.glob("ckpt-*")]
    assert max(means[step] for step in kept) == max(means.values())
    assert len(kept) <= 2


def test_the_agents_own_save_works_during_and_after_learn(run, tmp_path):
    saving = stock.CheckpointCallback(20, tmp_path, save_replay_buffer=True)
    model = learn(dqn(), run, 24, callback=saving)
    model.save(tmp_path / "after")
    for name in ("rl_model_20_steps", "after"):
        assert DQN.load(tmp_path / name, envs("CartPole-v1")).learn(8).num_timesteps == 8
    assert vars(model).keys() == vars(dqn().learn(24)).keys()


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
def test_box2d_is_refused_before_training_and_the_advice_works(run):
    def build():
        return agent(PPO, gym.make("LunarLander-v3"), 0)

    seen = []
    with pytest.raises(keepstep.UnsupportedError, match="'world' is a Box2D") as caught:
        learn(build(), run, TOTAL, callback=Calling(seen.append))
    assert not seen
    assert caught.value.__notes__ == ["With learn, such keywords go in checkpointing={...}."]
    names = str(caught.value).partition("exclude=")[2].partition(")")[0]
    keywords = OFTEN | {"exclude": ast.literal_eval(names)}
    keywords["harmless"] = "resume-differs"  # The episode in progress starts again.
    crash(build(), run, checkpointing=keywords)
    assert resume(build(), run, checkpointing=keywords).num_timesteps == TOTAL


def test_another_agents_run_is_refused_and_stays(run):
    learn(ppo(), run, 8)
    before = sorted(run.glob("ckpt-*"))
    with pytest.raises(keepstep.MismatchError, match="policy"):
        learn(dqn(), run, TOTAL)
    assert sorted(run.glob("ckpt-*")) == before


def test_an_agent_in_a_checkpoint_is_refused_with_a_pointer_to_learn(run):
    with pytest.raises(keepstep.UnsupportedError, match=r"'model'.*PPO.*integrations\.sb3\.learn"):
        keepstep.save(run, {"model": ppo()})


def test_bad_arguments_are_refused_before_anything_is_written(run):
    with pytest.raises(TypeError, match="such as PPO, not a Linear"):
        learn(torch.nn.Linear(1, 1), run, 8)
    with pytest.raises(TypeError, match="no keyword 'keep_last'"):
        learn(ppo(), run, 8, checkpointing={"keep_last": 1})
    with pytest.raises(TypeError, match="max_to_keep"):
        learn(ppo(), run, 8, max_to_keep=1)
    with pytest.raises(ValueError, match="set_env"):
        learn(SAC("MlpPolicy", None, _init_setup_model=False), run, 8)
    assert not run.exists()


SCRIPT = """
import hashlib, os, signal, sys
from stable_baselines3.common.callbacks import CheckpointCallback
from keepstep.integrations.sb3 import learn
from tests.rl.agents import AGENTS, TOTAL, Calling, result
from tests.support.compare import bits

def signal_the_job(step):
    if str(step) == sys.argv[3]:
        for pid in [*(worker.pid for worker in model.env.unwrapped.processes), os.getpid()]:
            os.kill(pid, signal.SIGTERM)

model = AGENTS[sys.argv[1]](0)
saving = CheckpointCallback(10, sys.argv[2] + "-zips")
learn(model, sys.argv[2], TOTAL, callback=[Calling(signal_the_job), saving])
print(hashlib.sha256(repr(bits(result(model))).encode()).hexdigest())
"""
PRELOAD = (*processes.TORCH, *processes.KEEPSTEP, "stable_baselines3")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(processes.ROOT)}


@pytest.mark.slow
def test_sigterm_to_the_job_and_its_workers_saves_first(run):
    def start(folder, at, **options):
        arguments = "-c", SCRIPT, "PPO with SubprocVecEnv", run / folder, at
        return processes.run(*arguments, preload=PRELOAD, env=ENVIRONMENT, **options)

    for at, saved in ((2, 8), (42, 48)):
        start("stopped", at, status=128 + signal.SIGTERM)
        assert (run / f"stopped/ckpt-{saved}").exists()
    assert start("stopped", "").stdout == start("unbroken", "").stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO with VecNormalize", "DQN"])
def test_keepstep_check_passes_and_writes_nothing(name, run, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    python = processes.python_command(PRELOAD, ENVIRONMENT)
    done = keepstep_command("check", "--", *python, script, name, run, "", env=ENVIRONMENT)
    assert "exact" in done.stdout
    assert os.listdir(tmp_path) == ["train.py"]
