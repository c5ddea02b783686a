"""Matching optimizers: those that are handed their slots, and those that make their own."""

from functools import partial
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, OptimizerAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, Edge, SavedGraph
from keepstep.manifest.schema import Node, NodeRef, Owner
from keepstep.match import arrays, filling, named_slots, objects, report
from keepstep.match.containers import child_edge
from keepstep.match.owners import Param
from keepstep.match.plan import Change
from keepstep.match.report import Problem
from keepstep.match.slots import OptimizerMatch
from keepstep.match.state import MatchState, Visit


def match(
    m: MatchState,
    visit: Visit,
    adapter: OptimizerAdapter,
    obj: object,
    edge: Edge | None,
    path: str,
) -> None:
    """Plan to make an optimizer's state equal the saved one."""
    if edge is not None and adapter.whole is not None:
        named_slots.convert(m, adapter, obj, edge)
    entry = None if edge is None else m.graph.at(edge)
    node = m.graph.node(entry)
    pairing = m.ledger.optimizers.get(path)
    if m.graph.by_object and adapter.makes_slots and type(entry) is NodeRef:
        node = _as_optimizer(m.graph, entry.index)
    if edge is None and adapter.optional:
        m.excuse(path)
    elif edge is None or node is None:
        m.miss(path, type(obj).__name__)
    elif node.owners is not None:
        if pairing is None or pairing.optimizer() is obj:
            rule = _VariableOptimizerMatch if adapter.makes_slots else OptimizerMatch
            rule(m, visit, adapter, obj, edge, path).plan(pairing)
    elif adapter.whole is not None and node.kind in ("object", "dict"):
        objects.match(m, visit, adapter.whole, obj, edge, path)
    else:
        m.misfit(path, type(obj).__name__, entry)


def _as_optimizer(graph: SavedGraph, index: int) -> Node:
    """In TensorFlow's graph, nothing tells an optimizer without slots from any other object."""
    node = graph.nodes[index]
    flat = not any(type(child) is NodeRef for child in node.values)
    if node.kind == "module" and flat and node.keys is not None and "state" not in node.keys:
        groups = graph.add_node(Node("list", [graph.add_node(Node("dict", [], []))]))
        values = [*node.values, groups, graph.add_node(Node(paths.FLAT, [], []))]
        node = Node("optimizer", values, [*node.keys, "param_groups", "state"], owners=[])
        graph.set_node(index, node)
    return node


class _VariableOptimizerMatch(OptimizerMatch):
    """For an optimizer that makes its variables at its first step. Until then they are pending."""

    def _begin(self, params: list[Param], *, first: bool) -> list[Param]:
        m, unstepped = self.m, not self.owners
        saved, unsaved = [], []
        for key, child in self.adapter.children(self.obj).items():
            segment = paths.spell(key)
            path = paths.join(self.path, segment)
            edge = m.locate(path, child_edge(m, self.edge, key, segment, flat=False))
            if edge is None and unstepped:
                unsaved.append(path)
            else:
                saved.append(key)
                self.visit(child, edge, path, True)
        if not unstepped:
            return params
        if first and (params or unsaved):
            m.restored += unsaved
            m.plan.changes.append(
                Change(self.path, partial(self.adapter.start_over, self.obj), saved)
            )
        return []

    def _takes_own_settings(self, position: int) -> bool:
        return not self.owners or not self.groups[position].params

    def _slots(self, param: Param, owner: Owner) -> None:
        m, path = self.m, f"{paths.join(self.path, 'state')}/{param.label}"
        edge = None if owner.slots is None else m.graph.child(self.saved_state, owner.slots)
        saved: dict[Any, Edge] = {}
        if edge is not None:
            m.claims.mark(edge, DONE)
            index, node = self._node_at(edge)
            saved = {name: Edge(index, at) for at, name in enumerate(node.keys or ())}
        if m.stays(path):
            return
        live = self.adapter.slots(self.obj, param.obj)
        indices = {name: m.graph.array_at(slot) for name, slot in saved.items()}
        if live.keys() != indices.keys() or None in indices.values():
            text = f"live slots {sorted(live)}, saved {sorted(map(str, saved))}"
            m.problems.append(Problem(path, text, report.SAME_OPTIMIZER))
            return
        for name, given in live.items():
            below, array = f"{path}/{paths.spell(name)}", indices[name]
            if m.stays(below):
                continue
            adapter, slot = registry.resolve(given, below)
            assert isinstance(adapter, ArrayAdapter)
            assert array is not None
            view, source = adapter.view(slot), m.fetch.transformed(array, param.label, name)
            m.restored.append(below)
            # One that the ledger has was reached by another path, and may have been trained since.
            if m.ledger.saved_array(slot) is None and arrays.fits(m, view, source, below):
                m.arrays.pair(slot, view, array, below)
                filling.fill(m, adapter, slot, view, source, below)
