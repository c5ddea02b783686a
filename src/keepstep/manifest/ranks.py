"""Building the graph that one rank restores from, out of the graphs that all ranks saved.

If the world size and the pipeline stages are unchanged, each rank gets its own graph. Otherwise
each rank gets everything that any rank saved. Where the ranks saved different values, a rank gets
those of the saved rank with the same number, or those of rank 0 if there was no such rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from keepstep.manifest import columns, paths
from keepstep.manifest.graph_copy import GraphCopier, add_slots
from keepstep.manifest.saved import RESTORED_WHOLE, JoinedBody, SavedGraph, optimizer_parts
from keepstep.manifest.schema import UNMAPPED, ArrayRef, Body, Entry, Node, NodeRef, Owner

# A node's `info` may have a scope, which says how the node maps to ranks when the world size
# changes.
SCOPE = "scope"
OWN = "rank"  # Valid only on the rank that saved it.
STREAM = "stream"  # Like `OWN`, unless all ranks saved the same value.
PORTABLE = "any"  # Any rank's value is valid on any rank.
SPREAD = "spread"  # An optimizer whose state is sharded across ranks by parameter.
# An `info` key that joining adds to an object whose state dict had other keys on other ranks.
SPLIT = "split"


@dataclass
class RankView:
    """The graph that one rank restores from, and the paths that could not be mapped to it.

    Attributes:
        source: The saved rank whose values the graph has.
        has_moved: Whether the world size is the same, but the ranks hold other pipeline stages.
        differing: The paths at which the saved ranks had different values. After a change of world
            size, some of those values go to no rank or to several.
        unmapped: The paths at which this rank has no saved value, and keeps its live one.
    """

    body: Body
    saved_size: int
    source: int
    has_moved: bool = False
    differing: dict[str, None] = field(default_factory=dict)
    unmapped: list[str] = field(default_factory=list)


def rank_view(
    body_of: Callable[[int], Body],
    saved_size: int,
    rank: int,
    size: int,
    *,
    has_moved: bool = False,
) -> RankView:
    """Build the graph that `rank` restores from, in a job of `size` ranks.

    `saved_size` is the world size at the save. `body_of` returns a saved rank's graph, and must
    return the same object for equal graphs.
    """
    own = body_of(first := rank if rank < saved_size else 0)
    spread = any(_scope(node) == SPREAD for node in own.nodes if node.owners)
    resized = has_moved or size != saved_size
    if not (resized or spread):
        return RankView(own, saved_size, first)
    nodes = [structs.replace(node, values=list(node.values)) for node in own.nodes]
    body = structs.replace(JoinedBody(**structs.asdict(own)), nodes=nodes)
    result = RankView(body, saved_size, first, has_moved)
    for other in range(saved_size):
        if other != first and (theirs := body_of(other)) is not own:
            _Merge(result, theirs, resized=resized).walk(own.root, theirs.root, "")
    if rank >= saved_size:
        _unmap(result)
    return result


def _scope(node: Node) -> object:
    return node.info.get(SCOPE) if node.info else None


def _unmap(result: RankView) -> None:
    """For a rank that did not exist at the save, replace all per-rank state by `UNMAPPED`."""
    body, seen = result.body, set()
    top = Node("list", [body.root])
    stack = [(top, [""])]
    while stack:
        node, below = stack.pop()
        for position, (path, entry) in enumerate(zip(below, node.values, strict=True)):
            if type(entry) is not NodeRef:
                continue
            child = body.nodes[entry.index]
            alike = result.saved_size > 1 and path not in result.differing
            if _scope(child) == OWN or (_scope(child) == STREAM and not alike):
                node.values[position] = UNMAPPED
                result.unmapped.append(path)
            elif child.kind not in RESTORED_WHOLE and entry.index not in seen:
                seen.add(entry.index)
                stack.append((child, [paths.join(path, s) for s in paths.segments_of(child)]))
    body.root = top.values[0]


class _Merge:
    """Adds to a `RankView` what only another rank saved, and records where their values differ."""

    def __init__(self, result: RankView, other: Body, *, resized: bool) -> None:
        self._result, self._nodes, self._resized = result, result.body.nodes, resized
        self._other = SavedGraph(other)
        self._copier = GraphCopier(self._other.nodes, self._nodes)

    def walk(self, ours: Entry, theirs: Entry, path: str) -> None:
        if type(ours) is not NodeRef or type(theirs) is not NodeRef:
            if type(ours) is not type(theirs) or ours != theirs:
                self._differ(path)
                self._note_shards(ours, theirs, path, set())
            return
        if theirs.index in self._copier.copies:
            return
        self._copier.copies[theirs.index] = ours
        node, other = self._nodes[ours.index], self._other.nodes[theirs.index]
        if _scope(node) == PORTABLE:
            return
        if node.owners is not None and other.owners is not None:
            self._optimizer(node, other, path)
        elif self._resized and self._is_split(node, other):
            node.info = (node.info or {}) | {SPLIT: True}
            self._children(node, theirs.index, path)
        elif node.kind in RESTORED_WHOLE or _scope(node) == OWN or not _alike(node, other):
            # An empty state dict, as FSDP1 makes with `rank0_only=True`, has no value to lose.
            is_empty = other.kind == "object" and not other.values
            if self._resized and not is_empty and not self._same(ours, theirs, set()):
                self._differ(path)
                self._note_shards(ours, theirs, path, set())
        else:
            self._children(node, theirs.index, path)

    def _differ(self, path: str) -> None:
        if self._resized:
            self._result.differing[path] = None

    def _is_split(self, node: Node, other: Node) -> bool:
        """Whether two ranks' objects hold different arrays of one state dict, as stages do."""
        if node.kind != "object" or _scope(node) or node.keys is None or other.keys is None:
            return False
        own, theirs = set(node.keys), zip(other.keys, other.values, strict=True)
        return SPLIT in (node.info or ()) or any(
            key not in own and self._other.holds(entry) for key, entry in theirs
        )

    def _note_shards(self, ours: Entry, theirs: Entry, path: str, seen: set[int]) -> None:
        """Record the arrays under two entries that differ, if they are weights or their state."""
        if self._resized and type(ours) is ArrayRef and ours != theirs:
            info, body = self._other.arrays[ours.index], self._result.body
            assert isinstance(body, JoinedBody)
            if info.role == "trainable" or info.needs_mark:
                body.unmarked_shards.setdefault(ours.index, path)
        elif type(ours) is NodeRef and type(theirs) is NodeRef and ours.index not in seen:
            seen.add(ours.index)
            node, other = self._nodes[ours.index], self._other.nodes[theirs.index]
            # The user has said that a per-rank value belongs to no other rank.
            places = {} if _scope(node) else self._other.positions(theirs.index)
            for segment, entry in zip(paths.segments_of(node), node.values, strict=True):
                if segment in places:
                    below = paths.join(path, segment)
                    self._note_shards(entry, other.values[places[segment]], below, seen)

    def _same(self, ours: Entry, theirs: Entry, seen: set[tuple[int, int]]) -> bool:
        if type(ours) is not NodeRef or type(theirs) is not NodeRef:
            return type(ours) is type(theirs) and ours == theirs
        if (ours.index, theirs.index) in seen:
            return True
        seen.add((ours.index, theirs.index))
        node, other = self._nodes[ours.index], self._other.nodes[theirs.index]
        return (node.keys, len(node.values)) == (other.keys, len(other.values)) and all(
            self._same(a, b, seen) for a, b in zip(node.values, other.values, strict=True)
        )

    def _children(self, node: Node, index: int, path: str) -> None:
        other = self._other.nodes[index]
        places = {segment: at for at, segment in enumerate(paths.segments_of(node))}
        for segment, position in self._other.positions(index).items():
            theirs, below = other.values[position], paths.join(path, segment)
            if segment in places:
                self.walk(node.values[places[segment]], theirs, below)
            # For example, another stage of a pipeline-parallel model.
            elif self._resized and (SPLIT in (node.info or ()) or self._other.holds(theirs)):
                assert node.keys is not None
                assert other.keys is not None
                node.keys = [*node.keys, other.keys[position]]
                node.values.append(self._copier.copy(theirs))
            else:
                self._differ(below)

    def _optimizer(self, node: Node, other: Node, path: str) -> None:
        """Merge another rank's parameters, groups and state into this optimizer's node."""
        if not self._resized and _scope(node) != SPREAD:
            return
        (groups, state), (their_groups, their_state) = (
            optimizer_parts(node, self._nodes),
            optimizer_parts(other, self._other.nodes),
        )
        owners = node.owners = [structs.replace(owner) for owner in node.owners or ()]
        slots = dict(zip(state.keys or (), state.values, strict=True))
        their_slots = dict(zip(their_state.keys or (), their_state.values, strict=True))
        known = {self._identity(owner, at): owner for at, owner in enumerate(owners)}
        added: dict[int, int] = {}
        for position, theirs in enumerate(other.owners or ()):
            owner = known.get(self._identity(theirs, position))
            if owner is None:
                if theirs.group not in added:
                    added[theirs.group] = len(groups.values)
                    groups.values.append(self._copier.copy(their_groups.values[theirs.group]))
                owners.append(
                    owner := structs.replace(theirs, group=added[theirs.group], slots=None)
                )
            else:
                below = f"{path}/param_groups/{owner.group}"
                self.walk(groups.values[owner.group], their_groups.values[theirs.group], below)
            if theirs.slots is not None and owner.slots is not None:
                self.walk(
                    slots[owner.slots], their_slots[theirs.slots], f"{path}/state/{owner.slots}"
                )
            elif theirs.slots is not None:
                copied = self._copier.copy(their_slots[theirs.slots])
                owner.slots = add_slots(state, theirs.slots, copied)
                slots[owner.slots] = copied
        own = dict(zip(node.keys or (), node.values, strict=True))
        for key, entry in zip(other.keys or (), other.values, strict=True):
            if key not in ("param_groups", "state"):
                self.walk(own.get(key), entry, paths.join(path, paths.spell(key)))

    def _identity(self, owner: Owner, position: int) -> object:
        """Return a key that identifies an optimizer's parameter across ranks."""
        if owner.array is None:
            return position
        return base_key(self._other.arrays[owner.array].key)


def _alike(node: Node, other: Node) -> bool:
    """Whether two containers can be compared child by child."""
    if columns.is_columns(node) or columns.is_columns(other):
        return False
    if (node.owners is None) != (other.owners is None) or (node.keys is None) != (
        other.keys is None
    ):
        return False
    return node.keys is not None or len(node.values) == len(other.values)


def variant_key(key: str, rank: int) -> str:
    """Return the key for a rank's array that differs from another rank's array with this key."""
    return f"{key}%rank{rank}"  # No path has a bare percent sign.


def base_key(key: str) -> str:
    """Return the key without the suffix that `variant_key` adds."""
    return key.partition("%rank")[0]
