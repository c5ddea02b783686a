"""Builds graph nodes from a foreign format's trees, whether nested or flattened into paths."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keepstep.formats.diagnose import MalformedError
from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.manifest import paths
from keepstep.manifest.schema import MAX_DEPTH, ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef
from keepstep.runtime.errors import UnsupportedError

# A leaf's path, as a sequence of dict keys and list indices.
Keys = Sequence[str | int]
_Level = dict[str | int, "Entry | _Level"]
# A list may have gaps where empty items were not saved. This limits their number.
_MOST_GAPS = 1000


def spelled(keys: Keys) -> str:
    """Join a sequence of keys into a keepstep path."""
    return "/".join(str(key) if isinstance(key, int) else paths.spell(key) for key in keys)


def unflatten(nodes: list[Node], leaves: Iterable[tuple[Keys, Entry]]) -> Entry:
    """Rebuild the nested containers above the leaves, add them to `nodes`, and return the root."""
    top: _Level = {}
    for keys, entry in leaves:
        if len(keys) > MAX_DEPTH // 2:
            raise UnsupportedError(f"it is nested more than {MAX_DEPTH // 2} deep")
        level, (*above, last) = top, (0, *keys)
        for key in above:
            below = level.setdefault(key, {})
            if not isinstance(below, dict):
                raise MalformedError(f"it has a value at {spelled(keys)!r}, and one above that")
            level = below
        if last in level:
            raise MalformedError(f"it has {spelled(keys)!r} twice")
        level[last] = entry
    return _add(nodes, top.get(0, {}))


def _add(nodes: list[Node], level: "Entry | _Level") -> Entry:
    if not isinstance(level, dict):
        return level
    positions = [key for key in level if isinstance(key, int)]
    if not positions:
        values = [_add(nodes, below) for below in level.values()]
        nodes.append(Node("dict", values, list(level), {paths.TEXT_KEYS: True}))
    elif (
        len(positions) == len(level)
        and 0 <= min(positions) <= max(positions) < len(level) + _MOST_GAPS
    ):
        nodes.append(Node("list", [_add(nodes, level.get(at)) for at in range(max(positions) + 1)]))
    else:
        raise MalformedError("one of its lists has names, or positions that it cannot have")
    return NodeRef(len(nodes) - 1)


_Place = Callable[[Any, ArrayInfo], ArrayRef]


class _Describer(Capture):
    """A `Capture` that adds nodes to an existing body, and lets the format locate each array."""

    def __init__(self, body: Body, place: _Place | None) -> None:
        super().__init__()
        self.nodes, self._place = body.nodes, place

    def _array(self, adapter: ArrayAdapter, obj: object, path: str) -> Entry:
        view = adapter.view(obj)
        assert self._place is not None
        return self._place(
            obj, ArrayInfo(path, view.dtype, view.shape or (), view.origin, view.role)
        )


def describe(tree: object, body: Body, array: _Place | None = None) -> Entry:
    """Add a tree of Python values to the graph in `body`, and return the entry for its root.

    If the tree has arrays, `array` is called with each one and its info, and returns its reference.
    """
    return _Describer(body, array).walk(tree)
