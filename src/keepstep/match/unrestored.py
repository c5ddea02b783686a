"""Lists the live values that a restore has not restored, for `RestoreStatus`."""

from keepstep.graph import live, registry, values
from keepstep.graph.adapter import (
    Children,
    ContainerAdapter,
    OptimizerAdapter,
    PairsChildren,
    RefusedError,
    StateAdapter,
    Subtree,
    base_of,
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
        search.visit(root, "")
        # Optimizers come last, as they do in a restore.
        for adapter, optimizer, path in search.optimizers:
            search.visit_optimizer(adapter, optimizer, path)
    return search.found


class _Search:
    def __init__(self, ledger: Ledger, graph: SavedGraph | None) -> None:
        self.found: list[str] = []
        self.optimizers: list[tuple[OptimizerAdapter, object, str]] = []
        self._ledger, self._graph = ledger, graph
        self._seen: dict[int, object] = {}

    def visit(self, given: object, path: str) -> None:
        if self._is_restored(given, path):
            return
        adapter, obj = registry.resolve(given, path)
        if not isinstance(adapter, ContainerAdapter | StateAdapter | OptimizerAdapter):
            if obj is not None:
                self.found.append(path)
            return
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        try:
            if isinstance(adapter, ContainerAdapter):
                self._visit_container(adapter, obj, path)
            elif isinstance(adapter, OptimizerAdapter):
                self.optimizers.append((adapter, obj, path))
            elif adapter.kind == "module":
                self.visit(adapter.get_state(obj), path)
            else:
                self.found.append(path)
        except RefusedError as error:
            raise registry.refusal(path, error) from None

    def visit_optimizer(self, adapter: OptimizerAdapter, obj: object, path: str) -> None:
        pairing = self._ledger.optimizers.get(path)
        if pairing is None:
            self.found.append(path)
            return
        for position in range(len(adapter.groups(obj))):
            below = paths.join(path, f"param_groups/{position}")
            if position not in pairing.groups and below not in self._ledger.restored:
                self.found.append(below)
        self._visit_children(adapter.children(obj), "optimizer", path)

    def _is_restored(self, obj: object, path: str) -> bool:
        if path not in self._ledger.restored or live.extends_another(obj):
            return False
        weight = self._ledger.weights.get(path)  # The weight may have been replaced since.
        return weight is None or weight == id(registry.resolve(obj, path)[1])

    def _visit_container(self, adapter: ContainerAdapter, obj: object, path: str) -> None:
        children = adapter.children(obj)
        if self._graph and isinstance(adapter, PairsChildren) and isinstance(children, dict):
            omitted = adapter.omitted_children(obj, self._graph)
            children = {key: child for key, child in children.items() if key not in omitted}
        if isinstance(obj, Subtree):
            self._visit_children(children, obj.kind, path)
        else:
            self._visit_children(children, adapter.kind, path)
        if (base := base_of(adapter, obj)) is not None:
            self.visit(base, path)

    def _visit_children(self, children: Children, kind: str, path: str) -> None:
        _, segments, items = values.split(children, kind, path)
        for segment, item in zip(segments, items, strict=True):
            self.visit(item, paths.join(path, segment))
