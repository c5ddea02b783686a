"""Converts string and variant tensors to and from their forms in a keepstep graph."""

import base64
from collections.abc import Callable
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from keepstep.formats.foreign.tensorflow import coding, element_types, graph_nodes, messages
from keepstep.formats.open_checkpoint import Ragged
from keepstep.manifest.schema import MAX_DIMENSIONS, ArrayRef, Atom, Body, Entry, Shape


class Strings(NamedTuple):
    """A tensor of strings or variants to write."""

    dtype: str
    shape: Shape
    items: list[bytes]


def as_value(tensor: Ragged) -> object:
    """Read a tensor as a Python value.

    Strings become nested lists of bytes. Variants are serialized as `tf.io.serialize_tensor` would
    do it.
    """
    values = tensor.read()
    if tensor.dtype == element_types.STRING:
        return values.tolist() if values.size else []
    items = list(values.ravel())
    record = messages.Tensor(
        dtype=element_types.CODES[element_types.VARIANT],
        shape=messages.shape(tensor.shape),
        content=b"".join((*(coding.varint(len(item)) for item in items), *items)),
    )
    return {element_types.VARIANT: record.SerializeToString()}


def of_entry(body: Body, entry: Entry, read: Callable[[int], bytes]) -> Strings | None:
    """Return the string or variant tensor that a graph entry represents, or else `None`.

    `read` takes an array's index and returns that array's bytes.
    """

    def data(part: Entry) -> bytes:
        return read(part.index) if type(part) is ArrayRef else _bytes(part) or b""

    node = graph_nodes.node_of(body, entry)
    if node is None or node.keys is None:
        return _from_lists(body, entry)
    parts = graph_nodes.children(node)
    if list(parts) == [element_types.VARIANT]:
        record = messages.parse(messages.Tensor, data(parts[element_types.VARIANT]))
        shape, content = messages.shape_of(record), record.content
        lengths, at = [], 0
        for _ in range(prod(shape)):
            length, at = coding.read_varint(content, at)
            lengths.append(length)
        return Strings(element_types.VARIANT, shape, _split(content[at:], lengths))
    if list(parts) == ["lengths", "bytes"] and type(sizes := parts["lengths"]) is ArrayRef:
        items = _split(data(parts["bytes"]), np.frombuffer(data(sizes), "<i8").tolist())
        return Strings(element_types.STRING, body.arrays[sizes.index].shape, items)
    return None


def _split(data: bytes, lengths: list[int]) -> list[bytes]:
    return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _bytes(entry: Entry) -> bytes | None:
    return base64.b64decode(entry.text) if type(entry) is Atom and entry.kind == "bytes" else None


def _from_lists(body: Body, entry: Entry) -> Strings | None:
    """Convert bytes, or rectangular nested lists of them, to a tensor. Otherwise return `None`."""
    level, shape = [entry], list[int]()
    while level and len(shape) < MAX_DIMENSIONS and graph_nodes.node_of(body, level[0]):
        rows = [graph_nodes.node_of(body, one) for one in level]
        lists = [row.values for row in rows if row is not None and row.kind == "list"]
        if len(lists) < len(rows) or len(set(map(len, lists))) > 1 or len(set(level)) < len(level):
            return None
        shape.append(len(lists[0]))
        level = [item for row in lists for item in row]
    items = [item for item in map(_bytes, level) if item is not None]
    return Strings(element_types.STRING, tuple(shape), items) if len(items) == len(level) else None
