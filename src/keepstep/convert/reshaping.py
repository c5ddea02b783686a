"""Changing a saved graph, without touching its arrays: selecting a part, and renaming."""

import re
from collections.abc import Container
from urllib.parse import unquote

from msgspec import structs

from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.columns.stored import StoredColumns, sequences
from keepstep.manifest import paths, rng_record, started
from keepstep.manifest.graph_copy import GraphCopier
from keepstep.manifest.saved import ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Body, ChunkTable, Entry, Key, Node, NodeRef
from keepstep.runtime.errors import NotFoundError, printable


class Reshaped:
    """An editable copy of a checkpoint's graph. It refers to the checkpoint's arrays by index.

    With `select`, the graph has only the values under that path.
    """

    def __init__(self, stored: OpenCheckpoint, select: str = "") -> None:
        self.stored = stored
        self.unreadable: list[str] = []
        select = stored.selected(select)
        # This comes first, since finding an item of columns adds nodes to the graph.
        named = stored.graph.flat_names_under(select) if select else {}
        edge = ROOT if named else stored.find(select)
        self._take_nodes(stored.graph)
        self.root = stored.graph.at(edge)
        if named:
            self.root = self._add(paths.FLAT, {k: stored.graph.at(at) for k, at in named.items()})
        elif select and type(self.root) is not NodeRef:
            # A single value is wrapped in a dict under its own name.
            self.root = self._add("dict", {unquote(select.rpartition("/")[2]): self.root})

    def graph(self) -> SavedGraph:
        """Return the graph with all edits so far."""
        table, metadata = ChunkTable([], []), self.stored.body.metadata
        return SavedGraph(Body(self.root, self.nodes, self.stored.graph.arrays, table, metadata))

    def expand(self, but: Container[str] = ()) -> None:
        """Give ordinary entries to the items of all columns, but those at the given paths."""
        graph = self.graph()
        while found := [one for one in sequences(graph).items() if one[0] not in but]:
            for path, index in found:  # An item may hold columns, which the next round finds.
                StoredColumns(graph, index, path, self.stored).expand()
            self._take_nodes(graph)

    def rename(self, old: str, new: str) -> None:
        """Move the value or subtree at path `old` to path `new`. An empty path means the root."""
        old, new = old.strip("/"), new.strip("/")
        whole = [path for path in sequences(self.graph()) if not _crosses(path, old, new)]
        self.expand(but=whole)
        root = self.graph().node(self.root)
        if root is not None and root.kind == paths.FLAT:
            self._rename_flat(root, old, new)
            return
        dotted = root is not None and paths.is_dotted(root)
        if dotted:
            old, new = old.strip("."), new.strip(".")
        entry = self._detach(old)
        names = [unquote(name) for name in re.split("[/.]" if dotted else "/", new) if name]
        self._attach(names, entry, old)

    def compact(self) -> tuple[Body, list[int]]:
        """Return the edited graph as a manifest body, without unreachable nodes and arrays.

        The second result has, for each array in that body, its index in the original checkpoint.
        """
        body = Body(None, [], [], ChunkTable([], []))
        moved: dict[int, int] = {}

        def copy_array(ref: ArrayRef, path: str) -> Entry:
            if ref.index not in moved:
                moved[ref.index] = len(body.arrays)
                body.arrays.append(structs.replace(self.stored.graph.arrays[ref.index], key=path))
            return ArrayRef(moved[ref.index])

        copier = GraphCopier(self.nodes, body.nodes, copy_array)
        body.root = copier.copy(self.root)
        body.metadata = copier.copy(self.stored.body.metadata, "metadata")
        self.unreadable = copier.unreadable
        for node in body.nodes:
            rng_record.remove(node)  # Only the run itself resumes with its RNG states.
            if (record := started.read(node)) is not None:
                # Older checkpoints hold the script's initial settings as plain values. Storing the
                # record again replaces them with digests.
                started.store(record, node)
            if node.owners is not None:
                node.owners = [
                    structs.replace(o, array=None if o.array is None else moved.get(o.array))
                    for o in node.owners
                ]
        return body, list(moved)

    def _take_nodes(self, graph: SavedGraph) -> None:
        self.nodes = [
            structs.replace(node, values=list(node.values), keys=node.keys and list(node.keys))
            for node in graph.nodes[:-1]
        ]

    def _add(self, kind: str, children: dict[str, Entry]) -> NodeRef:
        self.nodes.append(Node(kind, list(children.values()), list(children)))
        return NodeRef(len(self.nodes) - 1)

    def _rename_flat(self, node: Node, old: str, new: str) -> None:
        """Rename a path prefix in a flat checkpoint, whose keys are whole paths."""
        names = [str(key) for key in node.keys or ()]
        if not any(paths.is_under(name, old) for name in names):
            raise self._absent(old)
        keys: list[Key] = [
            "/".join(filter(None, (new, name[len(old) :].lstrip("/"))))
            if paths.is_under(name, old)
            else name
            for name in names
        ]
        if len(set(keys)) < len(keys) or "" in keys:
            raise _taken(old, new)
        node.keys = keys

    def _detach(self, path: str) -> Entry:
        """Remove and return the value at `path`. Containers that become empty are removed too."""
        graph = self.graph()
        route: list[Edge] | None = graph.route(path)
        if route is None:
            raise self._absent(path)
        if any(graph.nodes[edge.node].owners is not None for edge in route):
            raise ValueError(f"Cannot rename {path!r}: an optimizer can only be moved whole.")
        entry = graph.at(route[-1])
        for edge in reversed(route[1:]):
            holder = _with_keys(self.nodes[edge.node])
            del holder[edge.position], self.nodes[edge.node].values[edge.position]
            if holder:
                return entry
        self.root = None  # The root had no other contents.
        return entry

    def _attach(self, names: list[str], entry: Entry, old: str) -> None:
        """Insert `entry` at the path `names`, creating or merging containers as needed.

        `old` is the entry's previous path, for the error message.
        """
        graph, new = self.graph(), "/".join(names)
        moving = graph.node(entry)
        kind = "dict" if moving is not None and moving.kind != "module" else "module"
        holder, depth = graph.node(self.root), 0
        while holder is not None and depth < len(names):
            spelled = [str(k) for k in holder.keys or range(len(holder.values))]
            if names[depth] not in spelled:
                break
            holder, depth = graph.node(holder.values[spelled.index(names[depth])]), depth + 1
        for name in reversed(names[depth:]):
            entry = self._add(kind, {name: entry})
        if self.root is None:
            self.root = entry
            return
        source = self.graph().node(entry)
        if holder is None or source is None or holder.owners or source.owners is not None:
            raise _taken(old, new)
        keys, more = _with_keys(holder), _with_keys(source)
        if not set(keys).isdisjoint(more):
            raise _taken(old, new)
        keys += more
        holder.values += source.values

    def _absent(self, path: str) -> NotFoundError:
        return NotFoundError(
            f"There is nothing to rename at {printable(path)} in {self.stored.path}. Paths start "
            "from what was selected, after any earlier renames."
        )


def _crosses(sequence: str, old: str, new: str) -> bool:
    """Whether a rename moves something out of the sequence at a path, or into it."""
    return paths.is_under(new, sequence) or (old != sequence and paths.is_under(old, sequence))


def _with_keys(node: Node) -> list[Key]:
    """Return a node's keys. A list node is first turned into a dict keyed by position.

    That way, removing one item does not change the paths of the others.
    """
    if node.keys is None:
        node.kind, node.keys = "dict", [str(position) for position in range(len(node.values))]
    return node.keys


def _taken(old: str, new: str) -> ValueError:
    return ValueError(f"Cannot rename {old!r} to {new!r}, which would replace another value.")
