"""When Lightning fetches from its training loaders, and how far it has got in each of them.

This has all uses of the private API of Lightning's data fetchers and of `CombinedLoader`.
`tests/trainers/test_lightning_data.py` fails if that changes.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from keepstep import ResumableLoader
from keepstep.integrations.common import loaders
from keepstep.integrations.common.overriding import shadowed
from keepstep.integrations.lightning import private
from keepstep.integrations.lightning.packages import module_of
from keepstep.runtime.warnings import WarningScope


class TrainingData:
    """Makes the training loaders of one `fit` resumable.

    From a loader of unknown length, Lightning fetches the first batch as soon as it has the loader.
    This class puts that off until the epoch's start hooks have run, since they may change the data.

    Args:
        before_load: Called before each call of a `train_dataloader` hook.
    """

    def __init__(
        self, trainer: Any, warnings: WarningScope, before_load: Callable[[], None]
    ) -> None:
        self.trainer, self._warnings, self._before_load = trainer, warnings, before_load
        self._fit = fit = trainer.fit_loop
        self._set_up, self._start = fit.setup_data, fit.epoch_loop.on_run_start
        self._process = trainer.strategy.process_dataloader
        # The loaders that have been wrapped so far, or `None` unless training loaders are set up.
        self._wrapped: list[ResumableLoader[object]] | None = None
        self._restored: dict[str, Any] | None = None

    def attach(self, hooks: ExitStack) -> None:
        """Take over the trainer's data loading until `hooks` is closed."""
        hooks.enter_context(shadowed(self.trainer.strategy, process_dataloader=self._wrap))
        hooks.enter_context(shadowed(self._fit, setup_data=self._set_up_lazily))
        hooks.enter_context(shadowed(self._fit.epoch_loop, on_run_start=self._start_fetching))

    def load(self, epoch: float) -> None:
        """Set up the loaders as the saved run did in `epoch`."""
        self._fit._combined_loader = None  # `estimated_stepping_batches` may have set up others.
        with private.showing_epoch(self.trainer, epoch):
            self._fit.setup_data()

    def load_validation(self, epoch: float) -> None:
        """Set up the validation loaders as the saved run did in `epoch`, if it had any."""
        trainer, loop = self.trainer, self._fit.epoch_loop.val_loop
        if math.isfinite(epoch) and loop._last_val_dl_reload_epoch != epoch:
            loop._combined_loader, trainer.validating = None, True
            with private.showing_epoch(trainer, epoch):
                loop.setup_data()
            trainer.training = True

    def restore(self, states: list[object] | None, fetching: dict[str, Any] | None) -> None:
        """Load the results of `loader_states` and, within an epoch, of `fetching_state`."""
        if self._fit._combined_loader is not None:
            self._fit._combined_loader._load_state_dicts(states or [])
            self._restored = fetching

    def _wrap(self, loader: object) -> object:
        """Wrap a training loader once Lightning has sharded it."""
        if self._wrapped is None:
            loaders.give_loader_own_generator(loader)
            return self._process(loader)
        processed = self._process(loader)
        with self._warnings.active():  # The loader keeps this scope for its own warnings.
            wrapped = loaders.resumable(processed)
        self._wrapped += [] if wrapped is processed else [wrapped]
        return wrapped

    def _set_up_lazily(self) -> None:
        fit, module = self._fit, module_of(type(self.trainer), "loops.fit_loop")
        if fit._combined_loader is not None and not fit._should_reload_train_dl:
            return
        if fit._data_source.is_module():
            self._before_load()
        select, wrapped = module._select_data_fetcher, list[ResumableLoader[object]]()

        def select_lazy(*args: object) -> object:
            fetcher = select(*args)
            # Lightning's own way to resume needs the batch, for a checkpoint without ExactResume.
            if hasattr(fetcher, "prefetch_batches") and not fit.restarting:
                fetcher.prefetch_batches = 0
            return fetcher

        with shadowed(module, _select_data_fetcher=select_lazy), shadowed(self, _wrapped=wrapped):
            self._set_up()
        if fit._combined_loader is not None and len(fit._combined_loader.flattened) > 1:
            for number, loader in enumerate(wrapped):
                if not (loader.epoch or loader.index):
                    loaders.set_apart(loader, number)
                    loader.set_epoch(self.trainer.current_epoch)  # It may have been reloaded.

    def _start_fetching(self, fetcher: Any) -> None:
        self._start(fetcher)
        if getattr(fetcher, "prefetch_batches", 0):
            return
        progress, combined = self._fit.epoch_loop.batch_progress, self._fit._combined_loader
        saved, self._restored = self._restored or {}, None
        done, reset = saved.get("taken", progress.current.ready), fetcher.reset
        for loader in combined.flattened:
            if saved:
                loader.index = max(loader.index - saved["ahead"], 0)
            elif not done and len(combined.flattened) == 1:
                loader.set_epoch(self.trainer.current_epoch)
            elif not done and loader.index:  # One of several loaders counts its own passes.
                loader.set_epoch(loader.epoch + 1)

        def reset_to_position() -> None:
            reset()
            fetcher.fetched = done
            _mark_ended(combined._iterator, saved.get("ended", []))

        # A fetcher calls `reset` after it has created the iterators, and before it uses them.
        is_over = bool(done) and progress.is_last_batch
        with shadowed(fetcher, reset=reset_to_position, prefetch_batches=0 if is_over else 1):
            iter(fetcher)


def loader_states(trainer: Any) -> list[object]:
    """Return the states of this rank's training loaders."""
    loader = trainer.fit_loop._combined_loader
    return [] if loader is None else list(loader._state_dicts())


def fetching_state(trainer: Any) -> dict[str, Any] | None:
    """Return what the loaders' own states lack in the middle of an epoch.

    That is how many batches training has `taken`, how many more have been fetched `ahead`, and for
    each loader whether it has `ended` in this epoch.
    """
    fit = trainer.fit_loop
    fetcher, mode = fit._data_fetcher, getattr(fit._combined_loader, "_iterator", None)
    if fetcher is None or mode is None:
        return None
    # A `training_step` that takes `dataloader_iter` fetches as many batches as it likes.
    is_automatic = hasattr(fetcher, "prefetch_batches")
    taken = fit.epoch_loop.batch_progress.current.processed if is_automatic else fetcher.fetched
    closed = [inspect.getgeneratorstate(one) == inspect.GEN_CLOSED for one in mode.iterators]
    ended = list(getattr(mode, "_consumed", closed))
    return {"taken": taken, "ahead": max(fetcher.fetched - taken, 0), "ended": ended}


def _mark_ended(mode: Any, ended: list[bool]) -> None:
    """Tell a `CombinedLoader`'s new iterator which loaders have ended in this epoch."""
    for number, has_ended in enumerate(ended):
        if has_ended and hasattr(mode, "_consumed"):  # This mode cycles through shorter loaders.
            mode._consumed[number] = True
        elif has_ended:
            mode.iterators[number].close()
