"""Save the whole state of a training run, and bring it back exactly."""

import threading  # noqa: F401  # Imported early, so that it can tell when the exit has begun.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Type checkers and editors cannot follow the table below.
    from keepstep import errors as errors
    from keepstep import optim as optim
    from keepstep import policies as policies
    from keepstep.catalog.public import checkpoints_iterator as checkpoints_iterator
    from keepstep.catalog.public import delete as delete
    from keepstep.catalog.public import latest_checkpoint as latest_checkpoint
    from keepstep.catalog.public import list_checkpoints as list_checkpoints
    from keepstep.checkpoint.checkpoint import Checkpoint as Checkpoint
    from keepstep.checkpoint.functional import list_objects as list_objects
    from keepstep.checkpoint.functional import load as load
    from keepstep.checkpoint.functional import save as save
    from keepstep.checkpoint.reader import Reader as Reader
    from keepstep.checkpoint.reader import load_checkpoint as load_checkpoint
    from keepstep.checkpoint.status import RestoreStatus as RestoreStatus
    from keepstep.data.loader import ResumableLoader as ResumableLoader
    from keepstep.graph.adapter import ContainerAdapter as ContainerAdapter
    from keepstep.graph.adapter import StateAdapter as StateAdapter
    from keepstep.graph.registry import register_adapter as register_adapter
    from keepstep.loop.run import Run as Run
    from keepstep.options import CheckpointOptions as CheckpointOptions
    from keepstep.proof.records import ResumeCheck as ResumeCheck
    from keepstep.run.manager import CheckpointManager as CheckpointManager
    from keepstep.run.mirror.config import Mirror as Mirror
    from keepstep.runtime.errors import CorruptError as CorruptError
    from keepstep.runtime.errors import KeepstepError as KeepstepError
    from keepstep.runtime.errors import MismatchError as MismatchError
    from keepstep.runtime.errors import NotFoundError as NotFoundError
    from keepstep.runtime.errors import PartialRestoreError as PartialRestoreError
    from keepstep.runtime.errors import UnsupportedError as UnsupportedError
    from keepstep.runtime.warnings import KeepstepWarning as KeepstepWarning
    from keepstep.saver import Saver as Saver
    from keepstep.saver import get_optimizer_variables as get_optimizer_variables
    from keepstep.saver import restore_variables_on_create as restore_variables_on_create
    from keepstep.saving.report import MirrorStatus as MirrorStatus
    from keepstep.saving.report import SaveReport as SaveReport
    from keepstep.snapshots.api import Snapshotter as Snapshotter
    from keepstep.snapshots.api import create_variables as create_variables
    from keepstep.snapshots.api import load_snapshot as load_snapshot
    from keepstep.snapshots.api import save_snapshot as save_snapshot
    from keepstep.state.attributes import Attributes as Attributes
    from keepstep.state.gradients import Gradients as Gradients
    from keepstep.state.per_rank import PerRank as PerRank
    from keepstep.state.random_state import RandomState as RandomState
    from keepstep.state.shards import mark_shard as mark_shard

__version__ = "0.1.0"

# Each name is imported when it is first used, so a program pays only for what it uses.
_NAMES_BY_MODULE = {
    "catalog.public": ("checkpoints_iterator", "delete", "latest_checkpoint", "list_checkpoints"),
    "checkpoint.checkpoint": ("Checkpoint",),
    "checkpoint.functional": ("list_objects", "load", "save"),
    "checkpoint.reader": ("Reader", "load_checkpoint"),
    "checkpoint.status": ("RestoreStatus",),
    "runtime.warnings": ("KeepstepWarning",),
    "runtime.errors": (
        "CorruptError",
        "KeepstepError",
        "MismatchError",
        "NotFoundError",
        "PartialRestoreError",
        "UnsupportedError",
    ),
    "graph.adapter": ("ContainerAdapter", "StateAdapter"),
    "graph.registry": ("register_adapter",),
    "loop.run": ("Run",),
    "options": ("CheckpointOptions",),
    "proof.records": ("ResumeCheck",),
    "run.manager": ("CheckpointManager",),
    "run.mirror.config": ("Mirror",),
    "saving.report": ("MirrorStatus", "SaveReport"),
    "saver": ("Saver", "get_optimizer_variables", "restore_variables_on_create"),
    "snapshots.api": ("Snapshotter", "create_variables", "load_snapshot", "save_snapshot"),
    "state.attributes": ("Attributes",),
    "state.gradients": ("Gradients",),
    "data.loader": ("ResumableLoader",),
    "state.per_rank": ("PerRank",),
    "state.random_state": ("RandomState",),
    "state.shards": ("mark_shard",),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = ("errors", "migrate", "optim", "policies", "testing")

__all__ = sorted([*_MODULE_OF, *_SUBMODULES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"keepstep.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _MODULE_OF[name].startswith("runtime."):
        import_module("keepstep.adapters")  # The built-in ones, before any of the user's.
    value = globals()[name] = getattr(import_module(f"keepstep.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
