"""Matching containers: key by key where the keys are structure, whole where they are data."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from keepstep.graph import live, values
from keepstep.graph.adapter import Children, ContainerAdapter, Refresh, Subtree
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, Edge, Holds
from keepstep.manifest.schema import Node, NodeRef
from keepstep.match import stacks
from keepstep.match.arrays import is_number
from keepstep.match.build import keyed
from keepstep.match.build_like import take
from keepstep.match.ledger import MatchedContainer
from keepstep.match.overtaking import pass_over
from keepstep.match.plan import Change, Derived, NewContainer, Plan, Undecided, make_all, stays
from keepstep.match.report import Problem, dropped_keys
from keepstep.match.state import MatchState, Visit
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import DeferredWarning

_ANY = Holds.ARRAYS | Holds.OBJECTS


def match(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    edge: Edge | None,
    path: str,
) -> Any:
    """Match a live container with the saved node, if any, that the edge leads to."""
    m.classes.met.add(type(obj))
    children = values.snapshot(adapter.children(obj))
    if edge is not None and type(entry := m.graph.at(edge)) is NodeRef:
        m.graph.number_keys(entry.index, children)
    node = None if edge is None else m.graph.node(m.graph.at(edge))
    if edge is not None and node is not None and _is_other_kind(adapter, obj, node):
        m.misfit(path, adapter.signature(obj) or type(obj).__name__, m.graph.at(edge))
        return obj
    if edge is None and adapter.resizable and type(obj) is not Subtree:
        inside = children and (m.rules.rename or live.holds(obj, path, enough=_ANY))
        if not inside:
            if not live.is_empty(obj, path):  # With nothing in it, nothing is left unrestored.
                m.miss(path, type(obj).__name__)
            return obj
    if edge is None or node is None or not _takes_contents(m, adapter, obj, children, edge, path):
        foreign = node is not None and (node.kind == "data" or node.owners is not None)
        if edge is not None and foreign and adapter.base(obj) is None:
            m.misfit(path, type(obj).__name__, m.graph.at(edge))
            return obj
        return _by_key(m, visit, adapter, obj, children, edge, path)
    if node.kind == "data" or (node.keys is None) != isinstance(children, list):
        m.claim(edge, path)
        return take(m, visit, edge, path)
    return _resize(m, visit, adapter, obj, children, edge, node, path)


def _is_other_kind(adapter: ContainerAdapter, obj: object, node: Node) -> bool:
    signature = adapter.signature(obj)
    return bool(signature) and signature != (node.info or {}).get("signature")


def _takes_contents(
    m: MatchState, adapter: ContainerAdapter, obj: object, children: Children, edge: Edge, path: str
) -> bool:
    """Whether the saved keys or length win over the live ones."""
    if not adapter.resizable or (type(obj) is Subtree and obj.kind == paths.FLAT):
        return False
    if m.kind.late and m.ledger.claims.of(edge.node).get(edge.position) == OPEN:
        return False
    entry = m.graph.at(edge)
    node, saved = m.graph.node(entry), m.graph.holds(entry)
    assert node is not None
    if Holds.OBJECTS in saved:
        return False
    if not children:
        return True
    if isinstance(children, list) and node.keys is None:
        same_length = len(children) == len(node.values)
        return not (saved and same_length) and Holds.OBJECTS not in live.holds(obj, path)
    is_numbered = isinstance(children, list) and node.keys == list(map(str, range(len(children))))
    if is_numbered and all(type(part) is NodeRef for part in m.graph.reach(entry)):
        return False  # Flax writes a tuple of empty optax states as a dict of empty dicts.
    return not saved and not live.holds(obj, path, enough=_ANY)


def child_edge(m: MatchState, edge: Edge | None, key: Any, segment: str, flat: bool) -> Edge | None:
    """The saved edge for a live container's child, before any `rename`."""
    entry = None if edge is None else m.graph.at(edge)
    if edge is None or type(entry) is not NodeRef:
        return None
    if flat:
        return m.follow(m.graph.route(segment, edge)) if segment else None
    kind = m.graph.nodes[entry.index].kind
    found = m.graph.child(entry.index, key if kind == paths.FLAT and type(key) is str else segment)
    if found is None and kind == "module" and "." in segment:  # A key of a module's state dict.
        route = m.graph.route(segment, edge) or m.graph.route(segment.replace(".", "/"), edge)
        return m.follow(route)
    if found is None and type(key) is int:  # NNX's pure dict has a number for each position.
        if segment == str(key):
            return m.graph.child(entry.index, f"[{key}]")
        if kind in ("module", "list"):
            return m.graph.child(entry.index, str(key))
    return found


