"""Walks live objects and builds the graph of a manifest, without copying or changing them."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from functools import partial
from itertools import compress, count, groupby, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

from keepstep.graph import companions, optimizer_helpers, registry, values, view_positions
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    CodeAdapter,
    ContainerAdapter,
    CreatesSlots,
    HasViews,
    InlineState,
    MayBeOptimizer,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    Subtree,
    ValueAdapter,
    View,
    ViewsInBulk,
    extended_root,
    wrapped_optimizers,
)
from keepstep.graph.capture_optimizers import OptimizerCapture
from keepstep.graph.columns.sequences import LongSequence, LongSequences, is_long
from keepstep.manifest import codec, columns, dtypes, paths, ranks, validate
from keepstep.manifest.graph_copy import renumbered
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import (
    CODE,
    MAX_DEPTH,
    UNBUILT,
    ArrayInfo,
    ArrayRef,
    Body,
    ChunkTable,
    Entry,
    Node,
    NodeRef,
    Shape,
)
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.walking import walking

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep. Flatten it"
_NOT_YET = memoryview(b"")
# From `_MANY` arrays on, bulk calls that loop in C are faster. `_BATCH` is their size.
_MANY, _BATCH = 32, 512
# The fields of an `ArrayInfo` after its key.
_FACTS = ("dtype", "shape", "origin", "role", "device", "axes")

# An array that the walk has reached: its adapter, the array and its path.
Met = tuple[ArrayAdapter, object, str]


class StatefulObject(NamedTuple):
    """A stateful object that the walk has reached. `parts` has its children or its state dict."""

    adapter: Adapter
    obj: object
    path: str
    parts: object


class Capture:
    """One walk over live objects, which collects the graph and the arrays that a save writes.

    An object that is reached twice is stored once. The walk runs user code, such as `state_dict`,
    which may change any array's memory or shape. So it only collects the arrays on its way, and
    reads their dtypes, shapes and memory at its end.

    Args:
        listing: Whether the walk only lists the objects, and is not for a save. Arrays without
            values, such as meta tensors, are then allowed.
        is_part: Whether the root is only a part of what is tracked. An optimizer's parameters are
            then not captured through the optimizer, since an object outside the root may hold them.
        columns_except: If given, long sequences of similar records are stored as columns, except
            those with these `id`s.

    Attributes:
        walked: The root object.
        root: The root's entry in the graph.
        payloads: For each array, its bytes or a function that reads them.
        live: The live array behind each of `arrays`, with its adapter and its path.
        met: Every array that the walk has reached, including those that share their memory with
            another.
        containers: The node and the path of each container that was reached, by its `id`.
        holders: The modules, optimizers, dataclasses and other stateful objects that were reached.
        collective: The paths of the arrays that all ranks must read together, which `body` does.
        objects: With `listing`, each object by the first path that leads to it.
    """

    def __init__(
        self,
        *,
        listing: bool = False,
        is_part: bool = False,
        columns_except: Container[int] | None = None,
    ) -> None:
        self.walked: object = None
        self.root: Entry = None
        self.metadata: Entry = None
        self.nodes: list[Node] = []
        self.arrays: list[ArrayInfo] = []
        self.payloads: list[Payload] = []
        self.live: list[Met] = []
        self.containers: dict[int, tuple[Node, str]] = {}
        self.holders: list[StatefulObject] = []
        self.collective: list[str] = []
        self.objects: dict[str, object] | None = {} if listing else None
        self._node_refs: dict[int, NodeRef] = {}
        self._alive: list[object] = []  # An id is unique only while its object lives.
        self._of_optimizers = OptimizerCapture(saves_parameters=not is_part)
        self._optimizers: list[Callable[[], None]] = []
        self._states_entered = 0  # How many objects' states the walk is inside.
        self._helpers: optimizer_helpers.HelperClasses | None = (
            None  # Set inside an optimizer's state.
        )
        # During the walk, an `ArrayRef` is a position in `met`.
        self.met: list[Met] = []
        self._met_by_id: dict[int, ArrayRef] = {}
        self._plain: set[int] = set()  # The `id` of each array that is plain data.
        self._met_by_memory: dict[Hashable, ArrayRef] | None = None
        self._array_refs: dict[Hashable, ArrayRef] = {}
        self._indirect: dict[ArrayAdapter, dict[int, object]] = defaultdict(dict)
        self._sequences = LongSequences(columns_except)
        self._bases: list[Hashable] = []  # The `View.base` of the first arrays in `met`.
        self._columns: dict[int, tuple[str, str]] = {}  # Each column's origin and device, by `id`.

    def walk(self, root: object, metadata: object = None) -> Entry:
        """Capture everything under `root`, and return its entry."""
        self.walked = root
        registry.before_walk()
        companions.refuse_unnamed(root, "")
        with walking():
            self.root = self.visit(root, "", 0)
            self._settle_sequences()
            self._sequences.close()
            # Optimizers come last, since their state is named after parameters found elsewhere.
            while self._optimizers:
                self._optimizers.pop(0)()
            if metadata is not None:
                self.metadata = self.visit(metadata, "metadata", 0)
            self._settle_sequences()
            self._sequences.store(self.add_node, self._add_column)
            self._describe_arrays()
        return self.root

    def body(self) -> Body:
        """Return the manifest's body, still without chunks.

        After this call `payloads` can be read.
        """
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
        """Return the `id` of every container, object and array that the walk reached."""
        return self.containers.keys() | self._met_by_id.keys()

    def has(self, obj: object) -> bool:
        """Whether the walk reached this very container, object or array."""
        key = id(obj)
        is_met = key in self._met_by_id or key in self._of_optimizers.slots
        return is_met or key in self.containers or self._sequences.has(obj)

    def identities(self) -> set[Hashable]:
        """Return the `View.identity` of every array that the walk reached."""
        return set(self._view_all())

    def node_of(self, container: object) -> NodeRef:
        """Return the graph's entry for one of the `containers`."""
        return self._node_refs[id(container)]

    def index_of(self, array: object) -> int | None:
        """Return a live array's index in `arrays`, or `None` if it was not captured."""
        try:
            adapter, array = registry.resolve(array, "")
            if not isinstance(adapter, ArrayAdapter):
                return None
            ref = self._array_refs.get(_view(adapter, array, "").identity)
        except UnsupportedError:  # Then no capture can hold it.
            return None
        return None if ref is None else ref.index

    def find_array(self, obj: object, path: str) -> tuple[ArrayRef | None, Shape | None]:
        """During the walk, look an array up among those that have been reached.

        Return its reference, or `None` if it was not reached, and its shape. The shape is `None` if
        this very object was reached, and both are `None` if the object is not an array.
        """
        adapter, obj = registry.resolve(obj, path)
        if not isinstance(adapter, ArrayAdapter):
            return None, None
        if id(obj) in self._met_by_id:
            return self._met_by_id[id(obj)], None
        # The walk may have reached another object with the same memory, as in a state dict.
        view = _view(adapter, obj, path)
        return self._view_all().get(view.identity), view.shape

    def modules_with_own_state(self) -> list[object]:
        """Return the captured modules that are saved through their own `state_dict`."""
        return [
            holder.obj
            for holder in self.holders
            if isinstance(holder.adapter, StateAdapter) and holder.adapter.kind == "module"
        ]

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
        return self._visit_resolved(*self._resolve(obj, path), path, depth)

    def _resolve(self, obj: object, path: str) -> tuple[Adapter, object]:
        """Like `registry.resolve`, but also accept helper objects inside an optimizer's state."""
        if self._helpers is None or not optimizer_helpers.is_candidate(obj):
            return registry.resolve(obj, path)
        has_own_state = hasattr(obj, "state_dict") or registry.knows(type(obj))
        if self._helpers.allows(type(obj)):
            if not has_own_state or optimizer_helpers.has_plain_attributes(obj, self._helpers):
                return optimizer_helpers.ADAPTER, obj
        elif not has_own_state:
            raise registry.refusal(path, optimizer_helpers.refusal(obj))
        return registry.resolve(obj, path)

    def _visit_resolved(self, adapter: Adapter, obj: object, path: str, depth: int) -> Entry:
        try:
            if isinstance(adapter, ArrayAdapter):
                return self._array(adapter, obj, path)
            if isinstance(adapter, ValueAdapter):
                if self._states_entered and isinstance(adapter, CodeAdapter):
                    return CODE
                self._list(path, obj)
                return values.encode(obj, path)
            if isinstance(adapter, InlineState):
                return self._inline_state(adapter, obj, path, depth)
            ref = self._node_refs.get(id(obj))
            if ref is not None:
                return ref
            if depth >= MAX_DEPTH:
                raise RefusedError(_TOO_DEEP)
            self._alive.append(obj)
            self._list(path, obj)
            if isinstance(adapter, ContainerAdapter):
                return self._container(adapter, obj, path, depth)
            if isinstance(adapter, StateAdapter):
                return self._object(adapter, obj, path, depth)
        except RefusedError as error:
            raise registry.refusal(path, error) from None
        assert isinstance(adapter, OptimizerAdapter)
        node = Node("optimizer", [], [])
        self._optimizers.append(partial(self._optimizer, adapter, obj, node, path, depth))
        return self._add_node_for(obj, node, path)

    def _add_node_for(self, obj: object, node: Node, path: str) -> NodeRef:
        """Add an object's node. It comes before the children, which may refer back to it."""
        ref = self._node_refs[id(obj)] = self.add_node(node)
        self.containers[id(obj)] = node, path
        return ref

    def _container(self, adapter: ContainerAdapter, obj: object, path: str, depth: int) -> Entry:
        if extended_root(adapter, obj) is not None:
            return self._extended(adapter, obj, path, depth)
        node = Node(obj.kind if type(obj) is Subtree else adapter.kind, [])
        node.info, children = adapter.info(obj), values.snapshot(adapter.children(obj))
        children = companions.added(children, path)
        if self._helpers is not None and node.kind == "container":  # A restore must rebuild it.
            node.info = {"class": registry.class_name(type(obj))} | (node.info or {})
        if adapter.fixed_types and isinstance(children, dict):
            children = {key: child for key, child in children.items() if child is not None}
        if adapter.stateful or adapter.kind == "dataclass":
            self.holders.append(StatefulObject(adapter, obj, path, children))
        ref = self._add_node_for(obj, node, path)
        is_plain = not (self._states_entered or view_positions.holds_variables(adapter, obj))
        if not self._defer(obj, node, children, path, depth):
            self._fill(node, children, path, depth, is_plain=is_plain)
        return ref

    def _defer(self, obj: object, node: Node, items: Children, path: str, depth: int) -> bool:
        """Leave a sequence to be stored as columns, if it suits them. Return whether it does."""
        if not isinstance(items, list) or self._helpers is not None or not is_long(items):
            return False
        sequence = LongSequence(node, items, path, depth, self._states_entered)
        return self._sequences.offer(obj, sequence)

    def _settle_sequences(self) -> None:
        self._sequences.settle(self._visit_items, self._addresses, self.walked)

    def _visit_items(
        self, sequence: LongSequence, items: list[Any], path_of: columns.PathOf
    ) -> list[Entry]:
        """Capture the values of a long sequence that are not stored in its columns."""
        outer, self._states_entered = self._states_entered, sequence.states_entered
        paths_of = map(path_of, range(len(items)))
        entries = list(map(self.visit, items, paths_of, repeat(sequence.depth + 1)))
        self._plain.update(() if self._states_entered else map(id, items))
        self._states_entered = outer
        return entries

    def _addresses(self) -> Iterator[int]:
        """Yield the `id` of each container and array reached so far, and the base of each array."""
        for met in self.met[len(self._bases) :]:
            self._bases.append(_view(*met).base if isinstance(met[0], HasViews) else None)
        yield from self.ids()
        yield from (base for base in self._bases if isinstance(base, int))

    def _add_column(self, data: dtypes.Array, path: str, origin: str, device: str) -> Entry:
        self._columns[id(data)] = origin, device
        return self.visit(data, path, 0)

    def _object(self, adapter: StateAdapter, obj: object, path: str, depth: int) -> Entry:
        node, children = self._state(adapter, obj)
        self.holders.append(StatefulObject(adapter, obj, path, children))
        ref = self._add_node_for(obj, node, path)
        classes = optimizer_helpers.classes_for(adapter, obj, children)
        self.fill_with_state(node, children, path, depth, classes or self._helpers)
        if isinstance(adapter, MayBeOptimizer) and (params := adapter.parameters(obj)):
            self._optimizers.append(partial(self._add_parameters, obj, params, depth))
        return ref

    def _inline_state(self, adapter: StateAdapter, obj: object, path: str, depth: int) -> Entry:
        state = adapter.get_state(obj)
        self.holders.append(StatefulObject(adapter, obj, path, state))
        self._states_entered += 1
        entry = self.visit(state, path, depth)
        self._states_entered -= 1
        return entry

    def fill_with_state(
        self,
        node: Node,
        state: Children,
        path: str,
        depth: int,
        classes: optimizer_helpers.HelperClasses | None,
    ) -> None:
        """Capture an object's state as the children of its node.

        An object in the state that has no adapter is saved as its attributes if `classes` allows
        its class. See `optimizer_helpers`.
        """
        outer, self._helpers = self._helpers, classes
        self._states_entered += 1
        self._fill(node, state, path, depth)
        self._states_entered -= 1
        self._helpers = outer

    def _list(self, path: str, obj: object) -> None:
        if self.objects is not None:
            self.objects.setdefault(path, obj)

    def _fill(
        self, node: Node, children: Children, path: str, depth: int, *, is_plain: bool = False
    ) -> None:
        """Capture `children` into `node`. `is_plain` says that their arrays are not a model's."""
        node.keys, segments, items = values.split(children, node.kind, path)
        prefix, listing = paths.join(path, ""), self.objects is not None
        if (
            len(items) >= _MANY
            and not listing
            and self._fill_with_arrays(node, prefix, segments, items)
        ):
            self._plain.update(map(id, items) if is_plain else ())
            return
        add, as_is = node.values.append, values.is_json_value
        resolve = registry.resolve if self._helpers is None else self._resolve
        for segment, item in zip(segments, items, strict=True):
            if as_is(item) and not listing:
                add(item)
                continue
            path = prefix + segment
            adapter, item = resolve(item, path)
            # Most children are arrays, so they skip the dispatch.
            if isinstance(adapter, ArrayAdapter):
                add(self._array(adapter, item, path))
                if is_plain:
                    self._plain.add(id(item))
            else:
                add(self._visit_resolved(adapter, item, path, depth + 1))

    def _fill_with_arrays(
        self, node: Node, prefix: str, segments: list[str], items: list[object]
    ) -> bool:
        """Add all children at once if they are arrays of one kind that the walk has not reached.

        Return whether they were added.
        """
        adapter = registry.adapter_for_class(type(items[0]))
        if not (isinstance(adapter, ViewsInBulk) and adapter.handles_all(items)):
            return False
        refs = dict(zip(map(id, items), map(ArrayRef, count(len(self.met))), strict=False))
        if len(refs) < len(items) or not refs.keys().isdisjoint(self._met_by_id.keys()):
            return False
        self._met_by_id |= refs
        self.met += zip(repeat(adapter), items, map(prefix.__add__, segments), strict=False)
        node.values += refs.values()
        return True

    def _body(self) -> Body:
        return Body(self.root, self.nodes, self.arrays, ChunkTable([], []), self.metadata)

    def _array(self, adapter: ArrayAdapter, obj: object, path: str) -> Entry:
        ref = self._met_by_id.get(id(obj))
        if ref is None:
            ref = self._met_by_id[id(obj)] = ArrayRef(len(self.met))
            self.met.append((adapter, obj, path))
            if self.objects is not None:
                self._list(path, obj)
        return ref

    def _describe_arrays(self) -> None:
        """Describe the arrays that the walk reached, and merge those with the same memory."""
        views = _views(self.met)
        identities = list(map(attrgetter("identity"), views))
        self._array_refs = dict(zip(identities, self._met_by_id.values(), strict=True))
        self.live = self.met
        is_odd = any(map(attrgetter("is_abstract"), views)) or None in map(
            attrgetter("shape"), views
        )
        if is_odd or len(self._array_refs) < len(views):
            views = self._keep_distinct(views)
        facts = (map(attrgetter(name), views) for name in _FACTS)
        self.arrays += map(ArrayInfo, map(itemgetter(2), self.live), *facts)
        for info, (_, obj, _) in zip(self.arrays, self.live, strict=True) if self._columns else ():
            info.origin, info.device = self._columns.get(id(obj), (info.origin, info.device))
        if self._plain and self.objects is None:
            view_positions.record(self.arrays, views, self.live, self._plain, self.walked)
        self.payloads += map(attrgetter("memory"), views)
        for index in compress(count(), map(is_, self.payloads, repeat(None))):
            adapter, obj, path = self.live[index]
            if views[index].is_collective:
                self.collective.append(path)
            self._indirect[adapter][index], self.payloads[index] = obj, _NOT_YET
        # Not all of `nodes`, which may be shared with a graph that was read from a file.
        for node, _ in self.containers.values():
            for owner in node.owners or ():
                if owner.array is not None:
                    owner.shape = self.arrays[owner.array].shape

    def _keep_distinct(self, views: list[View]) -> list[View]:
        """Drop duplicate and unbuilt arrays from the graph. Return the remaining views."""
        entries: list[Entry] = []
        kept: list[View] = []
        self.live, self._array_refs = [], {}
        for met, view in zip(self.met, views, strict=True):
            if view.is_abstract and self.objects is None:
                cause = "it has a shape but no values. Restore or initialise it first"
                raise registry.refusal(met[2], cause)
            if view.shape is None:
                entries.append(UNBUILT)
                continue
            new = ArrayRef(len(kept))
            entries.append(self._array_refs.setdefault(view.identity, new))
            if entries[-1] is new:
                kept.append(view)
                self.live.append(met)
            elif self.objects is not None:
                self.objects.pop(met[2], None)
        if len(kept) < len(entries):
            body = renumbered(self._body(), entries)
            self.root = body.root
            for node, copy in zip(self.nodes, body.nodes, strict=True):
                node.values, node.owners = copy.values, copy.owners
        return kept

    def _view_all(self) -> dict[Hashable, ArrayRef]:
        """Return the arrays reached so far by `View.identity`. No view's memory is kept alive."""
        if self._met_by_memory is None:
            self._met_by_memory = {}
            for index, met in enumerate(self.met):
                self._met_by_memory.setdefault(_view(*met).identity, ArrayRef(index))
        return self._met_by_memory

    def _state(self, adapter: StateAdapter, obj: object) -> tuple[Node, Children]:
        """Return an empty node for a `state_dict`-style object, and the children it is to get."""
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
        children = state
        if not isinstance(state, dict):
            node.info["wrapped"], children = True, {"state": state}
        if inner := wrapped_optimizers(adapter, obj, state):
            children = {**children, paths.INNER_OPTIMIZERS: inner}
        return node, children

    def _extended(self, adapter: ContainerAdapter, obj: object, path: str, depth: int) -> Entry:
        """Capture a container that adds children to another, as `Checkpoint(root, x=1)` does."""
        companions.refuse_unnamed(extended_root(adapter, obj), path)
        entry, own = self.visit(extended_root(adapter, obj), path, depth), adapter.children(obj)
        if type(entry) is not NodeRef and not own:
            return entry
        base = self.nodes[entry.index] if type(entry) is NodeRef else None
        if base is None or (own and (base.keys is None or base.kind == "optimizer")):
            raise RefusedError("its root has no names to put others beside. Give it a name too")
        if own and len(base.values) < len(base.keys or ()):
            raise RefusedError("its root is an object that contains it. Give the root a name")
        if not own:
            assert type(entry) is NodeRef
            self._node_refs[id(obj)], self.containers[id(obj)] = entry, (base, path)
            return entry
        node = Node(base.kind, [], info=base.info)
        ref = self._node_refs[id(obj)] = self.add_node(node)
        self._fill(node, own, path, depth, is_plain=not self._states_entered)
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
        self._met_by_memory = None  # User code may have moved arrays since this was cached.
        if isinstance(adapter, CreatesSlots) and adapter.finds_viewed_weights:
            self._view_all()
        extras = self._of_optimizers.fill(self, adapter, obj, node, path, depth)
        self.holders.append(StatefulObject(adapter, obj, path, extras))

    def _add_parameters(self, obj: object, params: list[object], depth: int) -> None:
        self._met_by_memory = None
        self._of_optimizers.add_parameters(self, obj, params, depth)


def _views(met: list[Met]) -> list[View]:
    views: list[View] = []
    for adapter, group in groupby(met, itemgetter(0)):
        alike = list(group)
        # Use batches, since one unusual array makes its adapter view the whole batch one by one.
        for start in range(0, len(alike), _BATCH):
            batch = alike[start : start + _BATCH]
            try:
                arrays = list(map(itemgetter(1), batch))
                views += (
                    adapter.views(arrays)
                    if isinstance(adapter, ViewsInBulk)
                    else list(map(adapter.view, arrays))
                )
            except RefusedError:
                # This raises with the path of the array at fault.
                views += [_view(*one) for one in batch]
    return views


def _view(adapter: ArrayAdapter, array: object, path: str) -> View:
    try:
        return adapter.view(array)
    except RefusedError as error:
        raise registry.refusal(path, error) from None
