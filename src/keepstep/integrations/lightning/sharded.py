"""Checkpoints under `ModelParallelStrategy`, which goes past plugins. All ranks save together."""

from contextlib import closing
from typing import Any

import keepstep
from keepstep import Checkpoint
from keepstep.expert import (
    ROOT,
    EntryState,
    alone,
    decide,
    inspect_entry,
    locate,
    open_listing,
    paths,
)
from keepstep.integrations.lightning import contents, plugin

_OPTIMIZERS = "optimizer_states"


class ShardedIO:
    """Stands in for a strategy's methods. The module and its optimizers are restored in place."""

    def __init__(self, strategy: Any, io: plugin.KeepstepIO) -> None:
        self._strategy, self._io, self._options = strategy, io, plugin.options_of(io)

    def methods(self) -> dict[str, Any]:
        """The methods to replace, by name."""
        return {
            # Neither is needed, and the first would gather all weights.
            "lightning_module_state_dict": dict,
            "optimizer_state": lambda optimizer: optimizer,
            "save_checkpoint": self._save,
            "load_checkpoint": self._load,
        }

    def _save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        store, path = locate(self._strategy.broadcast(str(filepath)), self._options)
        # A `last.ckpt` link must not be written through.
        decide(
            self._options, "saving", lambda: store.delete(path) if store.is_alias(path) else None
        )
        rest = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        plugin.save(
            self._io, path, {contents.MODULE: self._strategy.lightning_module} | rest, self._options
        )

    def _load(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        store, path = locate(self._strategy.broadcast(str(checkpoint_path)), self._options)
        if inspect_entry(store, path).state is EntryState.UNRELATED:  # One of Lightning's own.
            return dict(type(self._strategy).load_checkpoint(self._strategy, path, weights_only))
        return plugin.load_latest(self._io, path, self._restore)

    def _restore(self, path: str) -> dict[str, Any]:
        strategy, options = self._strategy, alone(self._options)
        live = {contents.MODULE: strategy.lightning_module}
        with closing(open_listing(path, options)) as stored:
            root = stored.graph.node(stored.graph.at(ROOT))
            keys = [key for key in root.keys or () if isinstance(key, str)] if root else []
        if _OPTIMIZERS in keys and strategy.optimizers:
            live[_OPTIMIZERS] = list(strategy.optimizers)
        rest = {
            key: keepstep.load(path, select=paths.spell(key), framework=None, options=options)
            for key in keys
            if key not in (contents.MODULE, _OPTIMIZERS)
        }
        partial = not strategy.lightning_module.strict_loading
        Checkpoint(**live).restore(path, self._options, partial=partial).close()
        return contents.from_stored(rest)
