"""Copying parts of one saved graph into another, where nodes and arrays have other numbers."""

from collections.abc import Callable, Sequence

from msgspec import structs

from keepstep.manifest.saved import children_of
from keepstep.manifest.schema import ArrayRef, Body, Entry, Node, NodeRef, is_unreadable


class GraphCopier:
    """Appends copies of nodes to another list of nodes. What was shared stays shared.

    Args:
        source: The nodes to copy from.
        target: The list to append to.
        array: Gives the entry that stands for an array in the target, from its entry and path.

    Attributes:
        copies: By its index in the source, the entry of each node in the target. Add to it to
            have a node that the target has already stand for one of the source's.
        unreadable: The paths of the values that cannot be read. They have become `None`.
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
        """Copy all that is under an entry, and return its entry in the target."""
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
    """A copy of a body's graph, in which `arrays[i]` stands wherever array `i` did."""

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
    """Add one parameter's slots to an optimizer's `state`, and return the key that they got."""
    labels = state.keys or []
    while label in labels:
        label += "'"
    state.keys = [*labels, label]
    state.values.append(slots)
    return label
