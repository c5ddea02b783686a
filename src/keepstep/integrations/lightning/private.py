"""The private API of Lightning's loops. `tests/trainers/test_lightning_exact.py` pins `HOOKS`.

Lightning saves in the middle of its loops, and resumes at the next batch. It skips whatever came in
between, such as a validation, a plateau scheduler's step or the end of the epoch. `continue_fit`
runs those parts.

A `ResumableLoader` imports this module in any program that uses Lightning, so importing it must not
import either of Lightning's packages.
"""

import importlib
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from enum import StrEnum
from types import FrameType, ModuleType
from typing import Any

import torch

from keepstep.data.trainers import LoaderHooks, TrainerLoop
from keepstep.integrations.common.overriding import check_hooks, shadowed
from keepstep.integrations.lightning.packages import attribute_dict, module_of, package_of
from keepstep.runtime.errors import MismatchError

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_MODULES = tuple(package + part for package in _PACKAGES for part in ("trainer.", "tuner."))
_OWN_LOOP = "TrainingData"
_TRAINING_LOOPS = ("_FitLoop", "_TrainingEpochLoop", _OWN_LOOP)
HOOKS = dict.fromkeys(
    (
        "_accelerator_connector.cluster_environment",
        "_checkpoint_connector._loaded_checkpoint",
        "_checkpoint_connector.restore",
        "_checkpoint_connector.restore_loops",
        "_checkpoint_connector.resume_start",
        "_default_root_dir",
        "_logger_connector._first_loop_iter",
        "_logger_connector._callback_metrics",
        "fit_loop._combined_loader_states_to_load",
        "fit_loop._data_fetcher",
        "fit_loop._data_source.is_module",
        "fit_loop._last_train_dl_reload_epoch",
        "fit_loop.on_advance_start",
        "fit_loop.on_iteration_done",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.epoch_loop._num_ready_batches_reached",
        "fit_loop.epoch_loop._results",
        "fit_loop.epoch_loop._should_accumulate",
        "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
        "fit_loop.epoch_loop.val_loop._module_mode.mode",
    ),
    (),
) | {
    "fit_loop.epoch_loop._should_check_val_fx": ("data_fetcher",),
    "fit_loop.epoch_loop.on_advance_end": ("data_fetcher",),
    "fit_loop.epoch_loop.on_run_start": ("data_fetcher",),
    "fit_loop.epoch_loop.update_lr_schedulers": ("interval", "update_plateau_schedulers"),
}
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


class Stage(StrEnum):
    """Where Lightning's loops were when a checkpoint was saved. The values are stored."""

    IN_A_STEP = "in a step"
    BATCH = "batch"  # The batch is done. If a validation is due, it has not run yet.
    VALIDATION = "validation"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "epoch end"
    BETWEEN_EPOCHS = "between epochs"


def check(trainer: Any) -> None:
    """Raise `UnsupportedError` if this version of Lightning lacks anything in `HOOKS`."""
    check_hooks(trainer, HOOKS, package_of(type(trainer)).__name__.partition(".")[0])


def _frames(function: str) -> list[FrameType]:
    """Return the stack frames of the trainer's functions with this name, innermost first."""
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        is_lightning = frame.f_globals.get("__name__", "").startswith(_MODULES)
        found += [frame] if is_lightning and frame.f_code.co_name == function else []
        frame = frame.f_back
    return found


def calling_trainer() -> Any:
    """Return the trainer that is saving or loading, if any. Lightning passes none to a plugin."""
    for frame in [*_frames("save_checkpoint"), *_frames("resume_start")]:
        caller = frame.f_locals["self"]
        return getattr(caller, "trainer", caller)
    return None


def is_outside_run() -> bool:
    """Return whether a save or a load is no part of the run: a tuner's, or `restore_again`."""
    return any(map(_frames, ("_lr_find", "_scale_batch_size", "restore")))


