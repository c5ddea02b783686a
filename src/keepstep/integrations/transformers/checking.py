"""What the resume check and `keepstep check` need to know about a `Trainer`."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

from keepstep.integrations.common import check_command
from keepstep.integrations.common.resume_checks import TrainerFacts, Unsaved
from keepstep.integrations.transformers import callbacks

if TYPE_CHECKING:
    from transformers import TrainingArguments

# The log has times, and only a save brings the others up to date.
_IGNORED = (
    "log_history",
    "stateful_callbacks",
    "unlogged",
    "place",
    "total_flos",
    "best_model_checkpoint",
)


def facts_of(trainer: Any) -> TrainerFacts:
    """Return what the resume check must know about a trainer."""
    own_objects = functools.partial(_own_objects, weakref.ref(trainer))
    return TrainerFacts([f"trainer/{name}" for name in _IGNORED], own_objects, _advice)


def steps_between_saves(trainer: Any, steps_per_epoch: int) -> int:
    """Return a number that divides each step at which the trainer saves."""
    if any(map(trainer.checkpointing.for_manager.get, ("when", "signals"))):
        return 1
    intervals = {"steps": trainer.state.save_steps, "epoch": steps_per_epoch}
    return int(intervals.get(trainer.args.save_strategy.value, 1))


def redirect_output(args: "TrainingArguments") -> None:
    """Under `keepstep check`, make a trainer write only to the scratch folder."""
    if check_command.is_running():
        args.output_dir = check_command.redirected(args.output_dir or ".")
        args.push_to_hub, args.report_to = False, []


def _own_objects(reference: "weakref.ref[Any]") -> list[object]:
    if (trainer := reference()) is None:
        return []
    saved = [one for one in trainer.callback_handler.callbacks if not callbacks.is_unsaved(one)]
    return [trainer, trainer.state, trainer.control, trainer.accelerator, *saved]


def _advice(lost: Unsaved) -> str:
    owner, _, name = lost.name.rpartition(".")
    if name.startswith("_keepstep"):
        return ""
    if lost.kind == "attribute" or (owner and lost.kind in ("arrays", "numbers")):
        code = f'keepstep.Attributes({owner}, "{name}")'
    elif f"keepstep.Attributes({lost.name})" in lost.advice:  # It has no state_dict.
        code = f"keepstep.Attributes({lost.name})"
    elif lost.kind == "object":
        code = lost.name
    else:
        return "Keep it in an object with a state_dict, and add that to trainer.tracked."
    return f"Set trainer.tracked[{name.strip('_')!r}] = {code} before train()."
