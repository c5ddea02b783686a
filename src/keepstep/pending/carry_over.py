"""Copies pending values from the restored checkpoint into a new save.

Otherwise, a save made before a lazy layer is built would lose that layer's restored weights.
"""

from functools import partial

from msgspec import structs

from keepstep.graph.capture import Capture
from keepstep.graph.columns.stored import sequences
from keepstep.manifest import paths
from keepstep.manifest.graph_copy import GraphCopier, add_slots
from keepstep.manifest.saved import Edge, SavedGraph, optimizer_parts
from keepstep.manifest.schema import ArrayRef, Entry, Node, NodeRef, Owner
from keepstep.match.ledger import Ledger, MatchedContainer, Unclaimed
from keepstep.match.plan import Fetch


class CarryOver:
    """Adds the pending values of one restore to the graph that a save has captured.

    Here "saved" refers to the old checkpoint's graph, and "the capture" to the new save's graph.

    Attributes:
        moved: Maps the index of each carried array in the old checkpoint to its index in the
            capture.
        has_values: Whether any pending value belongs under an object that this save includes.
        complete: Whether every pending value could be added to the capture.
        can_repoint: Whether the restore may switch to reading from the new checkpoint, provided
            that `complete` is true as well.
    """

    def __init__(
        self,
        capture: Capture,
        graph: SavedGraph,
        fetch: Fetch,
        ledger: Ledger,
        containers: list[MatchedContainer],
    ) -> None:
        self._capture, self._graph, self._fetch, self._ledger = capture, graph, fetch, ledger
        self.moved: dict[int, int] = {}
        self.has_values, self.complete = False, True
        # If an optimizer's parameters were paired with the saved ones by a guess, a better pairing
        # may later need optimizer state that only the old checkpoint has.
        self.can_repoint = not any(pairing.unsure for pairing in ledger.optimizers.values())
        # The live containers that this save includes, by the index of their saved node.
        self._holders: dict[int, MatchedContainer] = {}
        for holder in containers:
            entry = None if holder.edge is None else graph.at(holder.edge)
            if type(entry) is NodeRef and id(holder.obj) in capture.containers:
                self._holders.setdefault(entry.index, holder)
        self._live: dict[int, object] = {array: ref() for ref, _, array in ledger.arrays.values()}
        # The nodes added for saved containers that have no live one, by saved node index.
        self._between: dict[int, tuple[Node, str]] = {}

    def add(self, *, as_columns: bool) -> None:
        """Add each pending value to the capture, under its closest live ancestor.

        `as_columns` says whether the new checkpoint's format can hold columns.
        """
        for pending in [] if as_columns else list(self._ledger.claims.unclaimed(self._graph)):
            while found := sequences(self._graph, pending.edge):
                for path, index in found.items():
                    self._fetch.columns(index, paths.join(pending.path, path)).expand()
        optimizers: dict[int, None] = {}
        copier = GraphCopier(self._graph.nodes, self._capture.nodes, self._copy_array)
        for index, holder in self._holders.items():
            copier.copies[index] = self._capture.node_of(holder.obj)
        for pending in list(self._ledger.claims.unclaimed(self._graph)):
            if not any(pending.values(self._graph)):
                continue
            depth = max(
                (i for i, n in enumerate(pending.above) if n in self._holders), default=None
            )
            if depth is None:
                self.complete = False
                continue
            self.has_values = True
            if self._is_optimizer_state(pending, depth):
                optimizers[pending.above[depth]] = None
            elif not self._carry(copier, pending, depth):
                self.complete = False
        for index in optimizers:
            self._extend_optimizer(copier, index)
        for index, ref in copier.copies.items():
            owners = self._graph.nodes[index].owners
            if owners is not None and index not in self._holders and type(ref) is NodeRef:
                self._capture.nodes[ref.index].owners = [self._owner(o) for o in owners]

    def _is_optimizer_state(self, pending: Unclaimed, depth: int) -> bool:
        """Whether a pending value is inside an optimizer's groups or per-parameter state."""
        node = self._graph.nodes[pending.above[depth]]
        return node.owners is not None and len(pending.above) > depth + 1

    def _carry(self, copier: GraphCopier, pending: Unclaimed, depth: int) -> bool:
        """Copy one pending value into the capture, and return whether there was a place for it.

        `pending.above[depth]` is the value's closest ancestor that has a live object.
        """
        node, path = self._capture.containers[id(self._holders[pending.above[depth]].obj)]
        # `rename` can reach into saved containers for which there is no live one.
        for parent, child in zip(pending.above[depth:], pending.above[depth + 1 :], strict=False):
            if child not in self._between:
                edge = Edge(parent, self._graph.nodes[parent].values.index(NodeRef(child)))
                saved, place = self._graph.nodes[child], self._place(node, edge)
                if place is None or saved.owners is not None:
                    return False
                new = Node(saved.kind, [], None if saved.keys is None else [], saved.info)
                node.values[place] = self._capture.add_node(new)
                self._between[child] = new, paths.join(path, paths.segment_at(node, place))
            node, path = self._between[child]
        place = self._place(node, pending.edge)
        if place is not None:
            segment = paths.segment_at(node, place)
            node.values[place] = copier.copy(
                self._graph.at(pending.edge), paths.join(path, segment)
            )
        return place is not None

    def _place(self, node: Node, edge: Edge) -> int | None:
        """Make room in the captured `node` for the saved child at `edge`, and return its position.

        Return `None` if `node` already has a value there, or is a list and the child has a key.
        """
        keys = self._graph.nodes[edge.node].keys
        if node.keys is None:
            place = edge.position if keys is None else -1
            node.values += [None] * (place + 1 - len(node.values))
        else:
            key = str(edge.position) if keys is None else keys[edge.position]
            if key not in node.keys:
                node.keys = [*node.keys, key]
                node.values.append(None)
            place = node.keys.index(key)
        return place if place >= 0 and node.values[place] is None else None

    def _copy_array(self, ref: ArrayRef, path: str) -> Entry:
        """Return the capture's entry for a saved array, adding the array if necessary."""
        known = self._array(ref.index)
        if known is None:
            info = structs.replace(self._graph.arrays[ref.index], key=path)
            known = self._capture.add_array(info, partial(self._fetch.read_box, ref.index)).index
        self._record_move(ref.index, known)
        return ArrayRef(known)

    def _array(self, index: int | None) -> int | None:
        """Return a saved array's index in the capture, or `None` if it is not there yet.

        If it was restored into a live array, that array's index is used, so that tied weights stay
        tied.
        """
        if index is None or index in self.moved:
            return None if index is None else self.moved[index]
        obj = self._live.get(index)
        return None if obj is None else self._capture.index_of(obj)

    def _record_move(self, old: int, new: int) -> None:
        """Record a saved array's index in the capture, unless its dtype or shape differs there."""
        was, now = self._graph.arrays[old], self._capture.arrays[new]
        if (was.dtype, was.shape) == (now.dtype, now.shape):
            self.moved[old] = new
        else:
            self.complete = False

    def _owner(self, owner: Owner) -> Owner:
        """Return a copy of an optimizer's parameter record that has the capture's array index."""
        return structs.replace(owner, array=self._array(owner.array))

    def _add_parameter(self, optimizer: Node, saved: ArrayRef, path: str) -> None:
        """Carry over the value of a parameter that only the saved optimizer held.

        It is stored under the position that the optimizer's next parameter record will have.
        """
        keys, position = optimizer.keys or [], str(len(optimizer.owners or ()))
        if paths.PARAMETER_VALUES not in keys:
            keys = optimizer.keys = [*keys, paths.PARAMETER_VALUES]
            optimizer.values.append(self._capture.add_node(Node("dict", [], [])))
        entry = optimizer.values[keys.index(paths.PARAMETER_VALUES)]
        assert type(entry) is NodeRef
        values = self._capture.nodes[entry.index]
        values.keys = [*(values.keys or ()), position]
        below = f"{paths.join(path, paths.PARAMETER_VALUES)}/{position}"
        values.values.append(self._copy_array(saved, below))

    def _extend_optimizer(self, copier: GraphCopier, index: int) -> None:
        """Add to a captured optimizer the saved groups and parameters that it does not have yet.

        `index` is the optimizer's node in the old checkpoint. Each parameter brings its optimizer
        state.
        """
        holder, graph = self._holders[index], self._graph
        node, path = self._capture.containers[id(holder.obj)]
        pairing = self._ledger.optimizers[holder.path]
        old_groups, old_state = optimizer_parts(graph.nodes[index], graph.nodes)
        groups, state = optimizer_parts(node, self._capture.nodes)
        places = {saved: live for live, saved in pairing.groups.items()}
        for position, entry in enumerate(old_groups.values):
            if position not in places:
                places[position] = len(groups.values)
                groups.values.append(
                    copier.copy(entry, f"{path}/param_groups/{len(groups.values)}")
                )
        given = set(pairing.owners.values())
        slots = dict(zip(old_state.keys or (), old_state.values, strict=True))
        edge = graph.child(index, paths.PARAMETER_VALUES)
        below = () if edge is None else graph.reach(graph.at(edge))
        values = {entry.index for entry in below if type(entry) is ArrayRef}
        assert node.owners is not None
        for position, owner in enumerate(graph.nodes[index].owners or ()):
            if position in given:
                continue
            if owner.array is not None and owner.array in values:
                self._add_parameter(node, ArrayRef(owner.array), path)
            new = structs.replace(self._owner(owner), group=places[owner.group])
            if owner.slots is not None:
                copied = copier.copy(slots[owner.slots], f"{path}/state/{owner.slots}")
                new.slots = add_slots(state, owner.slots, copied)
            node.owners.append(new)
