"""The resume check of one `fit`: what it compares, and which saves and restores it follows."""

import os
from contextlib import ExitStack
from typing import Any

import torch

from keepstep.integrations.common import callbacks, check_command
from keepstep.integrations.common.checks import Checks
from keepstep.integrations.common.named_run import NamedRun
from keepstep.integrations.common.overriding import shadowed
from keepstep.integrations.common.resume_checks import (
    NamedRunChecks,
    ResumeCheck,
    RunCheckpoint,
    TrainerFacts,
    Unsaved,
)
from keepstep.integrations.common.storage import Location, Storage
from keepstep.integrations.lightning import plugin, private
from keepstep.integrations.lightning.plugin import EXACT_RESUME, KeepstepIO
from keepstep.integrations.lightning.private import Stage

_MODULE = "module/"
_NOT_OF_RUN = (
    "The checkpoint is not in a folder of this trainer's ModelCheckpoint, or was not saved and "
    "loaded directly by KeepstepIO."
)


class FitChecks:
    """Checks the resume of one `fit`. Its steps are Lightning's `global_step`."""

    def __init__(self, trainer: Any, checks: Checks) -> None:
        self._trainer = trainer
        self._run: NamedRun | None = None
        io = trainer.strategy.checkpoint_io
        options = plugin.options_of(io) if isinstance(io, KeepstepIO) else None
        options = options if trainer.world_size > 1 else Storage(options).local.options
        harmless = [_MODULE + path for path in checks.harmless]
        facts = TrainerFacts(harmless, self._own_objects, _advice)
        self._checks = NamedRunChecks(self._objects, checks, options, facts)

    @property
    def result(self) -> ResumeCheck:
        """The verdict so far."""
        return self._checks.result

    def attach(self, hooks: ExitStack) -> None:
        """Follow the trainer's saves until `hooks` is closed. Call this before the restore."""
        trainer, save = self._trainer, self._trainer.strategy.save_checkpoint

        def save_checkpoint(checkpoint: dict[str, Any], filepath: Location, **rest: object) -> None:
            save(checkpoint, filepath, **rest)
            self._record_save(checkpoint)

        # Behind an `AsyncCheckpointIO`, nothing tells the ranks which save has become durable.
        if isinstance(io := trainer.strategy.checkpoint_io, KeepstepIO):
            self._run = plugin.run_of(io, trainer)
            self._run.take_latest()  # That is an earlier fit's.
            hooks.enter_context(shadowed(trainer.strategy, save_checkpoint=save_checkpoint))
        hooks.callback(self._checks.flush)
        self._checks.watch(callbacks.watched(trainer.callbacks))
        if check_command.is_running():
            self._checks.record_start()
            path = self._planned_path() if check_command.resumes() else None
            hooks.enter_context(private.resuming_from(trainer, path))

    def record_resume(self, change: str) -> None:
        """Start the check, once the saved state is applied. `change` says why it cannot be."""
        restored = self._latest_of_first_rank()
        change = change or (_NOT_OF_RUN if restored is None else "")
        self._checks.record_resume(restored, self._trainer.global_step, change)

    def record_no_resume(self, reason: str) -> None:
        """Record that the restored checkpoint cannot continue its run exactly."""
        self._checks.record_resume(None, 0, reason)

    def on_batch_end(self) -> None:
        """Count a step if the batch has ended one, and save it if `keepstep check` needs that."""
        if self._checks.step(self._trainer.global_step):
            self._trainer.save_checkpoint(self._planned_path(), weights_only=False)

    def changed_attributes(self) -> tuple[list[str], list[str]]:
        """At a save, return the unsaved attributes that have changed since the last.

        The first list has those of the module, and the second those of callbacks.
        """
        paths, named = self._checks.inspect(), self._users_callbacks()
        of_module = [path.removeprefix(_MODULE) for path in paths if path.startswith(_MODULE)]
        return of_module, [path for path in paths if path.partition("/")[0] in named]

    def _record_save(self, checkpoint: dict[str, Any]) -> None:
        saved, exact = self._latest_of_first_rank(), checkpoint.get(EXACT_RESUME)
        is_resumable = exact is not None and exact["stage"] != Stage.IN_A_STEP
        if is_resumable and (saved is not None or check_command.is_running()):
            self._checks.record_save(saved, self._trainer.global_step)

    def _latest_of_first_rank(self) -> RunCheckpoint | None:
        """Return the checkpoint that has just been saved or restored, if it is in a run folder."""
        if self._run is None:
            return None
        latest: RunCheckpoint | None = self._trainer.strategy.broadcast(self._run.take_latest())
        return latest

    def _planned_path(self) -> str:
        return os.path.join(self._trainer.default_root_dir, "planned.ckpt")

    def _objects(self) -> dict[str, object]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return {
            "module": trainer.lightning_module,
            "optimizers": list(trainer.optimizers),
            "schedulers": schedulers,
            # Values that only one run has are not compared, and a callback may remove a scheduler.
            "number_of_schedulers": len(schedulers),
            "scaler": trainer.scaler,
            "loaders": private.training_loaders(trainer),
            # A callback's copy of the model, such as an average, has no effect on the rest.
            "callbacks": {
                name: {k: v for k, v in vars(callback).items() if isinstance(v, torch.nn.Module)}
                for name, callback in self._users_callbacks().items()
            },
        }

    def _own_objects(self) -> list[object]:
        trainer = self._trainer
        return [trainer, trainer.strategy, trainer.datamodule, *trainer.callbacks, *trainer.loggers]

    def _users_callbacks(self) -> dict[str, object]:
        named = callbacks.by_name(self._trainer.callbacks)
        return {name: one for name, one in named.items() if not callbacks.is_stock(one)}


def _advice(lost: Unsaved) -> str:
    if lost.kind == "attribute" and not lost.key.startswith((_MODULE, "optimizers/", "loaders/")):
        return "Return it from that object's state_dict, and set it in its load_state_dict."
    return "Save it in the module's on_save_checkpoint, and set it in on_load_checkpoint."
