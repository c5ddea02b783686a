"""Matches the optimizers inside a wrapper separately, so their state follows their parameters."""

from keepstep.graph import registry
from keepstep.graph.adapter import local_shards
from keepstep.graph.introspection import optimizer_states
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN
from keepstep.manifest.schema import ArrayRef, NodeRef
from keepstep.match import mismatch
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem


def match(m: MatchState, visit: Visit, inner: dict[str, object], node: int, path: str) -> bool:
    """Match the optimizers that a wrapper holds. Return whether any of them was saved."""
    edge, path = (
        m.graph.child(node, paths.INNER_OPTIMIZERS),
        paths.join(path, paths.INNER_OPTIMIZERS),
    )
    entry = None if edge is None else m.graph.at(edge)
    if edge is None or type(entry) is not NodeRef:
        if inner:
            m.skip_unsaved(path)
        return False
    m.reserved.add(edge)  # Leave it out of the state that the wrapper loads.
    m.claims.mark(edge, OPEN)
    found = False
    for name, optimizer in inner.items():
        saved, below = (
            m.graph.child(entry.index, paths.spell(name)),
            paths.join(path, paths.spell(name)),
        )
        if saved is None:
            m.skip_unsaved(below)
        else:
            visit(optimizer, saved, below)
            found = True
    return found


def leave_to_wrapper(m: MatchState, inner: dict[str, object], node: int, path: str) -> None:
    """Match no inner optimizer, because the wrapper's own state dict restores all their state."""
    if (edge := m.graph.child(node, paths.INNER_OPTIMIZERS)) is not None:
        m.reserved.add(edge)
        m.claims.mark(edge, DONE)
    m.settled.append(paths.join(path, paths.INNER_OPTIMIZERS))
    for optimizer in inner.values():
        registry.resolve(optimizer, path)  # This shows which of the live state is sharded.


def check_not_sharded(m: MatchState, live_state: object, node: int, path: str) -> None:
    """Record a mismatch if a wrapper would load unsharded state for sharded parameters.

    This applies when keepstep cannot reach the optimizer inside the wrapper.
    """
    if not any(not state["state"] for state in optimizer_states(live_state)):
        return  # It is not an optimizer, or its live state shows how to shard the saved state.
    sharded = set()
    for pair in m.arrays.pairs.values():
        adapter, obj = registry.resolve(pair.obj, pair.path)
        if local_shards(adapter, obj) is not None:
            sharded.add(m.graph.arrays[pair.array].shape)
    weights = {pair.array for pair in m.arrays.pairs.values()}
    saved = {e.index for e in m.graph.reach(NodeRef(node)) if type(e) is ArrayRef} - weights
    if any(m.graph.arrays[index].shape in sharded for index in saved):
        text = "it would be given unsharded optimizer state for parameters that are sharded"
        m.problems.append(Problem(path, text, mismatch.TRACK_SHARDED))
