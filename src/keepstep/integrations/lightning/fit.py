"""The state that `ExactResume` saves at each stage of one `fit`, and resuming from that state."""

import math
import signal
import threading
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from keepstep.integrations.common.checks import (
    Checks,
    PathPatterns,
    callback_message,
    is_set_at_each_start,
    method_reads,
)
from keepstep.integrations.common.edits import Edits
from keepstep.integrations.common.overriding import overrides, shadowed
from keepstep.integrations.lightning import private, rank_state, stock_callbacks
from keepstep.integrations.lightning.checking import FitChecks
from keepstep.integrations.lightning.packages import package_of
from keepstep.integrations.lightning.plugin import EXACT_RESUME
from keepstep.integrations.lightning.private import Stage
from keepstep.integrations.lightning.replaying import Replays
from keepstep.integrations.lightning.training_data import TrainingData
from keepstep.runtime.errors import listed

_IN_EPOCH = (Stage.IN_A_STEP, Stage.BATCH, Stage.VALIDATION, Stage.BETWEEN_BATCHES)
_TRACKS = "track_running_stats"  # Lightning's finetuning callbacks set it on batch norm layers.


class Fit:
    """Tracks the progress of one call to `fit`, or to another of the trainer's entry points.

    Attributes:
        hooks: Closing this stack removes all overrides from the trainer and its parts.
        resume_checks: Compares a resumed fit with the interrupted one.
    """

    def __init__(self, trainer: Any, checks: Checks) -> None:
        self._trainer, self._warnings = trainer, checks.warnings
        self.resume_checks = FitChecks(trainer, checks)
        self.hooks, self.has_started = ExitStack(), False
        self._signal: _DeferredSignal | None = None
        self._first_settings: dict[str, Any] = {}
        self._before_validation: dict[str, Any] | None = None
        self._at_stop: dict[str, Any] | None = None
        self._has_validated = self._is_validation_forced = self._module_hook_has_run = False
        self._epoch_has_ended = False
        # For each metric that a validation has logged, the step of the weights that it measured.
        self._validated: dict[str, int] = {}
        self._metrics_before_validation: dict[str, Any] = {}
        self._skipping = self.hooks.enter_context(ExitStack())
        self._replays, self._edits = Replays(trainer), Edits([], [])
        self._data = TrainingData(trainer, self._warnings, self._replays.record_load)

    def attach(self, keep_live: PathPatterns) -> None:
        """Add the overrides that a `fit` needs. Call this before the trainer restores anything."""
        trainer, strategy = self._trainer, self._trainer.strategy
        set_up, load = strategy.setup, strategy.load_model_state_dict

        def setup(*args: object) -> None:
            set_up(*args)  # This creates the optimizers.
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            self._edits = Edits(trainer.optimizers, schedulers, keep_live)

        def load_model_state_dict(checkpoint: dict[str, Any], **rest: object) -> None:
            saved = checkpoint.get(EXACT_RESUME, {}).get("callbacks", {})
            load(stock_callbacks.with_loadable_weights(trainer, checkpoint, saved), **rest)

        self.hooks.enter_context(
            shadowed(strategy, setup=setup, load_model_state_dict=load_model_state_dict)
        )
        self._data.attach(self.hooks)
        self._replays.attach(self.hooks)
        stock_callbacks.prepare_load(trainer, self.hooks)

    def on_start(self) -> None:
        """Record the settings that the script starts with."""
        self._first_settings, self.has_started = self._settings(), True

    def on_batch_start(self) -> None:
        """Reset what was recorded about the previous batch."""
        self._before_validation = self._at_stop = None
        self._has_validated = self._module_hook_has_run = self._epoch_has_ended = False

    def on_batch_end(self, *arguments: object) -> None:
        """Run the module's hook early, and capture the state if a validation will follow."""
        trainer = self._trainer
        self._call_module_now("on_train_batch_end", *arguments)
        self._module_hook_has_run = True
        if private.will_validate(trainer):
            self._before_validation = rank_state.capture(trainer, in_epoch=True)
            with shadowed(trainer, should_stop=False):
                self._is_validation_forced = not private.will_validate(trainer)
        self.resume_checks.on_batch_end()
        self.forward_signal()

    def on_validation_start(self) -> None:
        """Record the metrics so far, to find out later which ones the validation has logged."""
        self._metrics_before_validation = private.logged_metrics(self._trainer)

    def on_validation_end(self) -> None:
        """Run the module's hook early, and record which metrics the validation has logged."""
        self._call_module_now("on_validation_end")
        before, now = self._metrics_before_validation, private.logged_metrics(self._trainer)
        new = [name for name in now if name not in before or not now[name].equal(before[name])]
        self._validated = dict.fromkeys([*self._validated, *new], self._trainer.global_step)
        # A validation that runs only because the fit is stopping would not happen in an
        # uninterrupted run.
        self._has_validated = not self._is_validation_forced

    def on_epoch_end(self) -> None:
        """If the fit is stopping in mid-epoch, capture that position for any later saves."""
        self._epoch_has_ended = True
        if private.has_batches_left(self._trainer):
            self._at_stop = self._capture_at(Stage.BETWEEN_BATCHES)

    def defer_requeue_signal(self) -> None:
        """From now on, hold SLURM's requeue signal back until `forward_signal` is called."""
        self._signal = _DeferredSignal(self._trainer)

    def forward_signal(self) -> None:
        """Let Lightning save and requeue the job, if the requeue signal has arrived."""
        if self._signal is not None:
            self._signal.forward()

    def capture(self) -> dict[str, Any]:
        """Return the state to add to a checkpoint. All ranks must call this."""
        trainer = self._trainer
        stage = private.stage_of(trainer, has_validated=self._has_validated)
        state = dict(self._at_stop or self._capture_at(stage))
        gathered = _gathered(trainer, state["ranks"][0])
        state["ranks"] = [rank_state.storable(own) for own in gathered if own is not None]
        self._warn_of_untracked_state()
        return state | {
            "metrics": private.logged_metrics(trainer),
            "validated": self._validated,
            "began_with": self._edits.initial,
            "callbacks": stock_callbacks.capture(trainer),
        }

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """Make the fit continue from a result of `capture`, or warn if the checkpoint has none."""
        trainer, saved = self._trainer, checkpoint.get(EXACT_RESUME)
        if saved is None:
            self.resume_checks.record_no_resume("The checkpoint lacks the state of ExactResume.")
            self._warnings.warn(
                "state-not-saved",
                f"{trainer.ckpt_path} was saved without ExactResume, so it has no RNG state and no "
                "position in the data. This resume is not exact. Later checkpoints will have both.",
            )
            return
        if "callbacks" not in saved and (lacking := stock_callbacks.needing_capture(trainer)):
            self._warnings.warn(
                "state-not-saved",
                f"An earlier keepstep saved {trainer.ckpt_path} without the state of "
                f"{listed(lacking)}, so this resume may not be exact. Later checkpoints have it.",
            )
        change = ""
        if saved["stage"] == Stage.IN_A_STEP:
            change = "The checkpoint was saved in the middle of a training step."
            self._warnings.warn(
                "saved-mid-step",
                f"{trainer.ckpt_path} was saved in the middle of a training step, as after an "
                "exception. That batch is trained on again, so this resume is not exact. To be "
                "exact, resume from a checkpoint that was saved after a step.",
            )
        ranks = saved["ranks"]
        own = ranks[trainer.global_rank if trainer.global_rank < len(ranks) else 0]
        if len(ranks) != trainer.world_size:
            change = f"The world size has changed from {len(ranks)} to {trainer.world_size}."
            own = own | {"gradients": {}, "logs": [], "metrics": {}}
            own |= {} if trainer.global_rank < len(ranks) else {"generators": {}}
            self._warnings.warn(
                "world-size-changed",
                f"{trainer.ckpt_path} was saved by {len(ranks)} ranks, and now there are "
                f"{trainer.world_size}. The run continues, but not bit for bit.",
            )

        self.resume_checks.record_no_resume(change or "The run has not trained since the restore.")
        self._replays.keep_data_state(checkpoint)
        self._continue_from(saved, own, change)

    def _continue_from(self, saved: dict[str, Any], own: dict[str, Any], change: str) -> None:
        """Replace the fit loop's next run. `change` says why the resume cannot be exact."""
        trainer = self._trainer
        stage, counters = Stage(saved["stage"]), saved["counters"]
        replays, of_callbacks = own.get("replays", {}), saved.get("callbacks", {})

        def load_data() -> None:
            stock_callbacks.restore_found(trainer, of_callbacks)
            self._replays.load_data(replays, lambda: self._data.load(counters["loaded_in"]))
            self._data.restore(own["loaders"], own.get("fetching"))
            self._data.load_validation(counters.get("validation_loaded_in", -math.inf))

        def restore_rest() -> None:
            stock_callbacks.restore(trainer, of_callbacks)
            with self._warnings.active():
                began_with, source = saved.get("began_with", {}), str(trainer.ckpt_path)
                has_kept = self._edits.apply(began_with, source, "ExactResume")
            settings = self._settings() | saved["settings"]
            if stage in _IN_EPOCH:
                self._replays.begin_epoch(replays)
            until_replayed.close()
            self._apply(settings)
            private.set_logged_metrics(trainer, saved["metrics"])
            self._validated = saved.get("validated", {})
            trainer.should_stop = saved["stops"] and _has_stopped_early(trainer)
            rank_state.restore(trainer, own)
            if stage is Stage.BETWEEN_EPOCHS:
                self._replays.rewind_epoch(replays)
            self.resume_checks.record_resume(change or "The restore used keep_live=." * has_kept)

        def run() -> None:
            once.close()
            private.continue_fit(trainer, stage, counters, load_data, restore_rest)

        once, until_replayed = (self.hooks.enter_context(ExitStack()) for _ in range(2))
        once.enter_context(shadowed(trainer.fit_loop, run=run))
        stock_callbacks.skip_searches(trainer, until_replayed)

    def _capture_at(self, stage: Stage) -> dict[str, Any]:
        """Return the loop counters, the changed settings and this rank's state at `stage`."""
        trainer = self._trainer
        is_early = stage is Stage.BATCH and not self._module_hook_has_run
        if is_early and self._module_overrides("on_train_batch_end"):
            stage = Stage.IN_A_STEP
        if stage is Stage.EPOCH_END and not self._epoch_has_ended:
            # A callback before this one is saving, so some hooks have not run yet.
            stage = Stage.BETWEEN_BATCHES
        own = rank_state.capture(trainer, in_epoch=stage in _IN_EPOCH)
        if self._before_validation is not None and not self._has_validated and stage in _IN_EPOCH:
            own = self._before_validation
        has_begun = stage in _IN_EPOCH or private.is_starting_epoch(trainer)
        own = own | {"replays": self._replays.capture(has_epoch_begun=has_begun)}
        now, first = self._settings(), self._first_settings
        return {
            "stage": str(stage),
            "counters": private.counters(trainer, stage),
            "settings": {name: value for name, value in now.items() if first.get(name) != value},
            "stops": trainer.should_stop,
            "ranks": [own],
        }

    def _settings(self) -> dict[str, Any]:
        """Return the settings that hooks may change at an epoch's start.

        They must be saved, because a resume does not call the hooks of earlier epochs.
        """
        trainer = self._trainer
        weights = trainer.lightning_module.named_parameters()
        parts = trainer.lightning_module.named_modules()
        return (
            {"accumulate_grad_batches": trainer.accumulate_grad_batches}
            | {f"training/{name}": mode for name, mode in private.training_modes(trainer).items()}
            | {f"requires_grad/{name}": weight.requires_grad for name, weight in weights}
            | {f"{_TRACKS}/{n}": getattr(one, _TRACKS) for n, one in parts if hasattr(one, _TRACKS)}
        )

    def _apply(self, settings: dict[str, Any]) -> None:
        """Restore the saved values of `_settings`. Any that were not saved are left as they are."""
        trainer, module = self._trainer, self._trainer.lightning_module
        accumulated = settings.get("accumulate_grad_batches", trainer.accumulate_grad_batches)
        trainer.accumulate_grad_batches = accumulated
        for name, part in module.named_modules():
            part.training = settings.get(f"training/{name}", part.training)
            if f"{_TRACKS}/{name}" in settings:
                setattr(part, _TRACKS, settings[f"{_TRACKS}/{name}"])
        for name, weight in module.named_parameters():
            weight.requires_grad_(settings.get(f"requires_grad/{name}", weight.requires_grad))

    def _warn_of_untracked_state(self) -> None:
        module = self._trainer.lightning_module

        def message(paths: list[str]) -> str:
            return (
                f"These attributes of {type(module).__name__} change from save to save and are in "
                f"no checkpoint, so a resumed run would lack them: {listed(paths)}. Save them in "
                "on_save_checkpoint and on_load_checkpoint. If the run does not depend on them, "
                f"pass ExactResume(harmless={paths[:8]!r})."
            )

        of_module, of_callbacks = self.resume_checks.changed_attributes()
        found = [
            path
            for path in of_module
            if not method_reads(module, "on_save_checkpoint", path.split("/"))
            # Lightning recommends lists for collecting the outputs of steps, only to log them.
            and not _is_list(module, path)
            and (name := path.rpartition("/")[2]) != _TRACKS
            and not is_set_at_each_start([type(module)], name)
        ]
        self._warnings.warn("untracked-state", message, paths=found)
        self._warnings.warn(
            "untracked-state",
            lambda paths: callback_message(paths, "ExactResume(harmless={})"),
            paths=of_callbacks,
        )

    def _module_overrides(self, hook: str) -> bool:
        cls = type(self._trainer.lightning_module)
        return overrides(cls, package_of(cls).LightningModule, hook)

    def _call_module_now(self, hook: str, *arguments: object) -> None:
        """Call a hook of the module now, and skip Lightning's own call.

        Lightning calls the hook after the save, so the checkpoint would lack the hook's effects.
        """
        if self._module_overrides(hook):
            private.call_module_hook(self._trainer, hook, *arguments)
            skip_once = {hook: lambda *_: self._skipping.close()}
            self._skipping.enter_context(shadowed(self._trainer.lightning_module, **skip_once))


