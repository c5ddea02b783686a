"""Walking live objects to make the graph of a manifest. Nothing is copied or changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    ContainerAdapter,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    Subtree,
    ValueAdapter,
    View,
)
from keepstep.graph.walking import walking
from keepstep.manifest import codec, paths, ranks, validate
from keepstep.manifest.copying import renumbered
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
    Shape,
)

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep. Flatten it"
_NOT_YET = memoryview(b"")


class Capture:
    """One walk over live objects. An object that is reached twice becomes one entry.

    The walk runs the user's code, such as `state_dict`, which may give any array other memory or
    another shape. So it only notes the arrays that it meets, and looks into them at its end.

    Args:
        listing: Only list the objects. Arrays then need not have values.

    Attributes:
        root: The entry of what was walked.
        payloads: For each array, its bytes or a way to get them.
        containers: By its `id`, the node and the path of each container that was met.
        objects: If `listing`, each object by the first path to it.
    """

    def __init__(self, *, listing: bool = False) -> None:
        self.root: Entry = None
        self.metadata: Entry = None
        self.nodes: list[Node] = []
        self.arrays: list[ArrayInfo] = []
        self.payloads: list[Payload] = []
        self.containers: dict[int, tuple[Node, str]] = {}
        self.objects: dict[str, object] | None = {} if listing else None
        self._node_refs: dict[int, NodeRef] = {}
        self._alive: list[object] = []  # An id is unique only while its object lives.
        self._optimizers: list[Callable[[], None]] = []
        # During the walk, an `ArrayRef` is a position in `_met`.
        self._met: list[tuple[ArrayAdapter, object, str]] = []
        self._met_by_id: dict[int, ArrayRef] = {}
        self._met_by_memory: dict[Hashable, ArrayRef] | None = None
        self._array_refs: dict[Hashable, ArrayRef] = {}
        self._indirect: dict[ArrayAdapter, dict[int, object]] = defaultdict(dict)

    def walk(self, root: object, metadata: object = None) -> Entry:
        """Capture everything under `root`, and return its entry."""
        with walking():
            self.root = self.visit(root, "", 0)
            # Optimizers come last, since their state is named after parameters found elsewhere.
            while self._optimizers:
                self._optimizers.pop(0)()
            if metadata is not None:
                self.metadata = self.visit(metadata, "metadata", 0)
            self._look_into_arrays()
        return self.root

    def body(self) -> Body:
        """The manifest's body, as yet without chunks. Payloads may be used from here on."""
        body = self._body()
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

    def ids(self) -> set[int]:
        """The `id` of every container, object and array that was met."""
        return self.containers.keys() | self._met_by_id.keys()

    def node_of(self, container: object) -> NodeRef:
        """The entry of one of the `containers`."""
        return self._node_refs[id(container)]

    def index_of(self, array: object) -> int | None:
        """The index of a live array, if it has been captured."""
        adapter, array = registry.resolve(array, "")
        if not isinstance(adapter, ArrayAdapter):
            return None
        ref = self._array_refs.get(adapter.view(array).identity)
        return None if ref is None else ref.index

    def add_node(self, node: Node) -> NodeRef:
        """Append a node."""
        self.nodes.append(node)
        return NodeRef(len(self.nodes) - 1)

    def add_array(self, info: ArrayInfo, payload: Payload) -> ArrayRef:
        """Append an array."""
        self.arrays.append(info)
        self.payloads.append(payload)
        return ArrayRef(len(self.arrays) - 1)

    def visit(self, obj: object, path: str, depth: int) -> Entry:
        """Capture one object and what is under it."""
        return self._visit_resolved(*registry.resolve(obj, path), path, depth)

    def _visit_resolved(self, adapter: Adapter, obj: object, path: str, depth: int) -> Entry:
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

    def _list(self, path: str, obj: object) -> None:
        if self.objects is not None:
            self.objects.setdefault(path, obj)

    def _fill(self, node: Node, children: Children, path: str, depth: int) -> None:
        node.keys, segments, items = values.split(children, node.kind, path)
        prefix, listing = paths.join(path, ""), self.objects is not None
        add, as_is = node.values.append, values.stands_as_is
        for segment, item in zip(segments, items, strict=True):
            if as_is(item) and not listing:
                add(item)
                continue
            path = prefix + segment
            adapter, item = registry.resolve(item, path)
            if isinstance(adapter, ArrayAdapter):  # Most are, so they take the shortest way.
                add(self._array(adapter, item, path))
            else:
                add(self._visit_resolved(adapter, item, path, depth + 1))

    def _body(self) -> Body:
        return Body(self.root, self.nodes, self.arrays, ChunkTable([], []), self.metadata)

    def _array(self, adapter: ArrayAdapter, obj: object, path: str) -> Entry:
        ref = self._met_by_id.get(id(obj))
        if ref is None:
            ref = self._met_by_id[id(obj)] = ArrayRef(len(self._met))
            self._met.append((adapter, obj, path))
            if self.objects is not None:
                self._list(path, obj)
        return ref

    def _look_into_arrays(self) -> None:
        """Describe the arrays that were met, and make one of those that are the same memory."""
        entries: list[Entry] = []
        arrays, payloads, by_identity = self.arrays, self.payloads, self._array_refs
        for (adapter, obj, path), ref in zip(self._met, self._met_by_id.values(), strict=True):
            try:
                view = adapter.view(obj)
            except RefusedError as error:
                raise registry.refusal(path, error) from None
            if view.hollow and self.objects is None:
                cause = "it has a shape but no values. Restore or initialise it first"
                raise registry.refusal(path, cause)
            if view.shape is None:
                entries.append(UNBUILT)
                continue
            index = len(arrays)
            new = ref if ref.index == index else ArrayRef(index)
            entries.append(entry := by_identity.setdefault(view.identity, new))
            if entry is new:
                arrays.append(
                    ArrayInfo(path, view.dtype, view.shape, view.origin, view.role, view.device)
                )
                payloads.append(_NOT_YET if view.memory is None else view.memory)
                if view.memory is None:
                    self._indirect[adapter][index] = obj
            elif self.objects is not None:
                self.objects.pop(path, None)
        if len(self.arrays) < len(entries):
            body = renumbered(self._body(), entries)
            self.root = body.root
            for node, copy in zip(self.nodes, body.nodes, strict=True):
                node.values, node.owners = copy.values, copy.owners
        # Not all of `nodes`, which may be shared with a graph that was read from a file.
        for node, _ in self.containers.values():
            for owner in node.owners or ():
                if owner.array is not None:
                    owner.shape = self.arrays[owner.array].shape

    def _parameter(self, param: object, path: str) -> tuple[ArrayRef | None, Shape | None]:
        """Where the walk has met an optimizer's parameter, or else that parameter's shape."""
        adapter, param = registry.resolve(param, path)
        if not isinstance(adapter, ArrayAdapter):
            return None, None
        if id(param) in self._met_by_id:
            return self._met_by_id[id(param)], None
        # It may have been met as another object for the same memory, as in a state dict.
        view = _view(adapter, param, path)
        return self._view_all().get(view.identity), view.shape

    def _view_all(self) -> dict[Hashable, ArrayRef]:
        """The arrays met so far, by their views' identity. No view is kept."""
        if self._met_by_memory is None:
            self._met_by_memory = {}
            for index, met in enumerate(self._met):
                self._met_by_memory.setdefault(_view(*met).identity, ArrayRef(index))
        return self._met_by_memory

    def _state(self, adapter: StateAdapter, obj: object) -> tuple[Node, Children]:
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

    def _extended(self, adapter: ContainerAdapter, obj: object, path: str, depth: int) -> Entry:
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
        self, adapter: OptimizerAdapter, obj: object, node: Node, path: str, depth: int
    ) -> None:
        self._met_by_memory = None  # The user's code has run since it was worked out.
        if adapter.finds_viewed_weights:
            self._view_all()
        groups, state = adapter.groups(obj), Subtree(paths.FLAT)
        node.info, node.owners = {"class": registry.class_name(type(obj))}, []
        if signature := adapter.signature(obj):
            node.info["signature"] = signature
        if any(group.elsewhere is not None for group in groups):
            node.info[ranks.SCOPE] = ranks.SPREAD
        for position, group in enumerate(groups):
            for index, param in enumerate(group.params):
                ref, shape = self._parameter(param, path)
                name, label = group.names[index] if group.names else None, None
                if slots := adapter.slots(obj, param):
                    label = self._met[ref.index][2] if ref else name and paths.spell(name)
                    if not label or label in state:
                        label = f"[{len(node.owners)}]"
                    state[label] = dict(slots)
                node.owners.append(Owner(ref.index if ref else None, name, shape, position, label))
        children: dict[str, Any] = {
            "param_groups": [dict(g.settings) for g in groups],
            "state": state,
            **adapter.children(obj),
        }
        if extras := adapter.extras(obj):
            children["extras"] = extras
        self._fill(node, children, path, depth)


def _view(adapter: ArrayAdapter, array: object, path: str) -> View:
    try:
        return adapter.view(array)
    except RefusedError as error:
        raise registry.refusal(path, error) from None
