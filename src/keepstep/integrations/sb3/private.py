"""Every use of Stable-Baselines3's private attributes, as `test_sb3_private.py` checks them."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from keepstep.integrations.common.overriding import check_hooks, shadowed

_HOOKS = {
    "learn": ("callback", "log_interval", "tb_log_name", "reset_num_timesteps"),
    "collect_rollouts": (),
    "dump_logs": (),
    "_custom_logger": (),
    "_excluded_save_params": (),
    "_get_torch_save_params": (),
}
# The attributes of agents and stock callbacks that each `learn` call sets, or that follow from
# their settings. The batch norm statistics are lists of the policy's own buffers.
NOT_STATE = frozenset(
    [
        "batch_norm_stats",
        "batch_norm_stats_target",
        "actor_batch_norm_stats",
        "actor_batch_norm_stats_target",
        "critic_batch_norm_stats",
        "critic_batch_norm_stats_target",
        "start_time",
        "_custom_logger",
        "_num_timesteps_at_start",
        "_total_timesteps",
        "_total_max_episodes",
    ]
)


def check(model: object) -> None:
    """Raise unless `model` is an agent whose `learn` keepstep can resume."""
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(
            f"learn takes an agent of Stable-Baselines3, such as PPO, not a {type(model).__name__}."
        )
    check_hooks(model, _HOOKS, "stable_baselines3")


def torch_objects(model: Any) -> dict[str, object]:
    """Return the networks, optimizers and tensors that `model.save` stores, by their names."""
    with_state_dicts, tensors = model._get_torch_save_params()
    names = [*with_state_dicts, *tensors]
    found = {name.replace(".", "_"): operator.attrgetter(name)(model) for name in names}
    # A fixed entropy coefficient is a setting.
    return {name: obj for name, obj in found.items() if name != "ent_coef_tensor"}


def has_own_logger(model: Any) -> bool:
    """Return whether the script has called `set_logger`."""
    return bool(model._custom_logger)


def logger_of(model: Any) -> Any:
    """Return the agent's logger, or `None` before it has one."""
    return getattr(model, "_logger", None)


def count_speed_from_now(model: Any) -> None:
    """Keep the restored steps out of the `time/fps` that the agent logs."""
    model._num_timesteps_at_start = model.num_timesteps


@contextmanager
def logging_to(model: Any, logger: object) -> Iterator[None]:
    """Make a `learn` call in the block use `logger`. A later call creates its own again."""
    model.set_logger(logger)
    try:
        yield
    finally:
        model._custom_logger = False


@contextmanager
def overriding(model: Any, **methods: Callable[..., object]) -> Iterator[None]:
    """Override some of the agent's methods, in a way that `model.save` does not store."""
    excluded = [*model._excluded_save_params(), *methods, "_excluded_save_params"]
    with shadowed(model, **methods, _excluded_save_params=excluded.copy):
        yield
