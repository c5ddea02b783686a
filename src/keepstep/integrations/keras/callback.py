"""The callback that saves a run from inside `fit`, and resumes that run."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from keepstep import Checkpoint, CheckpointManager, MismatchError, RestoreStatus
from keepstep.adapters.host import assign
from keepstep.integrations.common import callbacks, check_command
from keepstep.integrations.common.checks import Checks, watch
from keepstep.integrations.common.managed_run import ManagedRun
from keepstep.integrations.common.overriding import check_version
from keepstep.integrations.common.start_hooks import StartHooks
from keepstep.integrations.common.storage import Location, Storage
from keepstep.integrations.keras import array_batches, checking, inputs, private, progress
from keepstep.integrations.keras.other_callbacks import OtherCallbacks
from keepstep.runtime import log
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import WarningScope

# The path that users pass in `harmless=` if the random draws of layers do not matter.
_RNG_PATH = "fit/generators"
# The manager warns of the same draws at a save, under another path. Either path silences both.
_RNG_PATHS = (_RNG_PATH, "rng")


class _Manager(CheckpointManager):
    """A manager that adds the epoch and batch to the metadata of every save, even a manual one."""

    def save(
        self,
        step: SupportsIndex | None = None,
        *,
        metadata: Mapping[Any, Any] | None = None,
        **rest: Any,
    ) -> str | None:
        fit = self.checkpoint.fit
        position = {"epoch": fit.epoch, "batch": fit.batch}
        return super().save(step, metadata={**(metadata or {}), **position}, **rest)


class CheckpointManagerCallback:
    """Saves a model during `fit`, and resumes from the folder's latest checkpoint.

    The run is restored when `initial_epoch` is first read, or else when `fit` begins. `fit` then
    starts at the restored epoch, so the weights and the epoch always resume together. The callback
    also restores the counters of `EarlyStopping`, `ReduceLROnPlateau` and `ModelCheckpoint`, and
    the state of any callback that has `state_dict` and `load_state_dict`.

    Args:
        model: A model of Keras 3 or of `tf_keras`. It need not be built.
        directory: The run folder.
        period: Save after each epoch whose count is a multiple of this, as `ckpt-<epochs>`.
        save_on_train_end: Also save after the last epoch.
        every_n_batches: Also save each time this many batches have been trained on. Checkpoints are
            then numbered by batches instead of epochs.
        **manager_arguments: Arguments for `CheckpointManager`, such as `max_to_keep`, `keep`,
            `blocking` and `signals`. `when` can veto any save that is due, except the last. The
            codes in `harmless` also apply to this callback's own warnings.

    Attributes:
        restore_status: The status of the last restore, or `None` before there has been one.

    Raises:
        TypeError: `model` is not a Keras model.
        ValueError: `period` or `every_n_batches` is below 1.

    Examples:
        >>> import keras
        >>> from keepstep.integrations.keras import CheckpointManagerCallback
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((8, 3)), np.ones((8, 1))
        >>> callback = CheckpointManagerCallback(model, "runs/a", max_to_keep=3)
        >>> history = model.fit(**callback.feed(x, y), epochs=2, callbacks=[callback], verbose=0)
        >>> CheckpointManagerCallback(model, "runs/a").initial_epoch
        2
    """

    params: dict[str, Any]
    model: Any

    def __new__(cls, model: Any, *_: object, **__: object) -> "CheckpointManagerCallback":
        """Create an instance that also inherits from `Callback` of the model's Keras package."""
        own: type = cls
        return object.__new__(_derived(own, private.package_of(model).callbacks.Callback))

    def __init__(
        self,
        model: Any,
        directory: Location,
        period: int = 1,
        save_on_train_end: bool = True,
        *,
        every_n_batches: int | None = None,
        **manager_arguments: Any,
    ) -> None:
        super().__init__()
        for name, count in (("period", period), ("every_n_batches", every_n_batches)):
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, not {count}.")
        self._period, self._at_end, self._batches = period, save_on_train_end, every_n_batches
        if private.package_of(model).__name__ == "keras":
            check_version("keras")
        start_hooks = StartHooks(self._trained, lambda: self._fit.stateful())
        self._fit: progress.Progress = progress.Progress(model, start_hooks)
        self._others: OtherCallbacks | None = None
        self._restore_again: Callable[[], object] = lambda: None
        given = Checks(manager_arguments.get("harmless") or ())
        if any(given.warnings.is_harmless("untracked-rng", path) for path in _RNG_PATHS):
            manager_arguments["harmless"] = [*given.harmless, *_RNG_PATHS]
        self._new_manager = functools.partial(
            _Manager,
            Checkpoint(model=model, fit=self._fit),
            directory,
            **manager_arguments,
        )
        self._open_manager()
        self.restore_status: RestoreStatus | None = None
        self._feed: array_batches.Batches | None = None
        self._undo: list[Callable[[], None]] = []
        self._first_batch = True
        self._prefetch_rngs: set[str] = set()
        # Otherwise tf_keras waits for each step, to convert its logs.
        self._supports_tf_logs = True

    @property
    def manager(self) -> CheckpointManager:
        """The `CheckpointManager`. It is closed when `fit` ends."""
        return self._manager

    def __repr__(self) -> str:
        return f"<CheckpointManagerCallback at epoch {self._fit.epoch}, with {self.manager!r}>"

    @property
    def initial_epoch(self) -> int:
        """The number of finished epochs. The first read restores the run, if there is one."""
        if self.restore_status is None:
            self.restore()
        return self._fit.epoch

    def restore(self, path: Location | None = None, **as_restore: Any) -> RestoreStatus:
        """Restore the model and its epoch from `path`, or from the newest intact checkpoint.

        Further arguments are those of `Checkpoint.restore`.
        """
        # Under `keepstep check`, the real run is not read, and a restart resumes the scratch run.
        if path is None or check_command.resumes() or check_command.is_redirected(path):
            self.manager.restore_or_initialize(**as_restore)
            self.restore_status = self.manager.restore_status
            self._restore_again = lambda: ManagedRun(self.manager).resume_again(as_restore)
        else:
            with self._warnings.active():
                self.restore_status = self.manager.checkpoint.restore(path, **as_restore)
            self._restore_again = lambda: self.restore(path, **as_restore)
        return self.restore_status

    def feed(
        self,
        x: object,
        y: object = None,
        sample_weight: object = None,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        augment: array_batches.Augment | None = None,
    ) -> dict[str, Any]:
        """Return arguments for `fit` that make shuffled and augmented data resume exactly.

        Args:
            x: An array, or a tuple or dict of them. Memory maps and HDF5 datasets work too.
            y: The targets in the same form, or `None`.
            sample_weight: The sample weights in the same form, or `None`.
            batch_size: The last batch of an epoch may be smaller.
            shuffle: Whether to shuffle the samples differently in each epoch.
            seed: The seed that, together with the epoch, determines the order.
            augment: Called as `augment(batch, rng)` with a tuple of arrays and a NumPy `Generator`
                that is seeded for that batch. It returns the batch to use.

        Raises:
            ValueError: The lengths differ, or `steps_per_execution` does not divide an epoch.

        Examples:
            >>> import keras
            >>> from keepstep.integrations.keras import CheckpointManagerCallback
            >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            >>> model.compile("sgd", "mse")
            >>> x, y = np.ones((8, 3)), np.ones((8, 1))
            >>> callback = CheckpointManagerCallback(model, "runs/a")
            >>> callback.feed(x, y, batch_size=3)["steps_per_epoch"]
            3
        """
        if y is None and sample_weight is not None:
            raise ValueError("sample_weight needs y. Pass the targets too.")
        data = (x, y, sample_weight)[: 3 if sample_weight is not None else 1 if y is None else 2]
        batches = array_batches.Batches(
            data, batch_size, shuffle, seed, augment, self.initial_epoch
        )
        if batches.steps % (per_call := private.steps_per_call(self._fit.model)):
            raise ValueError(
                f"An epoch has {batches.steps} batches, so steps_per_execution={per_call} would "
                "run past its end. Choose one that divides it."
            )
        self._feed = batches
        return {
            "x": batches.dataset(private.package_of(self._fit.model)),
            "steps_per_epoch": batches.steps,
            "initial_epoch": self.initial_epoch,
            "shuffle": False,
        }

    def set_model(self, model: Any) -> None:
        super().set_model(model)  # type: ignore[misc]
        if (owner := private.callback_list(model, self)) is None:
            return
        if check_command.is_running():
            checking.redirect_output(owner.callbacks, model)
        others = OtherCallbacks(owner, self)

        def prepare(has_backup: bool) -> None:
            self._others = others  # Not before now, since the list may be that of an evaluation.
            if has_backup:
                self._restore_if(self._fit.pending is not None)

        others.take_over_train_begin(prepare, self._resume_callbacks)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._clean_up()
        if self._closed:
            self._open_manager()
        epoch, self._first_batch = self.initial_epoch, True
        ManagedRun(self.manager).watch_settings(Checkpoint(model=self._fit.model))
        if self._fit.pending is not None:
            self._undo.append(private.start_at(self._fit.model, epoch))
        if self._feed is not None:
            self._feed.first_epoch = epoch
        if self._fit.pending is not None and self._fit.step and epoch < self.params["epochs"]:
            self._check_resume()
            if self._fit.batch:
                self._prefetch_rngs = inputs.prefetch_rngs(self._fit.model)
        # Keras calls this method directly only if its list of callbacks was given no model.
        if (owner := private.callback_list(self._fit.model, self)) is not None:
            self._others = OtherCallbacks(owner, self)
        if self._others is not None:
            self._adopt_callbacks(self._others)
        if owner is not None:
            self._resume_callbacks()
        self._resume_checks.saves_every(self._batches or self.params.get("steps") or 1)

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        fit, saved = self._fit, self._fit.pending
        self._clean_up()
        if saved is not None and fit.batch:
            self._begin_epoch_again(epoch, logs, saved)
        else:
            self._begin_new_epoch(epoch, logs, saved)
        fit.epoch, fit.rng_states_at_start = epoch, progress.rng_states()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        fit = self._fit
        if fit.pending is not None and not fit.batch:
            # With `steps_per_epoch`, an uninterrupted run had started its iterator before the save.
            has_steps = private.fit_arguments(fit.model).get("steps_per_epoch") is not None
            if has_steps and not fit.has_ended_fit:
                progress.set_rng_states(fit.rng_states_at_start)
            fit.pending = None

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        fit, done = self._fit, private.batches_done(self._fit.model, batch)
        if self._first_batch and fit.pending is None:  # The model may have been built only now.
            self._first_batch = False
            ManagedRun(self.manager).watch_settings(Checkpoint(model=self._fit.model))
        if fit.pending is not None:
            if done >= fit.batch:
                self._finish_skipping(fit.pending)
            return
        earlier, fit.step = fit.step, fit.step + done - fit.batch
        fit.batch, fit.logs = done, logs or {}
        due = self._batches is not None and fit.step // self._batches > earlier // self._batches
        self._save(due, force=self._resume_checks.step(fit.step))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        fit = self._fit
        self._clean_up()
        if fit.pending is not None and fit.batch:
            self._warnings.warn(
                "data-position",
                f"The run stopped after batch {fit.batch}, but epoch {epoch} now has fewer.",
            )
        fit.epoch, fit.batch, fit.pending = epoch + 1, 0, None
        # Save now, because `fit` may next overwrite the weights with their average or their best.
        last = fit.epoch == self.params.get("epochs") or fit.model.stop_training
        metrics = {
            name: v
            for name, v in (logs or {}).items()
            if not getattr(v, "shape", ()) and hasattr(v, "__float__")
        }
        self._save(fit.epoch % self._period == 0, force=self._at_end and last, metrics=metrics)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._clean_up()
        self._closed, self._feed, self._others = True, None, None
        self.manager.close()

    @property
    def _warnings(self) -> WarningScope:
        return ManagedRun(self.manager).warnings

    def _open_manager(self) -> None:
        self._manager, self._closed = self._new_manager(), False
        run = ManagedRun(self.manager)
        run.leave_rngs_to_trainer()
        self._resume_checks = run.leave_steps_to_trainer(checking.facts_of(self._fit))
        # On JAX, reading `model` copies the step's state back into the variables.
        self._resume_checks.before_reading(lambda: self.model)

    def _save(
        self, due: bool, *, force: bool = False, metrics: Mapping[str, object] | None = None
    ) -> None:
        fit = self._fit
        # A mid-epoch save has that epoch's number, and the save at the epoch's end replaces it.
        number = fit.step if self._batches else fit.epoch + bool(fit.batch)
        # Call the manager even if no save is due, because ranks learn of signals in that call.
        if force or (self.manager.should_save(number) and (due or self.manager.preempted)):
            self.manager.save(number, metrics=metrics, force=True)

    def _check_resume(self) -> None:
        """Warn if the layers' RNGs or the input data prevent this `fit` from resuming exactly."""
        model = self._fit.model
        if layers := private.layers_with_hidden_rngs(model):
            self._warnings.warn(
                "untracked-rng",
                f"These layers draw from RNGs that cannot be saved, so this fit is not "
                f"exact: {listed(layers)}. Before building the model for a new run, call "
                "tf_keras.backend.experimental.enable_tf_random_generator(). If their draws do "
                f"not matter, pass harmless={_RNG_PATH!r} to the callback.",
                paths=[_RNG_PATH],
            )
        # Inspecting the data may load batches, so it is skipped if the result is not wanted.
        is_wanted = not self._warnings.is_harmless("untracked-data", inputs.PATH)
        if self._feed is None and is_wanted and (cause := inputs.why_inexact(model)):
            self._warnings.warn(
                "untracked-data",
                f"This fit gets other batches than the run in {self.manager.directory} would have: "
                f"{cause}. To resume exactly, pass the data through callback.feed. If its order "
                f"does not matter, pass harmless={inputs.PATH!r} to the callback.",
                paths=[inputs.PATH],
            )

    def _accepted_difference(self) -> str:
        """Return a sentence about what `harmless=` allows this `fit` to do differently, or `""`."""
        is_harmless = self._warnings.is_harmless
        if self._feed is None and is_harmless("untracked-data", inputs.PATH):
            return "The order of the data is declared harmless."
        if is_harmless("untracked-rng", _RNG_PATH) and private.layers_with_hidden_rngs(
            self._fit.model
        ):
            return "The random draws of layers are declared harmless."
        return ""

    def _adopt_callbacks(self, others: OtherCallbacks) -> None:
        """Save and check the other callbacks of this `fit` from now on."""
        self._fit.other_callbacks, after = others.all, others.move_own_last()
        watch(self.manager.checkpoint, callbacks.watched(others.all))
        if late := [name for name, one in self._fit.stateful().items() if one in after]:
            self._warnings.warn(
                "callback-order",
                f"The counters of {listed(late)} are saved an epoch behind, since a save has to "
                "come before the weights are swapped. List SwapEMAWeights after them.",
            )

    def _resume_callbacks(self) -> None:
        """Once all callbacks have reset their counters for this `fit`, load the saved ones."""
        fit, epochs = self._fit, self.params["epochs"]
        # A checkpoint from beyond this fit's last epoch has the counters of a later one.
        if fit.pending is None or self._others is None or fit.epoch + bool(fit.batch) > epochs:
            return
        fit.resume_callbacks(fit.pending["callbacks"])
        has_stopped = self._others.resume(fit.model, has_epochs_left=fit.epoch < epochs)
        if has_stopped:
            log.notice("EarlyStopping has ended this run. To train further, raise its patience.")
            self._undo.append(private.start_at(fit.model, epochs))
        if has_stopped or fit.epoch == epochs:
            # The saved run ended this `fit`. A later one has its own counters and draws.
            fit.pending, fit.has_ended_fit = fit.pending | {"callbacks": {}}, True
            progress.set_rng_states(fit.pending["generators"])

    def _begin_new_epoch(
        self, epoch: int, logs: dict[str, Any] | None, saved: dict[str, Any] | None
    ) -> None:
        """Call the other callbacks. `saved` is set if the run resumes from the last epoch's end."""
        fit, others = self._fit, self._others
        fit.batch = 0
        if saved is not None:
            self._resume_checks.record_applied(fit.step, self._accepted_difference())
            progress.set_rng_states({} if fit.has_ended_fit else saved["generators"])
        if others is not None:
            if saved is not None and epoch:
                others.swap_as_after_save(epoch - 1)
            if others.have_start_hooks():
                fit.start_hooks.record()
            others.begin_epoch(epoch, logs)

    def _begin_epoch_again(
        self, epoch: int, logs: dict[str, Any] | None, saved: dict[str, Any]
    ) -> None:
        """Call the other callbacks for an epoch that they have seen begin before the save."""
        fit, others = self._fit, self._others

        def state() -> dict[str, object]:
            return self._trained() | {"fit": fit.callback_states()}

        if others is not None and others.have_start_hooks():
            fit.start_hooks.load(saved.get("epoch_start", ""))
            with fit.start_hooks.replaying(state, self._restore_if):
                others.begin_epoch(epoch, logs)
        elif others is not None:
            others.begin_epoch(epoch, logs)
        self._resume_checks.record_applied(fit.step, self._accepted_difference())
        # Starting an epoch may draw random numbers, as a shuffling `DataLoader` does.
        progress.set_rng_states(saved.get("generators_at_start", saved["generators"]))
        self._skip_batches(saved)

    def _restore_if(self, is_needed: bool) -> None:
        """Restore the same checkpoint again, if any rank passes true."""
        if ManagedRun(self.manager).on_any_rank(is_needed):
            self._restore_again()
            if self._fit.pending is not None:
                self._fit.resume_callbacks(self._fit.pending["callbacks"])

    def _trained(self) -> dict[str, object]:
        """Return the tracked objects that a callback may change."""
        tracked = {
            name: obj for name, obj in vars(self.manager.checkpoint).items() if name != "fit"
        }
        return {"optimizer": getattr(self._fit.model, "optimizer", None)} | tracked

    def _skip_batches(self, saved: dict[str, Any]) -> None:
        """Make `fit` load the batches that the saved run has trained on, without training."""
        model = self._fit.model

        def metrics_unbuilt() -> bool:
            return len(self._fit.metric_variables()) < len(saved["metrics"])

        self._undo.append(
            functools.partial(private.set_train_function, model, model.train_function)
        )
        private.set_train_function(
            model, private.skipping_train_function(model, saved["logs"], metrics_unbuilt)
        )
        # The other callbacks have seen these batches, and must not count them again.
        self._set_callbacks(lambda _: [self])

    def _finish_skipping(self, saved: dict[str, Any]) -> None:
        """After the last skipped batch, restore the epoch's metrics and the RNG state."""
        self._clean_up()
        _ = self.model  # On JAX, reading `model` copies the step's state back into the variables.
        variables, values = self._fit.metric_variables(), saved["metrics"]
        if [tuple(v.shape) for v in variables] != [value.shape for value in values]:
            raise MismatchError(
                "The run stopped within an epoch, and the model now has other metrics. Compile "
                "it with those that it had, or restore a checkpoint from the end of an epoch."
            )
        for variable, value in zip(variables, values, strict=True):
            assign(variable, value)
        # A prefetching thread was at an arbitrary point at the save, and is again now. Skipping has
        # repeated that thread's draws, so its RNGs are already correct.
        changed_rngs = progress.changed_rngs(self._fit.rng_states_at_start, progress.rng_states())
        up_to_date = self._prefetch_rngs & changed_rngs
        progress.set_rng_states(
            {n: s for n, s in saved["generators"].items() if n not in up_to_date}
        )
        self._fit.logs, self._fit.pending = saved["logs"], None
        if up_to_date and not self._warnings.is_harmless("shared-rng", inputs.PATH):
            # Any draws that a callback had made from those RNGs were not repeated.
            self._set_callbacks(
                lambda callbacks: inputs.watch_shared_rngs(
                    self.model, callbacks, up_to_date, self._warnings
                )
            )

    def _set_callbacks(self, change: Callable[[list[Any]], list[Any]]) -> None:
        """Change the list of callbacks that `fit` calls, until the next `_clean_up`."""
        if self._others is not None:
            owner = self._others.owner
            self._undo.append(functools.partial(setattr, owner, "callbacks", owner.callbacks))
            owner.callbacks = change(owner.callbacks)

    def _clean_up(self) -> None:
        """Undo this callback's temporary changes to the model and to the list of callbacks."""
        while self._undo:
            self._undo.pop()()


