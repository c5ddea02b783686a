"""Models that their own library has saved, such as Keras files and Hugging Face folders."""

from collections.abc import Mapping

from keepstep.graph.adapter import ReadsModelFiles
from keepstep.manifest import boxes, dtypes, paths
from keepstep.manifest.saved import Edge
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Box, Entry, NodeRef
from keepstep.match.match_state import MatchState
from keepstep.match.mismatch import Problem
from keepstep.match.rules import NOWHERE


def translate(m: MatchState, adapter: ReadsModelFiles, obj: object, edge: Edge, path: str) -> None:
    """Let a model's adapter convert a file from the model's own library to keepstep's layout.

    This is skipped if `rename=` is a function, or maps any path inside the model.
    """
    entry, rename = m.graph.at(edge), m.rules.rename
    if type(entry) is not NodeRef or m.kind.late:
        return
    info = m.graph.nodes[entry.index].info or {}
    if paths.LAYOUT not in info and info.get(paths.DOTTED) != paths.OUTER:
        return
    inner = (
        [k for k, v in rename.items() if k != path and v != NOWHERE]
        if isinstance(rename, Mapping)
        else []
    )
    if callable(rename) or any(paths.is_under(live, path) for live in inner):
        return
    if (translated := adapter.translate(obj, _ModelFile(m, entry, path))) is not None:
        m.graph.replace(edge, translated)


def find_dotted_child(
    m: MatchState, parent: Edge, node: int, key: object, segment: str
) -> Edge | None:
    """Find a state dict's key, such as `fc.weight`, in a module that was saved nested."""
    if m.graph.nodes[node].kind != "module" or "." not in segment:
        return None
    route = m.graph.route(segment, parent) or m.graph.route(segment.replace(".", "/"), parent)
    return m.follow(route)


class _ModelFile:
    """Implements `ModelFile` over the state of a match."""

    def __init__(self, m: MatchState, entry: NodeRef, path: str) -> None:
        self._m, self._entry, self._path = m, entry, path
        self.graph, self.node = m.graph, m.graph.nodes[entry.index]

    def entries(self) -> dict[str, Entry]:
        graph = self.graph
        if not paths.is_dotted(self.node):
            return dict(graph.walk(self._entry))
        # Leave out the keys that a `Checkpoint`'s own names have taken from its root.
        reserved = {
            paths.segment_at(self.node, e.position)
            for e in self._m.reserved
            if e.node == self._entry.index
        }
        names = graph.dotted_names(self._entry.index)
        return {key: graph.at(edge) for key, edge in names if key.partition(".")[0] not in reserved}

    def joined(self, info: ArrayInfo, pieces: list[tuple[int, Box]]) -> ArrayRef:
        return ArrayRef(self._m.fetch.joined(info, pieces))

    def read(self, array: ArrayRef) -> dtypes.Array:
        info = self.graph.arrays[array.index]
        values = dtypes.empty(info.dtype, info.shape)
        if values.size:
            self._m.fetch.read_box(array.index, boxes.whole(info.shape), dtypes.bytes_of(values))
        return values

    def variant(self, array: ArrayRef, values: dtypes.Array) -> ArrayRef:
        return ArrayRef(self._m.fetch.variant(array.index, values))

    def add_mismatch(self, text: str, remedy: str) -> None:
        self._m.problems.append(Problem(self._path, text, remedy))
