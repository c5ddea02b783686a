"""Every use of `Trainer`'s private API. `tests/trainers/test_trainer_hooks.py` pins `HOOKS`.

`Trainer` chooses the epoch and the batch to start at before it has an optimizer, and before it
calls any callback. So a callback cannot resume a run, and these methods have to be overridden.
"""

import tempfile
from contextlib import ExitStack, suppress
from typing import Any

import keepstep
from keepstep import CheckpointManager, KeepstepError, MismatchError, RandomState
from keepstep.integrations.accelerate.tracking import refuse_unsupported
from keepstep.integrations.common import check_command
from keepstep.integrations.common.checks import Checks
from keepstep.integrations.common.loaders import give_loader_own_generator, resumable
from keepstep.integrations.common.overriding import check_hooks, check_version, overrides, shadowed
from keepstep.integrations.common.storage import (
    Storage,
)
from keepstep.integrations.transformers import arguments, callbacks, checking, libraries, stock
from keepstep.integrations.transformers.progress import EpochPosition
from keepstep.integrations.transformers.train_call import TrainCall
from keepstep.runtime.errors import listed, require
from keepstep.runtime.warnings import WarningScope

accelerate = require("accelerate", "transformers")
torch = require("torch", "transformers")
transformers = require("transformers", "transformers")

check_version("transformers")
check_version("accelerate")

# The methods that are replaced or called here, with the arguments that are passed by name.
HOOKS = {
    "set_initial_training_values": ("args", "dataloader"),
    "_init_training_state": (
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "trial",
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_run_epoch": (
        "epoch",
        "epochs_trained",
        "train_dataloader",
        "steps_in_epoch",
        "resume_from_checkpoint",
    ),
    "_maybe_log_save_evaluate": (),
    "_finalize_training": (),
    "_get_output_dir": ("trial",),
    "_save_checkpoint": ("model", "trial"),
    "_push_from_checkpoint": (),
    "_load_best_model": (),
    "_load_callback_state": (),
    "_load_from_checkpoint": (),
    "_load_optimizer_and_scheduler": (),
    "_load_rng_state": (),
    "_load_scaler": (),
    "_issue_warnings_after_load": ("load_result",),
    "save_model": ("_internal_call",),
}
# Methods of `Trainer`'s own save that keepstep bypasses. A subclass may save more in them.
_NOT_CALLED = ("_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")


def check() -> None:
    """Raise `UnsupportedError` if this version of transformers lacks anything in `HOOKS`."""
    check_hooks(transformers.Trainer, HOOKS, "transformers")
    check_version("accelerate")


class _Saving(transformers.Trainer):  # type: ignore[misc,name-defined]
    """Sits just before `Trainer` in the MRO, so that subclasses can still extend a save."""

    def _save_checkpoint(self, model: object, trial: object) -> None:
        self._keepstep_save(trial)


