"""Formats that store less about types than keepstep does, such as safetensors and msgpack."""

from msgspec import structs

from keepstep.graph.adapter import (
    ContainerAdapter,
    Info,
    ReadsUntyped,
    SingleValue,
    StateAdapter,
)
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge
from keepstep.manifest.schema import ArrayRef, Node, NodeRef
from keepstep.match.match_state import MatchState


def restore_int_keys(
    m: MatchState, adapter: ContainerAdapter, obj: object, edge: Edge, path: str
) -> None:
    """Turn keys that a format stored as text back into ints, if the live keys are ints."""
    entry = m.graph.at(edge)
    if type(entry) is NodeRef and paths.TEXT_KEYS in (m.graph.nodes[entry.index].info or ()):
        m.graph.number_keys(entry.index, adapter.children(obj))


def wrap_single_value(
    m: MatchState, adapter: SingleValue, obj: object, edge: Edge, path: str
) -> None:
    """If a `SingleValue` object was saved as just its value, add the node that keepstep expects."""
    entry, key = m.graph.at(edge), adapter.value_key
    if isinstance(adapter, StateAdapter):
        if (node := m.graph.node(entry)) is None or node.kind == "list":
            if type(entry) is ArrayRef:  # It was saved as an array, so `transform=` applies.
                entry = ArrayRef(m.fetch.transformed(entry.index, path, None))
            wrapper = Node(adapter.kind, [entry], [key], _type_info(adapter, obj))
            m.graph.replace(edge, m.graph.add_node(wrapper))
    elif m.graph.only_child(edge, key) is None:
        m.graph.replace(edge, m.graph.add_node(Node("dict", [entry], [key])))


def add_type(m: MatchState, adapter: ReadsUntyped, obj: object, edge: Edge, path: str) -> None:
    """Mark a dict with no stored type as the state of the live object."""
    entry = m.graph.at(edge)
    if type(entry) is not NodeRef:
        return
    node = m.graph.nodes[entry.index]
    if "type" not in (node.info or ()) and node.keys is not None and node.kind != "optimizer":
        info = (node.info or {}) | _type_info(adapter, obj)
        m.graph.set_node(entry.index, structs.replace(node, info=info))


def _type_info(adapter: StateAdapter, obj: object) -> Info:
    return {"type": adapter.name, "signature": adapter.signature(obj)}
