"""A `Trainer`'s run folder: saving there, and keeping what the `TrainingArguments` ask for."""

import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keepstep
from keepstep import Checkpoint, CheckpointManager, Mirror, SaveReport
from keepstep.integrations.common.managed_run import ManagedRun
from keepstep.integrations.common.storage import Storage, step_in_name
from keepstep.integrations.transformers import stock
from keepstep.integrations.transformers.arguments import BestSoFar, TotalLimit
from keepstep.policies import EverySteps, Keep
from keepstep.runtime.warnings import WarningScope

# The Trainer decides when to save. The manager adds saves only if the user passes `when`.
_NEVER = EverySteps(sys.maxsize)


class TrainerFolder:
    """Creates a `CheckpointManager` that follows `Trainer`'s rules.

    Checkpoints are called `checkpoint-<step>`, `save_total_limit` applies, and the best one is
    kept.

    Args:
        checkpoint: The objects to save.
        directory: The run folder.
        total_limit: The `save_total_limit` of the `TrainingArguments`.
        has_frozen: Whether the model has frozen weights, which incremental saves write only once.
        keywords: The user's keywords for the manager.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: str,
        total_limit: int | None,
        has_frozen: bool,
        keywords: dict[str, Any],
    ) -> None:
        self.storage = Storage(keywords.get("options"))
        self._saved = -1, ""
        self._on_save = keywords.get("on_save")
        self._limit = TotalLimit(limit := max(total_limit or 0, 0))
        defaults: dict[str, Any] = {
            "directory": directory,
            "when": _NEVER,
            "incremental": has_frozen and self.storage.writes_native_format,
        }
        own: dict[str, Any] = {
            "checkpoint_name": "checkpoint",
            "max_to_keep": 1 if limit else None,
            "keep": [*_policies(keywords.get("keep")), self._limit],
            "on_save": self._after_save,
        }
        self.has_mirror = isinstance(mirror := keywords.get("mirror"), Mirror)
        if isinstance(mirror, Mirror):
            keep = keywords.get("keep") if mirror.keep is None else mirror.keep
            own["mirror"] = replace(mirror, keep=[*_policies(keep), BestSoFar(self._limit)])
        given = {name: value for name, value in keywords.items() if value is not None}
        self.manager = CheckpointManager(checkpoint, **defaults | given | own)
        self.run = ManagedRun(self.manager)
        self.run.leave_rngs_to_trainer()
        names = self.storage.on_first_rank(
            "listing a run", lambda: stock.names_in(self.manager.directory)
        )
        self._stock = [os.path.join(self.manager.directory, name) for name in names]

    def stock_checkpoints(self) -> list[str]:
        """Return the finished checkpoints that a plain `Trainer` has left here, oldest first."""
        return [path for path in self._stock if os.path.exists(os.path.join(path, stock.STATE))]

    def path_of(self, step: int) -> str:
        """Return the actual path if `step` was the last one saved, or else its usual path."""
        if step == self._saved[0]:
            return self._saved[1]
        return os.path.join(self.manager.directory, f"checkpoint-{step}")

    def save(self, step: int, metrics: dict[str, float], best: str | None) -> None:
        """Save `step`. `best` is the path of the best checkpoint so far, which pruning keeps."""
        path = self.path_of(step)
        if path in self._stock:
            self._stock.remove(path)
            self.storage.on_first_rank("making room", lambda: _set_aside(path, self.run.warnings))
        earlier = list(self._limit.best_at.items())[-1:]  # That save may still be in flight.
        self._limit.best_at = dict([*earlier, (step, step_in_name(best) if best else None)])
        self._saved = step, self.manager.save(step, metrics=metrics, force=True) or path

    def keep_only(self, best: str) -> None:
        """Verify the checkpoint at `best`, and then delete this run's other checkpoints.

        Pinned checkpoints, symlinks and those of other jobs stay. If the run has a mirror, nothing
        is verified or deleted, because the mirror may still need to copy the last checkpoint.
        """
        if self.has_mirror:
            return

        def delete_others() -> None:
            if stock.is_stock(best):
                stock.read_checked(best)
            else:
                with keepstep.load_checkpoint(best, options=self.storage.local.options) as reader:
                    reader.verify()
            others = set(self.run.deletable_checkpoints()) - {best}
            for path in others:
                keepstep.delete(path, options=self.storage.local.options)
            _remove_leftovers(others)

        self.storage.on_first_rank("keeping only the best checkpoint", delete_others)

    def _after_save(self, report: SaveReport) -> None:
        _remove_leftovers(report.deleted)
        if self._on_save is not None:
            self._on_save(report)


def _policies(keep: Iterable[Keep] | Keep | None) -> list[Keep]:
    return [] if keep is None else list(keep) if isinstance(keep, Iterable) else [keep]


def _remove_leftovers(deleted: Iterable[str]) -> None:
    """Remove the files that callbacks had added to deleted checkpoints, as `Trainer` would."""
    for path in filter(stock.is_stock, deleted):
        shutil.rmtree(path, ignore_errors=True)


def _set_aside(path: str, warnings: WarningScope) -> None:
    """Rename a plain `Trainer`'s checkpoint that is in the way of a save.

    `Trainer` would overwrite it, but keepstep deletes only the checkpoints that it has written.
    """
    aside = os.path.join(os.path.dirname(path), f"replaced-{os.path.basename(path)}")
    while os.path.lexists(aside):
        aside += "_"
    if os.path.lexists(path):
        os.rename(path, aside)
        warnings.warn(
            "checkpoint-moved",
            f"Trainer had saved {path}, which is now {aside}. Delete it if you do not need it.",
        )
