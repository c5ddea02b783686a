"""Optimizers inside a wrapper. They are matched beside it, so slots follow their parameters."""

from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import local_shards
from keepstep.graph.attributes import optimizer_states
from keepstep.manifest import paths
from keepstep.manifest.saved import OPEN
from keepstep.manifest.schema import ArrayRef, NodeRef
from keepstep.match import report
from keepstep.match.report import Problem
from keepstep.match.state import MatchState, Visit


def match(m: MatchState, visit: Visit, inner: dict[str, Any], node: int, path: str) -> bool:
    """Match the optimizers that a saved node's object wraps. Returns whether any was saved."""
    edge, path = (
        m.graph.child(node, paths.INNER_OPTIMIZERS),
        paths.join(path, paths.INNER_OPTIMIZERS),
    )
    entry = None if edge is None else m.graph.at(edge)
    if edge is None or type(entry) is not NodeRef:
        if inner:
            m.excuse(path)
        return False
    m.reserved.add(edge)  # It is no part of the state that the wrapper is handed.
    m.claims.mark(edge, OPEN)
    found = False
    for name, optimizer in inner.items():
        saved, below = (
            m.graph.child(entry.index, paths.spell(name)),
            paths.join(path, paths.spell(name)),
        )
        if saved is None:
            m.excuse(below)
        else:
            visit(optimizer, saved, below)
            found = True
    return found


def check_not_sharded(m: MatchState, live_state: object, node: int, path: str) -> None:
    """Refuse to hand whole slots to a wrapper whose optimizer is out of reach and is sharded."""
    if not any(not state["state"] for state in optimizer_states(live_state)):
        return  # It is no optimizer, or its own slots show how to place the saved ones.
    sharded = set()
    for pair in m.arrays.pairs.values():
        adapter, obj = registry.resolve(pair.obj, pair.path)
        if local_shards(adapter, obj) is not None:
            sharded.add(m.graph.arrays[pair.array].shape)
    weights = {pair.array for pair in m.arrays.pairs.values()}
    saved = {e.index for e in m.graph.reach(NodeRef(node)) if type(e) is ArrayRef} - weights
    if any(m.graph.arrays[index].shape in sharded for index in saved):
        text = "it would be given whole slots for parameters that are sharded"
        m.problems.append(Problem(path, text, report.TRACK_SHARDED))
