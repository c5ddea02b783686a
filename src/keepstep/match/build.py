"""Plans new objects for saved values that have no live object to fill."""

from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

from msgspec import structs

from keepstep.graph import optimizer_helpers, registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    Rebuildable,
    StateAdapter,
    Subtree,
)
from keepstep.graph.columns.pairing import pairs
from keepstep.manifest import columns, paths
from keepstep.manifest.saved import RECORDS, RESTORED_WHOLE, SEQUENCES, Edge, SavedGraph
from keepstep.manifest.schema import CODE, ArrayRef, Key, Node, NodeRef
from keepstep.match.assembly import Assembly
from keepstep.match.plan import Derived, Fetch, NewArray, NewContainer, Plan
from keepstep.runtime.errors import CorruptError


class Builder:
    """Plans the plain data that `keepstep.load` returns. Its methods return values or `Recipe`s.

    A value that was saved once is built once, so shared values stay shared. A subclass can take
    types and devices from live objects, which the methods receive as `like`. Only a builder with a
    `fetch` can build a sequence that was saved as columns.
    """

    def __init__(
        self,
        graph: SavedGraph,
        plan: Plan,
        framework: str | None = None,
        device: object = None,
        fetch: Fetch | None = None,
    ) -> None:
        self.graph, self.plan, self.fetch = graph, plan, fetch
        self.framework, self.device = framework, device
        self.has_path_rules = False  # Whether `stays` may hold for a plain value.
        self.made_nodes: dict[int, object] = {}
        self.made_arrays: dict[int, object] = {}

    def build(self, edge: Edge, like: object, path: str) -> object:
        """Return the value, or a recipe for it, that an edge leads to."""
        entry = self.graph.at(edge)
        if isinstance(entry, ArrayRef):
            return self.array(entry.index, like, path)
        if not isinstance(entry, NodeRef):
            return self.value(entry, like)
        if entry.index in self.made_nodes:
            return self.made_nodes[entry.index]
        return self.node(edge, entry.index, like, path)

    def value(self, stored: Key, like: object = None) -> Any:
        """Decode an immutable value or a key."""
        return values.decode(stored, lambda name: self.find_class(name, like), self.wants)

    def find_class(self, name: str, like: object) -> object:
        """Return the class to use for a stored class name, or `None` to build plain data."""
        return None

    def wants(self, name: str) -> bool:
        """Whether to build objects of a stored type. Another framework's types stay plain data."""
        package, dot, _ = name.partition(".")
        return not dot or self.framework is None or package in ("numpy", self.framework)

    def array(self, index: int, like: object, path: str) -> object:
        """Return the recipe for a saved array."""
        if index not in self.made_arrays:
            self.made_arrays[index] = self.new_array(index)
        return self.made_arrays[index]

    def new_array(
        self, index: int, like: object = None, dtype: str | None = None, *, host: bool = False
    ) -> NewArray:
        """Plan a new array with the values of the saved array `index`.

        It belongs to the framework of `like`, or else the requested framework, or else the one that
        saved it. `dtype` overrides the saved dtype, and `host` ignores the saved device.
        """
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
        self.plan.new_arrays.append(NewArray(adapter, index, info, like, self.device))
        return self.plan.new_arrays[-1]

    def node(self, edge: Edge, index: int, like: object, path: str) -> object:
        """Return the recipe for a saved container or object."""
        node = self.graph.nodes[index]
        if columns.is_columns(node):
            return self.sequence(index, like, path)
        if node.kind not in RESTORED_WHOLE:
            return self.container(index, like, path, self.made_nodes)
        name = str((node.info or {}).get("type", ""))
        adapter = registry.named(name) if name and self.wants(name) else None
        recipe = self.made_nodes[index] = Derived(lambda state: state)
        framework, device = self.framework, self.device
        if isinstance(adapter, Rebuildable):
            recipe.function = partial(adapter.create, None, None, node.info or {})
        elif isinstance(adapter, StateAdapter):
            recipe.function = adapter.create
            if not adapter.holds_user_arrays:
                # `create` needs its arrays just as they were saved.
                self.framework = self.device = None
        recipe.source = self.state(index, None, path)
        self.framework, self.device = framework, device
        return recipe

    def sequence(self, index: int, like: object, path: str) -> NewContainer:
        """Return the recipe for a sequence that was saved as columns."""
        if self.fetch is None:
            raise CorruptError(f"The manifest has columns at {path!r}, where none can be.")
        stored, node = self.fetch.columns(index, path), columns.as_ordinary(self.graph.nodes[index])
        adapter, example, cls = self.container_type(node, like)
        items = [] if example is None else list(adapter.children(example))
        if self.needs_each_item(NodeRef(index), path if items else None):
            stored.expand()
            return self.container(index, like, path, self.made_nodes)
        assembly = Assembly(stored, path)
        recipe = NewContainer(adapter, example, cls, node.info or {}, assembly)
        self.made_nodes[index] = recipe
        for pair in pairs(stored, items, path):
            if pair.fits:
                assembly.imitate(pair)
            else:
                assembly.match_each(pair, lambda live, edge, at: self.build(edge, live, at))
        assembly.finish(self)
        return recipe

    def needs_each_item(self, sequence: NodeRef, live_path: str | None) -> bool:
        """Whether a sequence's columns have to be expanded into ordinary entries.

        `live_path` is the path of the live sequence, or `None` if that has no items.
        """
        return False

    def state(self, index: int, like: object, path: str) -> object:
        """Return the recipe for the state that a saved object's `set_state` is to be given."""
        node = self.graph.nodes[index]
        if (node.info or {}).get("wrapped") and node.values:
            return self.build(Edge(index, 0), like, paths.join(path, "state"))
        return self.container(index, like, path, {})

    def container(
        self, index: int, like: object, path: str, made: dict[int, object]
    ) -> NewContainer:
        """Return the recipe for a node as a container.

        The recipe is added to `made` before its children are built, so that they can refer to it.
        """
        node = self.graph.nodes[index]
        adapter, like, cls = self.container_type(node, like)
        info = self.graph.dotted_info(index) if paths.is_dotted(node) else node.info or {}
        recipe = made[index] = NewContainer(adapter, like, cls, info, [])
        likes: dict[str, tuple[object, object]] = {}
        if like is not None:
            children = adapter.children(like)
            self.graph.number_keys(index, children)
            _, segments, items = values.split(children, adapter.kind, path)
            likes = dict(zip(segments, zip(_keys(children), items, strict=True), strict=True))
        recipe.children = self.children(index, likes, path)
        return recipe

    def container_type(self, node: Node, like: object) -> tuple[Rebuildable, object, object]:
        """Return the adapter, the live example and the class with which to rebuild a container.

        The last two are `None` here. A subclass supplies them.
        """
        kind = node.kind if node.kind in SEQUENCES | RECORDS | {paths.FLAT} else "dict"
        if (kind in SEQUENCES) != (node.keys is None):
            kind = "list" if node.keys is None else "dict"
        adapter = registry.named(kind)
        assert isinstance(adapter, Rebuildable)
        return adapter, None, None

    def children(self, index: int, likes: Mapping[str, tuple[Any, object]], path: str) -> Children:
        """Return the values or recipes for the children of the saved node `index`.

        `likes` maps a path segment to the key and the value of the live child there.
        """
        node = self.graph.nodes[index]
        if (
            node.keys is None
            and all(map(values.is_json_value, node.values))
            and not self.has_path_rules
        ):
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
        """Whether to keep the live value in place of a saved child, as for a function."""
        return self.graph.at(edge) == CODE

    def omits(self, edge: Edge) -> bool:
        """Whether to leave out a saved child, because it belongs to another live object."""
        return False


