"""Keeping a trainer away from its real folders and loggers while `keepstep check` runs it."""

import os
from typing import Any

from keepstep.integrations.common import check_command
from keepstep.integrations.lightning import private
from keepstep.integrations.lightning.packages import module_of


def redirect_output(trainer: Any) -> None:
    """Send a trainer's checkpoints to the scratch folder, and switch its loggers off."""
    trainer_folder = check_command.lasting_folder("lightning")
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "dirpath"):
            usual = os.path.join(trainer_folder, "checkpoints")
            callback.dirpath = check_command.redirected(callback.dirpath or usual)
    if trainer.loggers:
        # Scripts and callbacks write files of their own to the logger's folder.
        folders = dict.fromkeys(("save_dir", "log_dir"), check_command.new_folder())
        silent = module_of(type(trainer), "loggers.logger").DummyLogger
        trainer.loggers = [type(silent.__name__, (silent,), folders)() for _ in trainer.loggers]
    os.makedirs(trainer_folder, exist_ok=True)
    private.set_root_folder(trainer, trainer_folder)
