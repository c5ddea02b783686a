"""`ExactResume`: the callback that makes a resumed `fit` match an uninterrupted one bit for bit."""

import math
from typing import Any

from keepstep.integrations.common.checks import Checks, PathPatterns, Patterns
from keepstep.integrations.common.resume_checks import ResumeCheck
from keepstep.integrations.lightning import packages, private, rank_state, trainer_setup
from keepstep.integrations.lightning.checking import FitChecks
from keepstep.integrations.lightning.fit import Fit
from keepstep.integrations.lightning.plugin import EXACT_RESUME, HasChecks

_CALLBACK_BASES = [package.Callback for package in packages.imported()]


class ExactResume(HasChecks, *_CALLBACK_BASES):  # type: ignore[misc]
    """A callback that makes `fit` resume bit for bit, from a save at any step.

    It adds what Lightning leaves out of a checkpoint: every rank's RNG state and position in the
    data, gradients that are being accumulated, and the running totals of metrics. On a resume, it
    also runs the validation or the end of the epoch that followed the save. Training loaders are
    wrapped in a `ResumableLoader`, so they shuffle differently than without this callback.

    Args:
        harmless: Warning codes, such as `"world-size-changed"`, and paths not to warn about. A
            path, in which `*` is a wildcard, names an attribute of the module that may change
            without being saved. The codes also apply to the warnings of this trainer's `KeepstepIO`
            and training loaders.
        keep_live: The paths of settings of optimizers and schedulers, such as
            `optimizer/param_groups/*/lr`, that take the script's values and not the checkpoint's. A
            scheduled value gets the one that the script's schedule has at the restored step.

    Examples:
        >>> import lightning
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from keepstep.integrations.lightning import ExactResume, KeepstepIO
        >>> saves = lightning.pytorch.callbacks.ModelCheckpoint("runs/a", every_n_train_steps=2)
        >>> trainer = lightning.Trainer(
        ...     plugins=[KeepstepIO()], callbacks=[ExactResume(), saves], max_steps=2,
        ...     logger=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel())
        >>> keepstep.list_checkpoints("runs/a")
        ['.../runs/a/epoch=0-step=2.ckpt']
    """

    def __init__(self, *, harmless: PathPatterns = (), keep_live: PathPatterns = ()) -> None:
        self._checks, self._keep_live = Checks(harmless), Patterns(keep_live, "keep_live").texts
        self._fit: Fit | None = None
        self._last_fit_checks: FitChecks | None = None

    @property
    def resume_check(self) -> ResumeCheck:
        """Whether the last `fit` has repeated the steps of the interrupted job that it resumed."""
        if self._last_fit_checks is None:
            return ResumeCheck("unchecked", reason="No fit has run in this process.")
        return self._last_fit_checks.result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_fit": None,
            "_last_fit_checks": None,
            "_checks": self._checks.fresh(),
        }

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        private.check(trainer)
        self.teardown(trainer, pl_module, stage)
        self._checks = self._checks.fresh()
        self._fit, warnings = Fit(trainer, self._checks), self._checks.warnings
        trainer_setup.avoid_unsafe_background_saves(trainer)
        trainer_setup.take_over_strategy(trainer)
        if stage == "fit":
            trainer_setup.move_before_savers(trainer, self)
            self._fit.attach(self._keep_live)
            self._fit.hooks.enter_context(trainer_setup.finding_last(trainer, warnings))
            self._last_fit_checks = self._fit.resume_checks
            self._last_fit_checks.attach(self._fit.hooks)

    def teardown(self, trainer: Any, pl_module: object, stage: str) -> None:
        if self._fit is not None:
            self._fit.hooks.close()

    def on_exception(self, trainer: Any, pl_module: object, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.hooks.close()

    def on_fit_start(self, trainer: Any, pl_module: object) -> None:
        self._current.on_start()

    def on_train_start(self, trainer: Any, pl_module: object) -> None:
        self._current.defer_requeue_signal()
        rank_state.watch_steps(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: object, batch: object, batch_idx: int
    ) -> None:
        self._current.on_batch_start()

    def on_train_batch_end(
        self, trainer: Any, pl_module: object, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._current.on_batch_end(outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: object) -> None:
        if _validates_in_fit(trainer):
            self._current.on_validation_start()

    def on_validation_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if _validates_in_fit(trainer) and math.isfinite(sum(trainer.num_val_batches)):
            self._current.forward_signal()

    def on_validation_end(self, trainer: Any, pl_module: object) -> None:
        if _validates_in_fit(trainer):
            self._current.on_validation_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: object) -> None:
        self._current.on_epoch_end()

    def on_save_checkpoint(
        self, trainer: Any, pl_module: object, checkpoint: dict[str, Any]
    ) -> None:
        if self._fit is not None and self._fit.has_started and not private.is_outside_run():
            checkpoint[EXACT_RESUME] = self._fit.capture()
            private.drop_loader_states(checkpoint)

    def on_load_checkpoint(
        self, trainer: Any, pl_module: object, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and not private.is_outside_run():
            self._current.resume(checkpoint)

    @property
    def _current(self) -> Fit:
        assert self._fit is not None
        return self._fit


def _validates_in_fit(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit" and not trainer.sanity_checking)
