"""Plans new objects during a restore, with the types and devices of the live ones they replace."""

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
from keepstep.manifest.saved import DONE, PLAIN, RECORDS, RESTORED_WHOLE, Edge, Holds
from keepstep.manifest.schema import ABSENT, CODE, LOST, ArrayRef, Node, NodeRef
from keepstep.match import arrays, keep_live, mismatch
from keepstep.match.build import Builder, is_module_state
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.plan import Deferred, NewContainer
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import DeferredWarning


class LikeBuilder(Builder):
    """A `Builder` that gives new values the types and devices of the live values they replace.

    Values that were shared in the checkpoint stay shared among those that one builder makes.

    Attributes:
        slot: The optimizer slot that is being built, as its parameter's path and its name.
        beside: An array on the device where new arrays without a live example belong.
        transform: Whether to pass the arrays through the user's `transform=`.
    """

    def __init__(self, m: MatchState, visit: Visit, *, transform: bool = True) -> None:
        super().__init__(m.graph, m.plan, fetch=m.fetch)
        self.m, self._visit, self.transform = m, visit, transform
        self.has_path_rules = m.has_path_rules
        self.slot: tuple[str, str] | None = None
        self.beside: object = None

    def find_class(self, name: str, like: object) -> object:
        return self.m.find_class(name, like)

    def omits(self, edge: Edge) -> bool:
        return edge in self.m.reserved

    def stays(self, edge: Edge, path: str) -> bool:
        return super().stays(edge, path) or (self.has_path_rules and self.m.keeps_live_value(path))

    def needs_each_item(self, sequence: NodeRef, live_path: str | None) -> bool:
        if self.transform and self.m.rules.transform is not None:
            return True
        if live_path is not None and self.m.rules.reach_below(live_path):
            return True
        return Holds.OBJECTS in self.graph.holds(sequence) or CODE in self.graph.reach(sequence)

    def array(self, index: int, like: object, path: str) -> object:
        adapter, like = try_resolve(like)
        if not isinstance(adapter, ArrayAdapter):
            like = self.beside
        if index not in self.made_arrays:
            self.made_arrays[index] = self.new_array(self.converted(index, path), like)
        return self.made_arrays[index]

    def converted(self, index: int, path: str) -> int:
        """Apply the user's `transform=` to a saved array, and return the index of the result.

        If no transform applies, that is `index` itself.
        """
        if not self.transform:
            return index
        return self.m.fetch.transformed(index, *(self.slot or (path, None)))

    def node(self, edge: Edge, index: int, like: object, path: str) -> object:
        node, (adapter, _) = self.graph.nodes[index], try_resolve(like)
        if node.kind not in PLAIN and adapter is not None and adapter.stateful:
            return self._visit(like, edge, path)  # It cannot be rebuilt, so fill the live one.
        info = node.info or {}
        is_object = node.kind not in PLAIN and {"type", paths.DOTTED}.isdisjoint(info)
        is_object &= not (node.kind == "container" and isinstance(like, dict))
        is_config = node.kind == "dict" and "class" in info
        if is_object or (is_config and like is None):
            self.warn_of_plain_dict(node, path)
        transform, self.transform = (
            self.transform,
            self.transform and node.kind not in RESTORED_WHOLE,
        )
        recipe = super().node(edge, index, like, path)
        self.transform = transform
        return recipe

    def warn_of_plain_dict(self, node: Node, path: str) -> None:
        """Plan a warning that a saved object comes back as a plain dict."""
        what = mismatch.describe_node(node) if node.kind == "dict" else node.kind
        self.plan.warnings.append(
            DeferredWarning(
                "restored-as-data",
                f"The saved {what} at {path!r} has no live object to go into, so it came back "
                "as a dict. Build that object before restoring.",
                paths=[path],
            )
        )

    def container_type(self, node: Node, like: object) -> tuple[Rebuildable, object, object]:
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
    """Builds the nested state for a module's own `load_state_dict`, applying `rename=`."""

    def __init__(self, m: MatchState, visit: Visit, like: Subtree, path: str) -> None:
        super().__init__(m, visit)
        self._moved: dict[str, Edge | None] = {}
        self._taken: set[Edge | None] = set()
        self._above: set[str] = set()
        self._path = path
        # The live arrays that are to take the saved shape, by their paths below the module.
        self.resized: dict[str, object] = {}
        # The live arrays that the module is going to fill.
        self.filled: dict[ArrayAdapter, list[object]] = {}
        if m.rules.rename is not None:
            self._find_moves(like, path)

    @property
    def has_moves(self) -> bool:
        """Whether `rename=` maps any path inside the module to a saved value."""
        return any(self._taken)

    def _find_moves(self, level: Subtree, path: str) -> None:
        """Record the saved edge of each entry under `level` that `rename=` maps to another path."""
        for key, like in level.items():
            below = paths.join(path, paths.spell(key))
            if self.m.rules.saved_path(below) is not None:
                edge = self._moved[below] = self.m.locate(below, None)
                self._taken.add(edge)
                self._above.update(below[:i] for i, c in enumerate(below) if c == "/")
                if edge is not None:
                    self.m.claims.mark(edge, DONE)
            if is_module_state(like):
                self._find_moves(like, below)

    def level(self, edge: Edge | None, like: Subtree | None, path: str) -> NewContainer:
        """Return the recipe for one module's part of the state dict, including its submodules.

        It has the module's saved entries and those that `rename=` maps into it.
        """
        entry = None if edge is None else self.graph.at(edge)
        index = entry.index if isinstance(entry, NodeRef) else None
        node = self.graph.nodes[index] if index is not None else Node("module", [], [])
        sources = self._sources(index, node, like or Subtree(), path)
        children: Children = {}
        for key, source in sources.items():
            below = paths.join(path, paths.spell(values.encode(key, path)))
            example = (like or {}).get(key)
            saved = None if source is None else self.graph.node(self.graph.at(source))
            if self.m.is_kept_live(below):
                keep_live.keep(self.m, example, source, below)
                if key in (like or ()):
                    children[key] = example
            elif is_module_state(example) and (source is None or saved is not None):
                children[key] = self.level(source, example, below)
            elif saved is not None and saved.kind == "module":
                children[key] = self.level(source, None, below)
            elif source is not None:
                children[key] = self._entry(source, example, below)
        adapter, _ = registry.resolve(Subtree("module"), path)
        assert isinstance(adapter, Rebuildable)
        return NewContainer(adapter, Subtree("module"), Subtree, node.info or {}, children)

    def _sources(
        self, index: int | None, node: Node, like: Subtree, path: str
    ) -> dict[Any, Edge | None]:
        """Map each key of a module's new state to its saved edge, or to `None` if it has none."""
        sources: dict[Any, Edge | None] = {}
        for position, key in enumerate(node.keys or ()):
            child = Edge(index or 0, position)
            if child not in self._taken and not self.omits(child):
                sources[self.value(key)] = child
        for key in like:
            below = paths.join(path, paths.spell(key))
            if below in self._moved:
                sources[key] = self._moved[below]
            elif below in self._above or self.m.is_kept_live(below):
                sources.setdefault(key, None)
            elif key in paths.ADDED and key not in sources:
                self.m.skip_unsaved(below)
            elif self.m.rules.kept and is_module_state(like[key]):
                sources.setdefault(key, None)  # Something in it may be kept.
        return sources

    def _entry(self, edge: Edge, like: object, path: str) -> object:
        """Return the value or recipe for one entry of a state dict. `like` is its live value."""
        if (entry := self.graph.at(edge)) in (ABSENT, LOST):
            self.m.skip_unsaved(path, warn=entry == LOST)
            return like
        adapter, like = try_resolve(like)
        self.m.restored.append(path)
        if isinstance(adapter, ArrayAdapter) and (index := self.graph.array_at(edge)) is not None:
            # The module checks shapes itself, since it may resize its arrays to fit.
            view = adapter.view(like)
            self.m.arrays.pair(like, view, index, path)
            self.filled.setdefault(adapter, []).append(like)
            index = self.converted(arrays.best_copy(self.m, view, index), path)
            arrays.fits(self.m, view, index, path, any_shape=True)
            shape = self.graph.arrays[index].shape
            may_resize = adapter.resizes is Fill.ADOPT and self.m.rules.resizable.covering(path)
            if may_resize and not view.is_sharded and view.shape not in (None, shape):
                self.m.arrays.resized[view.identity] = shape
                self.resized[path[len(self._path) :].lstrip("/")] = like
            return self.new_array(index, like, view.dtype)
        return like if self.graph.at(edge) == CODE else self.build(edge, like, path)


def build_saved(m: MatchState, visit: Visit, edge: Edge, path: str, like: object = None) -> object:
    """Return saved data as a new value, or a recipe for it, without filling any live object."""
    entry = m.graph.at(edge)
    if not isinstance(entry, NodeRef | ArrayRef):
        return m.value(entry, like)
    builder, deferred = shared_builder(m, visit), Deferred()

    def build() -> None:
        deferred.value = builder.build(edge, None, path)

    m.after_walk(build)
    return deferred


def shared_builder(m: MatchState, visit: Visit) -> LikeBuilder:
    """Return a builder whose values are shared with all that the pass has matched or built."""
    builder = LikeBuilder(m, visit)
    builder.has_path_rules = False  # It has no live parts to keep.
    builder.made_nodes, builder.made_arrays = m.made_nodes, m.made_arrays
    return builder


def try_resolve(like: object) -> tuple[Adapter | None, object]:
    """Like `registry.resolve`, but return `(None, None)` for `None` or an untrackable object."""
    if like is None:
        return None, None
    try:
        return registry.resolve(like, "")
    except UnsupportedError:  # It is only an example, and the saved value replaces it.
        return None, None
