"""Planning new objects during a restore, typed and placed as their live counterparts are."""

from typing import Any

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    CollectionAdapter,
    DataAdapter,
    Fill,
    Rebuildable,
    SettingsAdapter,
    Subtree,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPAQUE, PLAIN, RECORDS, Edge
from keepstep.manifest.schema import ABSENT, CODE, LOST, ArrayRef, Node, NodeRef
from keepstep.match import arrays, keeping, report
from keepstep.match.build import Builder, is_level
from keepstep.match.plan import Deferred, NewContainer
from keepstep.match.state import MatchState, Visit
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import DeferredWarning


class LikeBuilder(Builder):
    """A builder for one scope, within which shared values stay shared.

    Attributes:
        slot: The optimizer slot being built, as (its parameter's path, its name).
        beside: An array beside which to place those that have no live counterpart.
        transform: Whether the user's `transform` sees the arrays.
    """

    def __init__(self, m: MatchState, visit: Visit, *, transform: bool = True) -> None:
        super().__init__(m.graph, m.plan)
        self.m, self._visit, self.transform = m, visit, transform
        self.selective = m.selective
        self.slot: tuple[str, str] | None = None
        self.beside: Any = None

    def find_class(self, name: str, like: Any) -> Any:
        return self.m.find_class(name, like)

    def omits(self, edge: Edge) -> bool:
        return edge in self.m.reserved

    def stays(self, edge: Edge, path: str) -> bool:
        return super().stays(edge, path) or (self.selective and self.m.stays(path))

    def array(self, index: int, like: Any, path: str) -> Any:
        adapter, like = try_resolve(like)
        if not isinstance(adapter, ArrayAdapter):
            like = self.beside
        if index not in self.made_arrays:
            self.made_arrays[index] = self.new_array(self.converted(index, path), like)
        return self.made_arrays[index]

    def converted(self, index: int, path: str) -> int:
        """The array after the user's `transform`."""
        if not self.transform:
            return index
        return self.m.fetch.transformed(index, *(self.slot or (path, None)))

    def node(self, edge: Edge, index: int, like: Any, path: str) -> Any:
        node, (adapter, _) = self.graph.nodes[index], try_resolve(like)
        if node.kind not in PLAIN and adapter is not None and adapter.stateful:
            return self._visit(like, edge, path)  # Only filling it can bring it back.
        info = node.info or {}
        is_object = node.kind not in PLAIN and {"type", paths.DOTTED}.isdisjoint(info)
        is_config = node.kind == "dict" and "class" in info
        if is_object or (is_config and like is None):
            self.lose(node, path)
        transform, self.transform = self.transform, self.transform and node.kind not in OPAQUE
        recipe = super().node(edge, index, like, path)
        self.transform = transform
        return recipe

    def lose(self, node: Node, path: str) -> None:
        """Note that a saved object has to come back as a dict."""
        what = report.describe_node(node) if node.kind == "dict" else node.kind
        self.plan.warnings.append(
            DeferredWarning(
                "restored-as-data",
                f"The saved {what} at {path!r} has no live object to go into, so it came back "
                "as a dict. Build that object before restoring.",
            )
        )

    def container_type(self, node: Node, like: Any) -> tuple[Rebuildable, Any, Any]:
        saved, _, _ = super().container_type(node, like)
        adapter, like = try_resolve(like)
        if isinstance(adapter, DataAdapter):
            self.m.classes.met.add(type(like))
            if adapter.kind == saved.kind:
                children = adapter.children(like)
                if (
                    isinstance(adapter, CollectionAdapter | SettingsAdapter)
                    or list(children) == node.keys
                ):
                    return adapter, like, type(like)
        name = (node.info or {}).get("class") if node.kind in RECORDS else None
        cls = self.m.classes.find(name) if isinstance(name, str) else None
        if cls is not None and not (
            isinstance(saved, DataAdapter) and saved.can_create(cls, node.keys or [])
        ):
            self.m.classes.lost[str(name)], cls = None, None
        return saved, None, cls