def _walk(
    m: MatchState,
    kind: str,
    children: Children,
    edge: Edge | None,
    path: str,
    chosen: Mapping[str, Edge | None] | None = None,
) -> Iterator[tuple[Any, Any, Edge | None, str]]:
    """Each live child with its key, its saved edge and its path.

    Args:
        chosen: By their segments, the edges of children that do not go by their own keys.
    """
    stored, segments, items = values.split(children, kind, path)
    keys = range(len(items)) if isinstance(children, list) else children
    entry = None if edge is None else m.graph.at(edge)
    node, prefix = m.graph.node(entry), paths.join(path, "")
    simple = stored is None or stored is segments
    index = None  # Set if the saved children are the live ones, in the same order.
    if type(entry) is NodeRef and node and simple and len(node.values) == len(items):
        index = entry.index if node.keys == stored else None
    for position, (key, segment, item) in enumerate(zip(keys, segments, items, strict=True)):
        below = prefix + segment
        if chosen and segment in chosen:
            found = chosen[segment]
        elif index is None:
            found = child_edge(m, edge, key, segment, kind == paths.FLAT)
        else:
            found = Edge(index, position)
        if m.reserved and found in m.reserved:
            found = None
        yield key, item, found if m.rules.rename is None else m.locate(below, found), below


def _under_other_keys(
    m: MatchState, adapter: ContainerAdapter, obj: object, edge: Edge | None
) -> Mapping[str, Edge | None] | None:
    """The saved edges of a container's children, for those that were saved under other keys."""
    if edge is None:
        return None
    entry = m.graph.at(edge)
    if adapter.boxes and m.graph.inside_box(edge, adapter.boxes) is None:
        return {adapter.boxes: edge}
    if type(entry) is not NodeRef:
        return None
    if adapter.stack_prefix is not None:
        return stacks.pair(m.graph, adapter, obj, entry.index)
    if adapter.numbered:
        keys = enumerate(m.graph.nodes[entry.index].keys or ())
        return {str(key): Edge(entry.index, at) for at, key in keys if type(key) is int}
    return None


def _by_key(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    edge: Edge | None,
    path: str,
) -> Any:
    if edge is not None:
        m.claims.mark(edge, OPEN)
    if adapter.mutable:
        m.containers.append(MatchedContainer(obj, edge, path))
    base, shaped, resized = adapter.base(obj), len(m.arrays.shaped), m.arrays.resizings
    kind = obj.kind if type(obj) is Subtree else adapter.kind
    changes, taken, restored = {}, [], len(m.restored)
    overtaken = m.ledger.overtaken or None
    chosen = _under_other_keys(m, adapter, obj, edge)
    for key, child, found, below in _walk(m, kind, children, edge, path, chosen):
        if found is None and adapter.underscored and m.rules.saved_path(below) is None:
            found = child_edge(m, edge, f"_{key}", f"_{key}", flat=False)
        if found is None and m.graph.by_object and key in adapter.unseen(obj):
            m.excuse(below, lost=key in adapter.adapted(obj) and not m.keeps(below))
            continue
        if found is None and _may_be_absent(adapter, obj, key, edge):
            if not m.keeps(below):
                m.excuse(below, lost=adapter.needs_optional(obj))
            continue
        if found is not None and overtaken and overtaken.has(obj, below.rpartition("/")[2]):
            pass_over(m, child, found, below)
            continue
        if found is not None and _becomes_array(m, adapter, obj, key, child, found):
            child = None
        result = visit(child, found, below, adapter.typed)
        if result is not child:
            changes[key] = result
        if base is not None and found is not None:
            taken.append(found)
    if edge is not None and not m.kind.late and isinstance(children, dict):
        changes |= _saved_only(m, visit, adapter, obj, children, edge, path)
    if adapter.boxes and len(m.restored) > restored:
        m.whole.append(path)  # With an array in it, it is no box any more.
    if m.arrays.resizings > resized:
        m.plan.changes.append(Change(path, adapter.resized, obj))
    if base is not None:
        m.reserved.update(taken)
        m.after_walk(partial(_check_root_stays, visit(base, edge, path), base))
    if len(m.arrays.shaped) > shaped and isinstance(children, dict):
        _check_shapes(m, adapter, obj, children, path)
    updated = partial(_updated, m, adapter, obj, children, changes, path)
    if any(type(change) is Undecided for change in changes.values()):
        undecided = Undecided(obj)
        m.after_walk(lambda: setattr(undecided, "value", updated()))
        result = obj if adapter.mutable else undecided
    else:
        result = updated()
    if len(m.restored) > restored and (refresh := adapter.refresher(obj)):
        m.after_walk(
            lambda: m.plan.changes.append(Change(path, partial(_refresh, m.plan, refresh, path)))
        )
    return result


def _check_root_stays(result: object, root: object) -> None:
    if not stays(result, root):
        raise UnsupportedError(
            f"Cannot restore into the root {type(root).__name__}, which would have to be "
            "replaced. Give it a name, as in Checkpoint(state=...), or use keepstep.load."
        )


