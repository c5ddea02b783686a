"""A checkpoint as a flat list of arrays and values, and its arrays a piece at a time."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph import values
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import UNBUILT, ArrayRef, Box, Entry, NodeRef, Shape
from keepstep.storage.buffers import Scratch

_WINDOW = 1 << 16


class Item(NamedTuple):
    """An array by its index, or else a plain value or a list of them."""

    path: str
    array: int | None
    value: Any = None


def items(graph: SavedGraph, root: Entry) -> Iterator[Item]:
    """All that is under an entry: a tied array at each path, and an object at its first."""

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
    """By path in `first`, the item of `second` that has that path, or has it but for dots."""
    exact = {item.path: item for item in second}
    pairs = {item.path: exact.pop(item.path) for item in first if item.path in exact}
    loose = {path.replace(".", "/"): item for path, item in exact.items()}
    for item in first:
        if item.path not in pairs and (other := loose.pop(item.path.replace(".", "/"), None)):
            pairs[item.path] = other
    return pairs


def unpaired(own: list[Item], paired: list[Item]) -> list[Item]:
    """The items left over. A further name for a tied array is not, since some formats drop it."""
    known, arrays = {item.path for item in paired}, {item.array for item in paired} - {None}
    return [item for item in own if item.path not in known and item.array not in arrays]


def pieces(shape: Shape, *dtype_names: str) -> Iterator[Box]:
    """Boxes that make up an array, and are no larger than a chunk in any of these dtypes."""
    if 0 not in shape:
        yield from boxes.cut(shape, max(dtypes.get(name).size for name in dtype_names))


def windows(elements: dtypes.Array) -> Iterator[tuple[slice, dtypes.Array]]:
    """Runs of elements, short enough that working on them in float64 stays in the cache."""
    for start in range(0, len(elements), _WINDOW):
        yield (at := slice(start, start + _WINDOW)), elements[at]


class PieceReader:
    """Reads boxes of a checkpoint's arrays into one buffer, checked."""

    def __init__(self, stored: OpenCheckpoint) -> None:
        self.stored, self._scratch = stored, Scratch()

    def raw(self, array: int, box: Box) -> memoryview:
        """A box's bytes, which are good until the next call."""
        info = self.stored.graph.arrays[array]
        data = self._scratch.take(prod(box.shape) * dtypes.get(info.dtype).size)
        self.stored.read_box(array, box, data)
        return data

    def elements(self, array: int, box: Box) -> dtypes.Array:
        """A box's elements in one dimension, which are good until the next call."""
        return dtypes.view(self.raw(array, box), self.stored.graph.arrays[array].dtype, (-1,))
