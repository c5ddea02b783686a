"""Navigating a saved object graph.

A *node* is a container or an object. An *entry* is one of its children: a plain value, or a
reference to an array or to another node. An *edge* is the place where a node holds an entry.
"""

import functools
import re
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from enum import IntFlag
from math import prod

from msgspec import Struct, field, structs

from keepstep.manifest import columns, dtypes, module_metadata, paths
from keepstep.manifest.schema import (
    ABSENT,
    CODE,
    LOST,
    UNBUILT,
    UNMAPPED,
    ArrayInfo,
    ArrayRef,
    Body,
    Entry,
    Key,
    Node,
    NodeRef,
)

SEQUENCES = frozenset({"list", "tuple", "deque"})
RECORDS = frozenset({"namedtuple", "dataclass"})
# Node kinds that are plain data, and so can be created without a live object to restore into.
PLAIN = SEQUENCES | RECORDS | {"dict", paths.FLAT, "data", columns.COLUMNS, columns.COLUMN}
# Node kinds whose children are restored together, as for a state_dict-style object.
RESTORED_WHOLE = frozenset({"object", "data"})
# The signature of an optimizer node whose per-parameter state is gradients.
GRADIENTS = "keepstep.Gradients"


class Holds(IntFlag):
    """What a part of a graph contains, apart from simple values."""

    NOTHING = 0
    ARRAYS = 1
    OBJECTS = 2  # Weights, modules and optimizers, which only the user's code can create.


class Edge(Struct, frozen=True, gc=False):
    """A place in the saved graph: a node's index, and a position among that node's children."""

    node: int
    position: int


ROOT, METADATA = Edge(-1, 0), Edge(-1, 1)

# The marks that a restore puts on an edge: `OPEN` if its children are matched one by one, and
# `DONE` if everything under it is accounted for.
OPEN, DONE = 1, 2


def size_of(info: ArrayInfo) -> int:
    """An array's size in bytes."""
    return prod(info.shape) * dtypes.get(info.dtype).size


def optimizer_parts(optimizer: Node, nodes: list[Node]) -> tuple[Node, Node]:
    """Return the `param_groups` node and the `state` node of a saved optimizer."""
    children = dict(zip(optimizer.keys or (), optimizer.values, strict=True))
    groups, state = children["param_groups"], children["state"]
    assert type(groups) is NodeRef
    assert type(state) is NodeRef
    return nodes[groups.index], nodes[state.index]


def children_of(node: Node, path: str) -> list[tuple[str, Entry]]:
    """The path and the entry of each child of the node at `path`."""
    below = zip(paths.segments_of(node), node.values, strict=True)
    return [(paths.join(path, segment), child) for segment, child in below]


class JoinedBody(Body):
    """The graphs of several ranks, joined for a restore. It is never stored.

    Attributes:
        unmarked_shards: The path of each array that differed between ranks although training needs
            one value for it, by the array's index.
    """

    unmarked_shards: dict[int, str] = field(default_factory=dict)


