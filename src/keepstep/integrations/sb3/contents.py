"""What a checkpoint of an agent holds."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from keepstep import Attributes, Checkpoint, RandomState
from keepstep.integrations.common.callbacks import by_name
from keepstep.integrations.common.checks import PathPatterns
from keepstep.integrations.common.trainer_objects import TrainerObjects
from keepstep.integrations.sb3 import private

# What a replay buffer gets from the agent, and HER's settings. HER's `infos` are saved apart.
_NOT_BUFFER_STATE = [
    "action_space",
    "device",
    "env",
    "observation_space",
    "copy_info_dict",
    "goal_selection_strategy",
    "her_ratio",
    "infos",
    "n_sampled_goal",
]
# A callback's views of the variables of `learn`.
_VARIABLES = ("globals", "locals")


class Progress:
    """How far the `learn` calls of a run have come, and what the logger has not written yet.

    Attributes:
        rollouts: The number of finished rollouts.
        stopped: The `total_timesteps` of each call that a callback has ended early.
        log_number: The number at the end of the name of the run's TensorBoard folder, or 0.
        settings: A digest of the settings that the agent was trained with.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.rollouts, self.log_number, self.settings = 0, 0, ""
        self.stopped: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        logger = private.logger_of(self._model) or Logger(None, [])
        unwritten = {
            name: (value, logger.name_to_count.get(name, 0), logger.name_to_excluded[name])
            for name, value in logger.name_to_value.items()
            if isinstance(value, numbers.Real)
        }
        own = {name: value for name, value in vars(self).items() if name != "_model"}
        return own | {"unwritten": unwritten}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rollouts, self.stopped = state["rollouts"], list(state["stopped"])
        self.log_number, self.settings = state["log_number"], state["settings"]
        logger = self._model.logger
        for name, (value, count, excluded) in state["unwritten"].items():
            logger.record(name, value, excluded)
            logger.name_to_count[name] = count


class _HerInfos:
    """The `info` dicts that HER keeps in an array of objects, with `copy_info_dict=True`."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def state_dict(self) -> dict[str, Any]:
        return {"infos": self._buffer.infos[: self._buffer.size()].ravel().tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        infos = state["infos"]
        self._buffer.infos.reshape(-1)[: len(infos)] = np.fromiter(infos, object, len(infos))


def callbacks_in(value: object) -> Iterator[BaseCallback]:
    """Yield a callback, or those of a list, and all the callbacks that they hold."""
    found, seen = list(value) if isinstance(value, list) else [value], set()
    for one in found:
        if isinstance(one, BaseCallback) and id(one) not in seen:
            seen.add(id(one))
            yield one
            for name, held in vars(one).items():
                if name != "parent":
                    found += held if _is_callback_list(held) else [held]


def training_objects(model: Any, callback: object, exclude: PathPatterns) -> TrainerObjects:
    """Return the tracker of the attributes of an agent and of its callbacks."""
    objects = {"agent": model} | by_name(callbacks_in(callback))
    policy_parts = model.policy.modules()
    envs = [model.env, model.get_vec_normalize_env()]
    elsewhere = [*private.torch_objects(model).values(), *policy_parts, *filter(None, envs)]
    elsewhere_ids = set(map(id, elsewhere))

    def is_skipped(name: str, value: object) -> bool:
        return (
            name in private.NOT_STATE
            or name in _VARIABLES
            or name == "ent_coef_tensor"
            or id(value) in elsewhere_ids
            or isinstance(value, BaseAlgorithm | BaseBuffer | BaseCallback | Logger)
            or _is_callback_list(value)
        )

    return TrainerObjects(lambda: objects, is_skipped, exclude)


def checkpoint_of(
    model: Any, training: TrainerObjects, progress: Progress, exclude: PathPatterns
) -> Checkpoint:
    """Return the checkpoint of an agent. The rollout buffer is empty whenever it is saved."""
    tracked = private.torch_objects(model) | {"env": Attributes(model.env, exclude=exclude)}
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        tracked["replay_buffer"] = Attributes(buffer, exclude=_NOT_BUFFER_STATE)
        if getattr(buffer, "copy_info_dict", False):
            tracked["replay_infos"] = _HerInfos(buffer)
    return Checkpoint(**tracked, training=training, progress=progress, rng=RandomState())


def _is_callback_list(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(v, BaseCallback) for v in value[:1])
