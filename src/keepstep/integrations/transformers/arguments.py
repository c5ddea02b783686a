"""What `TrainingArguments` and `checkpointing=` ask of a manager."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from keepstep import CheckpointManager, UnsupportedError
from keepstep.policies import Saved
from keepstep.runtime.errors import listed

_SET_BY_TRAINER = {
    "checkpoint": "Add objects to trainer.tracked",
    "checkpoint_name": "Checkpoints are called checkpoint-<step>, where callbacks look for them",
    "max_to_keep": "Set save_total_limit in the TrainingArguments",
    "checkpoint_interval": "Set save_steps in the TrainingArguments",
}


@dataclass(frozen=True)
class Checkpointing:
    """`checkpointing=`, sorted by who takes each keyword."""

    for_manager: dict[str, Any]
    for_restore: dict[str, Any]

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Sort the keywords, and refuse those that nobody takes."""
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
        """The rules of a restore in which some more paths keep their live values."""
        given = self.for_restore.get("keep_live", ())
        keep_live = [*([given] if isinstance(given, str) else given), *also_live]
        keywords = {name: value for name, value in self.for_restore.items() if name != "run_id"}
        return keywords | {"keep_live": keep_live}


def refuse_unsupported(args: Any) -> None:
    """Raise if the `TrainingArguments` ask for something that keepstep cannot do."""
    uploads_checkpoints = args.push_to_hub and "checkpoint" in args.hub_strategy
    refusals = [
        ("deepspeed", args.deepspeed, "Use FSDP2, or Trainer with DeepSpeed's own checkpoints."),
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
    """`save_total_limit` as a policy. The best counts towards it, but never displaces the latest.

    Attributes:
        best_at: For the steps that are being saved, the step of the best checkpoint by then. A
            background save must not go by a later best, which is not durable yet.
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
    """A policy that keeps the checkpoint which the Trainer takes for its best."""

    def __init__(self, limit: TotalLimit) -> None:
        self._limit = limit

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        best = set(self._limit.best_at.values())
        return [index for index, one in enumerate(saved) if one.step in best]
