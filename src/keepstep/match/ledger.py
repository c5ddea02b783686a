"""What a restore has settled so far, and so what is still pending."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, NodeRef


def reference(obj: Any) -> Callable[[], Any]:
    """A weak reference, or a strong one to an object that allows no other."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj


class MatchedContainer(NamedTuple):
    """A live object that was matched child by child, and so may gain children later."""

    obj: object
    edge: Edge | None
    path: str


class Unclaimed(NamedTuple):
    """A saved edge that no live object has matched, and the opened nodes above it."""

    edge: Edge
    path: str
    above: tuple[int, ...]


@dataclass
class OptimizerPairing:
    """Which saved parameters and groups one live optimizer has been given.

    Attributes:
        owners: By the `id` of a live parameter, its position in the saved optimizer.
        groups: By the position of a live group, that of the saved one.
        settings: The restored settings, to put back after a late scheduler resets them.
        unsure: Whether its model may yet appear, and pair its parameters in another way.
    """

    optimizer: "weakref.ref[Any]"
    owners: dict[int, int] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)
    settings: dict[int, dict[Any, Any]] = field(default_factory=dict)
    unsure: bool = False
    group_count: int = 0

    def order(self) -> list[int | None]:
        """For each live group, the saved one that it has been given."""
        return [self.groups.get(position) for position in range(self.group_count)]

    def copy(self) -> "OptimizerPairing":
        """A copy for a match that may yet fail."""
        return OptimizerPairing(
            self.optimizer, dict(self.owners), dict(self.groups), dict(self.settings)
        )


class Claims:
    """Marks on saved edges. A match makes its own on top of earlier ones."""

    def __init__(self, base: "Claims | None" = None) -> None:
        self._base = base._marks if base else {}
        self._marks: dict[int, dict[int, int]] = {}

    def of(self, node: int) -> dict[int, int]:
        """The marks on a node's edges by position, to read and to write."""
        marks = self._marks.get(node)
        if marks is None:
            marks = self._marks[node] = dict(self._base.get(node, ()))
        return marks

    def mark(self, edge: Edge, state: int) -> None:
        """Raise an edge's mark."""
        marks = self.of(edge.node)
        marks[edge.position] = max(state, marks.get(edge.position, 0))

    def commit(self) -> None:
        """Add these marks to the earlier ones."""
        self._base.update(self._marks)

    def unclaimed(self, graph: SavedGraph) -> Iterator[Unclaimed]:
        """The topmost unclaimed edges, in the order of the graph."""
        seen: set[int] = set()
        stack: list[Unclaimed] = [Unclaimed(ROOT, "", ())]
        taken = self._taken(graph)
        while stack:
            here = stack.pop()
            entry = graph.at(here.edge)
            state = self.of(here.edge.node).get(here.edge.position)
            if state is None:
                if not taken or _has_values(graph.reach(entry, taken)):
                    yield here
            elif state == OPEN and type(entry) is NodeRef and entry.index not in seen:
                seen.add(entry.index)
                marks, above = self.of(entry.index), (*here.above, entry.index)
                count = len(graph.nodes[entry.index].values)
                if len(marks) == count and OPEN not in marks.values():
                    continue
                stack.extend(
                    Unclaimed(Edge(entry.index, position), paths.join(here.path, segment), above)
                    for segment, position in reversed(graph.positions(entry.index).items())
                    if marks.get(position) != DONE
                )

    def unclaimed_arrays(self, graph: SavedGraph) -> list[int]:
        """The arrays under the unclaimed edges."""
        below = (graph.reach(graph.at(edge)) for edge, _, _ in self.unclaimed(graph))
        return [entry.index for entries in below for entry in entries if type(entry) is ArrayRef]

    def pending(self, graph: SavedGraph) -> Iterator[tuple[str, Entry]]:
        """The saved values that no live object has, with their saved paths."""
        taken = self._taken(graph)
        for edge, path, _ in self.unclaimed(graph):
            yield from (leaf for leaf in graph.leaves(graph.at(edge), path) if leaf[1] not in taken)

    def _taken(self, graph: SavedGraph) -> set[Entry]:
        """The nodes and arrays that are claimed whichever path leads to them."""
        taken: set[Entry] = set()
        for node, marks in (self._base | self._marks).items() if graph.by_object else ():
            for position, state in marks.items():
                entry = graph.at(Edge(node, position))
                below = graph.reach(entry) if state == DONE else [entry]
                taken.update(part for part in below if isinstance(part, NodeRef | ArrayRef))
        return taken


def _has_values(entries: Iterator[Entry]) -> bool:
    return any(entry is not None and type(entry) is not NodeRef for entry in entries)


class Overtaken:
    """The live objects that a later restore has given values, which an earlier one leaves alone."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], weakref.ref[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, obj: object, child: str = "") -> None:
        """Note a whole object, or the child of a container that has this path segment."""
        with contextlib.suppress(TypeError):  # Such as a list, which its holder stands for.
            self._known[id(obj), child] = weakref.ref(obj)

    def has(self, obj: object, child: str = "") -> bool:
        """Whether `add` was called for it."""
        known = self._known.get((id(obj), child))
        return known is not None and known() is obj


@dataclass
class Ledger:
    """The outcome of all matches of one restore.

    Attributes:
        restored: The live paths that have had their value, and whether each is worth listing.
        arrays: By `id`, live arrays that have a saved one. Kept only while values are pending.
        optimizers: By the path of a live optimizer, what it has been given.
        weights: By path, the `id` of each restored weight, to tell if it has been replaced.
        rejected: By path, the `id` of a late object that did not fit, and has raised once.
        kept: The `id` of each live array that `keep_live` covers.
        passed_over: The saved arrays that those would have been given.
        lost: The live paths of which the user has been told that the file lacks them.
        overtaken: What later restores have filled while this one was waiting.
    """

    claims: Claims = field(default_factory=Claims)
    restored: dict[str, bool] = field(default_factory=dict)
    arrays: dict[int, tuple[Callable[[], Any], str, int]] = field(default_factory=dict)
    optimizers: dict[str, OptimizerPairing] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    rejected: dict[str, int] = field(default_factory=dict)
    kept: set[int] = field(default_factory=set)
    passed_over: set[int] = field(default_factory=set)
    lost: set[str] = field(default_factory=set)
    overtaken: Overtaken = field(default_factory=Overtaken)

    def saved_array(self, live: Any) -> tuple[str, int] | None:
        """The path at which a live array was restored, and the saved array that it got."""
        known = self.arrays.get(id(live))
        return known[1:] if known is not None and known[0]() is live else None
