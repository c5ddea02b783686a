"""`ExactResume`: the callback that makes a resumed `fit` end on the bits of an unbroken one."""

import math
from typing import Any

from keepstep.expert import Audit, PathPatterns, Patterns
from keepstep.integrations.lightning import preparing, private, rank_state
from keepstep.integrations.lightning.fit import Fit
from keepstep.integrations.lightning.packages import CALLBACKS
from keepstep.integrations.lightning.plugin import EXACT_RESUME
from keepstep.integrations.lightning.requeue import HeldSignal


class ExactResume(*CALLBACKS):  # type: ignore[misc]
    """A callback with which a `fit` resumes on the same bits, from a save at any step.

    It adds to each checkpoint what Lightning leaves out: every rank's generators and place in the
    data, gradients that are being accumulated, and metrics that are being added up. On a resume it
    also runs the validation or the end of the epoch that came after the save. Training loaders
    are wrapped in a `ResumableLoader`, so they shuffle differently than without it.

    Args:
        harmless: Paths, or patterns with `*`, that the run does not depend on. There is then no
            warning when such an attribute of the module changes and is not saved.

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

    def __init__(self, *, harmless: PathPatterns = ()) -> None:
        self._harmless = Patterns(harmless, "harmless")
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        private.check(trainer)
        self.teardown(trainer, pl_module, stage)
        self._fit = Fit(trainer, Audit(self._harmless))
        preparing.take_over_strategy(trainer)
        if stage == "fit":
            preparing.move_before_savers(trainer, self)
            self._fit.hooks.enter_context(preparing.wrapping_loaders(trainer))
            self._fit.hooks.enter_context(preparing.finding_last(trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.hooks.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.hooks.close()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._current.note_start()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._current.signal = HeldSignal(trainer)
        rank_state.watch_steps(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._current.note_batch_start()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._current.note_batch_end(outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if _validates_in_fit(trainer):
            self._current.note_validation_start()

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if _validates_in_fit(trainer) and math.isfinite(sum(trainer.num_val_batches)):
            self._current.pass_signal_on()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if _validates_in_fit(trainer):
            self._current.note_validation_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._current.note_epoch_end()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.has_started:
            checkpoint[EXACT_RESUME] = self._fit.capture()
            private.drop_loader_states(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._current.resume(checkpoint.get(EXACT_RESUME))

    @property
    def _current(self) -> Fit:
        assert self._fit is not None
        return self._fit


def _validates_in_fit(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit" and not trainer.sanity_checking)
