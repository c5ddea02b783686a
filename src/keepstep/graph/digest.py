"""Telling whether live objects hold the same values, without keeping a copy of them."""

from math import prod
from typing import Any

import xxhash
from msgspec import structs

from keepstep.graph.capture import Capture
from keepstep.manifest import boxes, dtypes, paths
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.schema import ArrayInfo, ArrayRef, NodeRef


def digest(root: Any) -> dict[str, str]:
    """For every path under `root`, a text that is equal exactly when the bits there are."""
    capture = Capture()
    entry = capture.walk(root)
    capture.body(entry, None)
    sums = list(map(_of_array, capture.arrays, capture.payloads))
    found: dict[str, str] = {}
    seen: set[int] = set()
    stack = [("", entry)]
    while stack:
        path, entry = stack.pop()
        if type(entry) is ArrayRef:
            found[path] = sums[entry.index]
        elif type(entry) is not NodeRef:
            found[path] = repr(entry)
        elif entry.index not in seen:
            seen.add(entry.index)
            node = capture.nodes[entry.index]
            below = zip(paths.segments_of(node), node.values, strict=True)
            stack.extend(reversed([(paths.join(path, name), child) for name, child in below]))
    return found


def _of_array(info: ArrayInfo, payload: Payload) -> str:
    if isinstance(payload, Sharded) and not payload.covers(boxes.whole(info.shape)):
        held = [
            (s.box, _of_array(structs.replace(info, shape=s.box.shape), s.payload))
            for s in payload.shards
        ]
        return f"{info.dtype}{list(info.shape)} {held}"
    hasher = xxhash.xxh3_128()
    if isinstance(payload, memoryview):
        hasher.update(payload)
    elif 0 not in info.shape:
        item_size = dtypes.get(info.dtype).size
        for box in boxes.cut(info.shape, item_size):
            data = memoryview(bytearray(prod(box.shape) * item_size))
            payload(box, data)
            hasher.update(data)
    return f"{info.dtype}{list(info.shape)} {hasher.hexdigest()}"
