"""One call to `Trainer.train`: the objects that it tracks, where it resumes, and its saves.

A *stock* checkpoint is one that a plain `Trainer` has written.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from keepstep import Checkpoint, NotFoundError, RandomState, RestoreStatus, ResumableLoader
from keepstep.data.samplers import samplers_of
from keepstep.integrations.common.callbacks import by_name
from keepstep.integrations.common.checks import watch
from keepstep.integrations.common.loaders import loads_at_random
from keepstep.integrations.common.managed_run import keeps_live
from keepstep.integrations.common.start_hooks import StartHooks
from keepstep.integrations.common.storage import Storage, step_in_name
from keepstep.integrations.transformers import callbacks, checking, libraries, stock
from keepstep.integrations.transformers.folder import TrainerFolder
from keepstep.integrations.transformers.progress import EpochPosition, Progress

_START_HOOKS = "epoch_start"
# What `save_only_model` leaves out.
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng", "data")
# Samplers whose order depends only on the epoch's number, or that add no order of their own.
_REPEATABLE = {
    *("SeedableRandomSampler", "SequentialSampler", "BatchRebalanceSampler"),
    *("BatchSampler", "BatchSamplerShard", "_InfiniteConstantSampler"),
}


class TrainCall:
    """Saves and restores the checkpoints of one call to `train`.

    Args:
        trainer: A trainer whose model, optimizer and scheduler have been prepared.
        data: The trainer's training loader.
        directory: The run folder.
        steps_per_epoch: How many optimizer steps an epoch has.
        load_stock: Loads a plain `Trainer`'s checkpoint into the model, optimizer and RNGs.
        of_libraries: The state of the library that the trainer or its optimizer comes from.

    Attributes:
        rng_states: The global RNG state right after the restore, or `None` if none was restored.
        start_hooks: What the callbacks saw at the start of this epoch.
        resume_checks: Compares a resumed run with the interrupted one.
    """

    def __init__(
        self,
        trainer: Any,
        data: ResumableLoader[object],
        directory: str,
        steps_per_epoch: int,
        load_stock: Callable[[str], None],
        of_libraries: Mapping[str, object],
    ) -> None:
        self._trainer, self.data, self._steps_per_epoch = trainer, data, steps_per_epoch
        self._load_stock, self._saved_step = load_stock, -1
        self.rng_states: dict[str, Any] | None = None
        all_callbacks = list(trainer.callback_handler.callbacks)
        self.progress = Progress(
            trainer.state, callbacks.CallbackStates(all_callbacks), steps_per_epoch
        )
        self.start_hooks = StartHooks(self._trained, self._owners)
        # Earlier releases did not save these, and nor does `save_only_model`.
        self._optional = {_START_HOOKS: self.start_hooks, **of_libraries}
        self._restore_again: Callable[[], object] = lambda: None
        self._checkpoint = Checkpoint(**self._objects())
        watch(self._checkpoint, callbacks.watched(trainer))
        self.folder = TrainerFolder(
            self._checkpoint,
            directory,
            trainer.args.save_total_limit,
            not all(weight.requires_grad for weight in trainer.model.parameters()),
            trainer.checkpointing.for_manager,
        )
        self.manager, self._managed = self.folder.manager, self.folder.run
        self._storage, self._warnings = self.folder.storage, self._managed.warnings
        self.resume_checks = self._managed.leave_steps_to_trainer(checking.facts_of(trainer))
        self.resume_checks.saves_every(checking.steps_between_saves(trainer, steps_per_epoch))

    def resume(self, source: str | bool) -> str | None:
        """Restore a checkpoint, and return its path, or `None` if the run has none yet.

        `source` is a path. With `True`, or the path of the run folder, the newest checkpoint is
        used.
        """
        is_newest = source is True or Storage().absolute(str(source)) == self.manager.directory
        path = self._resume_newest() if is_newest else self._resume_from(str(source))
        if path is not None:
            self._saved_step = self._trainer.state.global_step if is_newest else -1
            self.find_best(self.manager.directory if is_newest else os.path.dirname(path))
        return path

    def is_finished(self) -> bool:
        """Return whether the run has reached its last step, or early stopping has ended it."""
        state, handler = self._trainer.state, self._trainer.callback_handler
        return state.global_step >= state.max_steps or callbacks.has_stopped_early(
            handler.callbacks
        )

    def starting_point(self) -> tuple[int, int]:
        """After a restore, return the epoch to continue and how many of its batches to skip."""
        args, position = self._trainer.args, self.progress.position
        accumulated = args.gradient_accumulation_steps
        if self.is_finished() and (position.ended or args.ignore_data_skip):
            return self._trainer.state.num_train_epochs, 0
        if position.out_of_batches and (position.ended or args.ignore_data_skip):
            return position.epoch + 1, 0
        if position.out_of_batches or self.is_finished():  # Only the end of the epoch is left.
            return position.epoch, self._steps_per_epoch * accumulated
        return position.epoch, self.data.index // accumulated * accumulated

    def missing_epochs(self) -> int:
        """Return how many more epochs than `Trainer` has planned a resume needs for `max_steps`.

        It plans as if all epochs had been as long as they are now, even on another world size.
        """
        state = self._trainer.state
        if (
            self._trainer.args.max_steps <= 0
            or not self.progress.has_other_epochs
            or self.is_finished()
        ):
            return 0
        needed = math.ceil((state.max_steps - state.global_step) / self._steps_per_epoch) + 1
        return max(self.starting_point()[0] + needed - int(state.num_train_epochs), 0)

    def start_saving(self) -> None:
        """Once any restore is done, drop the training state if `save_only_model` is set."""
        if self._trainer.args.save_only_model:
            vars(self._checkpoint)["model"] = self._trainer.model
            for name in (*_TRAINING_STATE, *self._optional):
                vars(self._checkpoint).pop(name, None)

    def replaying_start_hooks(self) -> AbstractContextManager[None]:
        """Return the context in which the callbacks see the resumed epoch begin again."""

        def restore_if(has_changed: bool) -> None:
            if self._managed.on_any_rank(has_changed):
                self._restore_again()

        return self.start_hooks.replaying(
            lambda: self._trained() | {"trainer": self.progress}, restore_if
        )

    def save(self) -> None:
        """Save the trainer's current step."""
        state = self._trainer.state
        best_step = step_in_name(state.best_model_checkpoint or "")
        if state.best_global_step in {state.global_step, self._saved_step} - {best_step}:
            state.best_model_checkpoint = self.folder.path_of(state.best_global_step)
        self._saved_step = state.global_step
        vars(self._checkpoint).update(self._trainer.tracked)
        self.folder.save(state.global_step, self.progress.metrics(), state.best_model_checkpoint)
        # The path differs if another run has the usual name.
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = self.folder.path_of(state.global_step)

    def load_weights(self, path: str) -> None:
        """Restore only the model."""
        with self._in_own_run(path) as found:
            Checkpoint(model=self._trainer.model).restore(
                found or path, self._storage.options
            ).close()

    def find_best(self, folder: str) -> None:
        """Update the path of the best checkpoint, since the run may have moved to `folder`.

        This warns if the best checkpoint no longer exists.
        """
        state = self._trainer.state
        if (recorded := state.best_model_checkpoint) is None:
            return
        with self._in_own_run(recorded) as found:
            if found is not None:
                state.best_model_checkpoint = str(found)
                return
        beside = self._storage.absolute(os.path.join(folder, os.path.basename(recorded)))

        def find() -> str | None:
            # keepstep's checkpoints in the run folder that were not found above are another run's.
            paths = [p for p in (beside, recorded) if self._storage.exists(p)]
            own_folder = self.manager.directory
            return next(
                (p for p in paths if os.path.dirname(p) != own_folder or stock.is_stock(p)), None
            )

        state.best_model_checkpoint = self._storage.on_first_rank("finding the best", find)
        if state.best_model_checkpoint is None:
            self._warnings.warn(
                "best-checkpoint-missing",
                f"The run's best checkpoint, {recorded}, is gone. Until an evaluation beats it "
                "there is no best model to load at the end. Put it back if you have it.",
            )

    def _in_own_run(self, path: str) -> AbstractContextManager[str | None]:
        """Return a context that yields this run's checkpoint of the step in `path`, or `None`.

        That checkpoint may be in the mirror, or have another name.
        """
        step = step_in_name(os.path.basename(path))
        return nullcontext() if step is None else self._managed.path_of_step(step)

    def _objects(self) -> dict[str, object]:
        trainer = self._trainer
        own = {
            # DeepSpeed's engine brings its loss scale and its counters along.
            "model": trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "rng": RandomState(),
            "data": self.data,
            "trainer": self.progress,
            **self._optional,
        }
        for name in own.keys() & trainer.tracked.keys():
            raise ValueError(f"The trainer tracks its own {name!r}. Give yours another name.")
        return {name: obj for name, obj in own.items() if obj is not None} | dict(trainer.tracked)

    def _trained(self) -> dict[str, object]:
        """Return the tracked objects that a callback may change."""
        objects = self._objects()
        return {n: objects[n] for n in objects if n not in ("rng", "data", "trainer", _START_HOOKS)}

    def _owners(self) -> dict[str, object]:
        named = by_name(self._trainer.callback_handler.callbacks)
        return {f"trainer/{name}": one for name, one in named.items()} | {
            "trainer": vars(self._trainer.state)
        }

    def _resume_newest(self) -> str | None:
        # A manager does not list the sharded checkpoints that `Trainer` writes under FSDP.
        unlisted = self.folder.stock_checkpoints()
        if unlisted and not self._managed.has_checkpoints():
            return self._resume_from(unlisted[-1])
        run_id = self._trainer.checkpointing.for_restore.get("run_id")
        self._restore_again = lambda: self._managed.resume_again(self._restore)
        return self._managed.resume(self._restore, run_id)

    def _resume_from(self, source: str) -> str:
        path = self._storage.absolute(source)
        if not (self._storage.is_checkpoint(path) or os.path.isfile(path)):
            # A run folder means its latest checkpoint, even if it also holds a saved model.
            path = self._storage.latest_in(path, "checkpoint") or path
        self.manager.restore_status = self._restore(path)
        self._restore_again = lambda: self._restore(path)
        return path

    def _restore(self, path: str) -> RestoreStatus:
        if stock.is_stock(path):
            self._restore_stock(path)
            return RestoreStatus(self._checkpoint, None)
        args = self._trainer.args
        names = self._storage.on_first_rank("opening", lambda: self._saved_names(path))
        has_only_weights = "optimizer" not in names
        live = [
            name for name in _TRAINING_STATE if has_only_weights and name in vars(self._checkpoint)
        ]
        live += ["data"] if args.ignore_data_skip and not has_only_weights else []
        keywords = self._trainer.checkpointing.restore_keywords(live)
        tracked = vars(self._checkpoint)
        lacking = {n: tracked.pop(n) for n in self._optional if n in tracked and n not in names}
        try:
            status = self._managed.restore(path, keywords, self._storage.options)
        finally:
            tracked.update(lacking)
        self._trainer.tracked.update(
            {n: getattr(self._checkpoint, n) for n in self._trainer.tracked}
        )
        if has_only_weights:
            self._continue_from_weights(path)
        else:
            self.rng_states = RandomState().state_dict()
            self._warn_of_unsaved(list(lacking), path)
            if keeps_live(keywords, "optimizer/param_groups/0/lr"):
                self._follow_schedule()
        return status

    def _follow_schedule(self) -> None:
        """Recompute a `LambdaLR` schedule's learning rates for the restored step.

        This is needed when `keep_live` has kept the script's learning rates, which are those of
        step 0.
        """
        schedule = self._trainer.lr_scheduler
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            parts = schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas
            for group, base, factor in zip(*parts, strict=True):
                group["lr"] = base * factor(schedule.last_epoch)

    def _saved_names(self, path: str) -> list[str]:
        with self._storage.local.open(path) as saved:
            names = [name for name in ("trainer", "optimizer", *self._optional) if name in saved]
        if "trainer" not in names:
            raise NotFoundError(
                f"{path} is not a checkpoint of a Trainer, so no run can be resumed from it. To "
                "start from its weights, load them into the model, and call train() without it."
            )
        return names

    def _restore_stock(self, path: str) -> None:
        saved = stock.read_checked(path)
        self._load_stock(path)
        args, steps = self._trainer.args, saved["global_step"] % self._steps_per_epoch
        epoch = saved["global_step"] // self._steps_per_epoch
        # With `save_strategy="steps"`, the save comes before the end of its epoch is handled.
        before_end = bool(epoch) and not steps and args.save_strategy == "steps"
        position = EpochPosition(epoch - before_end, out_of_batches=before_end)
        exported = saved.get("stateful_callbacks") or {}
        self.progress.load_state_dict(
            saved
            | {
                "log_history": json.dumps(saved["log_history"]),
                "stateful_callbacks": json.dumps(exported),
                "place": vars(position),
                "unlogged": (0.0, saved["global_step"]),
                "callbacks": callbacks.exported_attributes(exported),
            }
        )
        if stock.has_only_weights(path):
            self._continue_from_weights(path)
            return
        self.rng_states = RandomState().state_dict()
        if loads_at_random(self.data):
            self._warnings.warn(
                "state-not-saved",
                f"Trainer did not save the seeds for loading data in {path}, so this run augments "
                "its samples with other draws than it would have. Later checkpoints have them.",
            )
        self._skip_trained_batches()
        samplers = {type(sampler).__name__ for sampler in samplers_of(self.data.iterable)}
        if self.data.index and samplers - _REPEATABLE:
            self._warnings.warn(
                "state-not-saved",
                f"Trainer did not save the order of the samples in {path}, so the rest of this "
                "epoch may repeat or miss some. Checkpoints from now on have it.",
            )
        self._warn_of_unsaved([*self._trainer.tracked, *self._optional], path)

    def _warn_of_unsaved(self, names: list[str], path: str) -> None:
        needless = [_START_HOOKS, *libraries.needless(self._trainer)]
        if names := [name for name in names if name not in needless]:
            self._warnings.warn(
                "state-not-saved",
                f"The trainer did not save {', '.join(names)} in {path}, so this resume may not be "
                "exact. Later checkpoints will have that state.",
            )

    def _continue_from_weights(self, path: str) -> None:
        """Skip the batches already trained on, and warn that only the weights were restored."""
        self._skip_trained_batches()
        self._warnings.warn(
            "state-not-saved",
            f"{path} was saved with save_only_model, so this run continues with a new optimizer, "
            "scheduler and RNG state, and is not exact. Turn that off for runs that may resume.",
        )

    def _skip_trained_batches(self) -> None:
        trainer = self._trainer
        self.data.set_epoch(self.progress.position.epoch)
        if not (self.progress.position.out_of_batches or trainer.args.ignore_data_skip):
            steps = trainer.state.global_step % self._steps_per_epoch
            self.data.skip(steps * trainer.args.gradient_accumulation_steps - self.data.index)
