"""Finds the values that TensorFlow cannot restore from a checkpoint that keepstep writes for it.

keepstep itself can read all values back, because it stores its own graph in the index.
"""

from keepstep.formats.foreign.tensorflow import graph_nodes
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT, SavedGraph
from keepstep.manifest.schema import CODE, UNBUILT, ArrayRef, Body, Entry, Node, NodeRef

# In Keras 3, TensorFlow can find the slots of these optimizers only by their creation order.
_WITH_HIDDEN_SLOTS = ("Adafactor", "Muon")
_FROM_ADAPT = ("tensorflow.Vocabulary", "keras.Boundaries")


def find(body: Body) -> list[str]:
    """Return the paths of the values that TensorFlow cannot restore."""
    if any(_is_pytorch_optimizer(body, node) for node in body.nodes):
        return []  # Only keepstep can resume a PyTorch run, and keepstep reads everything.
    graph, found, seen = SavedGraph(body), [], set[int]()
    stack: list[tuple[str, Entry]] = [("", graph.at(ROOT))]
    while stack:
        path, entry = stack.pop()
        if type(entry) is not NodeRef:
            if not _needs_no_report(graph, entry, path):
                found.append(path)
        elif entry.index not in seen:
            seen.add(entry.index)
            node = graph.nodes[entry.index]
            if (node.info or {}).get("type") in _FROM_ADAPT or _is_plain_data(graph, entry, path):
                found.append(path)
            elif (node.info or {}).get("type") not in (graph_nodes.RESOURCE, graph_nodes.LOOSE):
                if _hides_slots(node):
                    found.append(paths.join(path, "state"))
                below = graph_nodes.children(node).items()
                stack += reversed([(paths.join(path, name), child) for name, child in below])
    return found


def _needs_no_report(graph: SavedGraph, entry: Entry, path: str) -> bool:
    """Return whether a leaf needs no report: TensorFlow restores it, or it has no value."""
    if type(entry) is ArrayRef or entry in (None, CODE, UNBUILT):
        return True
    if graph.by_object:  # The graph came from TensorFlow, so this is a string variable.
        return True
    root = graph.node(graph.at(ROOT))
    in_root = root is not None and root.kind != paths.FLAT and "/" not in path
    return in_root and isinstance(entry, int | float)


def _is_plain_data(graph: SavedGraph, entry: NodeRef, path: str) -> bool:
    """Return whether a container is reported as one path, instead of value by value.

    That is so if it holds no arrays or stateful objects, and at least one plain value other than
    `None`. The result is always `False` for the root, and for a graph that came from TensorFlow,
    whose plain values are string variables.
    """
    if not path or graph.by_object or graph.holds(entry):
        return False
    return any(part is not None and type(part) is not NodeRef for part in graph.reach(entry))


def _hides_slots(node: Node) -> bool:
    """Return whether a node is a Keras 3 optimizer with slots that TensorFlow cannot find."""
    is_keras_3 = "iterations" in (node.keys or ())
    has_slots = any(owner.slots is not None for owner in node.owners or ())
    return is_keras_3 and has_slots and (node.info or {}).get("signature") in _WITH_HIDDEN_SLOTS


def _is_pytorch_optimizer(body: Body, node: Node) -> bool:
    weights = (body.arrays[owner.array] for owner in node.owners or () if owner.array is not None)
    return any(weight.origin.startswith("torch") for weight in weights)
