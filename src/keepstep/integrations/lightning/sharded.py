"""Checkpoints under `ModelParallelStrategy`, which bypasses plugins. All ranks save together."""

from typing import Any

import keepstep
from keepstep import Checkpoint
from keepstep.integrations.common.storage import Location, Storage
from keepstep.integrations.lightning import contents, plugin


class ShardedIO:
    """Replaces a strategy's checkpoint methods. It restores the module and optimizers in place."""

    def __init__(self, strategy: Any, io: plugin.KeepstepIO) -> None:
        self._strategy, self._io, self._storage = strategy, io, Storage(plugin.options_of(io))

    def methods(self) -> dict[str, object]:
        """Return the replacements for the strategy's methods, by name."""
        return {
            # keepstep saves the live objects and needs neither state dict. The first would gather
            # all weights.
            "lightning_module_state_dict": dict,
            "optimizer_state": lambda optimizer: optimizer,
            "save_checkpoint": self._save,
            "load_checkpoint": self._load,
        }

    def _save(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: object = None
    ) -> None:
        storage = self._storage
        path = storage.absolute(self._strategy.broadcast(str(filepath)))
        storage.on_first_rank("saving", lambda: storage.remove_symlink(path))
        rest = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        plugin.save(
            self._io,
            path,
            {contents.MODULE: self._strategy.lightning_module} | rest,
            storage.options,
        )

    def _load(self, checkpoint_path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        path = self._storage.absolute(self._strategy.broadcast(str(checkpoint_path)))
        if self._storage.is_unrelated(path):  # Lightning has saved it in its own format.
            return dict(type(self._strategy).load_checkpoint(self._strategy, path, weights_only))
        return plugin.load_latest(self._io, path, self._restore)

    def _restore(self, path: str) -> dict[str, Any]:
        strategy, local = self._strategy, self._storage.local
        live = {contents.MODULE: strategy.lightning_module}
        with local.open(path) as saved:
            children = {key: at for key, at in saved.children().items() if isinstance(key, str)}
        if contents.OPTIMIZERS in children and strategy.optimizers:
            live[contents.OPTIMIZERS] = list(strategy.optimizers)
        rest = {
            key: keepstep.load(path, select=at, framework=None, options=local.options)
            for key, at in children.items()
            if key not in (contents.MODULE, contents.OPTIMIZERS)
        }
        partial = not strategy.lightning_module.strict_loading
        Checkpoint(**live).restore(path, self._storage.options, partial=partial).close()
        return contents.from_stored(rest)
