"""Listing a checkpoint's arrays and values by path, and reading its arrays box by box."""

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
    """One leaf of a checkpoint: an array's index, or else a plain value or a list of values."""

    path: str
    array: int | None
    value: object = None


def items(graph: SavedGraph, root: Entry) -> Iterator[Item]:
    """Yield the leaves below an entry.

    A tied array is yielded at each of its paths, and a shared container only at its first.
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
    """Map each path in `first` to the item of `second` with that path.

    If there is no exact match, dots and slashes count as equal.
    """
    exact = {item.path: item for item in second}
    pairs = {item.path: exact.pop(item.path) for item in first if item.path in exact}
    loose = {path.replace(".", "/"): item for path, item in exact.items()}
    for item in first:
        if item.path not in pairs and (other := loose.pop(item.path.replace(".", "/"), None)):
            pairs[item.path] = other
    return pairs


def unpaired(own: list[Item], paired: list[Item]) -> list[Item]:
    """Return the items of `own` that are not in `paired`.

    Another name of a paired, tied array does not count, since some formats drop such names.
    """
    known, arrays = {item.path for item in paired}, {item.array for item in paired} - {None}
    return [item for item in own if item.path not in known and item.array not in arrays]


def chunk_boxes(shape: Shape, *dtype_names: str) -> Iterator[Box]:
    """Yield boxes that tile an array, each no larger than a chunk in any of these dtypes."""
    if 0 not in shape:
        yield from boxes.cut(shape, max(dtypes.get(name).size for name in dtype_names))


def windows(elements: dtypes.Array) -> Iterator[tuple[slice, dtypes.Array]]:
    """Yield slices of a flat array that are small enough to fit in the CPU cache as float64."""
    for start in range(0, len(elements), _WINDOW):
        yield (at := slice(start, start + _WINDOW)), elements[at]


class BoxReader:
    """Reads and verifies boxes of a checkpoint's arrays, reusing one buffer."""

    def __init__(self, stored: OpenCheckpoint) -> None:
        self.stored, self._scratch = stored, Scratch()

    def raw(self, array: int, box: Box) -> memoryview:
        """Return a box's bytes, which are valid until the next call."""
        info = self.stored.graph.arrays[array]
        data = self._scratch.take(prod(box.shape) * dtypes.get(info.dtype).size)
        self.stored.read_box(array, box, data)
        return data

    def elements(self, array: int, box: Box) -> dtypes.Array:
        """Return a box's elements as a flat array, which is valid until the next call."""
        return dtypes.view(self.raw(array, box), self.stored.graph.arrays[array].dtype, (-1,))
