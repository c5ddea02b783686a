"""Orbax's layout, which wraps the arrays of variables and drops empty states."""

from keepstep.graph.adapter import ContainerAdapter, PytreeLeaf
from keepstep.manifest.saved import RECORDS, Edge
from keepstep.manifest.schema import Node
from keepstep.match.match_state import MatchState


def unwrap_array(
    m: MatchState, adapter: PytreeLeaf, obj: object, edge: Edge, path: str
) -> Edge | None:
    """Match an array with the inside of `{"value": array}`, as NNX variables are saved."""
    inside = m.graph.only_child(edge, "value")
    return None if inside is None else m.follow([edge, inside])


def restore_empty_record(
    m: MatchState, adapter: ContainerAdapter, obj: object, edge: Edge, path: str
) -> None:
    """Turn `None` back into a record with no fields, such as optax's `EmptyState`."""
    if adapter.kind in RECORDS and m.graph.at(edge) is None and not adapter.children(obj):
        m.graph.replace(edge, m.graph.add_node(Node(adapter.kind, [], [])))
        m.restored.append(path)