def restore_again(trainer: Any, path: str) -> None:
    """Load a checkpoint into everything but the loops, in the middle of a fit."""
    connector = trainer._checkpoint_connector
    given = {name: value for frame in _frames("fit") for name, value in frame.f_locals.items()}

    def check_step() -> None:
        if (step := connector._loaded_checkpoint["global_step"]) != trainer.global_step:
            raise MismatchError(
                f"{path} had step {trainer.global_step} when this fit resumed, and now has step "
                f"{step}. Stop the other job that saves there, and start this one again."
            )

    with shadowed(connector, restore_loops=check_step, _ckpt_path=connector._ckpt_path):
        connector.restore(
            path, **{name: given[name] for name in ("weights_only",) if name in given}
        )


def showing_epoch(trainer: Any, epoch: float) -> AbstractContextManager[object]:
    """Return a context in which `current_epoch` is `epoch`, unless that is infinite."""
    counts = {"processed": epoch, "completed": epoch} if math.isfinite(epoch) else {}
    return shadowed(trainer.fit_loop.epoch_progress.current, **counts)


def step_counters(trainer: Any) -> dict[str, object]:
    """Return the dicts that hold `global_step` and the count of all batches, by name."""
    loop = trainer.fit_loop.epoch_loop
    return {
        "steps": vars(loop.automatic_optimization.optim_progress.optimizer.step.total),
        "manual steps": vars(loop.manual_optimization.optim_step_progress.total),
        "batches": vars(loop.batch_progress.total),
    }


def before_each_epoch(trainer: Any, prepare: Callable[[], None]) -> AbstractContextManager[None]:
    """Return a context that calls `prepare` before the hooks of each epoch's start."""
    fit, begin = trainer.fit_loop, trainer.fit_loop.on_advance_start

    def on_advance_start() -> None:
        fit.setup_data()
        prepare()
        begin()

    return shadowed(fit, on_advance_start=on_advance_start)


def call_epoch_start_hooks(trainer: Any) -> None:
    """Call `on_train_epoch_start` of the callbacks and of the module."""
    module_of(type(trainer), "trainer.call")._call_callback_hooks(trainer, "on_train_epoch_start")
    call_module_hook(trainer, "on_train_epoch_start")


def is_starting_epoch(trainer: Any) -> bool:
    """Return whether the hooks of an epoch's start are running."""
    epochs = trainer.fit_loop.epoch_progress.total
    return bool(epochs.ready > epochs.started)


def found_no_last() -> bool:
    """Return whether `fit` was called with `ckpt_path="last"` and has found no checkpoint."""
    asked = [frame.f_locals.get("ckpt_path") for frame in (*_frames("fit"), *_frames("_run"))]
    return asked == ["last", None]


def picks_checkpoint() -> bool:
    """Return whether `fit` is choosing the checkpoint itself, because it was not given a path."""
    return any(frame.f_locals.get("ckpt_path") in (None, "last", "hpc") for frame in _frames("fit"))


def resuming_from(trainer: Any, path: str | None) -> AbstractContextManager[object]:
    """Return a context in which the trainer next resumes from `path`, whatever it has chosen."""
    connector, once = trainer._checkpoint_connector, ExitStack()

    def resume_start(_: object, **kwargs: object) -> None:
        once.close()
        connector.resume_start(path, **kwargs)

    once.enter_context(shadowed(connector, resume_start=resume_start))
    return once


def before_each_setup(package: ModuleType, prepare: Callable[[Any], None]) -> None:
    """Call `prepare` with each trainer of this process, before its loggers create their files.

    No hook of a callback comes that early.
    """
    calls = importlib.import_module(f"{package.__name__}.trainer.call")
    check_hooks(calls, {"_call_setup_hook": ()}, package.__name__.partition(".")[0])
    set_up = calls._call_setup_hook

    def prepare_and_set_up(trainer: Any) -> None:
        prepare(trainer)
        set_up(trainer)

    vars(calls)["_call_setup_hook"] = prepare_and_set_up


def async_io_copies(trainer: Any) -> bool:
    """Return whether `AsyncCheckpointIO` copies a checkpoint's tensors before training goes on."""
    return hasattr(module_of(type(trainer), "plugins.io.async_plugin"), "_clone_tensor")


