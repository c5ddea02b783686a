"""Lightning's checkpoints in keepstep's format: durable, checksummed and free of pickle."""

import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import keepstep
from keepstep import CheckpointOptions, UnsupportedError
from keepstep.expert import Location, alone, locate, set_state_dict_metadata, state_dict_metadata

try:
    from lightning.pytorch.plugins.io import CheckpointIO
except ImportError as error:
    raise UnsupportedError(
        f"This needs lightning, which cannot be imported ({error}). Install keepstep with its "
        "'lightning' extra."
    ) from error

__all__ = ["KeepstepIO"]

# What modules note about themselves hangs on a state dict as an attribute, and is no item of it.
_VERSIONS = "state_dict_metadata"


class KeepstepIO(CheckpointIO):  # type: ignore[misc]
    """A plugin for `Trainer(plugins=[KeepstepIO()])`. Each `.ckpt` is then a checkpoint folder.

    It reads Lightning's own `.ckpt` files too, if they hold only weights and plain values.

    Args:
        options: Rarely needed settings.
    """

    def __init__(self, options: CheckpointOptions | None = None) -> None:
        super().__init__()
        self._options = alone(options)  # Lightning gathers the state, and saves on one rank.

    def __repr__(self) -> str:
        return f"KeepstepIO({self._options!r})"

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None
    ) -> None:
        """Save, and return once the checkpoint is durable."""
        if storage_options is not None:
            raise TypeError("KeepstepIO takes no storage_options. Give it CheckpointOptions.")
        versions = dict(state_dict_metadata(checkpoint.get("state_dict")))
        store, target = locate(path, self._options)
        if store.is_alias(target):  # A `last.ckpt` link must not be written through.
            store.delete(target)
        keepstep.save(target, checkpoint | {_VERSIONS: versions}, options=self._options)

    def load_checkpoint(
        self,
        path: Location,
        map_location: Callable[..., Any] | Any = None,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Read a checkpoint on to the host, or on to the device that `map_location` names."""
        device = "cpu" if map_location is None or callable(map_location) else map_location
        loaded: dict[str, Any] = keepstep.load(
            path, framework=None, device=device, options=self._options
        )
        if versions := loaded.pop(_VERSIONS, None):
            loaded["state_dict"] = OrderedDict(loaded["state_dict"])
            set_state_dict_metadata(loaded["state_dict"], versions)
        return loaded

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint in the order that is safe against a crash."""
        store, target = locate(path, self._options)
        if os.path.isfile(target):  # One of Lightning's own, which may be cut short.
            store.delete(target)
            return
        with suppress(keepstep.NotFoundError):
            keepstep.delete(target, options=self._options)
