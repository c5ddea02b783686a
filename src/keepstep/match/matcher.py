"""Matching live objects with a saved graph, by path. The result is a plan; nothing changes."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from keepstep.graph import live, places, registry
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    CodeAdapter,
    ContainerAdapter,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, RECORDS, SEQUENCES, Edge, Holds
from keepstep.manifest.schema import ABSENT, CODE, LOST, UNBUILT, UNMAPPED, ArrayRef, Entry, NodeRef
from keepstep.match import arrays, containers, keeping, objects, optimizers, translating
from keepstep.match.arrays import is_number
from keepstep.match.build_like import take
from keepstep.match.overtaking import pass_over
from keepstep.match.plan import Deferred
from keepstep.match.report import Missing
from keepstep.match.state import MatchState


@dataclass(slots=True)
class _Seen:
    obj: object
    entry: Entry
    edge: Edge | None
    path: str
    result: Any
    in_sequence: bool


class Matcher:
    """One pass over live objects. It hands each to the rule for its kind, which plans for it."""

    def __init__(self, state: MatchState) -> None:
        self.state = state
        self._seen: dict[int, _Seen] = {}

    def visit(self, obj: object, edge: Edge | None, path: str, typed: bool = False) -> Any:
        """See `Visit`."""
        if self.state.kind.late:
            return self._visit_late(obj, edge, path, typed)
        return self._dispatch(obj, edge, path, typed)

    def has_visited(self, obj: object) -> bool:
        """Whether this pass has been to a container or an object."""
        return id(obj) in self._seen

    def _visit_late(self, obj: object, edge: Edge | None, path: str, typed: bool) -> Any:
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
            return self._dispatch(obj, edge, path, typed)
        # It is new here, so it has to fit as it would have at the start.
        m.arrivals[path], m.required = obj, True
        try:
            return self._dispatch(obj, edge, path, typed)
        finally:
            m.required = False

    def _dispatch(self, given: object, edge: Edge | None, path: str, typed: bool) -> Any:
        m = self.state
        if m.selective and m.keeps(path):
            keeping.keep(m, given, edge, path)
            return given
        entry = None if edge is None else m.graph.at(edge)
        if edge is not None and entry is UNMAPPED:
            m.claims.mark(edge, DONE)
            m.missing.append(Missing(path, "another rank's value", None, required=False))
            return given
        if edge is not None and (entry is ABSENT or entry is LOST):
            m.claims.mark(edge, DONE)
            m.excuse(path, lost=entry is LOST)
            return given
        adapter, obj = registry.resolve(given, path)
        try:
            if edge is not None and m.ledger.overtaken and m.ledger.overtaken.has(obj):
                pass_over(m, obj, edge, path)
                result = obj
            elif isinstance(adapter, ArrayAdapter):
                result = arrays.match(m, adapter, obj, edge, path, typed)
            elif isinstance(adapter, StateAdapter) and self._is_bare(adapter, edge):
                m.plan.runs_user_code = True
                result = objects.match_transparent(m, self.visit, adapter, obj, edge, path)
            elif isinstance(adapter, ContainerAdapter | StateAdapter | OptimizerAdapter):
                result = self._once(adapter, obj, edge, path)
            elif edge is not None and entry == CODE:
                m.claim(edge, path)
                result = obj
            elif isinstance(adapter, CodeAdapter):
                raise RefusedError(adapter.refusal)
            else:
                result = self._value(obj, edge, path, typed)
        except RefusedError as error:
            raise registry.refusal(path, error) from None
        return given if result is obj else result

    def _is_bare(self, adapter: StateAdapter, edge: Edge | None) -> bool:
        """Whether an object's state was saved in its stead."""
        m = self.state
        if not adapter.takes_bare_value or edge is None:
            return adapter.transparent
        node = m.graph.node(m.graph.at(edge))
        return node is None or node.kind == "list"

    def _value(self, obj: object, edge: Edge | None, path: str, typed: bool) -> Any:
        m = self.state
        if edge is None:
            if obj is not None:
                m.miss(path, type(obj).__name__)
            return obj
        entry = m.graph.at(edge)
        if obj is None and typed and type(entry) is not ArrayRef:
            return obj
        if isinstance(entry, NodeRef | ArrayRef):
            holds = m.graph.holds(entry)
            if obj is None and Holds.OBJECTS in holds:
                return obj  # A placeholder. The saved object waits for a live one.
            scalar = type(entry) is ArrayRef and m.graph.arrays[entry.index].shape == ()
            if holds and obj is not None and not (scalar and is_number(obj)):
                m.misfit(path, type(obj).__name__, entry)
                return obj
        if obj is None and entry in (None, UNBUILT):
            m.claims.mark(edge, DONE)
            m.whole.append(path)
            return obj
        m.claim(edge, path)
        return take(m, self.visit, edge, path, obj)

    def _once(self, adapter: Adapter, obj: object, edge: Edge | None, path: str) -> Any:
        """Match a container or an object, which may well be reached by more than one path."""
        m = self.state
        built_in = type(adapter).__module__.startswith("keepstep.")
        m.plan.runs_user_code |= not (built_in and isinstance(adapter, ContainerAdapter))
        if edge is not None and adapter.translates and not m.kind.late:
            translating.translate(m, adapter, obj, edge, path)
        entry = UNBUILT if edge is None else m.graph.at(edge)
        mutable = not isinstance(adapter, ContainerAdapter) or adapter.mutable
        first = self._seen.get(id(obj))
        if first is not None and (first.entry == entry or (mutable and edge is None)):
            if edge is not None and first.edge is not None:
                mark = m.claims.of(first.edge.node).get(first.edge.position, OPEN)
                m.claims.mark(edge, mark)
                if mark == DONE:
                    m.restored.append(path)
            return first.result
        if first is not None and mutable:
            if first.edge is None:
                m.missing = [one for one in m.missing if not paths.is_under(one.path, first.path)]
            elif type(entry) is type(first.entry) is NodeRef and m.differ(first.entry, entry):
                if not adapter.stateful and live.only_replaceable(obj, path):
                    # Such as `target = params` in JAX, where sharing a value ties nothing.
                    return self._dispatch(copy.copy(obj), edge, path, False)
                is_item = m.in_sequence or first.in_sequence
                if edge and is_item and Holds.OBJECTS not in live.holds(obj, path):
                    m.claim(edge, path)  # Such as one transition that a buffer holds twice.
                    return take(m, self.visit, edge, path)
                m.clash(path, first.path)
                return obj
        seen = self._seen[id(obj)] = _Seen(
            obj, entry, edge, path, obj if mutable else Deferred(obj), m.in_sequence
        )
        result = self._branch(adapter, obj, edge, entry, path)
        if isinstance(seen.result, Deferred):
            seen.result.value = result
        seen.result = result
        if type(entry) is NodeRef and not isinstance(result, Deferred):
            m.made_nodes.setdefault(entry.index, result)
        return result

    def _branch(
        self, adapter: Adapter, obj: object, edge: Edge | None, entry: Entry, path: str
    ) -> Any:
        m = self.state
        is_box = isinstance(adapter, ContainerAdapter) and bool(adapter.boxes)
        if edge and not isinstance(entry, NodeRef) and not (is_box or live.extends_another(obj)):
            # A container against a single value: only plain data may change its kind.
            holds = Holds.OBJECTS if adapter.stateful else live.holds(obj, path)
            empty = isinstance(adapter, ContainerAdapter) and not adapter.children(obj)
            is_marker = isinstance(adapter, ContainerAdapter) and adapter.kind in RECORDS and empty
            if is_marker and entry is None:  # As Orbax writes optax's empty states.
                m.claim(edge, path)
                return obj
            if Holds.OBJECTS not in holds | m.graph.holds(entry) and (
                entry is None or (empty if type(entry) is ArrayRef else not holds)
            ):
                m.claim(edge, path)
                return take(m, self.visit, edge, path)
            if entry is not None:
                m.misfit(path, type(obj).__name__, entry)
                return obj
            m.claims.mark(edge, DONE)
            edge = None
        if isinstance(adapter, ContainerAdapter | StateAdapter) and adapter.kind == "module":
            m.note_module(path)
        if isinstance(adapter, ContainerAdapter):
            outer = m.in_sequence, m.in_variables
            if not m.in_sequence:
                m.views.sequence = path
            m.in_sequence = adapter.plain and (m.in_sequence or adapter.kind in SEQUENCES)
            m.in_variables = places.holds_variables(adapter, obj)
            result = containers.match(m, self.visit, adapter, obj, edge, path)
            m.in_sequence, m.in_variables = outer
            return result
        if isinstance(adapter, StateAdapter):
            objects.match(m, self.visit, adapter, obj, edge, path)
        else:
            assert isinstance(adapter, OptimizerAdapter)
            step = partial(optimizers.match, m, self.visit, adapter, obj, edge, path)
            m.after_builds(step)
        return obj
