"""The other callbacks of one `fit`, whose hooks must run in a certain order around a resume."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keepstep.integrations.common import callbacks, live_objects
from keepstep.integrations.common.overriding import shadowed
from keepstep.integrations.keras import array_batches, private


def _is_a(callback: object, name: str) -> bool:
    """Return whether a callback has the class of this name, of either Keras package."""
    return any(cls.__name__ == name for cls in type(callback).__mro__)


class OtherCallbacks:
    """Takes over the start of training and of each epoch from a `CallbackList`.

    Args:
        owner: The `CallbackList`.
        own: keepstep's callback. At an epoch's start, the list now calls only that one.
    """

    def __init__(self, owner: Any, own: Any) -> None:
        self.owner, self._own = owner, own
        self._replace("on_epoch_begin", lambda epoch, logs=None: own.on_epoch_begin(epoch, logs))

    @property
    def all(self) -> list[Any]:
        """The callbacks, in the order in which they are called."""
        return [other for other in self.owner.callbacks if other is not self._own]

    def take_over_train_begin(
        self, prepare: Callable[[bool], None], then: Callable[[], None]
    ) -> None:
        """Keep a backup from replacing the restored state, and a log from losing its rows.

        `prepare` is called after any `BackupAndRestore`, with whether there is one, and before the
        other hooks. `then` is called after all of them.
        """

        def on_train_begin(logs: dict[str, Any] | None = None) -> None:
            listed = list(self.owner.callbacks)
            backups = [one for one in listed if _is_a(one, "BackupAndRestore")]
            tables = [one for one in listed if _is_a(one, "CSVLogger") and not one.append]
            for one in backups:
                one.on_train_begin(logs or {})
            prepare(bool(backups))
            for one in listed:
                if not any(one is other for other in (*backups, *tables)):
                    one.on_train_begin(logs or {})
            for one in tables:
                one.append = _keep_rows(one.filename, one.sep, self._own.initial_epoch)
                one.on_train_begin(logs or {})
                one.append = False
            then()

        self._replace("on_train_begin", on_train_begin)

    def move_own_last(self) -> list[Any]:
        """Move keepstep's callback after the others, but before any that swaps the weights.

        Returns the callbacks that are still after it.
        """
        others = self.all
        place = min((others.index(one) for one in self._swapping()), default=len(others))
        self.owner.callbacks = [*others[:place], self._own, *others[place:]]
        return others[place:]

    def have_start_hooks(self) -> bool:
        """Return whether anything that runs at an epoch's start could change saved state."""
        return any(
            callbacks.has_own_hook(one, "on_epoch_begin") or _is_a(one, "LearningRateScheduler")
            for one in self.all
        )

    def resume(self, model: object, *, has_epochs_left: bool) -> bool:
        """Prepare the restored callbacks. Return whether `EarlyStopping` has ended the run."""
        stopping = [one for one in self.all if _is_a(one, "EarlyStopping")]
        for one in stopping:
            if one.wait < one.patience:  # The script has raised the patience.
                one.stopped_epoch = 0
        has_stopped = any(one.stopped_epoch for one in stopping)
        is_over = has_stopped or not has_epochs_left
        sets_best = is_over and any(one.best_weights is not None for one in stopping)
        is_hooked = any(callbacks.has_own_hook(one, "on_epoch_begin") for one in self.all)
        if sets_best or is_hooked or self._swapping():
            # These may use the weights, which on TensorFlow only the first step would create.
            x = private.fit_arguments(model).get("x")
            is_built = array_batches.build(model, (x,) if isinstance(x, list | tuple | dict) else x)
            for one in stopping if is_over and not is_built else ():
                one.best_weights = None
        for one in self.all:  # Orbax would fail at a step that the interrupted job has saved.
            if _is_a(one, "OrbaxCheckpoint") and (latest := one.checkpointer.latest) is not None:
                private.skip_orbax_saves(one, latest.step)
        return has_stopped

    def begin_epoch(self, epoch: int, logs: dict[str, Any] | None) -> None:
        """Call the hooks of an epoch's start."""
        for one in self.all:
            one.on_epoch_begin(epoch, logs or {})

    def swap_as_after_save(self, epoch: int) -> None:
        """Swap the weights as the run did after saving `epoch`. On TensorFlow, that rounds them."""
        for one in self._swapping():
            model = one.model
            if not model.trainable_variables:
                return
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
                live_objects.deliver_pending()
            one.on_epoch_end(epoch, {})

    def _replace(self, name: str, hook: Callable[..., None]) -> None:
        """Make the list call `hook` in place of its callbacks' method `name`."""

        def call(*args: object, **kwargs: object) -> None:
            with shadowed(self.owner, callbacks=[]):  # The list has bookkeeping of its own.
                getattr(type(self.owner), name)(self.owner, *args, **kwargs)
            hook(*args, **kwargs)

        vars(self.owner)[name] = call

    def _swapping(self) -> list[Any]:
        return [one for one in self.all if getattr(one, "swap_on_epoch", False)]


def _keep_rows(filename: str, separator: str, epochs: int) -> bool:
    """Cut a `CSVLogger`'s file after the rows of some epochs. Return whether it has any to keep."""
    if not (epochs and os.path.isfile(filename)):
        return False
    lines, size = Path(filename).read_bytes().splitlines(keepends=True), 0
    for number, line in enumerate(lines):
        epoch = line.partition(separator.encode())[0]
        if not line.endswith(b"\n") or (number and epoch.isdigit() and int(epoch) >= epochs):
            break
        size += len(line)
    os.truncate(filename, size)
    return True
