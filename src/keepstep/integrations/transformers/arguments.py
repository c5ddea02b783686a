"""Translating `TrainingArguments` and `checkpointing=` into a manager's settings."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from keepstep import CheckpointManager, UnsupportedError
from keepstep.policies import Saved
from keepstep.runtime.errors import listed

if TYPE_CHECKING:
    from transformers import TrainingArguments

_SET_BY_TRAINER = {
    "checkpoint": "Add objects to trainer.tracked",
    "checkpoint_name": "Checkpoints are called checkpoint-<step>, where callbacks look for them",
    "max_to_keep": "Set save_total_limit in the TrainingArguments",
    "checkpoint_interval": "Set save_steps in the TrainingArguments",
}


@dataclass(frozen=True)
class Checkpointing:
    """The keywords of `checkpointing=`, split into the manager's and the restore's."""

    for_manager: dict[str, Any]
    for_restore: dict[str, Any]

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Split the keywords. Raise `TypeError` if one is unknown or is set by the trainer."""
        of_manager = inspect.signature(CheckpointManager).parameters.keys() - _SET_BY_TRAINER.keys()
        restore = inspect.signature(CheckpointManager.restore_or_initialize)
        of_restore = restore.parameters.keys() - {"self", "options"}
        for name in keywords.keys() - of_manager - of_restore:
            known = f"It takes {listed(sorted(of_manager | of_restore), 30)}"
            raise TypeError(f"checkpointing= has no {name!r}. {_SET_BY_TRAINER.get(name, known)}.")
        return cls(
            {name: value for name, value in keywords.items() if name in of_manager},
            {name: value for name, value in keywords.items() if name in of_restore},
        )

    def restore_keywords(self, also_live: Sequence[str]) -> dict[str, Any]:
        """Return the keywords for one restore, with the paths `also_live` added to `keep_live`."""
        given = self.for_restore.get("keep_live", ())
        keep_live = [*([given] if isinstance(given, str) else given), *also_live]
        keywords = {name: value for name, value in self.for_restore.items() if name != "run_id"}
        return keywords | {"keep_live": keep_live}


def refuse_unsupported(args: "TrainingArguments") -> None:
    """Raise `UnsupportedError` if the `TrainingArguments` ask for something keepstep cannot do."""
    uploads_checkpoints = args.push_to_hub and "checkpoint" in args.hub_strategy
    refusals = [
        (
            "save_on_each_node",
            args.save_on_each_node,
            "All ranks write one checkpoint together, so give output_dir a folder that they share.",
        ),
        (
            "enable_jit_checkpoint",
            args.enable_jit_checkpoint,
            "Pass checkpointing={'signals': [signal.SIGTERM]}, which saves after a whole step.",
        ),
        (
            "hub_strategy",
            uploads_checkpoints,
            "Use 'every_save' or 'end', which upload the model and not its checkpoints.",
        ),
    ]
    for name, is_set, remedy in refusals:
        if is_set:
            raise UnsupportedError(
                f"keepstep cannot honour this TrainingArguments.{name}. {remedy}"
            )


class TotalLimit:
    """A retention policy that implements `save_total_limit`.

    The best checkpoint counts towards the limit, but it never displaces the latest one.

    Attributes:
        best_at: For each step that is being saved, the step of the best checkpoint at that time. A
            background save must not prune by a later best checkpoint, which is not durable yet.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.best_at: dict[int, int | None] = {}

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        best_step = self.best_at.get(saved[-1].step) if saved else None
        newest_first = list(reversed(range(len(saved))))
        best = [index for index in newest_first if saved[index].step == best_step]
        by_rank = dict.fromkeys([*newest_first[:1], *best, *newest_first])
        return list(by_rank)[: max(self._limit, len({*newest_first[:1], *best}))]


class BestSoFar:
    """A retention policy that keeps the checkpoint that the `Trainer` considers its best."""

    def __init__(self, limit: TotalLimit) -> None:
        self._limit = limit

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        best = set(self._limit.best_at.values())
        return [index for index, one in enumerate(saved) if one.step in best]
