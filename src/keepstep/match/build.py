"""Planning new objects for saved values, where there is no live object to fill."""

from functools import partial
from typing import Any

from msgspec import structs

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    CreatesFromState,
    Rebuildable,
    StateAdapter,
    Subtree,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import OPAQUE, PLAIN, SEQUENCES, Edge, SavedGraph
from keepstep.manifest.schema import CODE, ArrayRef, Key, Node, NodeRef
from keepstep.match.plan import Derived, NewArray, NewContainer, Plan
from keepstep.runtime.errors import CorruptError


class Builder:
    """Turns saved entries into recipes for plain data, as `load` gives it.

    What was saved once is made once. A subclass can type and place things as live ones are.
    """

    def __init__(
        self, graph: SavedGraph, plan: Plan, framework: str | None = None, device: Any = None
    ) -> None:
        self.graph, self.plan = graph, plan
        self.framework, self.device = framework, device
        self.selective = False  # Whether `stays` may hold for a plain value.
        self.made_nodes: dict[int, Any] = {}
        self.made_arrays: dict[int, Any] = {}

    def build(self, edge: Edge, like: Any, path: str) -> Any:
        """The value or the recipe for what an edge leads to."""
        entry = self.graph.at(edge)
        if isinstance(entry, ArrayRef):
            return self.array(entry.index, like, path)
        if not isinstance(entry, NodeRef):
            return self.value(entry, like)
        if entry.index in self.made_nodes:
            return self.made_nodes[entry.index]
        return self.node(edge, entry.index, like, path)

    def value(self, stored: Key, like: Any = None) -> Any:
        """An immutable value, or a key."""
        return values.decode(stored, lambda name: self.find_class(name, like), self.wants)

    def find_class(self, name: str, like: Any) -> Any:
        """The class to use for a stored name, or `None` for plain data."""
        return None

    def wants(self, name: str) -> bool:
        """Whether to make objects of a stored type. Those of another framework stay data."""
        package, dot, _ = name.partition(".")
        return not dot or self.framework is None or package in ("numpy", self.framework)

    def array(self, index: int, like: Any, path: str) -> Any:
        """The recipe for an array."""
        if index not in self.made_arrays:
            self.made_arrays[index] = self.new_array(index)
        return self.made_arrays[index]

    def new_array(
        self, index: int, like: Any = None, dtype: str | None = None, *, host: bool = False
    ) -> NewArray:
        """Plan an array of the framework of `like`, the one asked for, or the one saved."""
        info = self.graph.arrays[index]
        if self.framework is not None:
            info = structs.replace(info, origin=self.framework, role="", device="")
        adapter: Adapter | None
        if like is not None:
            adapter, like = registry.resolve(like, info.key)
        else:
            adapter = registry.named(info.origin)
        if not isinstance(adapter, ArrayAdapter) or not adapter.supports(info.dtype):
            adapter, like = registry.named("numpy"), None
            assert isinstance(adapter, ArrayAdapter)
        if dtype is not None or host:
            info = structs.replace(
                info, dtype=dtype or info.dtype, device="" if host else info.device
            )
        self.plan.fresh.append(NewArray(adapter, index, info, like, self.device))
        return self.plan.fresh[-1]

    def node(self, edge: Edge, index: int, like: Any, path: str) -> Any:
        """The recipe for a container or an object."""
        node = self.graph.nodes[index]
        if node.kind not in OPAQUE:
            return self.container(index, like, path, self.made_nodes)
        name = str((node.info or {}).get("type", ""))
        adapter = registry.named(name) if name and self.wants(name) else None
        recipe = self.made_nodes[index] = Derived(lambda state: state)
        framework, device = self.framework, self.device
        if isinstance(adapter, Rebuildable):
            recipe.function = partial(adapter.create, None, None, node.info or {})
        elif isinstance(adapter, StateAdapter):
            if isinstance(adapter, CreatesFromState):
                recipe.function = adapter.create
            if not adapter.holds_user_arrays:
                self.framework = self.device = None  # Its parts are as it wrote them.
        recipe.source = self.state(index, None, path)
        self.framework, self.device = framework, device
        return recipe

    def state(self, index: int, like: Any, path: str) -> Any:
        """The recipe for a node's children as the state of an opaque object."""
        node = self.graph.nodes[index]
        if (node.info or {}).get("wrapped") and node.values:
            return self.build(Edge(index, 0), like, paths.join(path, "state"))
        return self.container(index, like, path, {})

    def container(self, index: int, like: Any, path: str, made: dict[int, Any]) -> NewContainer:
        """The recipe for a node as a container, noted in `made` before its children are."""
        node = self.graph.nodes[index]
        adapter, like, cls = self.container_type(node, like)
        info = self.graph.dotted_info(index) if paths.is_dotted(node) else node.info or {}
        recipe = made[index] = NewContainer(adapter, like, cls, info, [])
        likes: dict[str, tuple[Any, Any]] = {}
        if like is not None:
            children = adapter.children(like)
            self.graph.number_keys(index, children)
            _, segments, items = values.split(children, adapter.kind, path)
            likes = dict(zip(segments, zip(_keys(children), items, strict=True), strict=True))
        recipe.children = self.children(index, likes, path)
        return recipe

    def container_type(self, node: Node, like: Any) -> tuple[Rebuildable, Any, Any]:
        """The adapter, the live example and the class with which to make a container."""
        kind = node.kind if node.kind in PLAIN - OPAQUE else "dict"
        if (kind in SEQUENCES) != (node.keys is None):
            kind = "list" if node.keys is None else "dict"
        adapter = registry.named(kind)
        assert isinstance(adapter, Rebuildable)
        return adapter, None, None

    def children(self, index: int, likes: dict[str, tuple[Any, Any]], path: str) -> Children:
        """Recipes for a node's children. `likes` has live keys and values by their segment."""
        node = self.graph.nodes[index]
        if node.keys is None and all(map(values.stands_as_is, node.values)) and not self.selective:
            return list(node.values)
        if paths.is_dotted(node):
            named = {k: edge for k, edge in self.graph.dotted_names(index) if not self.omits(edge)}
            examples, built = dict(likes.values()), {}
            for key, edge in named.items():
                below = paths.join(path, paths.spell(key))
                if not self.stays(edge, below):
                    built[key] = self.build(edge, examples.get(key), below)
                elif key in examples:
                    built[key] = examples[key]
            return built
        keys, items = [], []
        for position, segment in enumerate(paths.segments_of(node)):
            edge, below = Edge(index, position), paths.join(path, segment)
            if self.omits(edge):
                continue
            stays = self.stays(edge, below)
            if stays and node.keys is not None and segment not in likes:
                continue
            key, like = likes.get(segment, (None, None))
            if node.keys is not None:
                keys.append(key if segment in likes else self.value(node.keys[position]))
            items.append(like if stays else self.build(edge, like, below))
        return items if node.keys is None else keyed(keys, items, path)

    def stays(self, edge: Edge, path: str) -> bool:
        """Whether the live counterpart of a saved child stays, as a function does."""
        return self.graph.at(edge) == CODE

    def omits(self, edge: Edge) -> bool:
        """Whether a saved child belongs to some other live object."""
        return False


def keyed(keys: list[Any], items: list[Any], path: str) -> dict[Any, Any]:
    """A dict of rebuilt keys, none of which may hide another."""
    try:
        children = dict(zip(keys, items, strict=True))
    except TypeError:
        raise CorruptError(f"The manifest gives {path!r} a key that cannot be one.") from None
    if len(children) < len(items):
        raise registry.refusal(path, "two of its keys are equal without their classes. Pass like=")
    return children


def _keys(children: Children) -> list[Any]:
    return list(range(len(children)) if isinstance(children, list) else children)


def is_level(like: Any) -> bool:
    """Whether a live example is one level of a module's own state dict."""
    return type(like) is Subtree and like.kind == "module"
