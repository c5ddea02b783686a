"""What keepstep assumes about Stable-Baselines3 beyond its documented API."""

import pytest
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.logger import Logger

import keepstep
from keepstep.integrations.sb3 import learn, private
from tests.rl.agents import AGENTS, ppo


def test_the_attributes_that_are_left_out_still_exist():
    holders = [AGENTS[name](0).learn(4) for name in ("PPO", "DQN", "SAC", "TD3")]
    holders.append(stock.StopTrainingOnMaxEpisodes(1))
    assert not private.NOT_STATE - {name for holder in holders for name in vars(holder)}


def test_the_networks_and_optimizers_are_those_of_the_agents_own_save():
    model = AGENTS["SAC"](0)

    assert private.torch_objects(model) == {
        "policy": model.policy,
        "actor_optimizer": model.actor.optimizer,
        "critic_optimizer": model.critic.optimizer,
        "ent_coef_optimizer": model.ent_coef_optimizer,
        "log_ent_coef": model.log_ent_coef,
    }


def test_a_logger_is_used_for_one_call():
    model, logger = ppo(), Logger(None, [])
    assert private.logger_of(model) is None
    with private.logging_to(model, logger):
        assert private.logger_of(model.learn(4)) is logger
        assert private.has_own_logger(model)
    assert private.logger_of(model.learn(4)) is not logger


def test_restored_steps_do_not_count_for_the_speed():
    model, written = ppo().learn(8), {}
    model.logger.dump = lambda step: written.update(model.logger.name_to_value)
    private.count_speed_from_now(model)
    model.dump_logs()
    assert written["time/fps"] == 0


def test_an_overridden_method_is_not_in_the_agents_own_save(tmp_path):
    model = ppo()
    with private.overriding(model, dump_logs=print):
        model.save(tmp_path / "agent")
    assert not {"dump_logs", "_excluded_save_params"} & vars(model.load(tmp_path / "agent")).keys()


def test_a_version_that_lacks_a_method_is_refused(run, monkeypatch):
    monkeypatch.delattr("stable_baselines3.common.base_class.BaseAlgorithm._excluded_save_params")
    with pytest.raises(keepstep.UnsupportedError, match="lacks _excluded_save_params"):
        learn(ppo(), run, 8)