class _DeferredSignal:
    """Replaces Lightning's handler for SLURM's requeue signal, if it has installed one.

    Lightning would save wherever the signal arrives, even in the middle of a step.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._was_received = trainer, False
        self._handler: Any = None
        self._number = number = private.requeue_signal(trainer)
        is_main = threading.current_thread() is threading.main_thread()
        if number is not None and is_main and callable(signal.getsignal(number)):
            # When the fit ends, Lightning itself restores the handler that preceded its own.
            self._handler = signal.signal(number, self._record)

    def _record(self, *_: object) -> None:
        self._was_received = True

    def forward(self) -> None:
        """Call Lightning's handler if any rank has received the signal. Call on all ranks."""
        if self._handler is None:
            return
        if self._trainer.strategy.reduce_boolean_decision(self._was_received, all=False):
            self._was_received = False
            self._handler(self._number, None)


def _gathered(trainer: Any, own: dict[str, Any]) -> list[Any]:
    """Collect every rank's state on the ranks that save. Other ranks get a list of `None`."""
    if trainer.world_size == 1:
        return [own]
    states = [None] * trainer.world_size
    if isinstance(trainer.strategy, package_of(type(trainer)).strategies.ModelParallelStrategy):
        dist.all_gather_object(states, own)
    else:
        dist.gather_object(own, states if trainer.is_global_zero else None)
    return states


def _is_list(module: object, path: str) -> bool:
    found = module
    for name in path.split("/"):
        found = getattr(found, name, None)
    return isinstance(found, list)


def _has_stopped_early(trainer: Any) -> bool:
    """Return whether an `EarlyStopping` callback has run out of patience.

    Other callbacks that stop a fit, such as a timer, expect the next fit to continue.
    """
    return any(one.wait_count >= one.patience for one in trainer.early_stopping_callbacks)
