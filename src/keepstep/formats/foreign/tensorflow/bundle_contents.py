"""Converts a keepstep graph to TensorFlow's tensor keys and object graph."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from keepstep.formats import chunking
from keepstep.formats.foreign.tensorflow import (
    bundle_names,
    element_types,
    graph_nodes,
    keras_objects,
    messages,
    strings,
)
from keepstep.formats.foreign.tensorflow.strings import Strings
from keepstep.manifest import dtypes, paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef


class Tensor(NamedTuple):
    """An array to write."""

    info: ArrayInfo
    payload: Payload


def _scalar(number: float) -> Tensor:
    value = np.array(number, np.int64 if type(number) is int else None)
    return Tensor(ArrayInfo("", value.dtype.name, (), "numpy"), dtypes.bytes_of(value))


class BundleContents:
    """The tensors that represent a keepstep graph in a TensorFlow checkpoint.

    Each array becomes a variable. A Python number becomes one only if it is a direct child of the
    root. `counter` is the value to store as `save_counter`, if any.

    Attributes:
        contents: The tensors by key. They include the object graph, unless the names are flat.
        keys: The key of each array of the graph.
    """

    def __init__(self, body: Body, payloads: list[Payload], counter: int | None) -> None:
        self._body, self._payloads = keras_objects.for_tensorflow(body), payloads
        self.contents: dict[str, Tensor | Strings] = {}
        self._narrow = keras_objects.int32_step_counters(body)
        self._keys: dict[int, str] = {}
        self._proto: Any = messages.Graph()
        self._ids: dict[Entry, int] = {}
        self._paths: list[str] = []
        self._queue: deque[NodeRef] = deque()
        root = graph_nodes.node_of(body, body.root)
        # In a graph that TensorFlow wrote, bytes are the values of string variables.
        self._has_strings = root is not None and paths.BY_OBJECT in (root.info or ())
        if root is not None and root.kind == paths.FLAT:
            for name, entry in graph_nodes.children(root).items():
                self._tensor(self._variable(entry) or entry, name)
        else:
            self._objects(body.root, counter)
        self.keys = [self._array(index, info.key) for index, info in enumerate(body.arrays)]

    def _objects(self, root: Entry, counter: int | None) -> None:
        """Build TensorFlow's object graph breadth first, and add it to `contents`."""
        self._place(root, "")
        optimizers, last = [], deque[tuple[int, Entry, str]]()
        while self._queue or last:
            if not self._queue:
                self._link(*last.popleft())
                continue
            ref = self._queue.popleft()
            node, at = self._body.nodes[ref.index], self._ids[ref]
            optimizers += [(at, node)] if node.owners else []
            for name, entry in graph_nodes.children(node).items():
                if name in keras_objects.REPEATS and isinstance(entry, NodeRef):
                    last.append((at, entry, name))
                elif at == 0 and isinstance(entry, int | float):
                    self._child(at, name, self._number(entry, bundle_names.escape(name)))
                elif isinstance(entry, NodeRef | ArrayRef) or self._variable(entry):
                    self._link(at, entry, name)
        for at, node in optimizers:
            self._slots(at, node)
        if all(
            child.name != bundle_names.COUNTER.encode() for child in self._proto.nodes[0].children
        ):
            # TensorFlow's `restore` requires a counter and its `read` rejects one. Both accept an
            # object that is flagged as having a value but has none.
            counted = (
                self._new("") if counter is None else self._number(counter, bundle_names.COUNTER)
            )
            self._proto.nodes[counted].valued.value = True
            self._child(0, bundle_names.COUNTER, counted)
        self.contents[bundle_names.GRAPH] = Strings(
            element_types.STRING, (), [self._proto.SerializeToString()]
        )

    def _slots(self, at: int, optimizer: Node) -> None:
        """Add the slot variables of an optimizer, whose object has the id `at`."""
        for weight, slots in graph_nodes.slots_of(self._body, optimizer):
            variable = self._ids.get(weight) if weight else None
            for name, entry in slots.items():
                if variable is not None and type(entry) is ArrayRef:
                    path = f"{self._paths[variable]}/.OPTIMIZER_SLOT/{self._paths[at]}"
                    slot = self._place(entry, f"{path}/{bundle_names.escape(name)}")
                    references = self._proto.nodes[at].slots
                    references.add(variable=variable, name=name.encode(), node=slot)

    def _link(self, at: int, entry: Entry, name: str) -> None:
        """Make an entry's object the child `name` of the object with the id `at`."""
        self._child(
            at, name, self._place(entry, paths.join(self._paths[at], bundle_names.escape(name)))
        )

    def _child(self, at: int, name: str, child: int) -> None:
        self._proto.nodes[at].children.add(node=child, name=name.encode())

    def _new(self, path: str) -> int:
        self._proto.nodes.add()
        self._paths.append(path)
        return len(self._paths) - 1

    def _place(self, entry: Entry, path: str) -> int:
        """Return the id of an entry's object in TensorFlow's graph, and create it if it is new."""
        if entry in self._ids:
            return self._ids[entry]
        at, node = self._new(path), graph_nodes.node_of(self._body, entry)
        if isinstance(entry, NodeRef | ArrayRef):
            self._ids[entry] = at
        if value := self._variable(entry):
            self._add_attribute(
                at,
                bundle_names.VALUE,
                self._tensor(value, bundle_names.key(path, bundle_names.VALUE)),
            )
        elif node is not None and (node.info or {}).get("type") == graph_nodes.RESOURCE:
            self._resource(at, node)
        elif type(entry) is NodeRef:
            self._queue.append(entry)
        return at

    def _variable(self, entry: Entry) -> ArrayRef | Strings | None:
        """Return an entry's value if TensorFlow would store the entry as a variable."""
        node = graph_nodes.node_of(self._body, entry)
        if node is not None and (node.info or {}).get("type") == graph_nodes.LOOSE:
            return self._value(graph_nodes.children(node).get("value"))
        is_data = self._has_strings and (node is None or node.kind == "list")
        return self._value(entry) if is_data or type(entry) is ArrayRef else None

    def _value(self, entry: Entry) -> ArrayRef | Strings | None:
        return entry if type(entry) is ArrayRef else strings.of_entry(self._body, entry, self._read)

    def _read(self, index: int) -> bytes:
        return b"".join(
            map(
                bytes,
                chunking.SequentialChunkReader(self._body.arrays, self._payloads).chunks(index),
            )
        )

    def _resource(self, at: int, node: Node) -> None:
        """Store the tensors of a lookup table, an iterator or a similar object with id `at`."""
        held, recorded = graph_nodes.children(node), set()
        iterator = (node.info or {}).get("signature") == "iterator"
        # TensorFlow's own classes have one attribute, whose key is the prefix of their tensors'
        # keys.
        stem = bundle_names.ITERATOR if iterator else "table" if "-keys" in held else ""
        for name, entry in held.items():
            key = bundle_names.key(self._paths[at], stem or name)
            if value := self._value(entry):
                stored = self._tensor(value, key + name if stem else key)
                if (stem or name) not in recorded:
                    recorded.add(stem or name)
                    self._add_attribute(at, stem or name, key if stem else stored)

    def _number(self, number: float, path: str) -> int:
        """Store a Python number as a scalar variable, and return the id of its object."""
        at = self._new(path)
        self._add_attribute(
            at,
            bundle_names.VALUE,
            self._add(bundle_names.key(path, bundle_names.VALUE), _scalar(number)),
        )
        return at

    def _add_attribute(self, at: int, attribute: str, key: str) -> None:
        full_name = self._paths[at].encode()
        self._proto.nodes[at].attributes.add(
            name=attribute.encode(), full_name=full_name, key=key.encode()
        )

    def _tensor(self, value: Entry | Strings, key: str) -> str:
        if type(value) is ArrayRef:
            first = self._array(value.index, key)
            # With flat names, a tied array must be stored once for each of its names.
            return key if first == key else self._add(key, self.contents[first])
        return self._add(key, value) if isinstance(value, Strings) else key

    def _array(self, index: int, key: str) -> str:
        if index not in self._keys:
            tensor = Tensor(self._body.arrays[index], self._payloads[index])
            if index in self._narrow:
                tensor = _scalar(int.from_bytes(self._read(index), "little", signed=True))
            self._keys[index] = self._add(key, tensor)
        return self._keys[index]

    def _add(self, key: str, tensor: Tensor | Strings) -> str:
        """Add a tensor to `contents`, and return its key. A reserved or taken key is altered."""
        # The format reserves the empty key and keys that start with a null byte.
        key = key if key[:1] > "\0" else f"_{key}"
        while key in self.contents or key == bundle_names.GRAPH:
            key += "_"
        self.contents[key] = tensor
        return key