def _updated(
    m: MatchState,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    changes: dict[Any, Any],
    path: str,
) -> Any:
    """Plan to replace some of a container's children. Returns it, or what is to replace it."""
    changes = {
        key: new
        for key, new in changes.items()
        if not (type(new) is Undecided and stays(new, children[key]))
    }
    if not changes:
        return obj
    if adapter.mutable:
        m.plan.changes.append(
            Change(path, partial(adapter.update, obj), Derived(make_all, changes))
        )
        return obj
    children = children.copy()
    for key, result in changes.items():
        children[key] = result
    return NewContainer(adapter, obj, type(obj), adapter.info(obj) or {}, children)


def _may_be_absent(adapter: ContainerAdapter, obj: object, key: Any, edge: Edge | None) -> bool:
    merges = edge is not None and adapter.merges
    return merges or key in paths.ADDED or key in adapter.optional(obj)


def _becomes_array(
    m: MatchState, adapter: ContainerAdapter, obj: object, key: Any, child: object, edge: Edge
) -> bool:
    """Whether a number is to be replaced by a saved array, as a mean that starts at 0.0 is."""
    return (
        not adapter.typed
        and is_number(child)
        and m.graph.array_at(edge) is not None
        and adapter.takes(obj, key)
    )


def _saved_only(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: dict[Any, Any],
    edge: Edge,
    path: str,
) -> dict[Any, Any]:
    """The saved data that has no live child, and that the container `takes` all the same."""
    entry, found = m.graph.at(edge), {}
    if type(entry) is not NodeRef or type(adapter).takes is ContainerAdapter.takes:
        return {}
    node = m.graph.nodes[entry.index]
    for position, stored in enumerate(node.keys or ()):
        key, saved = m.value(stored), Edge(entry.index, position)
        below = paths.join(path, paths.segment_at(node, position))
        is_free = position not in m.claims.of(entry.index) and key not in children
        is_data = Holds.OBJECTS not in m.graph.holds(m.graph.at(saved))
        if is_free and is_data and adapter.takes(obj, key) and not m.keeps(below):
            m.claim(saved, below)
            found[key] = take(m, visit, saved, below)
    return found


def _refresh(plan: Plan, refresh: Refresh, path: str, _: object) -> None:
    if note := refresh():
        plan.warnings.append(DeferredWarning("stale-trace", f"At {path or 'the root'}, {note}."))


def _check_shapes(
    m: MatchState, adapter: ContainerAdapter, obj: object, children: dict[Any, Any], path: str
) -> None:
    shaped = m.arrays.shaped
    if shapes := {key: shaped[id(c)] for key, c in children.items() if id(c) in shaped}:
        if fault := adapter.check(obj, shapes):
            m.problems.append(Problem(path, fault))
        m.plan.changes.append(Change(path, adapter.built, obj))


def _resize(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    edge: Edge,
    node: Node,
    path: str,
) -> Any:
    entry, before = m.graph.at(edge), len(m.restored)
    assert type(entry) is NodeRef
    as_is = values.stands_as_is
    new: Children
    is_simple = isinstance(children, list) and all(map(as_is, children))
    if is_simple and all(map(as_is, node.values)) and not m.rules.kept:
        new = list(node.values)
    else:
        new = _saved_contents(m, visit, adapter, children, edge, entry.index, path)
    if m.graph.holds(entry):
        m.claims.mark(edge, DONE)
        m.whole.append(path)
    else:
        del m.restored[before:]  # Simple values are reported by their container.
        m.claim(edge, path)
    if not adapter.mutable:
        return NewContainer(adapter, obj, type(obj), node.info or {}, new)
    if fault := adapter.room(obj, len(new)):
        m.problems.append(Problem(path, fault))
    m.plan.changes.append(Change(path, partial(adapter.reset, obj), Derived(make_all, new)))
    return obj


def _saved_contents(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    children: Children,
    edge: Edge,
    index: int,
    path: str,
) -> Children:
    """The saved children, with the live ones that both sides have filled in place."""
    node = m.graph.nodes[index]
    shared: dict[Edge, tuple[Any, Any]] = {}
    moved, dropped = [], []
    for key, child, found, below in _walk(m, adapter.kind, children, edge, path):
        if found is None and m.keeps(below):
            moved.append((key, child))
        elif found is None:
            dropped.append(below)
        elif found.node == index and found not in shared:
            shared[found] = key, visit(child, found, below)
        else:
            moved.append((key, visit(child, found, below)))
    pairs = []
    for position, segment in enumerate(paths.segments_of(node)):
        found, below = Edge(index, position), paths.join(path, segment)
        if found in shared:
            pairs.append(shared[found])
        elif found not in m.reserved and not (node.keys is not None and m.keeps(below)):
            key = None if node.keys is None else m.value(node.keys[position])
            pairs.append((key, take(m, visit, found, below)))
            m.restored.append(below)
    if node.keys is None:
        return [item for _, item in pairs + moved]
    if dropped:
        m.plan.warnings.append(DeferredWarning("keys-removed", dropped_keys(path, dropped)))
    return keyed([key for key, _ in pairs], [item for _, item in pairs], path) | dict(moved)