class ModuleStateBuilder(LikeBuilder):
    """Builds the nested state dict of a module that loads its own, and applies `rename` in it."""

    def __init__(self, m: MatchState, visit: Visit, like: Subtree, path: str) -> None:
        super().__init__(m, visit)
        self._moved: dict[str, Edge | None] = {}
        self._taken: set[Edge | None] = set()
        self._above: set[str] = set()
        self._path = path
        # The live arrays that are to take the saved shape, by their paths below the module.
        self.resized: dict[str, object] = {}
        if m.rules.rename is not None:
            self._find_moves(like, path)

    @property
    def has_moves(self) -> bool:
        """Whether `rename` sends anything inside the module to a saved value."""
        return any(self._taken)

    def _find_moves(self, level: Subtree, path: str) -> None:
        for key, like in level.items():
            below = paths.join(path, paths.spell(key))
            if self.m.rules.saved_path(below) is not None:
                edge = self._moved[below] = self.m.locate(below, None)
                self._taken.add(edge)
                self._above.update(below[:i] for i, c in enumerate(below) if c == "/")
                if edge is not None:
                    self.m.claims.mark(edge, DONE)
            if is_level(like):
                self._find_moves(like, below)

    def level(self, edge: Edge | None, like: Subtree | None, path: str) -> NewContainer:
        """The recipe for one module's entries: the saved ones, and those renamed into it."""
        entry = None if edge is None else self.graph.at(edge)
        index = entry.index if isinstance(entry, NodeRef) else None
        node = self.graph.nodes[index] if index is not None else Node("module", [], [])
        sources: dict[Any, Edge | None] = {}
        for position, key in enumerate(node.keys or ()):
            child = Edge(index or 0, position)
            if child not in self._taken and not self.omits(child):
                sources[self.value(key)] = child
        for key in like or ():
            below = paths.join(path, paths.spell(key))
            if below in self._moved:
                sources[key] = self._moved[below]
            elif below in self._above or self.m.keeps(below):
                sources.setdefault(key, None)
            elif key in paths.ADDED and key not in sources:
                self.m.excuse(below)
            elif self.m.rules.kept and is_level((like or {})[key]):
                sources.setdefault(key, None)  # Something in it may be kept.
        children: Children = {}
        for key, source in sources.items():
            below = paths.join(path, paths.spell(values.encode(key, path)))
            example = (like or {}).get(key)
            saved = None if source is None else self.graph.node(self.graph.at(source))
            if self.m.keeps(below):
                keeping.keep(self.m, example, source, below)
                if key in (like or ()):
                    children[key] = example
            elif is_level(example) and (source is None or saved is not None):
                children[key] = self.level(source, example, below)
            elif saved is not None and saved.kind == "module":
                children[key] = self.level(source, None, below)
            elif source is not None:
                children[key] = self._entry(source, example, below)
        adapter, _ = registry.resolve(Subtree("module"), path)
        assert isinstance(adapter, Rebuildable)
        return NewContainer(adapter, Subtree("module"), Subtree, node.info or {}, children)

    def _entry(self, edge: Edge, like: Any, path: str) -> Any:
        if (entry := self.graph.at(edge)) in (ABSENT, LOST):
            self.m.excuse(path, lost=entry == LOST)
            return like
        adapter, like = try_resolve(like)
        self.m.restored.append(path)
        if isinstance(adapter, ArrayAdapter) and (index := self.graph.array_at(edge)) is not None:
            # Shapes are for the module to judge, since it may resize itself to fit.
            view = adapter.view(like)
            self.m.arrays.pair(like, view, index, path)
            index = self.converted(index, path)
            arrays.fits(self.m, view, index, path, any_shape=True)
            shape = self.graph.arrays[index].shape
            may_resize = adapter.resizes is Fill.ADOPT and self.m.rules.resizable.covering(path)
            if may_resize and view.shape not in (None, shape):
                self.m.arrays.resized[view.identity] = shape
                self.resized[path[len(self._path) :].lstrip("/")] = like
            return self.new_array(index, like, view.dtype)
        return like if self.graph.at(edge) == CODE else self.build(edge, like, path)


def take(m: MatchState, visit: Visit, edge: Edge, path: str, like: object = None) -> Any:
    """The value or the recipe for saved data that has no live object to fill."""
    entry = m.graph.at(edge)
    if not isinstance(entry, NodeRef | ArrayRef):
        return m.value(entry, like)
    builder, deferred = LikeBuilder(m, visit), Deferred()
    builder.selective = False  # It has no live parts to keep.
    builder.made_nodes, builder.made_arrays = m.made_nodes, m.made_arrays

    def build() -> None:
        deferred.value = builder.build(edge, None, path)

    m.after_walk(build)
    return deferred


def try_resolve(like: Any) -> tuple[Adapter | None, Any]:
    """The adapter for a live example, if there is one, and the example unwrapped."""
    if like is None:
        return None, None
    try:
        return registry.resolve(like, "")
    except UnsupportedError:  # It is only an example, and the saved value replaces it.
        return None, None
