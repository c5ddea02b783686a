"""The optimizer state of `torch.distributed.checkpoint`, which is keyed by parameter name.

It is rewritten into an optimizer node, so that each parameter's state follows that parameter, and
is sharded as it is.
"""

from collections import defaultdict
from collections.abc import Container
from typing import Any
from urllib.parse import unquote

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, OptimizerAdapter
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import Entry, Node, NodeRef, Owner
from keepstep.match.match_state import MatchState

_Children = dict[Any, Entry]
# For each group, its parameters' names or numbers, and its settings.
_Groups = list[tuple[list[Any], _Children]]


def rewrite_optimizer(m: MatchState, adapter: OptimizerAdapter, obj: object, edge: Edge) -> None:
    """If `edge` leads to optimizer state in that layout, replace it by an optimizer node."""
    graph, entry = m.graph, m.graph.at(edge)
    if adapter.state_dict_adapter is None or type(entry) is not NodeRef:
        return
    if graph.nodes[entry.index].owners is not None:
        return
    node, extras = graph.nodes[entry.index], _children(graph, entry)
    if any(str(key).startswith("param_groups.") for key, _ in graph.dotted_names(entry.index)):
        groups, slots, extras = _unflattened(graph, entry.index)
    else:
        groups = _groups(graph, extras.pop("param_groups", None))
        states = _children(graph, extras.pop("state", None))
        slots = {str(name): _children(graph, state) for name, state in states.items()}
    names = [name for group, _ in groups for name in group]
    is_numbered = any(type(name) is not str for name in names)
    is_plain_state_dict = is_numbered and paths.TEXT_KEYS not in (node.info or ())
    if not names or is_plain_state_dict or not slots.keys() <= set(map(str, names)):
        return
    arrays = {} if is_numbered else _arrays_by_name(m, adapter, obj)
    owners = _owners(graph, groups, slots.keys(), arrays)
    graph.replace(edge, _add_optimizer(graph, groups, slots, extras, owners))


def _owners(
    graph: SavedGraph, groups: _Groups, with_state: Container[str], arrays: dict[str, int]
) -> list[Owner]:
    """Return a record for each parameter. It also takes `param_names` out of the settings."""
    owners = []
    for position, (group, settings) in enumerate(groups):
        own_names = _items(graph, settings.pop("param_names", None)) or [None] * len(group)
        for name, own_name in zip(group, own_names, strict=False):
            array, label = arrays.get(name), str(name) if str(name) in with_state else None
            shape = None if array is None else graph.arrays[array].shape
            owners.append(Owner(array, own_name and str(own_name), shape, position, label))
    return owners


def _add_optimizer(
    graph: SavedGraph,
    groups: _Groups,
    slots: dict[str, _Children],
    extras: _Children,
    owners: list[Owner],
) -> NodeRef:
    def add(kind: str, children: _Children) -> NodeRef:
        return graph.add_node(Node(kind, list(children.values()), list(children)))

    parts: _Children = {
        "param_groups": graph.add_node(Node("list", [add("dict", each) for _, each in groups])),
        "state": add(paths.FLAT, {name: add("dict", held) for name, held in slots.items()}),
    }
    optimizer = add("optimizer", parts | ({"extras": add("dict", extras)} if extras else {}))
    graph.nodes[optimizer.index].owners = owners
    return optimizer


def _children(graph: SavedGraph, entry: Entry) -> _Children:
    node = graph.node(entry)
    return {} if node is None else dict(zip(node.keys or (), node.values, strict=False))


def _items(graph: SavedGraph, entry: Entry) -> list[Any]:
    node = graph.node(entry)
    return [] if node is None or node.keys is not None else node.values


def _groups(graph: SavedGraph, entry: Entry) -> _Groups:
    settings = [_children(graph, group) for group in _items(graph, entry)]
    return [(_items(graph, each.pop("params", None)), each) for each in settings]


def _unflattened(graph: SavedGraph, node: int) -> tuple[_Groups, dict[str, _Children], _Children]:
    """Parse a state saved with `flatten_optimizer_state_dict`, as one group per parameter."""
    parts: dict[str, dict[str, _Children]] = {
        "param_groups": defaultdict(dict),
        "state": defaultdict(dict),
    }
    extras: _Children = {}
    for key, edge in graph.dotted_names(node):
        part, _, rest = key.partition(".")
        name, _, last = rest.rpartition(".")
        if part in parts and name:
            parts[part][name][last] = graph.at(edge)
        else:
            extras[key] = graph.at(edge)
    return [([name], each) for name, each in parts["param_groups"].items()], parts["state"], extras


def _arrays_by_name(m: MatchState, adapter: OptimizerAdapter, obj: object) -> dict[str, int]:
    """Map state dict keys to saved array indices, preferring this optimizer's own parameters."""
    own = []
    for group in adapter.groups(obj):
        for given in group.params:
            found, param = registry.resolve(given, "")
            pair = (
                m.arrays.pairs.get(found.view(param).identity)
                if isinstance(found, ArrayAdapter)
                else None
            )
            if pair is not None:
                own.append(pair.array)
            elif known := m.ledger.saved_array(param):
                own.append(known[1])
    indices = (*range(len(m.graph.arrays)), *own)
    return {unquote(m.graph.arrays[i].key.rpartition("/")[2]): i for i in indices}
