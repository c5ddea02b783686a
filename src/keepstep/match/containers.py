"""Matches containers.

A container that holds objects or arrays is matched key by key. A collection of plain data takes the
saved keys or length instead.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from keepstep.graph import companions, live, values
from keepstep.graph.adapter import (
    AcceptsNewKeys,
    CachesValues,
    Children,
    CollectionAdapter,
    ContainerAdapter,
    HasLazyArrays,
    HasOptionalChildren,
    PairsChildren,
    Proxy,
    Rebuildable,
    Refresh,
    SettingsAdapter,
    SingleValue,
    Subtree,
    extended_root,
)
from keepstep.manifest import columns, module_metadata, paths
from keepstep.manifest.saved import DONE, OPEN, Edge, Holds
from keepstep.manifest.schema import Node, NodeRef
from keepstep.match import dialects, sequences
from keepstep.match.arrays import is_number
from keepstep.match.build import keyed
from keepstep.match.build_like import build_saved
from keepstep.match.ledger import MatchedContainer
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem, dropped_keys
from keepstep.match.plan import Change, Derived, NewContainer, Plan, Undecided, make_all, stays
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
) -> object:
    """Match a live container with the saved node, if any, that the edge leads to."""
    m.classes.met.add(type(obj))
    if isinstance(adapter, Proxy):
        m.classes.owners.add(type(adapter.subject(obj)))
    children = companions.added(values.snapshot(adapter.children(obj)), path)
    if edge is None:
        return _match_unsaved(m, visit, adapter, obj, children, path)
    entry = m.graph.at(edge)
    if (node := m.graph.node(entry)) is None:
        return _by_key(m, visit, adapter, obj, children, edge, path)
    if columns.is_columns(node):
        if (result := sequences.match(m, visit, adapter, obj, children, edge, path)) is not None:
            return result
        node = m.graph.node(entry) or node
    if _is_other_kind(adapter, obj, node):
        m.add_mismatch(path, adapter.signature(obj) or type(obj).__name__, entry)
        return obj
    if isinstance(obj, OrderedDict):
        _plan_metadata(m, obj, node, path)
    if isinstance(adapter, CollectionAdapter) and _takes_contents(
        m, live.Resolved(adapter, obj), children, edge, path
    ):
        if node.kind == "data" or (node.keys is None) != isinstance(children, list):
            m.claim(edge, path)
            return build_saved(m, visit, edge, path)
        return _resize(m, visit, adapter, obj, children, edge, node, path)
    if (node.kind == "data" or node.owners is not None) and extended_root(adapter, obj) is None:
        m.add_mismatch(path, type(obj).__name__, entry)
        return obj
    return _by_key(m, visit, adapter, obj, children, edge, path)


def _plan_metadata(m: MatchState, state_dict: object, node: Node, path: str) -> None:
    if metadata := module_metadata.of_dict(node.info or {}, values.decode_metadata):
        set_metadata = partial(setattr, state_dict, module_metadata.ATTRIBUTE)
        m.plan.changes.append(Change(path, set_metadata, metadata))


def _match_unsaved(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    path: str,
) -> object:
    """Match a container that was not saved. A collection of simple values counts as one value."""
    is_collection = isinstance(adapter, CollectionAdapter) and type(obj) is not Subtree
    root = live.Resolved(adapter, obj)
    if not is_collection or (children and (m.rules.rename or live.holds(root, path, enough=_ANY))):
        return _by_key(m, visit, adapter, obj, children, None, path)
    if not live.is_empty(root, path):  # An empty collection leaves nothing unrestored.
        m.add_missing(path, type(obj).__name__)
    return obj


def _is_other_kind(adapter: ContainerAdapter, obj: object, node: Node) -> bool:
    """Whether the live container's signature differs from the saved one."""
    signature = adapter.signature(obj)
    return bool(signature) and signature != (node.info or {}).get("signature")


def _takes_contents(
    m: MatchState, root: live.Resolved, children: Children, edge: Edge, path: str
) -> bool:
    """Whether a collection is plain data that gets the saved keys or length.

    If not, it keeps its own keys and is matched child by child.
    """
    if type(root.obj) is Subtree and root.obj.kind == paths.FLAT:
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
        return not (saved and same_length) and Holds.OBJECTS not in live.holds(root, path)
    if m.in_resized and isinstance(children, dict) and _lacks_keys(m, children, node):
        return Holds.OBJECTS not in live.holds(root, path)
    return not saved and not live.holds(root, path, enough=_ANY)


def _lacks_keys(m: MatchState, children: dict[Any, object], node: Node) -> bool:
    """Whether a saved dict has all the keys of a live one, and more."""
    keys = node.keys or ()
    return len(keys) > len(children) and children.keys() <= set(map(m.value, keys))