def set_root_folder(trainer: Any, folder: str) -> None:
    """Change the trainer's `default_root_dir`."""
    trainer._default_root_dir = folder


class _NoCheckpoint(dict[str, Any]):
    def __bool__(self) -> bool:
        return False


def no_checkpoint(trainer: Any) -> dict[str, Any]:
    """Return a dict that a plugin can load to make Lightning restore nothing.

    The dict is falsy. It has a version, because Lightning reads that first.
    """
    return _NoCheckpoint({"pytorch-lightning_version": package_of(type(trainer)).__version__})


def create_module(
    cls: Any, checkpoint: dict[str, Any], strict: bool | None, overrides: dict[str, object]
) -> Any:
    """Create a module from a loaded checkpoint, as Lightning's `load_from_checkpoint` does."""
    saving = module_of(cls, "core.saving")
    check_hooks(saving, {"_load_state": ("strict",)}, saving.__name__.partition(".")[0])
    checkpoint = saving._pl_migrate_checkpoint(checkpoint)
    # A single `Namespace` argument was saved as a dict, but the constructor reads attributes.
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_TYPE, attribute_dict())
    # If the constructor takes all hyperparameters as one argument, overrides must go into it.
    if checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) not in overrides:
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY].update(overrides)
    return saving._load_state(cls, checkpoint, strict=strict, **overrides)


def call_module_hook(trainer: Any, name: str, *args: object) -> None:
    """Call a hook of the module through Lightning, so that the hook can use `self.log`."""
    module_of(type(trainer), "trainer.call")._call_lightning_module_hook(trainer, name, *args)


def logged_metrics(trainer: Any) -> dict[str, torch.Tensor]:
    """Return `callback_metrics` without recomputing epoch metrics, which would need all ranks."""
    connector = trainer._logger_connector
    in_batches = connector._first_loop_iter is not None
    metrics = trainer.callback_metrics if in_batches else connector._callback_metrics
    return {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value)}


def set_logged_metrics(trainer: Any, metrics: dict[str, torch.Tensor]) -> None:
    """Load a result of `logged_metrics`."""
    trainer._logger_connector._callback_metrics.clear()
    trainer._logger_connector._callback_metrics.update(metrics)


def running_logs(trainer: Any) -> list[dict[str, Any]]:
    """Return the running totals of the logged values that are reduced over a training epoch."""
    return [
        {
            "fx": one.meta.fx,
            "name": one.meta.name,
            "reduce_fx": one.meta.reduce_fx.__name__,
            "metric_attribute": one.meta.metric_attribute,
            "sync_dist": one.meta.sync.should,
            "rank_zero_only": one.meta.sync.rank_zero_only,
            "sums": {name: getattr(one, name).cpu() for name in one._defaults},
        }
        | {option: getattr(one.meta, option) for option in _LOG_OPTIONS}
        for one in trainer.fit_loop.epoch_loop._results.values()
        if (one.meta.on_epoch or not one.is_tensor)
        and not one.has_reset
        and one.meta.sync.group is None
    ]


def set_running_logs(trainer: Any, logs: list[dict[str, Any]]) -> None:
    """Load a result of `running_logs`."""
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    for log in logs:
        options = {name: value for name, value in log.items() if name != "sums"}
        metric = log["metric_attribute"]
        value = module.get_submodule(metric) if metric else torch.zeros((), device=module.device)
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
        entry = results[f"{log['fx']}.{log['name']}"]
        entry._forward_cache = None  # The placeholder above is not the value of a real step.
        for name, total in log["sums"].items():
            setattr(entry, name, total.to(module.device))


def metrics_about_to_reset(trainer: Any) -> list[object]:
    """Return the torchmetrics objects that the running validation has logged, and will reset."""
    results = trainer.fit_loop.epoch_loop.val_loop._results.values() if trainer.validating else ()
    return [one.value for one in results if not one.is_tensor]


