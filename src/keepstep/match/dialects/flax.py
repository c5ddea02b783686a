"""Flax's layouts, which store lists and tuples as dicts that are keyed by position."""

from keepstep.graph.adapter import CollectionAdapter
from keepstep.manifest.saved import SEQUENCES, Edge, Holds
from keepstep.manifest.schema import Node, NodeRef
from keepstep.match.match_state import MatchState


def restore_empty_tuple(
    m: MatchState, adapter: CollectionAdapter, obj: object, edge: Edge, path: str
) -> None:
    """Turn `{"0": {}, "1": {}}` back into a sequence, such as a tuple of empty optax states.

    It holds no arrays, so the matcher would otherwise take it for data and replace the live
    tuple with a dict.
    """
    if adapter.kind not in SEQUENCES:
        return
    entry = m.graph.at(edge)
    if (node := m.graph.node(entry)) is None or not node.keys:
        return
    is_numbered = node.keys == list(map(str, range(len(adapter.children(obj)))))
    if (
        is_numbered
        and all(type(part) is NodeRef for part in m.graph.reach(entry))
        and Holds.OBJECTS not in m.graph.holds(entry)
    ):
        m.graph.replace(edge, m.graph.add_node(Node("list", node.values)))


def find_numbered_child(
    m: MatchState, parent: Edge, node: int, key: object, segment: str
) -> Edge | None:
    """Match list positions with int keys, and the reverse, as NNX's pure dicts need."""
    if type(key) is not int:
        return None
    if segment == str(key):  # The live container is a list.
        return m.graph.child(node, f"[{key}]")
    return m.graph.child(node, str(key)) if m.graph.nodes[node].kind in ("module", "list") else None
