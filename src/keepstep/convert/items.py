"""Flattening a checkpoint into a list of paths and values, and reading its arrays in pieces.

These helpers serve code that compares or averages checkpoints. A *box* is a rectangular slice of an
array.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph import values
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import UNBUILT, ArrayRef, Box, Entry, NodeRef, Shape
from keepstep.storage.buffers import Scratch

_WINDOW = 1 << 16


class Item(NamedTuple):
    """One leaf of a checkpoint, with its path.

    For an array, `array` is its index in the graph's `arrays`. For anything else, `array` is
    `None`, and `value` is a plain value or a list of plain values.
    """

    path: str
    array: int | None
    value: object = None


def items(graph: SavedGraph, root: Entry) -> Iterator[Item]:
    """Yield an `Item` for each array and plain value under `root`.

    A list of only plain values is one item. `None` and empty containers are skipped. A tied array
    is yielded at each of its paths, but a shared container's contents only under its first path.
    """

    def has_parts(ref: NodeRef) -> bool:
        node = graph.nodes[ref.index]
        return node.keys is not None or any(isinstance(v, NodeRef | ArrayRef) for v in node.values)

    for path, entry in graph.walk(root, enter=has_parts):
        if type(entry) is ArrayRef:
            yield Item(path, entry.index)
        elif type(entry) is NodeRef:
            if simple := graph.nodes[entry.index].values:
                yield Item(path, None, list(map(values.plain, simple)))
        elif entry is not None and entry != UNBUILT:
            yield Item(path, None, values.plain(entry))


def pair(first: list[Item], second: list[Item]) -> dict[str, Item]:
    """Match the items of two checkpoints by path, as `{path in first: item of second}`.

    If there is no exact match, dots and slashes count as equal, so `a.b` matches `a/b`. Paths
    without any match are left out.
    """
    exact = {item.path: item for item in second}
    pairs = {item.path: exact.pop(item.path) for item in first if item.path in exact}
    loose = {path.replace(".", "/"): item for path, item in exact.items()}
    for item in first:
        if item.path not in pairs and (other := loose.pop(item.path.replace(".", "/"), None)):
            pairs[item.path] = other
    return pairs


def unpaired(own: list[Item], paired: list[Item]) -> list[Item]:
    """Return the items of one checkpoint that have no counterpart in the other.

    `own` has all of the checkpoint's items, and `paired` has those of them that `pair` matched. A
    tied array counts as matched if any of its paths is, since some formats keep only one path.
    """
    known, arrays = {item.path for item in paired}, {item.array for item in paired} - {None}
    return [item for item in own if item.path not in known and item.array not in arrays]


def chunk_boxes(shape: Shape, *dtype_names: str) -> Iterator[Box]:
    """Split an array of this shape into boxes that are small enough to read at once.

    Each box is at most the size of a chunk, even in the widest of the given dtypes. An empty array
    has no boxes.
    """
    if 0 not in shape:
        yield from boxes.cut(shape, max(dtypes.get(name).size for name in dtype_names))


def windows(elements: dtypes.Array) -> Iterator[tuple[slice, dtypes.Array]]:
    """Split a flat array into short pieces, and yield each as `(slice, elements[slice])`.

    A piece fits in the CPU cache even after it is converted to float64.
    """
    for start in range(0, len(elements), _WINDOW):
        yield (at := slice(start, start + _WINDOW)), elements[at]


class BoxReader:
    """Reads and verifies boxes of a checkpoint's arrays, reusing one buffer."""

    def __init__(self, stored: OpenCheckpoint) -> None:
        self.stored, self._scratch = stored, Scratch()

    def raw(self, array: int, box: Box) -> memoryview:
        """Return one box of the array with index `array` as bytes, valid until the next read."""
        info = self.stored.graph.arrays[array]
        data = self._scratch.take(prod(box.shape) * dtypes.get(info.dtype).size)
        self.stored.read_box(array, box, data)
        return data

    def elements(self, array: int, box: Box) -> dtypes.Array:
        """Like `raw`, but return the box as a flat NumPy array. The next read overwrites it."""
        return dtypes.view(self.raw(array, box), self.stored.graph.arrays[array].dtype, (-1,))