def keyed(keys: list[Any], items: list[Any], path: str) -> dict[Any, Any]:
    """Build a dict from decoded keys. Raise if two of the keys turn out to be equal."""
    try:
        children = dict(zip(keys, items, strict=True))
    except TypeError:
        raise CorruptError(f"The manifest gives {path!r} a key that cannot be one.") from None
    if len(children) < len(items):
        raise registry.refusal(path, "two of its keys are equal without their classes. Pass like=")
    return children


def _keys(children: Children) -> list[Any]:
    return list(range(len(children)) if isinstance(children, list) else children)


def is_module_state(like: object) -> bool:
    """Whether a live value is one module's part of a nested state dict."""
    return type(like) is Subtree and like.kind == "module"


class Classes:
    """Finds classes by their stored names, without importing anything.

    It knows the classes of live objects, registered classes, and any enum or named tuple that the
    program has defined, since creating one of those runs none of its code. It also knows the plain
    classes in the packages of `owners`, the classes whose attributes are tracked.
    """

    def __init__(self) -> None:
        self.met: set[type] = set()
        self.owners: set[type] = set()
        self.lost: dict[str, None] = {}
        self._found: dict[str, type | None] = {}

    def find(self, name: str) -> type | None:
        """Return the class with a stored name. If there is none, add the name to `lost`."""
        if name not in self._found:
            short = name.rpartition(".")[2]
            candidates = [*registry.subclasses(Enum), *registry.subclasses(tuple), *self.met]
            named = {registry.class_name(c): c for c in candidates if c.__name__ == short}
            self._found[name] = registry.classes.get(name) or named.get(name)
            if self._found[name] is None and self.owners:
                self._found[name] = optimizer_helpers.HelperClasses(self.owners).find(name)
            if self._found[name] is None:
                self.lost[name] = None
        return self._found[name]