def child_edge(
    m: MatchState, edge: Edge | None, key: object, segment: str, flat: bool
) -> Edge | None:
    """Return the saved edge for a live container's child, before `rename=` is applied.

    `edge` is the container's own edge, and `segment` is `key` as it is written in a path. With
    `flat`, the key may itself be a path with slashes. Return `None` if the child was not saved.
    """
    entry = None if edge is None else m.graph.at(edge)
    if edge is None or type(entry) is not NodeRef:
        return None
    if flat:
        return m.follow(m.graph.route(segment, edge)) if segment else None
    kind = m.graph.nodes[entry.index].kind
    found = m.graph.child(entry.index, key if kind == paths.FLAT and type(key) is str else segment)
    return found or dialects.find_child(m, edge, entry.index, key, segment)


def _walk(
    m: MatchState,
    kind: str,
    children: Children,
    edge: Edge | None,
    path: str,
    chosen: Mapping[str, Edge | None] | None = None,
) -> Iterator[tuple[object, object, Edge | None, str]]:
    """Yield each live child's key, the child, its saved edge and its path.

    Args:
        chosen: The edges of the children that are not looked up by their own key, by path segment.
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


def _by_key(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    edge: Edge | None,
    path: str,
) -> object:
    """Match each live child with the saved child that has its key."""
    if edge is not None:
        m.claims.mark(edge, OPEN)
    if adapter.mutable:
        m.containers.append(MatchedContainer(obj, edge, path))
    restored, shaped, resized = len(m.restored), len(m.arrays.shaped), m.arrays.resizings
    changes, used = _match_children(m, visit, adapter, obj, children, edge, path)
    if isinstance(adapter, AcceptsNewKeys) and edge is not None and not m.kind.late:
        changes |= _saved_only(m, visit, adapter, obj, children, edge, path)
    if isinstance(adapter, SingleValue) and len(m.restored) > restored:
        m.settled.append(path)  # Once it holds an array, the object itself is what has that path.
    if isinstance(adapter, HasLazyArrays):
        if m.arrays.resizings > resized:
            m.plan.changes.append(Change(path, adapter.on_resized, obj))
        if len(m.arrays.shaped) > shaped and isinstance(children, dict):
            _check_shapes(m, adapter, obj, children, path)
    if (base := extended_root(adapter, obj)) is not None:
        companions.refuse_unnamed(base, path)
        m.reserved.update(used)
        m.after_walk(partial(_check_root_stays, visit(base, edge, path), base))
    result = _plan_update(m, adapter, obj, children, changes, path)
    if isinstance(adapter, CachesValues) and len(m.restored) > restored:
        _plan_refresh(m, adapter.refresher(obj), path)
    return result


def _match_children(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    edge: Edge | None,
    path: str,
) -> tuple[dict[Any, object], list[Edge]]:
    """Visit the live children. Return the replacements by key, and the saved edges used."""
    kind = obj.kind if type(obj) is Subtree else adapter.kind
    changes, used, newer_restores = {}, [], m.ledger.newer_restores or None
    paired = None
    if isinstance(adapter, PairsChildren) and edge and type(entry := m.graph.at(edge)) is NodeRef:
        paired = adapter.pair_children(obj, children, m.graph, entry.index)
    for key, child, found, below in _walk(m, kind, children, edge, path, paired):
        if found is None:
            if _may_stay_unrestored(m, adapter, obj, key, edge, below):
                continue
        elif newer_restores and newer_restores.has(obj, below.rpartition("/")[2]):
            m.skip_restored_by_newer(child, found, below)
            continue
        else:
            used.append(found)
            if isinstance(adapter, AcceptsNewKeys) and _becomes_array(
                m, adapter, obj, key, child, found
            ):
                child = None
        result = visit(child, found, below, adapter.fixed_types)
        if result is not child:
            changes[key] = result
    return changes, used


def _may_stay_unrestored(
    m: MatchState, adapter: ContainerAdapter, obj: object, key: object, edge: Edge | None, path: str
) -> bool:
    """Whether a child that was not saved may keep its live value. If so, record that it does."""
    omitted = adapter.omitted_children(obj, m.graph) if isinstance(adapter, PairsChildren) else {}
    if key in omitted:
        m.skip_unsaved(path, warn=omitted[key] and not m.is_kept_live(path))
        return True
    optional = adapter.optional_children(obj) if isinstance(adapter, HasOptionalChildren) else {}
    is_new_setting = edge is not None and isinstance(adapter, SettingsAdapter)
    if not (is_new_setting or key in paths.ADDED or key in optional):
        return False
    if not m.is_kept_live(path):
        m.skip_unsaved(path, warn=optional.get(key, False))
    return True


def _plan_update(
    m: MatchState,
    adapter: ContainerAdapter,
    obj: object,
    children: Children,
    changes: dict[Any, object],
    path: str,
) -> object:
    """Call `_updated` now, or after the walk if a child is a view that may yet be replaced."""
    updated = partial(_updated, m, adapter, obj, children, changes, path)
    if not any(type(change) is Undecided for change in changes.values()):
        return updated()
    undecided = Undecided(obj)
    m.after_walk(lambda: setattr(undecided, "value", updated()))
    return obj if adapter.mutable else undecided


def _check_root_stays(result: object, root: object) -> None:
    """Raise if the `root` of a `Checkpoint(root)` would have to be replaced by `result`."""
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
    changes: dict[Any, object],
    path: str,
) -> object:
    """Plan to replace some of a container's children with `changes`.

    Return the container, or a recipe for a new one if it is immutable.
    """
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
    assert isinstance(adapter, Rebuildable)  # An immutable container can only be replaced.
    children = children.copy()
    for key, result in changes.items():
        children[key] = result
    return NewContainer(adapter, obj, type(obj), adapter.info(obj) or {}, children)


def _becomes_array(
    m: MatchState, adapter: AcceptsNewKeys, obj: object, key: object, child: object, edge: Edge
) -> bool:
    """Whether a saved array replaces a live number, as with a mean that starts at 0.0."""
    return (
        not adapter.fixed_types
        and is_number(child)
        and m.graph.array_at(edge) is not None
        and adapter.accepts_key(obj, key)
    )


def _saved_only(
    m: MatchState,
    visit: Visit,
    adapter: AcceptsNewKeys,
    obj: object,
    children: Children,
    edge: Edge,
    path: str,
) -> dict[Any, object]:
    """Return, by key, the saved data that has no live child and that the container accepts."""
    entry, found = m.graph.at(edge), {}
    if type(entry) is not NodeRef or isinstance(children, list):
        return {}
    node = m.graph.nodes[entry.index]
    for position, stored in enumerate(node.keys or ()):
        key, saved = m.value(stored), Edge(entry.index, position)
        below = paths.join(path, paths.segment_at(node, position))
        is_unclaimed = position not in m.claims.of(entry.index) and key not in children
        is_data = Holds.OBJECTS not in m.graph.holds(m.graph.at(saved))
        if is_unclaimed and is_data and adapter.accepts_key(obj, key) and not m.is_kept_live(below):
            m.claim(saved, below)
            found[key] = build_saved(m, visit, saved, below)
    return found


def _plan_refresh(m: MatchState, refresh: Refresh | None, path: str) -> None:
    """Plan to recompute an object's cached values, after all of its children have changed."""
    if refresh is not None:
        change = Change(path, partial(_refresh, m.plan, refresh, path))
        m.after_walk(lambda: m.plan.changes.append(change))


