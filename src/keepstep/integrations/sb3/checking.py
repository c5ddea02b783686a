"""What the resume check and `keepstep check` need to know about an agent and its callbacks."""

import hashlib
import os
from collections.abc import Mapping

from keepstep.integrations.common import check_command
from keepstep.integrations.common.checks import PathPatterns
from keepstep.integrations.common.resume_checks import TrainerFacts, Unsaved
from keepstep.integrations.common.trainer_objects import TrainerObjects

# The learning rate comes from the schedule, and gSDE draws its noise at the start of a rollout.
_DERIVED = ("*optimizer/param_groups/*/lr", "*/action_dist")
CHANGED_SETTINGS = "total_timesteps or a setting of the agent has changed."
# The attributes in which agents and stock callbacks keep the places that they write to.
_OUTPUTS = ("best_model_save_path", "log_path", "save_path", "tensorboard_log")
# These settings of an agent do not affect its training.
_ONLY_OUTPUT = ("agent/tensorboard_log", "agent/verbose")


def facts_of(training: TrainerObjects) -> TrainerFacts:
    """Return what the resume check must know about a `learn` call."""
    # Callbacks and logs may hold times. What a callback does to the training is still compared.
    callbacks = [f"training/{name}" for name in training.objects() if name != "agent"]
    ignored = ["progress", "replay_infos", "training/__changed", *callbacks]
    return TrainerFacts(ignored, lambda: training.objects().values(), _advice)


def with_derived_values(harmless: PathPatterns) -> list[str]:
    """Add to `harmless=` the values that an agent computes anew before it uses them."""
    return [*([harmless] if isinstance(harmless, str) else harmless), *_DERIVED]


def digest_of(settings: Mapping[str, str], total_timesteps: int) -> str:
    """Return one digest for the settings that determine how the agent is trained."""
    own = [
        (path, value)
        for path, value in sorted(settings.items())
        if path.startswith("agent/") and path not in _ONLY_OUTPUT
    ]
    return hashlib.sha256(repr((total_timesteps, own)).encode()).hexdigest()[:16]


def redirect_output(training: TrainerObjects) -> None:
    """Make the agent and its callbacks write to the scratch folder of `keepstep check`."""
    for obj in training.objects().values():
        for name in _OUTPUTS:
            if isinstance(path := vars(obj).get(name), str | os.PathLike):
                file = os.path.basename(path) or name
                setattr(obj, name, os.path.join(check_command.new_folder(), file))


def _advice(lost: Unsaved) -> str:
    return "Keep it in an attribute of a callback or of the environment."
