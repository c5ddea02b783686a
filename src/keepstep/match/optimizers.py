"""Chooses how to match an optimizer, and matches those that create their own slot variables."""

from functools import partial
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, CreatesSlots, OptimizerAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import Owner
from keepstep.match import arrays, dialects, filling, mismatch, state_objects
from keepstep.match.containers import child_edge
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem
from keepstep.match.optimizer_state import OptimizerMatch
from keepstep.match.parameter_pairing import Param
from keepstep.match.plan import Change


def match(
    m: MatchState,
    visit: Visit,
    adapter: OptimizerAdapter,
    obj: object,
    edge: Edge | None,
    path: str,
) -> None:
    """Plan to make an optimizer's state equal to the saved state."""
    if edge is not None:
        dialects.rewrite_optimizer(m, adapter, obj, edge)
    entry = None if edge is None else m.graph.at(edge)
    node = m.graph.node(entry)
    pairing = m.ledger.optimizers.get(path)
    if edge is None and adapter.optional:
        m.skip_unsaved(path)
    elif edge is None or node is None:
        m.add_missing(path, type(obj).__name__)
    elif node.owners is not None:
        if pairing is None or pairing.optimizer() is obj:
            rule = _VariableOptimizerMatch if isinstance(adapter, CreatesSlots) else OptimizerMatch
            rule(m, visit, adapter, obj, edge, path).plan(pairing)
    elif adapter.state_dict_adapter is not None and node.kind in ("object", "dict"):
        state_objects.match(m, visit, adapter.state_dict_adapter, obj, edge, path)
    else:
        m.add_mismatch(path, type(obj).__name__, entry)


class _VariableOptimizerMatch(OptimizerMatch):
    """Matches an optimizer that creates its own slot variables, as those of Keras do.

    The saved slots stay pending until the optimizer is built.
    """

    adapter: CreatesSlots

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
                Change(self.path, partial(self.adapter.reinitialize, self.obj), saved)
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
        if m.keeps_live_value(path):
            return
        live = self.adapter.slots(self.obj, param.obj)
        indices = {name: m.graph.array_at(slot) for name, slot in saved.items()}
        if live.keys() != indices.keys() or None in indices.values():
            text = f"live slots {sorted(live)}, saved {sorted(map(str, saved))}"
            m.problems.append(Problem(path, text, mismatch.SAME_OPTIMIZER))
            return
        for name, given in live.items():
            below, array = f"{path}/{paths.spell(name)}", indices[name]
            if m.keeps_live_value(below):
                continue
            adapter, slot = registry.resolve(given, below)
            assert isinstance(adapter, ArrayAdapter)
            assert array is not None
            view, source = adapter.view(slot), m.fetch.transformed(array, param.label, name)
            m.restored.append(below)
            # A slot in the ledger was restored by another path, and may have been trained since.
            if m.ledger.saved_array(slot) is None and arrays.fits(m, view, source, below):
                m.arrays.pair(slot, view, array, below)
                filling.fill(m, adapter, slot, view, source, below)
