"""Records what a restore has done so far, which determines the saved values that are still pending.

A restore works in *passes*. The first is the restore itself, and each later pass delivers pending
values to objects that have appeared since. A saved value is *claimed* once a live object is matched
with it.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, PLAIN, ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, NodeRef


def reference(obj: object) -> Callable[[], object]:
    """Return a weak reference to an object, or a strong one if its type allows no other."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj


class MatchedContainer(NamedTuple):
    """A live object that was matched child by child, and may gain more children later."""

    obj: object
    edge: Edge | None
    path: str


class Unclaimed(NamedTuple):
    """A saved edge that no live object has matched. `above` has the indices of its ancestors."""

    edge: Edge
    path: str
    above: tuple[int, ...]

    def values(self, graph: SavedGraph) -> Iterator[tuple[str, Entry]]:
        """Return the path and the entry of each value below the edge.

        A cycle that leads back to an ancestor has none.
        """
        return graph.leaves(graph.at(self.edge), self.path, self.above)


@dataclass
class OptimizerPairing:
    """Records which saved parameter and group each of a live optimizer's corresponds to.

    Attributes:
        owners: Each live parameter's position in the saved optimizer, by the parameter's `id`.
        groups: Each live group's position in the saved optimizer, by its live position.
        settings: The restored settings, to apply again if a scheduler is created later and resets
            them.
        unsure: Whether the pairing is a guess, which may change if the model appears later.
    """

    optimizer: "weakref.ref[object]"
    owners: dict[int, int] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)
    settings: dict[int, dict[Any, object]] = field(default_factory=dict)
    unsure: bool = False
    group_count: int = 0

    def order(self) -> list[int | None]:
        """Return, for each live group, the position of the saved group that it was paired with."""
        return [self.groups.get(position) for position in range(self.group_count)]

    def copy(self) -> "OptimizerPairing":
        """Return a copy for a pass to change, since the pass may still fail."""
        return OptimizerPairing(
            self.optimizer, dict(self.owners), dict(self.groups), dict(self.settings)
        )


class Claims:
    """Records which saved edges have been matched with live objects.

    An edge is marked `OPEN` if its children are matched one by one, and `DONE` if everything under
    it is accounted for. Each pass has its own `Claims` on top of `base`, which has the marks of the
    earlier passes, and commits its marks to `base` only if it succeeds.
    """

    def __init__(self, base: "Claims | None" = None) -> None:
        self._base = base._marks if base else {}
        self._marks: dict[int, dict[int, int]] = {}

    def of(self, node: int) -> dict[int, int]:
        """Return the marks on a node's edges by position. The caller may change the dict."""
        marks = self._marks.get(node)
        if marks is None:
            marks = self._marks[node] = dict(self._base.get(node, ()))
        return marks

    def mark(self, edge: Edge, state: int) -> None:
        """Mark an edge as `OPEN` or `DONE`. An edge that is already `DONE` stays so."""
        marks = self.of(edge.node)
        marks[edge.position] = max(state, marks.get(edge.position, 0))

    def commit(self) -> None:
        """Add this pass's marks to those of the earlier passes."""
        self._base.update(self._marks)

    def unclaimed(
        self, graph: SavedGraph, start: Edge = ROOT, path: str = ""
    ) -> Iterator[Unclaimed]:
        """Yield the topmost edges from `start` on that have no mark, in the order of the graph."""
        seen: set[int] = set()
        stack: list[Unclaimed] = [Unclaimed(start, path, ())]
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
        """Return the indices of the saved arrays under the unclaimed edges."""
        below = (graph.reach(graph.at(edge)) for edge, _, _ in self.unclaimed(graph))
        return [entry.index for entries in below for entry in entries if type(entry) is ArrayRef]

    def pending(self, graph: SavedGraph) -> Iterator[tuple[str, Entry]]:
        """Yield the path and the entry of each saved value that no live object has claimed.

        An empty list or dict is left out, although an object that appears there is still emptied.
        """
        taken = self._taken(graph)
        for unclaimed in self.unclaimed(graph):
            for path, entry in unclaimed.values(graph):
                node = graph.node(entry)
                is_empty = node is not None and node.kind in PLAIN and not node.values
                if entry not in taken and not is_empty:
                    yield path, entry

    def _taken(self, graph: SavedGraph) -> set[Entry]:
        """For a TensorFlow checkpoint, return the nodes and arrays that are claimed at any path.

        They count as claimed at all their other paths too. For other checkpoints the set is empty.
        """
        taken: set[Entry] = set()
        for node, marks in (self._base | self._marks).items() if graph.by_object else ():
            for position, state in marks.items():
                entry = graph.at(Edge(node, position))
                below = graph.reach(entry) if state == DONE else [entry]
                taken.update(part for part in below if isinstance(part, NodeRef | ArrayRef))
        return taken


def _has_values(entries: Iterator[Entry]) -> bool:
    return any(entry is not None and type(entry) is not NodeRef for entry in entries)


class NewerRestores:
    """The live objects that a newer restore has filled, which an older one must not overwrite.

    If two open restores reach the same object, the newer one wins, whichever gets there first.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], weakref.ref[object]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, obj: object, child: str = "") -> None:
        """Record an object, or just its child with the given path segment."""
        # A list has no weak references. Its parent is recorded instead.
        with contextlib.suppress(TypeError):
            self._known[id(obj), child] = weakref.ref(obj)

    def has(self, obj: object, child: str = "") -> bool:
        """Whether `add` has recorded this object or child."""
        known = self._known.get((id(obj), child))
        return known is not None and known() is obj


@dataclass
class Ledger:
    """The outcome of all passes of one restore.

    Attributes:
        restored: The live paths that have been restored, each with whether `RestoreStatus` lists
            it.
        arrays: The restored live arrays by `id`, each with its path and its saved array. They are
            recorded only while values are pending.
        wrappers: For each restored wrapper such as a Keras variable, its `id` by the
            `View.identity` that it shares with the array inside. An optimizer may hold either.
        optimizers: The pairing of each live optimizer, by its path.
        weights: The `id` of each restored weight, by path. A different `id` at that path later
            shows that the user has replaced the weight.
        rejected: The `id` of each object that was created after the restore and did not fit, by
            path. Later passes skip it, so that its mismatch is raised only once.
        kept: The `id` of each live array that `keep_live` covers.
        skipped_arrays: The saved arrays that were skipped because of `keep_live`.
        newer_restores: The objects that newer restores have filled while this one had pending
            values.
        divided: The paths of the objects that take only their own keys of a saved state dict,
            because other ranks take the rest.
    """

    claims: Claims = field(default_factory=Claims)
    restored: dict[str, bool] = field(default_factory=dict)
    arrays: dict[int, tuple[Callable[[], object], str, int]] = field(default_factory=dict)
    wrappers: dict[Hashable, int] = field(default_factory=dict)
    optimizers: dict[str, OptimizerPairing] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    rejected: dict[str, int] = field(default_factory=dict)
    kept: set[int] = field(default_factory=set)
    skipped_arrays: set[int] = field(default_factory=set)
    newer_restores: NewerRestores = field(default_factory=NewerRestores)
    divided: set[str] = field(default_factory=set)

    def saved_array(self, live: object) -> tuple[str, int] | None:
        """Return the path and the saved array's index for a restored live array, or else `None`."""
        known = self.arrays.get(id(live))
        if known is not None and known[0]() is live:
            return known[1:]
        # A wrapper keeps its array alive, so no other object can have that array's `id`.
        known = self.arrays.get(self.wrappers.get(id(live), 0))
        return known[1:] if known is not None and known[0]() is not None else None
