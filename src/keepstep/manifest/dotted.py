"""Turns a state dict's dotted keys, such as `fc.weight`, into nested module nodes."""

from collections.abc import Mapping

from keepstep.manifest.paths import DOTTED, FLAT, INNER, OUTER
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import MAX_DEPTH, ArrayRef, Body, Entry, Key, Node, NodeRef
from keepstep.runtime.errors import CorruptError

Info = dict[str, Key]


def add(nodes: list[Node], entries: Mapping[str, Entry]) -> NodeRef:
    """Append a node with these entries to `nodes`, and return a reference to it.

    A state dict's dotted names are nested as in `nest`, unless any name contains a slash.
    """
    nodes.append(Node(FLAT, list(entries.values()), list(entries)))
    ref = NodeRef(len(nodes) - 1)
    if not any("/" in name for name in entries):
        nest(nodes, ref.index)
    return ref


def nest(nodes: list[Node], index: int, versions: Mapping[str, Info] | None = None) -> None:
    """If the dict at `nodes[index]` is a state dict, replace it by a tree of module nodes.

    `versions` maps each module's prefix to the `info` that holds its version and other metadata.
    """
    node = nodes[index]
    names = [key for key in node.keys or () if isinstance(key, str)]
    entries = dict(zip(names, node.values, strict=False))
    dotted = any("." in name and type(entry) is ArrayRef for name, entry in entries.items())
    if len(names) == len(node.values) and (dotted or versions):
        nodes[index] = _level(nodes, entries, versions or {}, "", 0)
        nodes[index].info = (node.info or {}) | (nodes[index].info or {}) | {DOTTED: OUTER}


def _level(
    nodes: list[Node], entries: dict[str, Entry], versions: Mapping[str, Info], at: str, depth: int
) -> Node:
    """Return the module node for the prefix `at`, and append its submodules' nodes to `nodes`."""
    children: dict[str, Entry | dict[str, Entry]] = {}
    for name, entry in entries.items():
        first, _, rest = name.partition(".")
        # A name is not split if that would lose information or nest too deeply.
        splits = rest and all(name.split(".")) and not first.startswith("[")
        if splits and first not in entries and depth < MAX_DEPTH // 4:
            below = children.setdefault(first, {})
            assert isinstance(below, dict)
            below[rest] = entry
        else:
            children[name] = entry
    node = Node("module", [], list(children), {DOTTED: INNER, **versions.get(at[:-1], {})})
    for name, child in children.items():
        if isinstance(child, dict):
            nodes.append(_level(nodes, child, versions, f"{at}{name}.", depth + 1))
            child = NodeRef(len(nodes) - 1)
        node.values.append(child)
    return node


def merge(body: Body, roots: list[Entry]) -> NodeRef:
    """Merge the shards of a state dict into one node, and return a reference to that node."""
    graph, entries = SavedGraph(body), dict[str, Entry]()
    for root in roots:
        if type(root) is not NodeRef or body.nodes[root.index].keys is None:
            raise CorruptError("one of its shards is not a state dict")
        for name, edge in graph.dotted_names(root.index):
            if name in entries:
                raise CorruptError(f"{name!r} is in two of its shards")
            entries[name] = graph.at(edge)
    return add(body.nodes, entries)
