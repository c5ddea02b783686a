"""Hashes live objects, so that their values can be compared without keeping a copy."""

from collections.abc import Callable, Iterable, Iterator
from math import prod

import xxhash
from msgspec import structs

from keepstep.graph.capture import Capture
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.saved import Holds, SavedGraph, children_of
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Entry, NodeRef


def digest(
    root: object, mapper: Callable[..., Iterable[str]] = map, *, with_empty: bool = False
) -> dict[str, str]:
    """Return a string for each value under `root`, by path, that changes if any of its bits do.

    For an array, the string has the dtype, the shape and a hash. Any other value gives a `repr`.
    The arrays are hashed through `mapper`, which may be a thread pool's `map`. An empty container
    counts as a value only `with_empty`.
    """
    capture = Capture()
    capture.walk(root)
    body = capture.body()
    sums = list(mapper(_of_array, capture.arrays, capture.payloads))
    return {
        path: sums[entry.index] if type(entry) is ArrayRef else repr(entry)
        for path, entry in _values(SavedGraph(body), body.root, with_empty)
    }


def layout_in(text: str) -> str:
    """Return the dtype and shape in an array's string from `digest`, or `""` for a number's."""
    return text.rpartition(" ")[0]


def _values(graph: SavedGraph, root: Entry, with_empty: bool) -> Iterator[tuple[str, Entry]]:
    """Like `SavedGraph.walk`, but yield shared data at every path that leads to it."""
    seen: set[int] = set()
    stack: list[tuple[str, Entry, tuple[int, ...]]] = [("", root, ())]
    while stack:
        path, entry, above = stack.pop()
        if type(entry) is not NodeRef:
            yield path, entry
            continue
        if with_empty and not graph.nodes[entry.index].values:
            yield path, graph.nodes[entry.index].kind
        is_new = entry.index not in seen
        if is_new or (entry.index not in above and Holds.OBJECTS not in graph.holds(entry)):
            seen.add(entry.index)
            children = reversed(children_of(graph.nodes[entry.index], path))
            stack += [(below, child, (*above, entry.index)) for below, child in children]


def _of_array(info: ArrayInfo, payload: Payload) -> str:
    if isinstance(payload, Sharded) and not payload.covers(boxes.whole(info.shape)):
        held = [
            (s.box, _of_array(structs.replace(info, shape=s.box.shape), s.payload))
            for s in payload.shards
        ]
        return f"{info.dtype}{list(info.shape)} {held}"
    hasher = xxhash.xxh3_128()

    def add(data: memoryview) -> None:
        hasher.update(dtypes.canonical(data, info.dtype))

    if isinstance(payload, memoryview):
        add(payload)
    elif 0 not in info.shape:
        item_size = dtypes.get(info.dtype).size
        for box in boxes.cut(info.shape, item_size):
            data = memoryview(bytearray(prod(box.shape) * item_size))
            payload(box, data)
            add(data)
    return f"{info.dtype}{list(info.shape)} {hasher.hexdigest()}"
