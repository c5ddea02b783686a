"""From a keepstep graph to TensorFlow's keys and object graph."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from keepstep.formats.tensorflow import messages, names, tensors
from keepstep.manifest import dtypes, paths
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef, Shape


class Tensor(NamedTuple):
    """An array to write."""

    info: ArrayInfo
    payload: Payload


class Strings(NamedTuple):
    """A tensor of strings or variants to write."""

    dtype: str
    shape: Shape
    items: list[bytes]


class Layout:
    """What is written for a graph. Only arrays, and the root's own numbers, become variables.

    Attributes:
        contents: The tensors by key, with the object graph among them unless names are flat.
        keys: The key of each array of the graph.
    """

    def __init__(self, body: Body, payloads: list[Payload], counter: int | None) -> None:
        self._graph, self._payloads = SavedGraph(body), payloads
        self.contents: dict[str, Tensor | Strings] = {}
        self._keys: dict[int, str] = {}
        self._proto: Any = messages.Graph()
        self._ids: dict[Entry, int] = {}
        self._paths: list[str] = []
        self._queue: deque[NodeRef] = deque()
        root = self._graph.node(body.root)
        if root is None or root.kind != paths.FLAT:
            self._objects(body.root, counter)
        for index, info in enumerate(body.arrays):
            if index not in self._keys:
                self._array(index, info.key)
        self.keys = [self._keys[index] for index in range(len(body.arrays))]

    def _objects(self, root: Entry, counter: int | None) -> None:
        self._place(root, "")
        optimizers = []
        while self._queue:
            ref = self._queue.popleft()
            node, at = self._graph.nodes[ref.index], self._ids[ref]
            if node.owners is not None:
                optimizers.append((at, node))
            for name, entry in self._children(node):
                if isinstance(entry, NodeRef | ArrayRef):
                    self._link(at, name, self._place(entry, self._below(at, name)))
                elif at == 0 and isinstance(entry, int | float):
                    self._link(at, name, self._number(entry, self._below(at, name)))
        for at, node in optimizers:
            self._slots(at, node)
        if all(child.name != names.COUNTER.encode() for child in self._proto.nodes[0].children):
            # TensorFlow's `restore` wants a counter, and its `read` wants none. Both accept an
            # object without a value.
            counted = self._new("") if counter is None else self._number(counter, names.COUNTER)
            self._link(0, names.COUNTER, counted)
        self.contents[names.GRAPH] = Strings(tensors.STRING, (), [self._proto.SerializeToString()])

    def _children(self, node: Node) -> list[tuple[str, Entry]]:
        keys = node.keys or [None] * len(node.values)
        labels = [
            k if type(k) is str else s for k, s in zip(keys, paths.segments_of(node), strict=True)
        ]
        children = list(zip(labels, node.values, strict=True))
        if node.owners is None:
            return children
        parts = {name: self._graph.node(entry) for name, entry in children}
        groups = parts["param_groups"]
        holders = [parts.get("extras"), *map(self._graph.node, groups.values[:1] if groups else ())]
        return [child for holder in holders if holder for child in self._children(holder)]

    def _slots(self, at: int, optimizer: Node) -> None:
        state = self._graph.node(
            dict(zip(optimizer.keys or (), optimizer.values, strict=True))["state"]
        )
        assert state is not None
        by_label = dict(zip(state.keys or (), state.values, strict=True))
        for owner in optimizer.owners or ():
            variable = None if owner.array is None else self._ids.get(ArrayRef(owner.array))
            slots = self._graph.node(by_label.get(owner.slots))
            if variable is None or slots is None:
                continue
            for name, entry in self._children(slots):
                if type(entry) is ArrayRef:
                    path = f"{self._paths[variable]}/.OPTIMIZER_SLOT/{self._paths[at]}"
                    slot = self._place(entry, f"{path}/{names.escape(name)}")
                    self._proto.nodes[at].slots.add(
                        variable=variable, name=name.encode(), node=slot
                    )

    def _below(self, at: int, name: str) -> str:
        return paths.join(self._paths[at], names.escape(name))

    def _link(self, at: int, name: str, child: int) -> None:
        self._proto.nodes[at].children.add(node=child, name=name.encode())

    def _new(self, path: str) -> int:
        self._proto.nodes.add()
        self._paths.append(path)
        return len(self._paths) - 1

    def _place(self, entry: Entry, path: str) -> int:
        """The object for a node or an array, which is made when it is first met."""
        if entry not in self._ids:
            at = self._ids[entry] = self._new(path)
            if type(entry) is NodeRef:
                self._queue.append(entry)
            elif type(entry) is ArrayRef:
                self._note(at, names.VALUE, self._array(entry.index, names.key(path, names.VALUE)))
        return self._ids[entry]

    def _number(self, number: float, path: str) -> int:
        value, at = np.array(number), self._new(path)
        tensor = Tensor(ArrayInfo(path, value.dtype.name, (), "numpy"), dtypes.bytes_of(value))
        self._note(at, names.VALUE, self._add(names.key(path, names.VALUE), tensor))
        return at

    def _note(self, at: int, attribute: str, key: str) -> None:
        full_name = self._paths[at].encode()
        self._proto.nodes[at].attributes.add(
            name=attribute.encode(), full_name=full_name, key=key.encode()
        )

    def _array(self, index: int, key: str) -> str:
        self._keys[index] = self._add(key, Tensor(self._graph.arrays[index], self._payloads[index]))
        return self._keys[index]

    def _add(self, key: str, tensor: Tensor | Strings) -> str:
        key = key if key[:1] > "\0" else f"_{key}"  # Those two ways to begin are the format's own.
        while key in self.contents or key == names.GRAPH:
            key += "_"
        self.contents[key] = tensor
        return key
