"""Converts TensorFlow's tensor keys and object graph to a keepstep graph."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow import (
    bundle_names,
    element_types,
    graph_nodes,
    keras_objects,
    messages,
    strings,
)
from keepstep.formats.foreign.tensorflow.graph_nodes import Slots
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.formats.open_checkpoint import Ragged
from keepstep.manifest.paths import BY_OBJECT, FLAT
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef

Tensors = Mapping[str, ArrayRef | Ragged]


def is_counter(tensor: object, arrays: list[ArrayInfo]) -> bool:
    """Return whether a tensor has the dtype and the shape of a `save_counter`."""
    info = arrays[tensor.index] if isinstance(tensor, ArrayRef) else None
    return info is not None and (info.dtype, info.shape) == ("int64", ())


def build(found: Tensors, body: Body) -> None:
    """Build the graph of `body`, which so far only lists the checkpoint's arrays."""
    graph = found.get(bundle_names.GRAPH)
    if graph is None:
        entries = {key: _value(tensor, body) for key, tensor in found.items()}
        body.root = graph_nodes.add(body, FLAT, entries)
    elif not isinstance(graph, Ragged) or (graph.dtype, graph.shape) != (element_types.STRING, ()):
        raise MalformedError("its object graph is not a string")
    elif objects := messages.parse(messages.Graph, graph.read().item()).nodes:
        _Builder(objects, found, body).build()
    else:
        raise MalformedError("its object graph is empty")
    if (root := graph_nodes.node_of(body, body.root)) is not None:
        root.info = (root.info or {}) | {BY_OBJECT: True}


def _value(tensor: ArrayRef | Ragged, body: Body) -> Entry:
    return tensor if isinstance(tensor, ArrayRef) else describe(strings.as_value(tensor), body)


class _Builder:
    """Builds the graph. It omits most objects that hold no values, such as Keras's bookkeeping."""

    def __init__(self, objects: Any, found: Tensors, body: Body) -> None:
        self._objects, self._found, self._body = objects, found, body
        self._sorted = sorted(found)
        self._own = [self._attributes(one) for one in objects]
        self._valued = self._with_values()
        self._entries: dict[int, Entry] = {}
        self._unfilled: list[int] = []
        self._stored: dict[int, list[str]] = {}
        self._hints: dict[int, str] = {}

    def build(self) -> None:
        self._body.root = self._entry(0)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        keras_objects.from_tensorflow(self._body, self._stored, self._hints)
        graph_nodes.label_slots(self._body)
        for node in self._body.nodes:
            # A slot's variable name usually starts with the optimizer's name, which is stored
            # nowhere else.
            held = (
                slot
                for _, slots in graph_nodes.slots_of(self._body, node)
                for slot in slots.values()
            )
            if type(slot := next(held, None)) is ArrayRef:
                node.info = {"name": self._hints.get(slot.index, "").partition("/")[0]}

    def _with_values(self) -> set[int]:
        """Return the ids of the objects that have a tensor, or from which one can be reached."""
        parents: list[list[int]] = [[] for _ in self._objects]
        for at, one in enumerate(self._objects):
            targets = [child.node for child in one.children]
            targets += [other for slot in one.slots for other in (slot.node, slot.variable)]
            for target in targets:
                if not 0 <= target < len(parents):
                    raise MalformedError(f"its object graph has no object {target}")
                parents[target].append(at)
        stack = [at for at, own in enumerate(self._own) if own]
        valued = set(stack)
        while stack:
            new = set(parents[stack.pop()]) - valued
            valued |= new
            stack += new
        return valued

    def _attributes(self, one: Any) -> dict[str, str]:
        """Return the keys of an object's own tensors by name. A stored key may be only a prefix."""
        keys: dict[str, str] = {}
        for attribute in one.attributes:
            name, key = messages.text(attribute.name), messages.text(attribute.key)
            # Early Keras versions stored this, but nothing restores it.
            if name == "OBJECT_CONFIG_JSON":
                continue
            if key in self._found:
                keys[name] = key
            elif stemmed := self._beginning_with(key):
                keys |= {other[len(key) :]: other for other in stemmed}
            else:
                raise MalformedError(f"its object graph names {key!r}, which it does not hold")
        return keys

    def _beginning_with(self, stem: str) -> list[str]:
        deferred = map(
            self._sorted.__getitem__, range(bisect_left(self._sorted, stem), len(self._sorted))
        )
        return list(takewhile(lambda key: key.startswith(stem), deferred))

    def _entry(self, at: int) -> Entry:
        """Return the graph entry for the object with id `at`. A new node is left for `_fill`."""
        if at in self._entries:
            return self._entries[at]
        one, own = self._objects[at], self._own[at]
        if list(own) == [bundle_names.VALUE] and not any(
            c.node in self._valued for c in one.children
        ):
            entry = self._entries[at] = self._tensor(own[bundle_names.VALUE])
            if type(entry) is ArrayRef:
                self._hints[entry.index] = messages.text(one.attributes[0].full_name)
        else:
            entry = self._entries[at] = graph_nodes.add(self._body, "module", {})
            self._unfilled.append(at)
        return entry

    def _tensor(self, key: str) -> Entry:
        return _value(self._found[key], self._body)

    def _fill(self, at: int) -> None:
        """Set the kind and the children of the node for the object with id `at`."""
        one, ref = self._objects[at], self._entries[at]
        assert type(ref) is NodeRef
        node = self._body.nodes[ref.index]
        edges = {messages.text(child.name): child.node for child in one.children}
        self._stored[ref.index] = list(edges)
        children = {
            name: self._entry(to)
            for name, to in edges.items()
            # Keep an optimizer even if it has no variables, so that a restore does not report the
            # live optimizer as missing from the checkpoint.
            if to in self._valued
            or "optimizer" in name
            or (at == 0 and name != bundle_names.COUNTER)
        }
        if at == 0 and is_counter(children.get(bundle_names.COUNTER), self._body.arrays):
            del children[bundle_names.COUNTER]  # The manifest header has it instead.
        own = {name: self._tensor(key) for name, key in self._own[at].items()}
        if one.slots:
            self._optimizer(node, one, children | own)
        elif own and not children:
            iterator = one.attributes[0].name == bundle_names.ITERATOR.encode()
            graph_nodes.put(node, "object", own)
            node.info = {
                "type": graph_nodes.RESOURCE,
                "signature": "iterator" if iterator else "resource",
            }
        elif children and not own and list(edges) == list(map(str, range(len(edges)))):
            node.kind, node.keys, node.values = "list", None, list(map(children.get, edges))
        else:
            graph_nodes.put(node, "module", children | own)

    def _optimizer(self, node: Node, one: Any, own: graph_nodes.Children) -> None:
        by_weight: dict[int, Slots] = {}
        for slot in one.slots:
            weight = self._entry(slot.variable)
            first = Slots(weight if type(weight) is ArrayRef else None, {})
            held = by_weight.setdefault(slot.variable, first).slots
            held[messages.text(slot.name)] = self._entry(slot.node)
        graph_nodes.make_optimizer(self._body, node, own, list(by_weight.values()))