def requeue_signal(trainer: Any) -> int | None:
    """Return the signal on which Lightning saves and requeues the SLURM job, if there is one."""
    environment = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def training_modes(trainer: Any) -> dict[str, bool]:
    """Return each submodule's `training` flag, by the submodule's name.

    Validation puts all modules in eval mode, so during one this returns the flags from before it.
    """
    if trainer.validating:
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        return dict(modes)
    return {name: module.training for name, module in trainer.lightning_module.named_modules()}


def training_loaders(trainer: Any) -> list[object]:
    """Return this rank's training loaders that have a state."""
    loader = trainer.fit_loop._combined_loader
    return (
        [one for one in loader.flattened if hasattr(one, "state_dict")]
        if loader is not None
        else []
    )


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Remove rank 0's loader states from a checkpoint. Lightning would load them on every rank."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


def is_accumulating(trainer: Any) -> bool:
    """Return whether the last batch's gradients are waiting for more batches before a step."""
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def has_batches_left(trainer: Any) -> bool:
    """Return whether the epoch has more batches, even if the fit is stopping."""
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def will_validate(trainer: Any) -> bool:
    """Return whether a validation follows the batch that has just been trained on."""
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def stage_of(trainer: Any, *, has_validated: bool) -> Stage:
    """Return where the trainer's loops are now."""
    epochs = trainer.fit_loop.epoch_progress.total
    batches = trainer.fit_loop.epoch_loop.batch_progress.total
    if epochs.processed > epochs.completed:
        return Stage.EPOCH_END
    if epochs.started == epochs.processed:
        return Stage.BETWEEN_EPOCHS
    if batches.started > batches.processed:
        return Stage.IN_A_STEP
    if trainer.validating:
        return Stage.VALIDATION if has_validated else Stage.BATCH
    return Stage.BATCH if batches.processed > batches.completed else Stage.BETWEEN_BATCHES


def counters(trainer: Any, stage: Stage) -> dict[str, Any]:
    """Return the loops' counters, adjusted so that `continue_fit` can resume at `stage`."""
    fit = trainer.fit_loop
    epochs, batches = fit.epoch_progress.state_dict(), fit.epoch_loop.batch_progress.state_dict()
    for span in ("total", "current"):
        batches[span] = dict.fromkeys(batches[span], batches[span]["processed"])
        done = epochs[span]["completed"]
        begun = done + (stage is not Stage.BETWEEN_EPOCHS)
        processed = done + (stage is Stage.EPOCH_END)
        epochs[span] = {"ready": begun, "started": begun, "processed": processed, "completed": done}
    if fit.epoch_loop.batch_progress.total.ready > batches["total"]["ready"]:
        batches["is_last_batch"] = False  # The flag refers to a batch that has not been trained on.
    return {
        "epochs": epochs,
        "batches": batches,
        "stepped": fit.epoch_loop._batches_that_stepped,
        "loaded_in": fit._last_train_dl_reload_epoch,
        "validation_loaded_in": fit.epoch_loop.val_loop._last_val_dl_reload_epoch,
    }


def continue_fit(
    trainer: Any,
    stage: Stage,
    saved: dict[str, Any],
    load_data: Callable[[], None],
    restore_rest: Callable[[], None],
) -> None:
    """Replace the fit loop's `run`: finish the work that followed the save, then keep training.

    Args:
        trainer: A trainer that Lightning has restored. Its loop must have its own `run` again.
        stage: Where the loops were at the save.
        saved: The result of `counters` at the save.
        load_data: Sets up the loaders, and restores them.
        restore_rest: Restores the remaining state. It is called after all setup that could change
            that state.
    """
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _set_counters(fit, saved)
    load_data()
    if fit._combined_loader is None or (stage is Stage.BETWEEN_EPOCHS and fit.skip):
        return
    torch.set_grad_enabled(True)
    fit.on_run_start()
    _set_counters(fit, saved)
    restore_rest()
    if stage is Stage.EPOCH_END:
        _finish_epoch_end(trainer)
    elif stage is not Stage.BETWEEN_EPOCHS:
        trainer._logger_connector._first_loop_iter = False  # Makes Lightning report step metrics.
        loop.on_run_start(fit._data_fetcher)
        _finish_batch(loop, stage, fit._data_fetcher)
        with shadowed(loop, reset=_nothing, on_run_start=_nothing):
            fit.advance()
        fit.on_advance_end()
        fit.on_iteration_done()
    if fit.done:
        fit.on_run_end()
    else:
        with shadowed(fit, reset=_nothing, on_run_start=_nothing):
            fit.run()


