"""Flattens a saved graph to dotted names, for formats that hold only arrays and text metadata."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from keepstep.graph import values
from keepstep.manifest import dtypes, paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef
from keepstep.runtime.errors import UnsupportedError

# Tensor types that are stored as several arrays, which are useless by themselves.
COMPOUND = ("torch.packed", "torch.quantized", "torch.sparse", "torch.subclass")


class FlatNames:
    """Names each array as a PyTorch state dict would. A tied array gets only its first name.

    Args:
        reserved: A name that the format reserves for its own use.

    Attributes:
        left_out: The paths of the values that cannot be stored.
        named: The index of each array, by its name.
        numbers: Python numbers converted to scalar arrays, by name.
        metadata: The checkpoint's metadata, with every value converted to a string.
    """

    def __init__(self, body: Body, reserved: str) -> None:
        self._graph = SavedGraph(body)
        self.left_out: list[str] = []
        self.named: dict[str, int] = {}
        self.numbers: dict[str, tuple[ArrayInfo, Payload]] = {}
        self.metadata: dict[str, str] = {}
        self._flatten(body.root, reserved)
        for key, value in (self._data(body.metadata, ()) or {}).items():
            try:
                self.metadata[str(key)] = value if isinstance(value, str) else json.dumps(value)
            except TypeError:
                self.left_out.append(f"metadata/{key}")

    def _flatten(self, root: Entry, reserved: str) -> None:
        seen: set[Entry] = set()
        stack: list[tuple[str, str, Entry]] = [("", "", root)]
        while stack:
            name, path, entry = stack.pop()
            if entry is None or entry in seen:
                continue
            if isinstance(entry, NodeRef | ArrayRef):
                seen.add(entry)
            node = self._graph.node(entry)
            if node is not None and (node.info or {}).get("type") in COMPOUND:
                self.left_out.append(path)
            elif node is not None:
                stack += [
                    (f"{name}.{key}" if name else str(key), paths.join(path, segment), child)
                    for key, segment, child in exported_children(node)
                ][::-1]
            elif name in self.named or name in self.numbers or name == reserved:
                raise UnsupportedError(
                    f"{path!r} cannot be called {name!r} in this format. Rename it."
                )
            elif type(entry) is ArrayRef:
                self.named[name] = entry.index
            elif (number := np.asarray(simplified(entry))).dtype.kind in "bif" and not number.ndim:
                info = ArrayInfo(name, number.dtype.name, (), "numpy")
                self.numbers[name] = info, dtypes.bytes_of(number)
            else:
                self.left_out.append(path)

    def _data(self, entry: Entry, above: tuple[Entry, ...]) -> Any:
        """Convert an entry to plain data. Arrays and cycles stay references, which JSON rejects."""
        node = self._graph.node(entry)
        if node is None or entry in above:
            return entry if isinstance(entry, ArrayRef | NodeRef) else simplified(entry)
        parts = {k: self._data(child, (*above, entry)) for k, _, child in exported_children(node)}
        return list(parts.values()) if node.keys is None else parts


def exported_children(node: Node) -> Iterator[tuple[Any, str, Entry]]:
    """Yield the key, the path segment and the entry of each child that should be exported."""
    keys = range(len(node.values)) if node.keys is None else map(simplified, node.keys)
    children = zip(keys, paths.segments_of(node), node.values, strict=True)
    # The object's own `load_state_dict` would not understand the entries that keepstep adds.
    return (child for child in children if child[0] not in paths.ADDED)


def simplified(entry: Entry) -> Any:
    """Convert a stored value to a built-in Python type that any reader understands."""
    value = values.plain(entry)
    with contextlib.suppress(AttributeError):
        value = value.item()
    simple = value is None or isinstance(value, int | float | complex | str | bytes | tuple)
    return value if simple else tuple(value) if isinstance(value, frozenset) else str(value)
