"""Copying parts of one saved graph into another, with new indices for nodes and arrays."""

from collections.abc import Callable, Sequence

from msgspec import structs

from keepstep.manifest.saved import children_of
from keepstep.manifest.schema import ArrayRef, Body, Entry, Node, NodeRef, is_unreadable


class GraphCopier:
    """Appends copies of nodes to another list of nodes. A shared node is copied only once.

    Args:
        source: The nodes to copy from.
        target: The list to append to.
        array: Is called with an array's entry and path, and returns its entry in the target.

    Attributes:
        copies: Maps a node's index in the source to its entry in the target. Add an item to make
            the copier reuse a node that the target already has.
        unreadable: The paths of the values that cannot be read. They are copied as `None`.
    """

    def __init__(
        self,
        source: list[Node],
        target: list[Node],
        array: Callable[[ArrayRef, str], Entry] = lambda ref, _: ref,
    ) -> None:
        self._source, self._target, self._array = source, target, array
        self.copies: dict[int, Entry] = {}
        self.unreadable: list[str] = []

    def copy(self, entry: Entry, path: str = "") -> Entry:
        """Copy an entry and everything below it, and return the entry of the copy."""
        if type(entry) is ArrayRef:
            return self._array(entry, path)
        if is_unreadable(entry):
            self.unreadable.append(path)
            return None
        if type(entry) is not NodeRef:
            return entry
        if entry.index not in self.copies:
            original = self._source[entry.index]
            node = structs.replace(original, values=[])
            self.copies[entry.index] = NodeRef(len(self._target))
            self._target.append(node)
            node.values += [self.copy(child, below) for below, child in children_of(original, path)]
        return self.copies[entry.index]


def renumbered(body: Body, arrays: Sequence[Entry]) -> Body:
    """Return a copy of a body's graph with each reference to array `i` replaced by `arrays[i]`."""

    def new(entry: Entry) -> Entry:
        return arrays[entry.index] if type(entry) is ArrayRef else entry

    def new_index(index: int | None) -> int | None:
        entry = None if index is None else arrays[index]
        return entry.index if type(entry) is ArrayRef else None

    nodes = [structs.replace(node, values=list(map(new, node.values))) for node in body.nodes]
    for node in nodes:
        if node.owners is not None:
            node.owners = [structs.replace(o, array=new_index(o.array)) for o in node.owners]
    return structs.replace(body, root=new(body.root), nodes=nodes, metadata=new(body.metadata))


def add_slots(state: Node, label: str, slots: Entry) -> str:
    """Add one parameter's optimizer state to a `state` node, and return the key that it gets.

    The key is `label`, with apostrophes appended if that is taken.
    """
    labels = state.keys or []
    while label in labels:
        label += "'"
    state.keys = [*labels, label]
    state.values.append(slots)
    return label