class _EpochBoundaries(transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    """Reports the start and end of each epoch to `Hooks`, before any other callback runs."""

    def __init__(self, hooks: "Hooks") -> None:
        self._hooks = hooks

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._hooks._keepstep_begin_epoch()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self._hooks._keepstep_record_position(ended=True)


class Hooks:
    """The methods of `Trainer` that keepstep overrides."""

    checkpointing: arguments.Checkpointing
    _keepstep_run: TrainCall | None = None
    # While `train` runs: what to resume from, and what to close afterwards.
    _keepstep_source: str | bool | None = None
    _keepstep_closing: ExitStack
    _keepstep_warnings: WarningScope  # For warnings that come before there is a manager.
    _keepstep_replaying: ExitStack  # Open while the hooks of a resumed epoch's start run again.
    _keepstep_resuming = False  # True from a restore until the first epoch runs.
    _keepstep_has_saved = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order and _Saving not in order:
            if order.index(transformers.Trainer) < order.index(Hooks):
                raise TypeError(
                    f"KeepstepMixin has to come first among the bases of {cls.__name__}."
                )
            others = (base for base in cls.__bases__ if base is not transformers.Trainer)
            cls.__bases__ = (*others, _Saving)

    @property
    def checkpoint_manager(self) -> CheckpointManager | None:
        """The manager of the last call to `train`, or `None` before there has been one."""
        return None if self._keepstep_run is None else self._keepstep_run.manager

    def train(
        self: Any, resume_from_checkpoint: Any = None, *args: object, **kwargs: object
    ) -> Any:
        """Run `Trainer.train`. When this returns or raises, the last save is durable."""
        arguments.refuse_unsupported(self.args)
        refuse_unsupported(self.accelerator)
        harmless = self.checkpointing.for_manager.get("harmless")
        self._keepstep_warnings = Checks(() if harmless is None else harmless).warnings
        self._keepstep_warn_of_overrides()
        if check_command.is_running():
            checking.redirect_output(self.args)
            resume_from_checkpoint = check_command.resumes()
        self._keepstep_source = resume_from_checkpoint or None
        if self._keepstep_source and self.args.auto_find_batch_size:
            self._keepstep_take_saved_batch_size()
        with ExitStack() as self._keepstep_closing, ExitStack() as self._keepstep_replaying:
            self.callback_handler.callbacks.insert(0, _EpochBoundaries(self))
            self._keepstep_closing.callback(self.remove_callback, _EpochBoundaries)
            return super().train(None, *args, **kwargs)  # type: ignore[misc]

    def set_initial_training_values(self: Any, args: object, dataloader: object) -> Any:
        self._keepstep_loader = dataloader
        return super().set_initial_training_values(args, dataloader)  # type: ignore[misc]

    def get_eval_dataloader(self, *args: object, **kwargs: object) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)  # type: ignore[misc]
        give_loader_own_generator(loader)
        return loader

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> object:
        return dataloader  # The loader is already at the restored position.

    def _init_training_state(
        self: Any,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: None,
        trial: object,
    ) -> tuple[int, int]:
        """Prepare and restore all objects, and return the epoch and the batch to start at."""
        parent: Any = super()
        parent._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, None, trial
        )
        with libraries.recording_layer_schedulers() as schedulers:
            model, loader = parent._prepare_for_training(max_steps, self._keepstep_loader, None)
        if self._keepstep_run is not None:  # `auto_find_batch_size` tries more than once.
            self._keepstep_run.manager.close()
        directory = self._get_output_dir(trial=trial)
        with self._keepstep_warnings.active():  # The loader keeps this scope for its own warnings.
            data = resumable(loader)
        run = TrainCall(
            self,
            data,
            directory,
            num_update_steps_per_epoch,
            self._keepstep_load_stock,
            libraries.state_of(self) | libraries.layerwise_state(self.optimizer, schedulers),
        )
        self._keepstep_run, self._keepstep_prepared = run, (model, data)
        # The workers of an epoch that is left unfinished end with it.
        self._keepstep_closing.callback(lambda: data.set_epoch(data.epoch + 1))
        self._keepstep_closing.enter_context(run.manager)
        source = self._keepstep_source
        self._keepstep_resuming = source is not None and run.resume(source) is not None
        run.start_saving()
        self._keepstep_missing_epochs = 0
        if not self._keepstep_resuming:
            return 0, 0
        if self.args.restore_callback_states_from_checkpoint:
            with shadowed(self.state, stateful_callbacks=run.progress.exported):
                self._load_callback_state()
            self.control = transformers.TrainerControl()
            run.progress.callbacks.replace_callbacks(self.callback_handler.callbacks)
        # `Trainer` has fixed its last epoch, so it must count from a lower one. `_run_epoch` adds
        # the difference back.
        (epoch, batches), self._keepstep_missing_epochs = run.starting_point(), run.missing_epochs()
        return epoch - self._keepstep_missing_epochs, batches

    def _prepare_for_training(self: Any, *_: object, **__: object) -> Any:
        return self._keepstep_prepared

    def _run_epoch(self: Any, **asked: Any) -> None:
        for name in ("epoch", "epochs_trained"):
            asked[name] += self._keepstep_missing_epochs
        run, epoch = self._keepstep_run, asked["epoch"]
        self._keepstep_steps_in_epoch = asked["steps_in_epoch"]
        self._keepstep_replaying.close()
        if self._keepstep_resuming and asked["steps_trained_in_current_epoch"] > 0:
            # `Trainer` counts the skipped batches only if this is set.
            asked["resume_from_checkpoint"] = run.manager.directory
            self.control.should_training_stop = run.is_finished()
            run.progress.position.ended = False
            if run.progress.position.out_of_batches or run.is_finished():
                asked["train_dataloader"] = []
        else:
            run.progress.position = EpochPosition(epoch)
            # An unwrapped loader draws a seed here. The same draw keeps the RNG state identical to
            # that of a plain `Trainer`.
            torch.empty((), dtype=torch.int64, device="cpu").random_()
        run.resume_checks.record_applied(self.state.global_step)
        self._keepstep_resuming = False
        # Older versions of `Trainer` call this function in place of `get_resumed_dataloader`.
        skipping = shadowed(transformers.trainer, skip_first_batches=_skipping_no_resumable)
        with shadowed(self, _load_rng_state=lambda path: None), skipping:
            super()._run_epoch(**asked)  # type: ignore[misc]

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        with libraries.saving(self):
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def _maybe_log_save_evaluate(
        self: Any,
        tr_loss: object,
        grad_norm: object,
        model: Any,
        trial: object,
        *args: object,
        **kwargs: object,
    ) -> None:
        run, step = self._keepstep_run, self.state.global_step
        # This is also called at the end of an epoch, which a resumed run may go through again.
        is_planned = not run.progress.position.ended and run.resume_checks.step(step)
        self._keepstep_has_saved = False
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)  # type: ignore[misc]
        is_new = not self._keepstep_has_saved and not run.progress.position.ended
        # The manager's `when` policy or a signal asks for a save.
        if is_new and (run.manager.should_save(step) or is_planned):
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _finalize_training(self: Any, *args: object, **kwargs: object) -> Any:
        run = self._keepstep_run
        run.manager.wait()
        run.find_best(run.manager.directory)  # An overlapped save may have been dropped.
        # With a limit of 1, `Trainer` would delete all but the best checkpoint, in an order that is
        # not safe against a crash.
        with shadowed(self.args, save_total_limit=None):
            output = super()._finalize_training(*args, **kwargs)  # type: ignore[misc]
        if self.args.save_total_limit == 1 and self.state.best_model_checkpoint is not None:
            run.folder.keep_only(self.state.best_model_checkpoint)
        return output

    def _load_best_model(self: Any) -> None:
        best = self.state.best_model_checkpoint
        if stock.is_stock(best):
            stock.read_checked(best)
            self._keepstep_load_stock_weights(best)
        else:
            self._keepstep_run.load_weights(best)

    def _keepstep_save(self: Any, trial: object) -> None:
        run, handler = self._keepstep_run, self.callback_handler
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._keepstep_record_position(ended=run.progress.position.ended)
        run.progress.unlogged = self._tr_loss.item(), self._globalstep_last_logged
        exporting = [
            c
            for c in handler.callbacks
            if isinstance(c, transformers.trainer_callback.ExportableState)
        ]
        exported = transformers.TrainerState(stateful_callbacks=[*exporting, self.control])
        self.state.stateful_callbacks = exported.stateful_callbacks
        run.save()
        self._keepstep_has_saved = True
        if callbacks.any_reads_checkpoints(handler.callbacks):
            run.manager.wait()
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            with tempfile.TemporaryDirectory(prefix="_model-", dir=self.args.output_dir) as folder:
                self.save_model(folder, _internal_call=True)
                self._push_from_checkpoint(folder)

    def _keepstep_record_position(self: Any, *, ended: bool) -> None:
        """Record whether the epoch has run out of batches, and whether it has `ended`."""
        data, position = self._keepstep_run.data, self._keepstep_run.progress.position
        has_run_out = data.epoch > position.epoch or data.index >= self._keepstep_steps_in_epoch
        position.out_of_batches |= has_run_out or self.control.should_epoch_stop
        position.ended = ended

    def _keepstep_begin_epoch(self: Any) -> None:
        """Prepare for the callbacks' `on_epoch_begin`, which a resumed epoch has had before."""
        run = self._keepstep_run
        if self._keepstep_resuming:
            self._keepstep_reapply_restore()
        if not callbacks.have_start_hooks(self.callback_handler.callbacks):
            return
        if self._keepstep_resuming and run.starting_point()[0] == run.progress.position.epoch:
            self._keepstep_replaying.enter_context(run.replaying_start_hooks())
        else:
            run.start_hooks.record()

    def _keepstep_reapply_restore(self: Any) -> None:
        """Undo the effects of whatever ran since the restore, such as an initial evaluation."""
        run = self._keepstep_run
        run.progress.restore_callbacks()
        self.control.should_training_stop = False
        loss, self._globalstep_last_logged = run.progress.unlogged
        self._tr_loss.fill_(loss)
        self._total_loss_scalar = -loss  # The final mean loss covers only this call's steps.
        if run.rng_states is not None:
            RandomState().load_state_dict(run.rng_states)

    def _keepstep_load_stock_engine(self: Any, path: str) -> None:
        """Have DeepSpeed load the weights and the optimizer state that it has saved."""
        if not self.is_deepspeed_enabled:
            raise MismatchError(
                f"Trainer saved {path} with DeepSpeed. Resume with the same deepspeed= argument, "
                "and on as many ranks. The checkpoints from then on resume in any way."
            )
        is_whole = not hasattr(self.model, "peft_config")  # PEFT leaves frozen weights out.
        transformers.integrations.deepspeed_load_checkpoint(self.model_wrapped, path, is_whole)

    def _keepstep_load_stock(self: Any, path: str) -> None:
        """Load the weights, optimizer, scheduler, scaler and RNGs that a plain `Trainer` saved."""
        self._keepstep_load_stock_weights(path)
        self._load_optimizer_and_scheduler(path)
        self._load_scaler(path)
        self._load_rng_state(path)

    def _keepstep_load_stock_weights(self: Any, path: str) -> None:
        if stock.has_engine(path):
            self._keepstep_load_stock_engine(path)
            return
        results: list[Any] = []
        with shadowed(self, _issue_warnings_after_load=results.append):
            self._load_from_checkpoint(path, self.model)
        lacking = [
            key for result in results for key in _really_missing(self.model, result.missing_keys)
        ]
        if lacking and isinstance(self.model, transformers.PreTrainedModel):
            # Some models' weights have other names on disk. Only `from_pretrained` maps them.
            loaded, report = type(self.model).from_pretrained(path, output_loading_info=True)
            lacking = [key for key in lacking if key not in loaded.state_dict()]
            lacking += report["missing_keys"]
            self.model.load_state_dict(loaded.state_dict(), strict=False)
        if lacking:
            raise MismatchError(
                f"Trainer's checkpoint {path} lacks {listed(lacking)}, so it is of another model. "
                "The other weights have been loaded. Make the model as that run did."
            )

    def _keepstep_take_saved_batch_size(self: Any) -> None:
        """Start `auto_find_batch_size` from the batch size that the checkpoint was trained with."""
        source, options = self._keepstep_source, self.checkpointing.for_manager.get("options")
        folder = self.checkpointing.for_manager.get("directory", self.args.output_dir)
        places = [(folder if source is True else source, options)]
        if source is True and (mirror := self.checkpointing.for_manager.get("mirror")):
            places.append((mirror.directory, mirror.options or options))
        for path, settings in places:
            # The restore will report any problem with the checkpoint.
            with suppress(KeepstepError):
                self._train_batch_size = keepstep.load(
                    path,
                    select="trainer/train_batch_size",
                    rank=0,
                    options=Storage(settings).local.options,
                )
                return

    def _keepstep_warn_of_overrides(self: Any) -> None:
        cls = type(self)
        self._keepstep_warnings.warn(
            "bypassed-hook",
            lambda names: (
                f"{cls.__name__} overrides {listed(names)}, which keepstep's checkpoints do not go "
                "through. Put what it saves into trainer.tracked, and then pass "
                f"checkpointing={{'harmless': {names}}}."
            ),
            paths=[name for name in _NOT_CALLED if overrides(cls, transformers.Trainer, name)],
        )


def _skipping_no_resumable(loader: object, count: int) -> object:
    """Like `skip_first_batches`, but leave the resumed loader, or the list in its place, alone."""
    is_in_place = isinstance(loader, keepstep.ResumableLoader | list)
    return loader if is_in_place else accelerate.skip_first_batches(loader, count)


def _really_missing(model: Any, missing: list[str]) -> list[str]:
    """Return the missing keys that are neither tied to a loaded weight nor deliberately unsaved."""
    state, left_out = model.state_dict(), getattr(model, "_keys_to_ignore_on_save", None) or ()
    loaded = {tensor.data_ptr() for key, tensor in state.items() if key not in missing}
    return [key for key in missing if key not in left_out and state[key].data_ptr() not in loaded]
