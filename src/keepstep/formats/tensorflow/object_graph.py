"""From TensorFlow's keys and object graph to a keepstep graph."""

from collections.abc import Mapping
from typing import Any

from keepstep.formats.causes import MalformedError
from keepstep.formats.foreign import Describe
from keepstep.formats.stored import Ragged
from keepstep.formats.tensorflow import messages, names, tensors
from keepstep.manifest.paths import FLAT
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Entry, Node, NodeRef, Owner

Tensors = Mapping[str, ArrayRef | Ragged]


def is_counter(tensor: ArrayRef | Ragged | None, arrays: list[ArrayInfo]) -> bool:
    """Whether a tensor can be a `save_counter`."""
    info = arrays[tensor.index] if isinstance(tensor, ArrayRef) else None
    return info is not None and (info.dtype, info.shape) == ("int64", ())


def build(found: Tensors, body: Body, describe: Describe) -> Entry:
    """Add the checkpoint's objects to `body`, and return the root."""
    graph = found.get(names.GRAPH)
    if graph is None:
        entries = {key: _value(tensor, body, describe) for key, tensor in found.items()}
        return _add(body, FLAT, entries)
    if not isinstance(graph, Ragged) or (graph.dtype, graph.shape) != (tensors.STRING, ()):
        raise MalformedError("its object graph is not a string")
    objects = messages.parse(messages.Graph, graph.read().item()).nodes
    if not objects:
        raise MalformedError("its object graph is empty")
    return _Builder(objects, found, body, describe).root()


def _value(tensor: ArrayRef | Ragged, body: Body, describe: Describe) -> Entry:
    return tensor if isinstance(tensor, ArrayRef) else describe(tensor.read().tolist(), body)


def _add(body: Body, kind: str, children: Mapping[str, Entry]) -> NodeRef:
    body.nodes.append(Node(kind, list(children.values()), list(children)))
    return NodeRef(len(body.nodes) - 1)


class _Builder:
    """Objects that lead to no value, such as a SavedModel's functions, are left out."""

    def __init__(self, objects: Any, found: Tensors, body: Body, describe: Describe) -> None:
        self._objects, self._found, self._body, self._describe = objects, found, body, describe
        self._entries: dict[int, Entry] = {}
        self._unfilled: list[int] = []
        self._valued = self._with_values()

    def root(self) -> Entry:
        root = self._entry(0)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        return root

    def _with_values(self) -> set[int]:
        parents: list[list[int]] = [[] for _ in self._objects]
        for at, one in enumerate(self._objects):
            targets = [child.node for child in one.children]
            targets += [other for slot in one.slots for other in (slot.node, slot.variable)]
            for target in targets:
                if not 0 <= target < len(parents):
                    raise MalformedError(f"its object graph has no object {target}")
                parents[target].append(at)
        stack = [at for at, one in enumerate(self._objects) if self._attributes(one)]
        valued = set(stack)
        while stack:
            new = set(parents[stack.pop()]) - valued
            valued |= new
            stack += new
        return valued

    def _attributes(self, one: Any) -> dict[str, str]:
        """The keys of an object's own tensors, by name. A stored key may be just their stem."""
        keys: dict[str, str] = {}
        for attribute in one.attributes:
            name, key = messages.text(attribute.name), messages.text(attribute.key)
            if name == "OBJECT_CONFIG_JSON":  # Early Keras stored it, and nothing restores it.
                continue
            stemmed = [key] if key in self._found else [k for k in self._found if k.startswith(key)]
            if not stemmed:
                raise MalformedError(f"its object graph names {key!r}, which it does not hold")
            keys |= {name + other[len(key) :]: other for other in stemmed}
        return keys

    def _entry(self, at: int) -> Entry:
        if at not in self._entries:
            one = self._objects[at]
            keys = self._attributes(one)
            if list(keys) == [names.VALUE] and not any(
                c.node in self._valued for c in one.children
            ):
                self._entries[at] = self._tensor(keys[names.VALUE])
            else:
                self._entries[at] = _add(self._body, "module", {})
                self._unfilled.append(at)
        return self._entries[at]

    def _tensor(self, key: str) -> Entry:
        return _value(self._found[key], self._body, self._describe)

    def _fill(self, at: int) -> None:
        one, ref = self._objects[at], self._entries[at]
        assert type(ref) is NodeRef
        edges = {messages.text(child.name): child.node for child in one.children}
        children = {name: self._entry(to) for name, to in edges.items() if to in self._valued}
        children |= {name: self._tensor(key) for name, key in self._attributes(one).items()}
        counter = children.get(names.COUNTER)
        if at == 0 and isinstance(counter, ArrayRef) and is_counter(counter, self._body.arrays):
            del children[names.COUNTER]  # It is in the head.
        node = self._body.nodes[ref.index]
        positions = list(map(str, range(len(edges))))
        if one.slots:
            self._optimizer(node, one, children)
        elif children and list(edges) == positions and children.keys() <= edges.keys():
            node.kind, node.keys, node.values = "list", None, list(map(children.get, positions))
        else:
            node.keys, node.values = list(children), list(children.values())

    def _optimizer(self, node: Node, one: Any, children: dict[str, Entry]) -> None:
        body, slots = self._body, dict[int, dict[str, Entry]]()
        for slot in one.slots:
            if slot.node in self._valued:
                slots.setdefault(slot.variable, {})[messages.text(slot.name)] = self._entry(
                    slot.node
                )
        state, node.owners = dict[str, Entry](), []
        for variable, named in slots.items():
            entry = self._entry(variable)
            index = entry.index if isinstance(entry, ArrayRef) else None
            info = None if index is None else body.arrays[index]
            label = names.path_of(info.key) if info else ""
            label = label if label and label not in state else f"[{len(state)}]"
            state[label] = _add(body, "dict", named)
            node.owners.append(Owner(index, None, info.shape if info else None, 0, label))
        body.nodes.append(Node("list", [_add(body, "dict", children)]))
        node.kind, node.keys = "optimizer", ["param_groups", "state"]
        node.values = [NodeRef(len(body.nodes) - 1), _add(body, FLAT, state)]
