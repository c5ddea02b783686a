"""TensorFlow's object graph, in which an optimizer without slots looks like any other object."""

from keepstep.graph.adapter import CreatesSlots, OptimizerAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge
from keepstep.manifest.schema import Node, NodeRef
from keepstep.match.match_state import MatchState


def rewrite_optimizer(m: MatchState, adapter: OptimizerAdapter, obj: object, edge: Edge) -> None:
    """Turn a module that holds only variables into an optimizer that has not taken a step."""
    graph, entry = m.graph, m.graph.at(edge)
    if not (graph.by_object and isinstance(adapter, CreatesSlots) and type(entry) is NodeRef):
        return
    node = graph.nodes[entry.index]
    is_flat = not any(type(child) is NodeRef for child in node.values)
    if node.kind == "module" and is_flat and node.keys is not None and "state" not in node.keys:
        groups = graph.add_node(Node("list", [graph.add_node(Node("dict", [], []))]))
        values = [*node.values, groups, graph.add_node(Node(paths.FLAT, [], []))]
        keys = [*node.keys, "param_groups", "state"]
        graph.set_node(entry.index, Node("optimizer", values, keys, owners=[]))
