"""Walking live objects to make the graph of a manifest. Nothing is copied or changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    ArrayAdapter,
    Children,
    ContainerAdapter,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    Subtree,
    ValueAdapter,
)
from keepstep.manifest import codec, paths, ranks, validate
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import (
    MAX_DEPTH,
    UNBUILT,
    ArrayInfo,
    ArrayRef,
    Body,
    ChunkTable,
    Entry,
    Node,
    NodeRef,
    Owner,
)

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep. Flatten it"
_NOT_YET = memoryview(b"")


class Capture:
    """One walk over live objects. An object that is reached twice becomes one entry.

    Attributes:
        payloads: For each array, its bytes or a way to get them.
        containers: By its `id`, the node and the path of each container that was met.
        objects: If asked for, each object by the first path to it.
    """

    def __init__(self, *, listing: bool = False) -> None:
        self.nodes: list[Node] = []
        self.arrays: list[ArrayInfo] = []
        self.payloads: list[Payload] = []
        self.containers: dict[int, tuple[Node, str]] = {}
        self.objects: dict[str, Any] | None = {} if listing else None
        self._node_refs: dict[int, NodeRef] = {}
        self._array_refs: dict[Hashable, ArrayRef] = {}
        self._alive: list[Any] = []  # An id or an address is unique only while its object lives.
        self._optimizers: list[Callable[[], None]] = []
        self._indirect: dict[ArrayAdapter, dict[int, Any]] = defaultdict(dict)

    def walk(self, root: Any) -> Entry:
        """Capture everything under `root`."""
        entry = self.visit(root, "", 0)
        # Optimizers come last, since their state is named after parameters found elsewhere.
        while self._optimizers:
            self._optimizers.pop(0)()
        return entry

    def body(self, root: Entry, metadata: Entry) -> Body:
        """The manifest's body, as yet without chunks. Payloads may be used from here on."""
        body = Body(root, self.nodes, self.arrays, ChunkTable([], []), metadata)
        codec.check_limits(arrays=len(self.arrays))
        if len(self.nodes) > MAX_DEPTH and validate.too_deep(body):
            raise registry.refusal("", _TOO_DEEP)
        for adapter, arrays in self._indirect.items():
            try:
                payloads = adapter.payloads(list(arrays.values()))
            except RefusedError as error:
                raise registry.refusal(self.arrays[next(iter(arrays))].key, error) from None
            for index, payload in zip(arrays, payloads, strict=True):
                self.payloads[index] = payload
        return body

    def known(self, obj: Any) -> NodeRef | ArrayRef | None:
        """The entry of an object, if it has been captured."""
        adapter, obj = registry.resolve(obj, "")
        if isinstance(adapter, ArrayAdapter):
            return self._array_refs.get(adapter.view(obj).identity)
        return self._node_refs.get(id(obj))

    def add_node(self, node: Node) -> NodeRef:
        """Append a node."""
        self.nodes.append(node)
        return NodeRef(len(self.nodes) - 1)

    def add_array(self, info: ArrayInfo, payload: Payload) -> ArrayRef:
        """Append an array."""
        self.arrays.append(info)
        self.payloads.append(payload)
        return ArrayRef(len(self.arrays) - 1)

    def visit(self, obj: Any, path: str, depth: int) -> Entry:
        """Capture one object and what is under it."""
        adapter, obj = registry.resolve(obj, path)
        try:
            if isinstance(adapter, ArrayAdapter):
                return self._array(adapter, obj, path)
            if isinstance(adapter, ValueAdapter):
                self._list(path, obj)
                return values.encode(obj, path)
            if isinstance(adapter, StateAdapter) and adapter.transparent:
                return self.visit(adapter.get_state(obj), path, depth)
            ref = self._node_refs.get(id(obj))
            if ref is not None:
                return ref
            if depth >= MAX_DEPTH:
                raise RefusedError(_TOO_DEEP)
            self._alive.append(obj)
            self._list(path, obj)
            if isinstance(adapter, ContainerAdapter):
                if adapter.base(obj) is not None:
                    return self._extended(adapter, obj, path, depth)
                node = Node(obj.kind if type(obj) is Subtree else adapter.kind, [])
                node.info, children = adapter.info(obj), adapter.children(obj)
                if adapter.typed and isinstance(children, dict):
                    children = {k: child for k, child in children.items() if child is not None}
            elif isinstance(adapter, StateAdapter):
                node, children = self._state(adapter, obj)
            else:
                assert isinstance(adapter, OptimizerAdapter)
                node, children = Node("optimizer", []), {}
                self._optimizers.append(partial(self._optimizer, adapter, obj, node, path, depth))
        except RefusedError as error:
            raise registry.refusal(path, error) from None
        ref = self._node_refs[id(obj)] = self.add_node(node)
        self.containers[id(obj)] = node, path
        self._fill(node, children, path, depth)
        return ref

    def _list(self, path: str, obj: Any) -> None:
        if self.objects is not None:
            self.objects.setdefault(path, obj)

    def _fill(self, node: Node, children: Children, path: str, depth: int) -> None:
        node.keys, segments, items = values.split(children, node.kind, path)
        prefix, listing = paths.join(path, ""), self.objects is not None
        add, as_is = node.values.append, values.stands_as_is
        for segment, item in zip(segments, items, strict=True):
            if as_is(item) and not listing:
                add(item)
            else:
                add(self.visit(item, prefix + segment, depth + 1))

    def _array(self, adapter: ArrayAdapter, obj: Any, path: str) -> Entry:
        view = adapter.view(obj)
        ref = self._array_refs.get(view.identity)
        if ref is not None:
            return ref
        self._alive.append(obj)
        if self.objects is not None:
            self._list(path, obj)
        elif view.hollow:
            raise RefusedError("it has a shape but no values. Restore or initialise it first")
        if view.shape is None:
            return UNBUILT
        payload: Payload | None = view.memory
        if payload is None:
            payload = _NOT_YET
            self._indirect[adapter][len(self.arrays)] = obj
        info = ArrayInfo(path, view.dtype, view.shape, view.origin, view.role, view.device)
        ref = self._array_refs[view.identity] = self.add_array(info, payload)
        return ref

    def _state(self, adapter: StateAdapter, obj: Any) -> tuple[Node, Children]:
        state = adapter.get_state(obj)
        self._alive.append(state)
        if type(state) is Subtree:
            return Node(adapter.kind, [], info=state.info or None), state
        info = {"type": adapter.name} if adapter.name else {"class": registry.class_name(type(obj))}
        node = Node(adapter.kind, [], info=dict(info))
        assert node.info is not None
        if signature := adapter.signature(obj):
            node.info["signature"] = signature
        if scope := adapter.scope(obj):
            node.info[ranks.SCOPE] = scope
        if isinstance(state, dict):
            return node, state
        node.info["wrapped"] = True
        return node, {"state": state}

    def _extended(self, adapter: ContainerAdapter, obj: Any, path: str, depth: int) -> Entry:
        """Capture a container that adds its own children to those of a base object."""
        entry, own = self.visit(adapter.base(obj), path, depth), adapter.children(obj)
        if type(entry) is not NodeRef and not own:
            return entry
        base = self.nodes[entry.index] if type(entry) is NodeRef else None
        if base is None or (own and (base.keys is None or base.kind == "optimizer")):
            raise RefusedError("its root has no names to put others beside. Give it a name too")
        if not own:
            assert type(entry) is NodeRef
            self._node_refs[id(obj)], self.containers[id(obj)] = entry, (base, path)
            return entry
        node = Node(base.kind, [], info=base.info)
        ref = self._node_refs[id(obj)] = self.add_node(node)
        self._fill(node, own, path, depth)
        if clash := set(node.keys or ()) & set(base.keys or ()):
            raise RefusedError(f"its root already has a child called {clash.pop()!r}")
        node.keys, node.values = [*(base.keys or ()), *(node.keys or ())], base.values + node.values
        for key, (known, _) in list(self.containers.items()):
            if known is base:
                self.containers[key] = node, path
        self.containers[id(obj)] = node, path
        return ref

    def _optimizer(
        self, adapter: OptimizerAdapter, obj: Any, node: Node, path: str, depth: int
    ) -> None:
        groups, state = adapter.groups(obj), Subtree(paths.FLAT)
        node.info, node.owners = {"class": registry.class_name(type(obj))}, []
        if signature := adapter.signature(obj):
            node.info["signature"] = signature
        if any(group.elsewhere is not None for group in groups):
            node.info[ranks.SCOPE] = ranks.SPREAD
        for position, group in enumerate(groups):
            for index, param in enumerate(group.params):
                kind, param = registry.resolve(param, path)
                view = kind.view(param) if isinstance(kind, ArrayAdapter) else None
                ref = view and self._array_refs.get(view.identity)
                name, label = group.names[index] if group.names else None, None
                if slots := adapter.slots(obj, param):
                    label = self.arrays[ref.index].key if ref else name and paths.spell(name)
                    if not label or label in state:
                        label = f"[{len(node.owners)}]"
                    state[label] = dict(slots)
                shape = view.shape if view else None
                node.owners.append(Owner(ref.index if ref else None, name, shape, position, label))
        children: dict[str, Any] = {
            "param_groups": [dict(g.settings) for g in groups],
            "state": state,
            **adapter.children(obj),
        }
        if extras := adapter.extras(obj):
            children["extras"] = extras
        self._fill(node, children, path, depth)
