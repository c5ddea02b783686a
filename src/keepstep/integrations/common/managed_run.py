"""A run that a `CheckpointManager` owns, while a trainer decides what to restore and to keep."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from keepstep import CheckpointManager, CheckpointOptions, RestoreStatus, job
from keepstep.catalog import lineage
from keepstep.checkpoint.checkpoint import restore_into, saves_of
from keepstep.integrations.common.resume_checks import ResumeChecks, TrainerFacts
from keepstep.match.rules import Rules
from keepstep.run.checkpointing import Checkpointing as Checkpointing
from keepstep.run.manager import restore_again
from keepstep.run.retention import step_of
from keepstep.runtime.warnings import WarningScope


class ManagedRun:
    """What a trainer needs from a manager beyond the manager's public methods."""

    def __init__(self, manager: CheckpointManager) -> None:
        self._manager, self._state = manager, manager._run

    @property
    def warnings(self) -> WarningScope:
        """The manager's warning scope, which applies its `harmless=`."""
        return self._state.warnings

    def leave_rngs_to_trainer(self) -> None:
        """Stop the manager from saving and restoring the global RNG states on its own."""
        saves_of(self._manager.checkpoint).trainer_saves_rngs = True

    def leave_steps_to_trainer(self, facts: TrainerFacts) -> ResumeChecks:
        """Return the manager's resume check, to which the trainer must now report its steps."""
        checks = ResumeChecks(self._state.monitor, facts)
        self._state.on_resume = checks.hold_restore
        return checks

    def has_checkpoints(self) -> bool:
        """Return whether the run folder or its mirror has a checkpoint. All ranks must call it."""
        return bool(self._state.tiers.scan().checkpoints)

    def resume(self, restore: Callable[[str], RestoreStatus], run_id: str | None) -> str | None:
        """Do what `restore_or_initialize` does, with the trainer's own way to restore.

        Args:
            restore: Restores the checkpoint at a path. If that checkpoint is damaged, it must
                raise `CorruptError` and change nothing, and it is then called with an older one.
            run_id: The run to resume, if several share the folder.
        """
        with self.warnings.active():
            return self._manager._resume(restore, run_id)

    def restore(
        self, path: str, keywords: Mapping[str, Any], options: CheckpointOptions | None
    ) -> RestoreStatus:
        """Restore one checkpoint as a resume does, with the `keywords` of `Checkpoint.restore`."""
        checkpoint, rules = self._manager.checkpoint, Rules(**keywords)
        with self.warnings.active():
            return restore_into(checkpoint, path, rules, options, resuming=True)

    def resume_again(self, how: Callable[[str], RestoreStatus] | Mapping[str, Any]) -> None:
        """Restore the checkpoint that the manager has resumed from once more.

        `how` is a function as for `resume`, or has the keywords of `restore_or_initialize`.
        """
        if isinstance(how, Mapping):
            rules = {
                name: value for name, value in how.items() if name not in ("options", "run_id")
            }
            restore_again(self._manager, Rules(**rules))
        else:
            restore_again(self._manager, how)

    def on_any_rank(self, mine: bool) -> bool:
        """Return whether any rank passes true. All ranks must call it."""
        return job.on_any_rank(self._state.tiers.options, "undoing a replay", mine)

    @contextmanager
    def path_of_step(self, step: int) -> Iterator[str | None]:
        """Yield the path of this run's checkpoint of `step`, or `None`. All ranks must call it.

        The checkpoint may be in the mirror, or have an alternative name. It can be restored from
        that path inside the block.
        """
        run = self._state
        own = run.scan(rescan_mirror=False).own
        found = [e for e in own if step_of(e) == step and lineage.supersedes(run.lineage, e)]
        with run.tiers.reach(found[-1]) if found else nullcontext() as path:
            yield path

    def deletable_checkpoints(self) -> list[str]:
        """Return this run's local checkpoints that may be deleted. Only rank 0 may call it.

        Those are the ones that this job has saved, or that existed when it resumed. Symlinks, and
        checkpoints that a policy has pinned, are left out.
        """
        own, entries = self._state.lineage, self._state.tiers.local.listing().own
        return [e.path for e in entries if lineage.supersedes(own, e) and not (e.pins or e.alias)]

    def watch_settings(self, root: object) -> None:
        """Record the settings under `root`, so that saves warn if one changes and is not saved."""
        self._manager._flow.untracked_state.settings.record(root)


def keeps_live(keywords: Mapping[str, Any], path: str) -> bool:
    """Return whether a restore with these `keywords` leaves the live value at `path` unchanged."""
    return bool(Rules(**keywords).kept.covering(path))
