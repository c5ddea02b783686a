"""Finding one's way around a saved object graph."""

import re
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from enum import IntFlag
from math import prod

from msgspec import Struct, structs

from keepstep.manifest import dtypes, notes, paths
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
# Kinds that are only data, and so can be made without a live object to fill.
PLAIN = SEQUENCES | RECORDS | {"dict", paths.FLAT, "data"}
# Kinds whose children belong together, and are handed over as one.
OPAQUE = frozenset({"object", "data"})
# The signature of an optimizer node whose slots are gradients.
GRADIENTS = "keepstep.Gradients"


class Holds(IntFlag):
    """What there is in a part of a graph, beside simple values."""

    NOTHING = 0
    ARRAYS = 1
    OBJECTS = 2  # Weights, modules, optimizers: things that only their owner can make.


class Edge(Struct, frozen=True, gc=False):
    """A place in the saved graph: a node, and a position among its children."""

    node: int
    position: int


ROOT, METADATA = Edge(-1, 0), Edge(-1, 1)

# How a restore has claimed an edge: to be matched child by child, or whole.
OPEN, DONE = 1, 2


def size_of(info: ArrayInfo) -> int:
    """An array's size in bytes."""
    return prod(info.shape) * dtypes.get(info.dtype).size


def optimizer_parts(optimizer: Node, nodes: list[Node]) -> tuple[Node, Node]:
    """The nodes with an optimizer's groups and with its slots."""
    children = dict(zip(optimizer.keys or (), optimizer.values, strict=True))
    groups, state = children["param_groups"], children["state"]
    assert type(groups) is NodeRef
    assert type(state) is NodeRef
    return nodes[groups.index], nodes[state.index]


def children_of(node: Node, path: str) -> list[tuple[str, Entry]]:
    """The path and the entry of each child of the node at `path`."""
    below = zip(paths.segments_of(node), node.values, strict=True)
    return [(paths.join(path, segment), child) for segment, child in below]


