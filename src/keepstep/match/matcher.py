"""Walks live objects beside a saved graph and pairs them by path, without changing any."""

import copy
from dataclasses import dataclass
from functools import partial

from keepstep.graph import live, registry, view_positions
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    CodeAdapter,
    ContainerAdapter,
    InlineState,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, SEQUENCES, Edge, Holds
from keepstep.manifest.schema import ABSENT, CODE, LOST, UNBUILT, UNMAPPED, ArrayRef, Entry, NodeRef
from keepstep.match import arrays, containers, dialects, keep_live, optimizers, state_objects
from keepstep.match.arrays import is_number
from keepstep.match.build_like import build_saved
from keepstep.match.match_state import MatchState
from keepstep.match.mismatch import Missing
from keepstep.match.plan import Deferred

_Composite = ContainerAdapter | StateAdapter | OptimizerAdapter


@dataclass(slots=True)
class _FirstVisit:
    """Where the walk first reached a live object, and what that visit returned."""

    obj: object
    entry: Entry
    edge: Edge | None
    path: str
    result: object
    in_sequence: bool


class Matcher:
    """One pass over live objects. It hands each object to the module that matches its kind."""

    def __init__(self, state: MatchState) -> None:
        self.state = state
        self._visited: dict[int, _FirstVisit] = state.visited
        registry.before_walk()

    def visit(self, obj: object, edge: Edge | None, path: str, fixed_types: bool = False) -> object:
        """Match a live object with what its saved edge leads to. See `Visit`."""
        if self.state.kind.late:
            return self._visit_late(obj, edge, path, fixed_types)
        return self._dispatch(obj, edge, path, fixed_types)

    def has_visited(self, obj: object) -> bool:
        """Whether this pass has reached a container, a stateful object or an optimizer."""
        return id(obj) in self._visited

    def _visit_late(self, obj: object, edge: Edge | None, path: str, fixed_types: bool) -> object:
        """Visit an object in a later pass, which skips what earlier passes have restored."""
        m = self.state
        if path in m.ledger.restored and not live.extends_another(obj):
            return obj
        if m.ledger.rejected.get(path) == id(obj):
            edge = None
        mark = None if edge is None else m.ledger.claims.of(edge.node).get(edge.position)
        if m.kind.frontier is not None and not m.required and (edge is None or mark):
            entry = None if edge is None else m.graph.at(edge)
            if not isinstance(entry, NodeRef) or entry.index not in m.kind.frontier:
                return obj
        if m.required or edge is None or mark == OPEN:
            return self._dispatch(obj, edge, path, fixed_types)
        # The object was created after the restore, and must fit as strictly as it would have then.
        m.new_objects[path], m.required = obj, True
        try:
            return self._dispatch(obj, edge, path, fixed_types)
        finally:
            m.required = False

    def _dispatch(self, given: object, edge: Edge | None, path: str, fixed_types: bool) -> object:
        m = self.state
        if m.has_path_rules and m.is_kept_live(path):
            keep_live.keep(m, given, edge, path)
            return given
        entry = None if edge is None else m.graph.at(edge)
        if edge is not None and (entry is UNMAPPED or entry is ABSENT or entry is LOST):
            self._skip_placeholder(edge, entry, path)
            return given
        adapter, obj = registry.resolve(given, path)
        try:
            if edge is not None and m.ledger.newer_restores and m.ledger.newer_restores.has(obj):
                m.skip_restored_by_newer(obj, edge, path)
                result = obj
            elif type(entry) is ArrayRef and isinstance(adapter, ArrayAdapter):  # Most are.
                result = arrays.match(m, adapter, obj, edge, path, fixed_types)
            else:
                result = self._match(adapter, obj, edge, path, fixed_types)
        except RefusedError as error:
            raise registry.refusal(path, error) from None
        return given if result is obj else result

    def _skip_placeholder(self, edge: Edge, entry: Entry, path: str) -> None:
        """Leave a live object alone, since the checkpoint records that it has no value for it."""
        m = self.state
        m.claims.mark(edge, DONE)
        if entry is UNMAPPED:
            m.missing.append(Missing(path, "another rank's value", None, required=False))
        else:
            m.skip_unsaved(path, warn=entry is LOST)

    def _match(
        self, adapter: Adapter, obj: object, edge: Edge | None, path: str, fixed_types: bool
    ) -> object:
        m = self.state
        if not isinstance(
            adapter, (ArrayAdapter, ContainerAdapter, StateAdapter, OptimizerAdapter)
        ):
            return self._match_value(adapter, obj, edge, path, fixed_types)
        if edge is not None:
            edge = dialects.rewrite(m, adapter, obj, edge, path)
        if isinstance(adapter, ArrayAdapter):
            return arrays.match(m, adapter, obj, edge, path, fixed_types)
        is_built_in = type(adapter).__module__.startswith("keepstep.")
        m.plan.runs_user_code |= not (is_built_in and isinstance(adapter, ContainerAdapter))
        if isinstance(adapter, InlineState):
            return state_objects.match_inline(m, self.visit, adapter, obj, edge, path)
        if (first := self._visited.get(id(obj))) is None:
            return self._match_and_remember(adapter, obj, edge, path)
        return self._match_again(adapter, obj, edge, path, first)

    def _match_value(
        self, adapter: Adapter, obj: object, edge: Edge | None, path: str, fixed_types: bool
    ) -> object:
        """Match an immutable value, `None` or a function."""
        m = self.state
        entry = None if edge is None else m.graph.at(edge)
        if edge is not None and entry == CODE:
            m.claim(edge, path)
            return obj
        if isinstance(adapter, CodeAdapter):
            raise RefusedError(adapter.refusal)
        if obj is None:
            return None if edge is None else self._match_none(edge, path, fixed_types)
        if edge is None:
            m.add_missing(path, type(obj).__name__)
            return obj
        if isinstance(entry, NodeRef | ArrayRef) and m.graph.holds(entry):
            is_scalar = type(entry) is ArrayRef and m.graph.arrays[entry.index].shape == ()
            if not (is_scalar and is_number(obj)):
                m.add_mismatch(path, type(obj).__name__, entry)
                return obj
        m.claim(edge, path)
        return build_saved(m, self.visit, edge, path, obj)

    def _match_none(self, edge: Edge, path: str, fixed_types: bool) -> object:
        """Match a live `None`. Saved data replaces it, but saved modules and weights do not."""
        m = self.state
        entry = m.graph.at(edge)
        if fixed_types and type(entry) is not ArrayRef:
            return None
        if isinstance(entry, NodeRef | ArrayRef) and Holds.OBJECTS in m.graph.holds(entry):
            return None  # A placeholder. The saved object stays pending until a live one exists.
        if entry in (None, UNBUILT):
            m.claims.mark(edge, DONE)
            m.settled.append(path)
            return None
        m.claim(edge, path)
        return build_saved(m, self.visit, edge, path)

    def _match_again(
        self, adapter: _Composite, obj: object, edge: Edge | None, path: str, first: _FirstVisit
    ) -> object:
        """Match an object that this pass has already reached by another path."""
        m = self.state
        entry = UNBUILT if edge is None else m.graph.at(edge)
        mutable = not isinstance(adapter, ContainerAdapter) or adapter.mutable
        if first.entry == entry or (mutable and edge is None):
            if edge is not None and first.edge is not None:
                mark = m.claims.of(first.edge.node).get(first.edge.position, OPEN)
                m.claims.mark(edge, mark)
                if mark == DONE:
                    m.restored.append(path)
            return first.result
        if mutable and first.edge is None:
            m.missing = [one for one in m.missing if not paths.is_under(one.path, first.path)]
        elif mutable and edge is not None and self._differ(first.entry, entry):
            return self._match_conflict(adapter, obj, edge, path, first)
        return self._match_and_remember(adapter, obj, edge, path)

    def _differ(self, first: Entry, second: Entry) -> bool:
        return type(first) is type(second) is NodeRef and self.state.differ(first, second)

    def _match_conflict(
        self, adapter: _Composite, obj: object, edge: Edge, path: str, first: _FirstVisit
    ) -> object:
        """Match one live object whose two paths were saved with different values."""
        m = self.state
        root = live.Resolved(adapter, obj)
        if not adapter.stateful and live.only_replaceable(root, path):
            # Sharing immutable arrays, as `target = params` does, does not tie them together.
            return self._match(adapter, copy.copy(obj), edge, path, False)
        is_item = m.in_sequence or first.in_sequence
        if is_item and Holds.OBJECTS not in live.holds(root, path):
            m.claim(edge, path)  # Such as one transition that a replay buffer holds twice.
            return build_saved(m, self.visit, edge, path)
        m.add_tie_conflict(path, first.path)
        return obj

    def _match_and_remember(
        self, adapter: _Composite, obj: object, edge: Edge | None, path: str
    ) -> object:
        """Match an object, and remember the result for other paths that lead to it."""
        m = self.state
        entry = UNBUILT if edge is None else m.graph.at(edge)
        mutable = not isinstance(adapter, ContainerAdapter) or adapter.mutable
        visit = self._visited[id(obj)] = _FirstVisit(
            obj, entry, edge, path, obj if mutable else Deferred(obj), m.in_sequence
        )
        if edge is None or isinstance(entry, NodeRef) or live.extends_another(obj):
            result = self._match_by_kind(adapter, obj, edge, path)
        else:
            result = self._match_with_leaf(adapter, obj, edge, path)
        if isinstance(visit.result, Deferred):
            visit.result.value = result
        visit.result = result
        if type(entry) is NodeRef and not isinstance(result, Deferred):
            m.made_nodes.setdefault(entry.index, result)
        return result

    def _match_with_leaf(self, adapter: _Composite, obj: object, edge: Edge, path: str) -> object:
        """Match a live container or object whose saved counterpart is a single value or array.

        The saved value may replace plain data. Otherwise it is a mismatch, except that a saved
        `None` counts as not saved.
        """
        m = self.state
        entry = m.graph.at(edge)
        holds = Holds.OBJECTS if adapter.stateful else live.holds(live.Resolved(adapter, obj), path)
        is_empty = isinstance(adapter, ContainerAdapter) and not adapter.children(obj)
        if Holds.OBJECTS not in holds | m.graph.holds(entry) and (
            entry is None or (is_empty if type(entry) is ArrayRef else not holds)
        ):
            m.claim(edge, path)
            return build_saved(m, self.visit, edge, path)
        if entry is not None:
            m.add_mismatch(path, type(obj).__name__, entry)
            return obj
        m.claims.mark(edge, DONE)
        return self._match_by_kind(adapter, obj, None, path)

    def _match_by_kind(
        self, adapter: _Composite, obj: object, edge: Edge | None, path: str
    ) -> object:
        m = self.state
        if isinstance(adapter, OptimizerAdapter):
            m.after_builds(partial(optimizers.match, m, self.visit, adapter, obj, edge, path))
            return obj
        if adapter.kind == "module":
            m.enter_module(path)
        if isinstance(adapter, StateAdapter):
            state_objects.match(m, self.visit, adapter, obj, edge, path)
            return obj
        outer = m.in_sequence, m.in_variables
        if not m.in_sequence:
            m.views.sequence = path
        m.in_sequence = not adapter.stateful and (m.in_sequence or adapter.kind in SEQUENCES)
        m.in_variables = view_positions.holds_variables(adapter, obj)
        result = containers.match(m, self.visit, adapter, obj, edge, path)
        m.in_sequence, m.in_variables = outer
        return result
