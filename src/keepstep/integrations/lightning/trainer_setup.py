"""The changes that `ExactResume` makes to a trainer before it loads a checkpoint or any data."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keepstep import UnsupportedError
from keepstep.integrations.common import check_command
from keepstep.integrations.lightning import plugin, private
from keepstep.integrations.lightning.packages import package_of
from keepstep.integrations.lightning.sharded import ShardedIO
from keepstep.runtime import log
from keepstep.runtime.warnings import WarningScope


def take_over_strategy(trainer: Any) -> None:
    """Make `ModelParallelStrategy`, which bypasses plugins, use the trainer's `KeepstepIO`.

    Raises `UnsupportedError` for the DeepSpeed and FSDP1 strategies. Other strategies are
    unchanged.
    """
    strategy, strategies = trainer.strategy, package_of(type(trainer)).strategies
    if isinstance(strategy, (strategies.DeepSpeedStrategy, strategies.FSDPStrategy)):
        raise UnsupportedError(
            f"{type(strategy).__name__} saves in a way of its own, so keepstep cannot resume it. "
            "Use DDP, or ModelParallelStrategy for FSDP2."
        )
    if isinstance(strategy, strategies.ModelParallelStrategy) and (io := plugin.plugin_of(trainer)):
        vars(strategy).update(ShardedIO(strategy, io).methods())


def avoid_unsafe_background_saves(trainer: Any) -> None:
    """Make saves block if `AsyncCheckpointIO` would write tensors that training is changing."""
    strategy, io = trainer.strategy, trainer.strategy.checkpoint_io
    is_async = isinstance(io, package_of(type(trainer)).plugins.AsyncCheckpointIO)
    if is_async and not private.async_io_copies(trainer):
        log.notice("AsyncCheckpointIO is not safe in this version of Lightning, so saves block.")
        strategy.checkpoint_io = io.checkpoint_io


def move_before_savers(trainer: Any, callback: object) -> None:
    """Move `callback` to just before the checkpoint callbacks, so that all others run earlier."""
    others = [other for other in trainer.callbacks if other is not callback]
    place = len(others) - len(trainer.checkpoint_callbacks)
    trainer.callbacks = [*others[:place], callback, *others[place:]]


def finding_last(trainer: Any, warnings: WarningScope) -> AbstractContextManager[object]:
    """Return a context in which `ckpt_path="last"` works even if there is no `last.ckpt`.

    That happens if a run is killed after a numbered save and before its first `last.ckpt`.
    """
    io = (
        plugin.plugin_of(trainer)
        if private.found_no_last() and not check_command.is_running()
        else None
    )
    if io and (path := plugin.newest_checkpoint(io, trainer)):
        warnings.warn(
            "last-checkpoint-missing",
            f"Resuming from {path}, since there is no last.ckpt beside it.",
        )
        return private.resuming_from(trainer, path)
    return nullcontext()
