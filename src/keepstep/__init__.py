"""Save the whole state of a training run, and bring it back exactly."""

import threading  # noqa: F401  # Only if it is loaded before the exit does it tell of the exit.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepstep import migrate, optim, policies, testing
    from keepstep.checkpoint.catalog import (
        checkpoints_iterator,
        latest_checkpoint,
        list_checkpoints,
    )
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
    from keepstep.run.manager import CheckpointManager
    from keepstep.saver import Saver, get_optimizer_variables, restore_variables_on_create
    from keepstep.snapshots.api import Snapshotter, create_variables, load_snapshot, save_snapshot
    from keepstep.state.loader import ResumableLoader
    from keepstep.state.per_rank import PerRank
    from keepstep.state.random_state import RandomState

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

# Each name is imported when it is first used, so a program pays only for what it uses.
_HOMES = {
    "checkpoint.catalog": "checkpoints_iterator latest_checkpoint list_checkpoints",
    "checkpoint.checkpoint": "Checkpoint",
    "checkpoint.functional": "list_objects load save",
    "checkpoint.reader": "Reader load_checkpoint",
    "checkpoint.status": "RestoreStatus",
    "graph.adapter": "ContainerAdapter StateAdapter",
    "graph.registry": "register_adapter",
    "options": "CheckpointOptions",
    "state.loader": "ResumableLoader",
    "run.manager": "CheckpointManager",
    "state.per_rank": "PerRank",
    "state.random_state": "RandomState",
    "saver": "Saver get_optimizer_variables restore_variables_on_create",
    "snapshots.api": "Snapshotter create_variables load_snapshot save_snapshot",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), None)
    if home is not None:
        import_module("keepstep.adapters")  # The built-in ones, before any of the user's.
    elif name.islower():
        return import_module(f"keepstep.{name}")
    value = globals()[name] = getattr(import_module(f"keepstep.{home or 'errors'}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
