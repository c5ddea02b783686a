"""Lists the live values that a restore has not restored, for `RestoreStatus`."""

from keepstep.graph import live, registry
from keepstep.graph.adapter import (
    Adapter,
    ContainerAdapter,
    OptimizerAdapter,
    PairsChildren,
    StateAdapter,
    Subtree,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import SavedGraph
from keepstep.match.ledger import Ledger
from keepstep.runtime.walking import walking


def unrestored_paths(
    root: object, ledger: Ledger | None = None, graph: SavedGraph | None = None
) -> list[str]:
    """Return the paths of the values now under `root` that the ledger has not restored.

    Args:
        graph: The saved graph. Values that the tool which wrote it never saves are not listed.
    """
    search = _Search(ledger or Ledger(), graph)
    with walking():
        search.visit([("", root)])
        # Optimizers come last, as they do in a restore.
        for adapter, optimizer, path in search.optimizers:
            search.visit_optimizer(adapter, optimizer, path)
    return search.found


class _Search:
    def __init__(self, ledger: Ledger, graph: SavedGraph | None) -> None:
        self.found: list[str] = []
        self.optimizers: list[tuple[OptimizerAdapter, object, str]] = []
        self._ledger, self._graph = ledger, graph

    def visit(self, starts: live.Parts) -> None:
        for path, adapter, obj, is_first in live.walk(self._unrestored(starts), self._expand):
            if isinstance(adapter, OptimizerAdapter):
                self.optimizers += [(adapter, obj, path)] if is_first else []
            elif isinstance(adapter, StateAdapter):
                self.found += [path] if is_first and adapter.kind != "module" else []
            elif not isinstance(adapter, ContainerAdapter) and obj is not None:
                self.found.append(path)

    def visit_optimizer(self, adapter: OptimizerAdapter, obj: object, path: str) -> None:
        pairing = self._ledger.optimizers.get(path)
        if pairing is None:
            self.found.append(path)
            return
        for position in range(len(adapter.groups(obj))):
            below = paths.join(path, f"param_groups/{position}")
            if position not in pairing.groups and below not in self._ledger.restored:
                self.found.append(below)
        self.visit(live.with_paths(adapter.children(obj), "optimizer", path, json_values=True))

    def _expand(self, adapter: Adapter, obj: object, path: str) -> live.Parts:
        if isinstance(adapter, StateAdapter) and adapter.kind == "module":
            return self._unrestored([(path, adapter.get_state(obj))])
        if not isinstance(adapter, ContainerAdapter):
            return []
        children = adapter.children(obj)
        if self._graph and isinstance(adapter, PairsChildren) and isinstance(children, dict):
            omitted = adapter.omitted_children(obj, self._graph)
            children = {key: child for key, child in children.items() if key not in omitted}
        kind = obj.kind if isinstance(obj, Subtree) else adapter.kind
        parts = live.with_paths(children, kind, path, json_values=True)
        return self._unrestored(parts + live.extended_object(adapter, obj, path))

    def _unrestored(self, parts: live.Parts) -> live.Parts:
        return [(path, obj) for path, obj in parts if not self._is_restored(obj, path)]

    def _is_restored(self, obj: object, path: str) -> bool:
        if path not in self._ledger.restored or live.extends_another(obj):
            return False
        weight = self._ledger.weights.get(path)  # The weight may have been replaced since.
        return weight is None or weight == id(registry.resolve(obj, path)[1])