@functools.cache
def _derived(cls: type[Any], base: type) -> type[CheckpointManagerCallback]:
    """Return a subclass of `cls` that also inherits from `base`, or `cls` if it already does."""
    return (
        cls
        if issubclass(cls, base)
        else type(cls.__name__, (cls, base), {"__module__": cls.__module__})
    )


def build_checkpoint_callback(
    model: Any, dataset: object, log_dir: Location, save_period: int, ckpt_path: Location | None
) -> tuple[CheckpointManagerCallback, int]:
    """Return a callback that saves to `<log_dir>/save`, and the epoch to start at.

    The run is restored before this function returns.

    Args:
        model: A compiled model of Keras 3 or of `tf_keras`.
        dataset: The data for `fit`. If there is a checkpoint and the model has no weights yet, the
            model is called on the first batch. That trains nothing, but builds the model, so that
            the restore is checked at once. With `None`, `fit` builds the model.
        log_dir: The parent of the run folder.
        save_period: Save after this many epochs, and after the last.
        ckpt_path: The checkpoint to resume from. If this is empty, the run folder's latest
            checkpoint is used, if there is one.

    Examples:
        >>> import keras
        >>> from keepstep.integrations.keras import build_checkpoint_callback
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> callback, epoch = build_checkpoint_callback(model, None, "logs", 5, ckpt_path=None)
        >>> callback.manager.directory, epoch
        ('.../logs/save', 0)
    """
    callback = CheckpointManagerCallback(model, Storage().absolute(log_dir, "save"), save_period)
    if ckpt_path or callback.manager.latest_checkpoint:
        array_batches.build(model, dataset)
    callback.restore(ckpt_path or None)
    return callback, callback.initial_epoch
