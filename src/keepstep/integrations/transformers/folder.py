"""A `Trainer`'s run folder: what `TrainingArguments` say is kept there, and what has to go."""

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

# The Trainer says when to save, so unless the user has a policy too, the manager has none.
_NEVER = EverySteps(sys.maxsize)


class TrainerFolder:
    """The manager of a run folder, and what `Trainer` would do there that a manager does not.

    Args:
        checkpoint: The objects to save.
        directory: The run folder.
        total_limit: `save_total_limit`.
        has_frozen: Whether the model has frozen weights, which incremental saves write only once.
        keywords: The user's own, for the manager.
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
        names = self.storage.on_first_rank(
            "listing a run", lambda: stock.names_in(self.manager.directory)
        )
        self._stock = [os.path.join(self.manager.directory, name) for name in names]

    def stock_checkpoints(self) -> list[str]:
        """The checkpoints that `Trainer` had finished here before this run began, oldest first."""
        return [path for path in self._stock if os.path.exists(os.path.join(path, stock.STATE))]

    def path_of(self, step: int) -> str:
        """Where a step has been saved, or else its usual path."""
        if step == self._saved[0]:
            return self._saved[1]
        return os.path.join(self.manager.directory, f"checkpoint-{step}")

    def save(self, step: int, metrics: dict[str, float], best: str | None) -> None:
        """Save a step, at which the best checkpoint is the one at `best`."""
        path = self.path_of(step)
        if path in self._stock:
            self._stock.remove(path)
            self.storage.on_first_rank("making room", lambda: _set_aside(path, self.run.warnings))
        earlier = list(self._limit.best_at.items())[-1:]  # That save may still be in flight.
        self._limit.best_at = dict([*earlier, (step, step_in_name(best) if best else None)])
        self._saved = step, self.manager.save(step, metrics=metrics, force=True) or path

    def keep_only(self, best: str) -> None:
        """Delete this run's checkpoints but the best, if that is valid."""
        if self.has_mirror:  # It has yet to get the last one.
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
    """Remove what callbacks had put into checkpoints that are gone, as `Trainer` would."""
    for path in filter(stock.is_stock, deleted):
        shutil.rmtree(path, ignore_errors=True)


def _set_aside(path: str, warnings: WarningScope) -> None:
    """`Trainer` would write over its own checkpoint, but keepstep deletes only its own."""
    aside = os.path.join(os.path.dirname(path), f"replaced-{os.path.basename(path)}")
    while os.path.lexists(aside):
        aside += "_"
    if os.path.lexists(path):
        os.rename(path, aside)
        warnings.warn(
            "checkpoint-moved",
            f"Trainer had saved {path}, which is now {aside}. Delete it if you do not need it.",
        )
