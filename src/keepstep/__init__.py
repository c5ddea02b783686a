"""Save the whole state of a training run, and bring it back exactly."""

from keepstep import migrate, optim, policies, testing
from keepstep.checkpoint.catalog import checkpoints_iterator, latest_checkpoint, list_checkpoints
from keepstep.checkpoint.checkpoint import Checkpoint
from keepstep.checkpoint.functional import list_objects, load, save
from keepstep.checkpoint.reader import Reader, load_checkpoint
from keepstep.checkpoint.status import RestoreStatus
from keepstep.errors import (
    CorruptError,
    KeepstepError,
    KeepstepWarning,
    MismatchError,
    NotFoundError,
    PartialRestoreError,
    UnsupportedError,
)
from keepstep.graph.adapter import ContainerAdapter, StateAdapter
from keepstep.graph.registry import register_adapter
from keepstep.options import CheckpointOptions
from keepstep.run.loader import ResumableLoader
from keepstep.run.manager import CheckpointManager
from keepstep.run.per_rank import PerRank
from keepstep.run.random_state import RandomState
from keepstep.saver import Saver, get_optimizer_variables, restore_variables_on_create
from keepstep.snapshots.api import Snapshotter, create_variables, load_snapshot, save_snapshot

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "CheckpointOptions",
    "ContainerAdapter",
    "CorruptError",
    "KeepstepError",
    "KeepstepWarning",
    "MismatchError",
    "NotFoundError",
    "PartialRestoreError",
    "PerRank",
    "RandomState",
    "Reader",
    "RestoreStatus",
    "ResumableLoader",
    "Saver",
    "Snapshotter",
    "StateAdapter",
    "UnsupportedError",
    "checkpoints_iterator",
    "create_variables",
    "get_optimizer_variables",
    "latest_checkpoint",
    "list_checkpoints",
    "list_objects",
    "load",
    "load_checkpoint",
    "load_snapshot",
    "migrate",
    "optim",
    "policies",
    "register_adapter",
    "restore_variables_on_create",
    "save",
    "save_snapshot",
    "testing",
]