class SavedGraph:
    """The graph of a validated manifest.

    Attributes:
        by_object: Whether a value with several paths counts as restored once any one of them is, as
            in TensorFlow's checkpoints.
        unmarked_shards: As in `JoinedBody`. These arrays must not be restored or exported.
    """

    def __init__(self, body: Body) -> None:
        # The root and the metadata are children of an extra node at index -1, so that they can be
        # addressed by an `Edge` like any other entry.
        self.nodes = [*body.nodes, Node("list", [body.root, body.metadata])]
        self.arrays = body.arrays
        self.unmarked_shards = body.unmarked_shards if isinstance(body, JoinedBody) else {}
        self._positions: dict[int, dict[str, int]] = {}
        self._holds: dict[int, Holds] = {}
        self._copies: dict[int, Node] = {}
        root = self.node(body.root)
        self.by_object = root is not None and paths.BY_OBJECT in (root.info or ())

    def at(self, edge: Edge) -> Entry:
        """Return the entry that an edge leads to."""
        return self.nodes[edge.node].values[edge.position]

    @functools.cached_property
    def masters(self) -> dict[int, int]:
        """The index of each weight's master copy in an optimizer's state, by the weight's index."""
        found: dict[int, int] = {}
        for node in [node for node in self.nodes if node.owners]:
            state = optimizer_parts(node, self.nodes)[1]
            slots = dict(zip(state.keys or (), map(self.node, state.values), strict=True))
            for owner in node.owners or ():
                own = slots.get(owner.slots)
                if owner.array is not None and own and paths.MASTER_WEIGHT in (own.keys or ()):
                    master = own.values[(own.keys or []).index(paths.MASTER_WEIGHT)]
                    found |= {owner.array: master.index} if type(master) is ArrayRef else {}
        return found

    def node(self, entry: Entry) -> Node | None:
        """The node that an entry refers to, if it refers to one."""
        return self.nodes[entry.index] if type(entry) is NodeRef else None

    def array_at(self, edge: Edge) -> int | None:
        """Return the index of the array that an edge leads to, or `None` for anything else."""
        entry = self.at(edge)
        return entry.index if type(entry) is ArrayRef else None

    def positions(self, node: int) -> dict[str, int]:
        """The position of each of a node's children, by its path segment."""
        found = self._positions.get(node)
        if found is None:
            found = {s: i for i, s in enumerate(paths.segments_of(self.nodes[node]))}
            self._positions[node] = found
        return found

    def child(self, node: int, segment: str) -> Edge | None:
        """The edge from a node to the child with that segment."""
        position = self.positions(node).get(segment)
        return None if position is None else Edge(node, position)

    def only_child(self, edge: Edge, key: str) -> Edge | None:
        """If `edge` leads to a node whose only key is `key`, return the edge to that child."""
        entry = self.at(edge)
        is_wrapper = type(entry) is NodeRef and self.nodes[entry.index].keys == [key]
        return Edge(entry.index, 0) if is_wrapper and type(entry) is NodeRef else None

    def route(self, path: str, start: Edge = ROOT) -> list[Edge] | None:
        """Return the edges along a path, `start` first, or `None` if the path does not exist."""
        route, rest = [start], path
        while rest:
            entry = self.at(route[-1])
            if type(entry) is not NodeRef:
                return None
            # A flat name may itself contain slashes. The longest name that exists is used.
            flat = self.nodes[entry.index].kind == paths.FLAT
            segment = rest if flat else rest.partition("/")[0]
            joint = "." if paths.is_dotted(self.nodes[entry.index]) else "/"
            while (edge := self.child(entry.index, segment)) is None:
                if joint not in segment:
                    return None
                segment = segment.rpartition(joint)[0]
            route.append(edge)
            rest = rest[len(segment) + 1 :]
        return route

    def flat_names_under(self, prefix: str) -> dict[str, Edge]:
        """Find the keys with slashes that start with `prefix`, when `prefix` is no node of its own.

        For the key `dense/kernel` of a flat node and the prefix `dense`, this returns `{"kernel":
        edge}`.
        """
        above = prefix
        while (route := self.route(above)) is None:
            above = above.rpartition("/")[0]
        entry, start = self.at(route[-1]), prefix[len(above) :].lstrip("/") + "/"
        if above == prefix or type(entry) is not NodeRef:
            return {}
        return {
            name.removeprefix(start): Edge(entry.index, position)
            for name, position in self.positions(entry.index).items()
            if name.startswith(start) and self.nodes[entry.index].kind == paths.FLAT
        }

    def dotted_names(
        self, node: int, metadata: module_metadata.MetadataByPrefix | None = None
    ) -> Iterator[tuple[str, Edge]]:
        """Yield the dotted keys of the state dict that a node was built from, each with its edge.

        If `metadata` is given, the metadata of each module is added to it.
        """
        seen = {node}

        def below(index: int, prefix: str) -> Iterator[tuple[str, Edge]]:
            if metadata is not None:
                metadata[prefix[:-1]] = module_metadata.of_module(self.nodes[index].info or {})
            for position, key in enumerate(self.nodes[index].keys or ()):
                entry = self.nodes[index].values[position]
                info = (child := self.node(entry)) and child.info
                inner = info and info.get(paths.DOTTED) == paths.INNER
                if inner and type(entry) is NodeRef and entry.index not in seen:
                    seen.add(entry.index)
                    yield from below(entry.index, f"{prefix}{key}.")
                else:
                    yield f"{prefix}{key}", Edge(index, position)

        return below(node, "")

    def dotted_info(self, node: int) -> dict[str, Key]:
        """Return the `info` that a nested state dict would have if it had been saved as a dict."""
        metadata: module_metadata.MetadataByPrefix = {}
        deque(self.dotted_names(node, metadata), maxlen=0)
        return module_metadata.dict_info(metadata)

    def replace(self, edge: Edge, entry: Entry) -> None:
        """Point an edge at another entry. The original `Body` is not modified."""
        node = self.nodes[edge.node]
        if self._copies.get(edge.node) is not node:  # Copy it once, however many children change.
            node = structs.replace(node, values=list(node.values))
            self.nodes[edge.node] = self._copies[edge.node] = node
        node.values[edge.position] = entry

    def add_node(self, node: Node) -> NodeRef:
        """Append a node and return a reference to it. The original `Body` is not modified."""
        self.nodes.insert(-1, node)
        return NodeRef(len(self.nodes) - 2)

    @contextmanager
    def growing(self) -> Iterator[list[Node]]:
        """Yield a list of the nodes. Nodes that the block appends to it are added to the graph."""
        nodes = self.nodes[:-1]
        count = len(nodes)
        yield nodes
        self.nodes[-1:-1] = nodes[count:]

    def set_node(self, index: int, node: Node) -> None:
        """Replace a node. The new node must keep the existing children at their positions."""
        self.nodes[index] = node
        self._positions.pop(index, None)

    def number_keys(self, index: int, live: object) -> None:
        """Convert keys that a format stored as strings back to integers, if `live` has int keys."""
        node = self.nodes[index]
        if paths.TEXT_KEYS not in (node.info or ()) or not isinstance(live, dict):
            return
        if set(map(type, live)) == {int} and all(
            re.fullmatch("0|-?[1-9][0-9]{0,17}", str(k)) for k in node.keys or ()
        ):
            keys: list[Key] = [int(str(key)) for key in node.keys or ()]
            self.set_node(index, structs.replace(node, keys=keys))

    def reach(self, entry: Entry, avoid: Container[Entry] = ()) -> Iterator[Entry]:
        """Yield an entry and its descendants, each node once, skipping the entries in `avoid`."""
        seen: set[int] = set()
        stack = [entry]
        while stack:
            entry = stack.pop()
            if entry in avoid:
                continue
            if type(entry) is NodeRef:
                if entry.index in seen:
                    continue
                seen.add(entry.index)
                stack.extend(reversed(self.nodes[entry.index].values))
            yield entry

    def holds(self, entry: Entry) -> Holds:
        """Return whether arrays, objects, both or neither can be reached from an entry."""
        if type(entry) is NodeRef and entry.index in self._holds:
            return self._holds[entry.index]
        arrays = objects = False
        for part in self.reach(entry):
            if type(part) is ArrayRef and not columns.holds_values(self.arrays[part.index]):
                arrays, objects = True, objects or bool(self.arrays[part.index].role)
            elif type(part) is NodeRef:
                objects = objects or self.nodes[part.index].kind not in PLAIN
            if arrays and objects:
                break
        found = Holds(arrays * Holds.ARRAYS.value | objects * Holds.OBJECTS.value)
        if type(entry) is NodeRef:
            self._holds[entry.index] = found
        return found

    def walk(
        self,
        entry: Entry,
        path: str = "",
        enter: Callable[[NodeRef], bool] | None = None,
        above: Iterable[int] = (),
    ) -> Iterator[tuple[str, Entry]]:
        """Yield the path and the entry of each leaf below an entry, depth first.

        Each node is entered only once, at the first path to it. A node for which `enter` returns
        false counts as a leaf, and is yielded at every path to it. The nodes with the indices
        `above` are not entered.
        """
        seen = set(above)
        stack = [(path, entry)]
        while stack:
            path, entry = stack.pop()
            if type(entry) is not NodeRef or (enter is not None and not enter(entry)):
                yield path, entry
            elif entry.index not in seen:
                seen.add(entry.index)
                stack.extend(reversed(children_of(self.nodes[entry.index], path)))

    def leaves(
        self, entry: Entry, path: str, above: Iterable[int] = ()
    ) -> Iterator[tuple[str, Entry]]:
        """Yield the values below an entry, with their paths, as they are reported to users.

        A state_dict-style object counts as one value, and so do columns, and a list or a dict of
        simple values. `None` and placeholders are left out. So is what lies below the nodes
        `above`.
        """
        for below, leaf in self.walk(entry, path, self._has_parts, above):
            node = self.node(leaf)
            is_empty_state = node is not None and node.kind == paths.FLAT and not node.values
            if leaf not in (None, ABSENT, CODE, LOST, UNBUILT, UNMAPPED) and not is_empty_state:
                yield below, leaf

    def _has_parts(self, ref: NodeRef) -> bool:
        """Whether `leaves` reports a node's children separately, and not the node as one value."""
        kind = self.nodes[ref.index].kind
        is_whole = kind in RESTORED_WHOLE or kind == columns.COLUMNS
        return not is_whole and (kind not in PLAIN or bool(self.holds(ref)))