def _nothing(*_: object) -> None:
    pass


def _set_counters(fit: Any, saved: dict[str, Any]) -> None:
    fit.epoch_progress.load_state_dict(saved["epochs"])
    fit.epoch_loop.batch_progress.load_state_dict(saved["batches"])
    fit.epoch_loop._batches_that_stepped = saved["stepped"]
    # The loops must behave as if they had never stopped.
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
        loop.on_iteration_done()


def _finish_batch(loop: Any, stage: Stage, fetcher: object) -> None:
    """Run what Lightning does after a batch, except for a validation that has already run."""
    if stage is Stage.BATCH:
        loop.on_advance_end(fetcher)
    elif stage is Stage.VALIDATION:
        with shadowed(loop, _should_check_val_fx=lambda _: False):
            loop.on_advance_end(fetcher)


def _finish_epoch_end(trainer: Any) -> None:
    """Run the end of an epoch without its hooks, which were called before the save."""
    fit = trainer.fit_loop
    with (
        shadowed(fit.epoch_progress, increment_processed=_nothing),
        shadowed(trainer, callbacks=[]),
        shadowed(trainer.lightning_module, on_train_epoch_end=None),
    ):
        fit.on_advance_end()


class _LoaderHooks(LoaderHooks):
    """Finds Lightning's loop in the call stack, since Lightning passes no epoch to a loader.

    These hooks also run without `ExactResume`. `tests/data/test_trainers.py` pins their names.
    """

    def calling_loop(self, caller: FrameType | None) -> TrainerLoop | None:
        # The search ends at the first frame outside Lightning, so that a user's hook which iterates
        # over a loader is not mistaken for Lightning's loop.
        inside = (*_PACKAGES, f"{__package__}.training_data")
        while caller is not None and caller.f_globals.get("__name__", "").startswith(inside):
            loop = caller.f_locals.get("self")
            kind = type(loop).__name__
            if kind.endswith(("Loop", _OWN_LOOP)) and (trainer := getattr(loop, "trainer", None)):
                if kind not in _TRAINING_LOOPS:
                    return TrainerLoop(is_training=False)
                fit = trainer.fit_loop
                is_lost = _loses_position(fit)
                _fix_loader_resume(fit, is_fetching_early=kind == "_FitLoop")
                return TrainerLoop(
                    is_training=True,
                    epoch=fit.epoch_progress.current.processed,
                    batches_done=fit.epoch_loop.batch_progress.current.ready,
                    has_one_loader=len(fit._combined_loader.flattened) == 1,
                    lost_position="Only a save with ExactResume() has their places." * is_lost,
                )
            caller = caller.f_back
        return None


def _loses_position(fit: Any) -> bool:
    """Return whether Lightning's own way to resume this epoch drops or repeats batches.

    It does not save the batch that it has fetched ahead, nor which of several loaders have ended.
    """
    combined, done = fit._combined_loader, fit.epoch_loop.batch_progress.current.ready
    if not (fit.restarting and done and len(combined.flattened) > 1):
        return False
    if fit._data_fetcher.length is None:
        return True
    return combined._mode == "max_size" and any(limit < done for limit in combined.limits)


def _fix_loader_resume(fit: Any, *, is_fetching_early: bool) -> None:
    """Work around two bugs in the way that Lightning resumes its loaders."""
    # Lightning saves the loaders' states at the end of an epoch too, but then does not load them.
    states, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
    if states:
        fit._combined_loader._load_state_dicts(states)
    # The fit loop itself fetches a batch only from a loader of unknown length. After a save on
    # that loader's last batch, Lightning would skip the next epoch unless it finds the end again.
    if fit.restarting and is_fetching_early:
        fit.epoch_loop.batch_progress.is_last_batch = False


LOADER_HOOKS = _LoaderHooks()