def _refresh(plan: Plan, refresh: Refresh, path: str, _: object) -> None:
    if note := refresh():
        message = f"At {path or 'the root'}, {note}."
        plan.warnings.append(DeferredWarning("stale-trace", message, paths=[path]))


def _check_shapes(
    m: MatchState, adapter: HasLazyArrays, obj: object, children: dict[Any, object], path: str
) -> None:
    """Check the shapes that a module's lazy children are going to get."""
    shaped = m.arrays.shaped
    if shapes := {key: shaped[id(c)] for key, c in children.items() if id(c) in shaped}:
        if fault := adapter.shape_error(obj, shapes):
            m.problems.append(Problem(path, fault))
        m.plan.changes.append(Change(path, adapter.on_built, obj))


def _resize(
    m: MatchState,
    visit: Visit,
    adapter: CollectionAdapter,
    obj: object,
    children: Children,
    edge: Edge,
    node: Node,
    path: str,
) -> object:
    """Plan to give a collection the saved keys or length."""
    entry, before = m.graph.at(edge), len(m.restored)
    assert type(entry) is NodeRef
    as_is = values.is_json_value
    new: Children
    is_simple = isinstance(children, list) and all(map(as_is, children))
    if is_simple and all(map(as_is, node.values)) and not m.rules.kept:
        new = list(node.values)
    else:
        outer, m.in_resized = m.in_resized, True
        new = _saved_contents(m, visit, adapter, children, edge, entry.index, path)
        m.in_resized = outer
    if m.graph.holds(entry):
        m.claims.mark(edge, DONE)
        m.settled.append(path)
    else:
        del m.restored[before:]  # Simple values are reported by their container.
        m.claim(edge, path)
    if not adapter.mutable:
        return NewContainer(adapter, obj, type(obj), node.info or {}, new)
    if fault := adapter.capacity_error(obj, len(new)):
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
    """Return a collection's children after the restore. Existing ones are restored in place."""
    node = m.graph.nodes[index]
    shared: dict[Edge, tuple[object, object]] = {}
    moved, dropped = [], []
    for key, child, found, below in _walk(m, adapter.kind, children, edge, path):
        if found is None and m.is_kept_live(below):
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
        elif found not in m.reserved and not (node.keys is not None and m.is_kept_live(below)):
            key = None if node.keys is None else m.value(node.keys[position])
            pairs.append((key, build_saved(m, visit, found, below)))
            m.restored.append(below)
    if node.keys is None:
        return [item for _, item in pairs + moved]
    if dropped:
        m.plan.warnings.append(
            DeferredWarning("keys-removed", partial(dropped_keys, path), paths=dropped)
        )
    return keyed([key for key, _ in pairs], [item for _, item in pairs], path) | dict(moved)
