"""Matching live objects with a saved graph, by path. The result is a plan; nothing changes."""

import copy
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from keepstep.graph import live, registry
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    ContainerAdapter,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, Edge, Holds, SavedGraph
from keepstep.manifest.schema import UNBUILT, UNMAPPED, ArrayRef, Entry, NodeRef
from keepstep.match import containers, objects, optimizers, report
from keepstep.match.arrays import ArrayMatcher, is_number
from keepstep.match.build_like import LikeBuilder
from keepstep.match.classes import Classes
from keepstep.match.ledger import Claims, Ledger, MatchedContainer, OptimizerPairing
from keepstep.match.plan import Deferred, Fetch, Plan
from keepstep.match.report import Missing, Problem
from keepstep.match.rules import NOWHERE, Rules
from keepstep.match.schedulers import SchedulerState


@dataclass(slots=True)
class _Visit:
    obj: Any
    entry: Entry
    edge: Edge | None
    path: str
    result: Any


class Matcher:
    """One pass over live objects. A late pass leaves alone what the ledger has settled.

    Attributes:
        final: Whether to guess at an optimizer's parameters rather than wait for their model.
        dry: Whether to match against nothing, which lists what has not been restored.
        whole: Paths that are settled, but are reported through what is under them.
        frontier: If set, a late pass enters only these saved nodes and unclaimed ones.
        arrivals: The objects that a late pass found for unclaimed edges, by path.
        reserved: Saved edges that a `Checkpoint`'s own names take from its root object.
    """

    def __init__(
        self, graph: SavedGraph, fetch: Fetch, rules: Rules, ledger: Ledger, *, late: bool
    ) -> None:
        self.graph, self.fetch, self.rules, self.ledger, self.late = (
            graph,
            fetch,
            rules,
            ledger,
            late,
        )
        self.final, self.dry = True, False
        self.frontier: set[int] | None = None
        self.plan, self.claims, self.classes = Plan(), Claims(ledger.claims), Classes()
        self.arrays, self.builder = ArrayMatcher(self), LikeBuilder(self)
        self.restored: list[str] = []
        self.whole: list[str] = []
        self.missing: list[Missing] = []
        self.problems: list[Problem] = []
        self.opened: list[MatchedContainer] = []
        self.optimizers: dict[str, OptimizerPairing] = {}
        self.schedulers: list[SchedulerState] = []
        self.arrivals: dict[str, Any] = {}
        self.reserved: set[Edge] = set()
        self.required = not late
        self._visits: dict[int, _Visit] = {}
        # Builds wait for the walk, and optimizers for both, to know what is paired with what.
        self._builds: deque[tuple[Callable[[], None], bool]] = deque()
        self._slots: deque[tuple[Callable[[], None], bool]] = deque()

    def visit(self, obj: Any, edge: Edge | None, path: str, typed: bool = False) -> Any:
        """Match a live object. Returns it, or the value or recipe that is to replace it."""
        if self.late:
            return self._visit_late(obj, edge, path, typed)
        return self._dispatch(obj, edge, path, typed)

    def has_visited(self, obj: Any) -> bool:
        """Whether this pass has been to a container or an object."""
        return id(obj) in self._visits

    def finish(self) -> None:
        """Do the work that had to wait for the end of the walk."""
        while queue := self._builds or self._slots:
            step, self.required = queue.popleft()
            step()
        tied = [m.path for m in self.missing if m.identity in self.arrays.pairs]
        self.restored += tied
        self.missing = [m for m in self.missing if m.identity not in self.arrays.pairs]
        self.plan.warnings += map(report.lost_class, self.classes.lost)

    def release(self) -> None:
        """Let go of all objects now. The parts of a matcher refer to each other in cycles."""
        for part in (self.arrays, self.builder, self.plan, self):
            vars(part).clear()

    def after_walk(self, step: Callable[[], None]) -> None:
        """Run a step when every live object has been paired."""
        self._builds.append((step, self.required))

    def locate(self, path: str, default: Edge | None) -> Edge | None:
        """The saved edge for a live path: where `rename` sends it, or else the default."""
        saved = self.rules.saved_path(path)
        if saved is None:
            return default
        route = self.graph.route(saved)
        if route is None and saved != NOWHERE and not (self.late or callable(self.rules.rename)):
            self.plan.warnings.append(f"rename sends {path!r} to {saved!r}, which was not saved.")
        return self.follow(route)

    def follow(self, route: list[Edge] | None) -> Edge | None:
        """Open the edges that lead to a saved place, and return the last."""
        for edge in (route or ())[:-1]:
            self.claims.mark(edge, OPEN)
        return route[-1] if route else None

    def claim(self, edge: Edge, path: str) -> None:
        """Note that a live path takes all that is under an edge."""
        self.claims.of(edge.node)[edge.position] = DONE
        self.restored.append(path)

    def take(self, edge: Edge, path: str, like: Any = None) -> Any:
        """The value or the recipe for saved data that has no live object to fill."""
        entry = self.graph.at(edge)
        if not isinstance(entry, NodeRef | ArrayRef):
            return self.builder.value(entry, like)
        deferred = Deferred()
        self.after_walk(lambda: setattr(deferred, "value", self.builder.build(edge, None, path)))
        return deferred

    def miss(self, path: str, what: str, identity: Hashable = None) -> None:
        """Note a live value that has no saved one."""
        self.missing.append(Missing(path, what, identity, self.required))

    def misfit(self, path: str, what: str, saved: Entry, remedy: str = "") -> None:
        """Note a live value whose saved one is of another shape or kind."""
        text = f"live {what}, saved {report.describe(self.graph, saved)}"
        self.problems.append(Problem(path, text, remedy))

    def clash(self, path: str, first: str) -> None:
        """Note one live object for which two different values were saved."""
        text = f"is tied to {first or 'the root'}, but the two were saved with different values"
        self.problems.append(Problem(path, text, report.UNTIE))

    def differ(self, first: Entry, second: Entry) -> bool:
        """Whether two saved entries hold different values."""
        for a, b in zip(self.graph.reach(first), self.graph.reach(second), strict=False):
            if isinstance(a, ArrayRef) and isinstance(b, ArrayRef):
                same = self.fetch.same(a.index, b.index)
            elif isinstance(a, NodeRef) and isinstance(b, NodeRef):
                x, y = self.graph.nodes[a.index], self.graph.nodes[b.index]
                same = x.keys == y.keys and len(x.values) == len(y.values)
            else:
                same = type(a) is type(b) and a == b
            if not same:
                return True
        return False

    def _visit_late(self, obj: Any, edge: Edge | None, path: str, typed: bool) -> Any:
        weight = self.ledger.weights.get(path) if self.dry else None
        replaced = weight is not None and weight != id(registry.resolve(obj, path)[1])
        if path in self.ledger.restored and not (replaced or _extends(obj)):
            return obj
        if self.ledger.rejected.get(path) == id(obj):
            edge = None
        state = None if edge is None else self.ledger.claims.of(edge.node).get(edge.position)
        if self.frontier is not None and not self.required and (edge is None or state):
            entry = None if edge is None else self.graph.at(edge)
            if not isinstance(entry, NodeRef) or entry.index not in self.frontier:
                return obj
        if self.required or edge is None or state == OPEN:
            return self._dispatch(obj, edge, path, typed)
        # It is new here, so it has to fit as it would have at the start.
        self.arrivals[path], self.required = obj, True
        try:
            return self._dispatch(obj, edge, path, typed)
        finally:
            self.required = False

    def _dispatch(self, given: Any, edge: Edge | None, path: str, typed: bool) -> Any:
        if edge is not None and self.graph.at(edge) is UNMAPPED:
            self.claims.mark(edge, DONE)
            self.missing.append(Missing(path, "another rank's value", None, required=False))
            return given
        adapter, obj = registry.resolve(given, path)
        try:
            if isinstance(adapter, ArrayAdapter):
                result = self.arrays.match(adapter, obj, edge, path, typed)
            elif isinstance(adapter, StateAdapter) and self._is_bare(adapter, edge):
                result = objects.match_transparent(self, adapter, obj, edge, path)
            elif isinstance(adapter, ContainerAdapter | StateAdapter | OptimizerAdapter):
                result = self._once(adapter, obj, edge, path)
            else:
                result = self._value(obj, edge, path, typed)
        except RefusedError as error:
            raise registry.refusal(path, error) from None
        return given if result is obj else result

    def _is_bare(self, adapter: StateAdapter, edge: Edge | None) -> bool:
        """Whether an object's state was saved in its stead."""
        if not adapter.takes_bare_value or edge is None:
            return adapter.transparent
        node = self.graph.node(self.graph.at(edge))
        return node is None or node.kind == "list"

    def _value(self, obj: Any, edge: Edge | None, path: str, typed: bool) -> Any:
        if edge is None:
            if obj is not None:
                self.miss(path, type(obj).__name__)
            return obj
        entry = self.graph.at(edge)
        if obj is None and typed and type(entry) is not ArrayRef:
            return obj
        if isinstance(entry, NodeRef | ArrayRef):
            holds = self.graph.holds(entry)
            if obj is None and Holds.OBJECTS in holds:
                return obj  # A placeholder. The saved object waits for a live one.
            scalar = type(entry) is ArrayRef and self.graph.arrays[entry.index].shape == ()
            if holds and obj is not None and not (scalar and is_number(obj)):
                self.misfit(path, type(obj).__name__, entry)
                return obj
        if obj is None and entry in (None, UNBUILT):
            self.claims.mark(edge, DONE)
            self.whole.append(path)
            return obj
        self.claim(edge, path)
        return self.take(edge, path, obj)

    def _once(self, adapter: Adapter, obj: Any, edge: Edge | None, path: str) -> Any:
        """Match a container or an object, which may well be reached by more than one path."""
        entry = UNBUILT if edge is None else self.graph.at(edge)
        mutable = not isinstance(adapter, ContainerAdapter) or adapter.mutable
        first = self._visits.get(id(obj))
        if first is not None and (first.entry == entry or (mutable and edge is None)):
            if edge is not None and first.edge is not None:
                state = self.claims.of(first.edge.node).get(first.edge.position, OPEN)
                self.claims.mark(edge, state)
                self.restored += [path] * (state == DONE)
            return first.result
        if first is not None and mutable:
            if first.edge is None:
                self.missing = [m for m in self.missing if not paths.is_under(m.path, first.path)]
            elif type(entry) is type(first.entry) is NodeRef and self.differ(first.entry, entry):
                if not adapter.stateful and live.only_replaceable(obj, path):
                    # Such as `target = params` in JAX, where sharing a value ties nothing.
                    return self._dispatch(copy.copy(obj), edge, path, False)
                self.clash(path, first.path)
                return obj
        visit = self._visits[id(obj)] = _Visit(
            obj, entry, edge, path, obj if mutable else Deferred(obj)
        )
        result = self._branch(adapter, obj, edge, entry, path)
        if isinstance(visit.result, Deferred):
            visit.result.value = result
        visit.result = result
        if type(entry) is NodeRef and not isinstance(result, Deferred):
            self.builder.made_nodes.setdefault(entry.index, result)
        return result

    def _branch(
        self, adapter: Adapter, obj: Any, edge: Edge | None, entry: Entry, path: str
    ) -> Any:
        if edge is not None and not isinstance(entry, NodeRef) and not _extends(obj):
            # A container against a single value: only plain data may change its kind.
            holds = Holds.OBJECTS if adapter.stateful else live.holds(obj, path)
            empty = isinstance(adapter, ContainerAdapter) and not adapter.children(obj)
            if Holds.OBJECTS not in holds | self.graph.holds(entry) and (
                entry is None or (empty if type(entry) is ArrayRef else not holds)
            ):
                self.claim(edge, path)
                return self.take(edge, path)
            if entry is not None:
                self.misfit(path, type(obj).__name__, entry)
                return obj
            self.claims.mark(edge, DONE)
            edge = None
        if isinstance(adapter, ContainerAdapter):
            return containers.match(self, adapter, obj, edge, path)
        if isinstance(adapter, StateAdapter):
            objects.match(self, adapter, obj, edge, path)
        else:
            assert isinstance(adapter, OptimizerAdapter)
            step = partial(optimizers.match, self, adapter, obj, edge, path)
            self._slots.append((step, self.required))
        return obj


def _extends(obj: Any) -> bool:
    """Whether a container shares its path with a base object, as a `Checkpoint` may."""
    adapter = registry.adapter_for_class(type(obj))
    return isinstance(adapter, ContainerAdapter) and adapter.base(obj) is not None
