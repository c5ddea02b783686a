"""What trainers need of a manager, since they decide for themselves what to restore and to keep."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from keepstep.catalog import lineage
from keepstep.run.manager import CheckpointManager, RestorePath
from keepstep.run.retention import step_of


@contextmanager
def reach_step(manager: CheckpointManager, step: int) -> Iterator[str | None]:
    """On all ranks: a path from which to restore a step of the manager's own run."""
    run = manager._run
    listing = run.scan(afresh=False)
    found = [e for e in listing.own if step_of(e) == step and lineage.supersedes(run.lineage, e)]
    with run.tiers.reach(found[-1]) if found else nullcontext() as path:
        yield path


def superseded_checkpoints(manager: CheckpointManager) -> list[str]:
    """On rank 0: the local checkpoints that the manager supersedes, and that have no pin."""
    own, listing = manager._run.lineage, manager._run.tiers.local.listing()
    return [e.path for e in listing.own if lineage.supersedes(own, e) and not (e.pins or e.alias)]


def has_checkpoints(manager: CheckpointManager) -> bool:
    """On all ranks: whether the run folder or the mirror has any that a manager lists."""
    return bool(manager._run.tiers.scan().checkpoints)


def resume_with(manager: CheckpointManager, restore: RestorePath, run_id: str | None) -> str | None:
    """`restore_or_initialize`, for a trainer that has its own way to restore one checkpoint."""
    return manager._resume(restore, run_id)


def record_settings(manager: CheckpointManager, root: object) -> None:
    """Have the manager's saves name the settings under `root` that change from now on."""
    manager._audit.settings.record(root)