class SavedGraph:
    """The graph of a validated manifest.

    Attributes:
        by_object: Whether a value that several paths lead to needs only one of them claimed.
    """

    def __init__(self, body: Body) -> None:
        # The root hangs from a node of its own, at index -1, so that it is an edge like any.
        self.nodes = [*body.nodes, Node("list", [body.root, body.metadata])]
        self.arrays = body.arrays
        self._positions: dict[int, dict[str, int]] = {}
        self._holds: dict[int, Holds] = {}
        root = self.node(body.root)
        self.by_object = root is not None and paths.BY_OBJECT in (root.info or ())

    def at(self, edge: Edge) -> Entry:
        """What an edge leads to."""
        return self.nodes[edge.node].values[edge.position]

    def node(self, entry: Entry) -> Node | None:
        """The node that an entry refers to, if it refers to one."""
        return self.nodes[entry.index] if type(entry) is NodeRef else None

    def array_at(self, edge: Edge) -> int | None:
        """The array that an edge leads to, if it leads to one."""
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

    def inside_box(self, edge: Edge, key: str) -> Edge | None:
        """If an edge leads to a node that has this key and no other, the edge to its child."""
        entry = self.at(edge)
        is_box = type(entry) is NodeRef and self.nodes[entry.index].keys == [key]
        return Edge(entry.index, 0) if is_box and type(entry) is NodeRef else None

    def route(self, path: str, start: Edge = ROOT) -> list[Edge] | None:
        """The edges that a path follows, `start` first, or `None` if it leads nowhere."""
        route, rest = [start], path
        while rest:
            entry = self.at(route[-1])
            if type(entry) is not NodeRef:
                return None
            # A flat name may have slashes of its own, and the longest that exists wins.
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
        """The rest of each flat name that a path ends in the middle of."""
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
        self, node: int, noted: notes.Notes | None = None
    ) -> Iterator[tuple[str, Edge]]:
        """The keys of the state dict that a node stands for, each with its edge.

        What its modules have noted is added to `noted`.
        """
        seen = {node}

        def below(index: int, prefix: str) -> Iterator[tuple[str, Edge]]:
            if noted is not None:
                noted[prefix[:-1]] = notes.of_module(self.nodes[index].info or {})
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
        """The `info` that such a state dict would have if it had been saved as a dict."""
        noted: notes.Notes = {}
        deque(self.dotted_names(node, noted), maxlen=0)
        return notes.dict_info(noted)

    def replace(self, edge: Edge, entry: Entry) -> None:
        """Have an edge lead somewhere else. The body that the graph was made from stays."""
        values = list(self.nodes[edge.node].values)
        values[edge.position] = entry
        self.nodes[edge.node] = structs.replace(self.nodes[edge.node], values=values)

    def add_node(self, node: Node) -> NodeRef:
        """Append a node. The body that the graph was made from does not get it."""
        self.nodes.insert(-1, node)
        return NodeRef(len(self.nodes) - 2)

    @contextmanager
    def growing(self) -> Iterator[list[Node]]:
        """A block with a list of the nodes, to which more can be appended."""
        nodes = self.nodes[:-1]
        count = len(nodes)
        yield nodes
        self.nodes[-1:-1] = nodes[count:]

    def set_node(self, index: int, node: Node) -> None:
        """Replace a node by one whose children begin with the same ones."""
        self.nodes[index] = node
        self._positions.pop(index, None)

    def number_keys(self, index: int, live: object) -> None:
        """Turn keys back into numbers, if a format has made text of them and the live ones are."""
        node = self.nodes[index]
        if paths.TEXT_KEYS not in (node.info or ()) or not isinstance(live, dict):
            return
        if set(map(type, live)) == {int} and all(
            re.fullmatch("0|-?[1-9][0-9]{0,17}", str(k)) for k in node.keys or ()
        ):
            keys: list[Key] = [int(str(key)) for key in node.keys or ()]
            self.set_node(index, structs.replace(node, keys=keys))

    def reach(self, entry: Entry, avoid: Container[Entry] = ()) -> Iterator[Entry]:
        """The entry and all that can be reached from it, each node once."""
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
        """Whether arrays, objects or neither can be reached from an entry."""
        if type(entry) is NodeRef and entry.index in self._holds:
            return self._holds[entry.index]
        arrays = objects = False
        for part in self.reach(entry):
            if type(part) is ArrayRef:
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
        self, entry: Entry, path: str = "", enter: Callable[[NodeRef], bool] | None = None
    ) -> Iterator[tuple[str, Entry]]:
        """The paths and entries of all that ends a branch, depth first.

        A node is entered once, at the first path to it. One for which `enter` is false ends
        its branch, and is given at each path to it.
        """
        seen: set[int] = set()
        stack = [(path, entry)]
        while stack:
            path, entry = stack.pop()
            if type(entry) is not NodeRef or (enter is not None and not enter(entry)):
                yield path, entry
            elif entry.index not in seen:
                seen.add(entry.index)
                stack.extend(reversed(children_of(self.nodes[entry.index], path)))

    def leaves(self, entry: Entry, path: str) -> Iterator[tuple[str, Entry]]:
        """What a person would call the values under an entry, with their paths.

        An opaque object is one value, and so is a list or a dict of simple values.
        """
        for below, leaf in self.walk(entry, path, self._has_parts):
            node = self.node(leaf)
            no_slots = node is not None and node.kind == paths.FLAT and not node.values
            if leaf not in (None, ABSENT, CODE, LOST, UNBUILT, UNMAPPED) and not no_slots:
                yield below, leaf

    def _has_parts(self, ref: NodeRef) -> bool:
        kind = self.nodes[ref.index].kind
        return kind not in OPAQUE and (kind not in PLAIN or bool(self.holds(ref)))
