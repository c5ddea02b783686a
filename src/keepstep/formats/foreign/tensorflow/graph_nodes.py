"""Builds and reads the graph nodes for optimizers and TensorFlow's other stateful objects."""

from collections.abc import Mapping
from typing import NamedTuple

from keepstep.manifest import paths
from keepstep.manifest.schema import ArrayRef, Body, Entry, Key, Node, NodeRef, Owner

# The stored type names of objects whose state is a set of tensors, and of string variables.
RESOURCE, LOOSE = "tensorflow.Resource", "tensorflow.Variable"
_PARTS = ("param_groups", "state", "extras")

Children = dict[str, Entry]


class Slots(NamedTuple):
    """A weight's optimizer slots by name, and the weight itself if it is known."""

    weight: ArrayRef | None
    slots: Children


def add(body: Body, kind: str, children: Mapping[str, Entry] | list[Entry]) -> NodeRef:
    """Add a node with the given children, and return a reference to it."""
    if isinstance(children, list):
        body.nodes.append(Node(kind, children))
    else:
        body.nodes.append(Node(kind, list(children.values()), list(children)))
    return NodeRef(len(body.nodes) - 1)


def node_of(body: Body, entry: Entry) -> Node | None:
    """Return the node that an entry refers to, or `None` if the entry is not a node."""
    return body.nodes[entry.index] if type(entry) is NodeRef else None


def children(node: Node | None) -> Children:
    """Return a node's children by name. An optimizer's groups and state are excluded."""
    if node is None:
        return {}
    keys = node.keys or [None] * len(node.values)
    labels = zip(keys, paths.segments_of(node), strict=True)
    named = zip((k if type(k) is str else s for k, s in labels), node.values, strict=True)
    return {k: v for k, v in named if node.owners is None or k not in _PARTS}


def put(node: Node, kind: str, named: Mapping[str, Entry]) -> None:
    """Replace a node's kind and its children."""
    node.kind, node.keys, node.values = kind, list(named), list(named.values())
    node.owners = None


def make_optimizer(body: Body, node: Node, own: Children, weights: list[Slots]) -> None:
    """Turn `node` into an optimizer with a single parameter group, in place.

    `own` has the optimizer's own variables, such as its step count, and `weights` has the slots of
    each weight.
    """
    state: Children = {}
    owners: list[Owner] = []
    for weight, slots in weights:
        info = None if weight is None else body.arrays[weight.index]
        label = f"[{len(owners)}]"
        if slots:
            state[label] = add(body, "dict", slots)
        index, shape = (weight.index, info.shape) if weight and info else (None, None)
        owners.append(Owner(index, None, shape, 0, label if slots else None))
    groups = add(body, "list", [add(body, "dict", {})])
    own = {name: entry for name, entry in own.items() if name not in _PARTS}
    put(node, "optimizer", own | {"param_groups": groups, "state": add(body, paths.FLAT, state)})
    node.owners = owners


def label_slots(body: Body) -> None:
    """Store each weight's optimizer state under that weight's path, as a native save does.

    A weight that has several paths uses the first.
    """
    first: dict[Entry, str] = {}
    stack = [("", body.root)]
    while stack:
        path, entry = stack.pop()
        if entry not in first:
            first[entry] = path
            below = children(node_of(body, entry)).items()
            stack += reversed([(paths.join(path, paths.spell(k)), child) for k, child in below])
    for node in body.nodes:
        state = node.owners and node_of(body, node.values[(node.keys or []).index("state")])
        if state:
            labels: dict[Key, None] = {}
            for owner in (owner for owner in node.owners or () if owner.slots is not None):
                path = "" if owner.array is None else first.get(ArrayRef(owner.array), "")
                owner.slots = path if path and path not in labels else owner.slots
                labels[owner.slots] = None
            state.keys = list(labels)


def slots_of(body: Body, optimizer: Node) -> list[Slots]:
    """Return the slots of each of an optimizer's weights, in the optimizer's order."""
    if optimizer.owners is None:
        return []
    state = children(node_of(body, optimizer.values[(optimizer.keys or []).index("state")]))
    return [
        Slots(
            None if owner.array is None else ArrayRef(owner.array),
            children(node_of(body, state.get(owner.slots or ""))),
        )
        for owner in optimizer.owners
    ]
