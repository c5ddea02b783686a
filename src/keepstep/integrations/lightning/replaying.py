"""The hooks that a resumed `fit` calls again: `train_dataloader` and `on_train_epoch_start`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from keepstep.integrations.common import callbacks
from keepstep.integrations.common.overriding import shadowed
from keepstep.integrations.common.start_hooks import StartHooks
from keepstep.integrations.lightning import plugin, private, stock_callbacks


class Replays:
    """Records what those hooks see, and lets them see the same after a resume."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loading = StartHooks(self._trained, self._owners)
        self._epoch = StartHooks(self._trained, self._owners)
        self._at_start: dict[str, Any] = {}
        self._data_state: object = None

    def attach(self, hooks: ExitStack) -> None:
        """Record the start of each epoch until `hooks` is closed."""
        hooks.enter_context(private.before_each_epoch(self._trainer, self._record_epoch))

    def record_load(self) -> None:
        """Record the current values, since a `train_dataloader` hook is about to run."""
        self._loading.record()

    def capture(self, *, has_epoch_begun: bool) -> dict[str, Any]:
        """Return what this rank needs for the replays."""
        epoch = {"epoch": self._epoch.to_text(), **self._at_start} if has_epoch_begun else {}
        return {"loading": self._loading.to_text(), **epoch}

    def keep_data_state(self, checkpoint: dict[str, Any]) -> None:
        """Copy the data module's state from the checkpoint that is being restored."""
        self._data_state = deepcopy(checkpoint.get(type(self._trainer.datamodule).__qualname__))

    def load_data(self, saved: dict[str, Any], load: Callable[[], None]) -> None:
        """Call `load`, which sets up the training loaders, given a result of `capture`."""
        data, restored, self._data_state = self._trainer.datamodule, self._data_state, None

        def restore_if(has_changed: bool) -> None:
            if has_changed and restored is not None:
                data.load_state_dict(restored)

        if restored is not None and private.training_loaders(self._trainer):
            data.load_state_dict(deepcopy(restored))  # `estimated_stepping_batches` has used it.
        self._loading.load(saved.get("loading", ""))
        state = dict if restored is None else data.state_dict
        with self._loading.replaying(state, restore_if), self._without_output():
            load()

    def begin_epoch(self, saved: dict[str, Any]) -> None:
        """Call the hooks of the restored epoch's start, given a result of `capture`."""
        trainer = self._trainer
        if not stock_callbacks.have_start_hooks(trainer):
            with self._without_output():
                private.call_epoch_start_hooks(trainer)
            return
        self._epoch.load(saved.get("epoch", ""))
        self._at_start = {name: saved[name] for name in ("metrics", "groups") if name in saved}
        # Nothing shows which attributes `on_load_checkpoint` sets, so it has to set them again.
        hooked = (trainer.lightning_module, *trainer.callbacks)
        has_own_state = any(callbacks.has_own_hook(one, "on_load_checkpoint") for one in hooked)

        def restore_if(has_changed: bool) -> None:
            if has_own_state or trainer.strategy.reduce_boolean_decision(has_changed, all=False):
                private.restore_again(trainer, plugin.loaded_path(trainer))

        private.set_logged_metrics(trainer, saved.get("metrics", {}))
        with (
            self._epoch.replaying(dict if has_own_state else self._state, restore_if),
            self._without_output(),
            _without_later_groups(trainer.optimizers, saved.get("groups", [])),
        ):
            private.call_epoch_start_hooks(trainer)

    def rewind_epoch(self, saved: dict[str, Any]) -> None:
        """After a save among the hooks of an epoch's start, go back to before the first of them."""
        if saved.get("epoch"):
            self._epoch.load(saved["epoch"])
            self._epoch.rewind()

    def _record_epoch(self) -> None:
        trainer = self._trainer
        if stock_callbacks.have_start_hooks(trainer):
            self._epoch.record()
            groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
            self._at_start = {"metrics": private.logged_metrics(trainer), "groups": groups}

    def _without_output(self) -> ExitStack:
        """Return a context that drops saves and logs, since the saved run has made them."""
        stack = ExitStack()
        stack.enter_context(shadowed(self._trainer, save_checkpoint=_drop))
        for logger in self._trainer.loggers:
            stack.enter_context(shadowed(logger, log_metrics=_drop))
        return stack

    def _trained(self) -> dict[str, object]:
        trainer = self._trainer
        return {
            "module": trainer.lightning_module,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
        }

    def _stateful(self) -> dict[str, Any]:
        data = self._trainer.datamodule
        named = stock_callbacks.rewindable(self._trainer)
        return {f"callbacks/{name}": one for name, one in named.items()} | (
            {} if data is None else {"datamodule": data}
        )

    def _owners(self) -> dict[str, object]:
        return self._stateful() | private.step_counters(self._trainer)

    def _state(self) -> dict[str, object]:
        states = {name: one.state_dict() for name, one in self._stateful().items()}
        return self._trained() | states | {"scaler": self._trainer.scaler}


def _drop(*_: object, **__: object) -> None:
    pass


@contextmanager
def _without_later_groups(optimizers: list[Any], counts: list[int]) -> Iterator[None]:
    """Hide the parameter groups that the hooks have added, since they will add them again."""
    whole = [(optimizer.param_groups, list(optimizer.param_groups)) for optimizer in optimizers]
    for (groups, _), count in zip(whole, counts, strict=False):
        del groups[count:]
    yield
    for groups, restored in whole:
        groups[: len(restored)] = restored
