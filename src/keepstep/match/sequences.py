"""Matches a live sequence with one that was saved as columns.

As in any sequence of data, the live one takes the saved length, and the records and arrays that
both sides have are filled in place. Live values that have their column's type are handled together,
and the others go through the matcher one by one.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from keepstep.graph import live
from keepstep.graph.adapter import CollectionAdapter, ContainerAdapter
from keepstep.graph.columns import groups
from keepstep.graph.columns.groups import Arrays, Records
from keepstep.graph.columns.pairing import Pair, pairs
from keepstep.graph.live import Resolved
from keepstep.manifest import columns
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import Edge, Holds
from keepstep.manifest.schema import ArrayRef, Entry, NodeRef
from keepstep.match import column_views
from keepstep.match.assembly import Assembly
from keepstep.match.build_like import build_saved, shared_builder
from keepstep.match.column_views import Views
from keepstep.match.match_state import MatchState, Visit
from keepstep.match.mismatch import Problem
from keepstep.match.plan import Change, NewContainer

_NEW_RECORDS = "Empty the live sequence before the restore, to get the records as they were saved."


def match(
    m: MatchState,
    visit: Visit,
    adapter: ContainerAdapter,
    obj: object,
    items: Any,
    edge: Edge,
    path: str,
) -> object | None:
    """Match a live container, whose children are `items`, with the columns that an edge leads to.

    If that takes ordinary matching of every item, expand the columns and return `None`.
    """
    entry = m.graph.at(edge)
    assert type(entry) is NodeRef
    stored, builder = m.fetch.columns(entry.index, path), shared_builder(m, visit)
    count, node = stored.top.count, columns.as_ordinary(m.graph.nodes[entry.index])
    if (
        not (isinstance(adapter, CollectionAdapter) and isinstance(items, list))
        or builder.needs_each_item(entry, path if items else None)
        or groups.hold_objects(items[count:])
    ):
        stored.expand()
        return None
    m.claim(edge, path)
    assembly, outermost = Assembly(stored, path), m.views.sequence

    def pair() -> None:
        m.in_sequence, m.in_resized, m.views.sequence = True, True, outermost
        owners, views, match_one = [], [], partial(_match_one, m, visit)
        for one in pairs(stored, items, path):
            m.classes.met.add(type(next(iter(one.live.objects()))))
            if not one.fits:
                assembly.match_each(one, match_one)
                continue
            assembly.imitate(one)
            if isinstance(one.live, Arrays) and one.live.type.is_view:
                views.append(one)
            elif not isinstance(one.live, Records) or one.live.is_mutable:
                owners.append(one)
        filled, single = column_views.choose(m, views)
        for one in single:
            assembly.match_each(one, match_one)
        m.in_sequence = m.in_resized = False
        m.after_builds(partial(finish, owners, filled))

    def finish(owners: list[Pair], views: list[Views]) -> None:
        if owners or views:
            m.in_columns = _reuse(assembly, owners, views, [m.in_columns, _addresses_in_use(m)])
        assembly.finish(builder)

    # After the walk, it is known which live and saved objects are also outside the sequence.
    m.after_walk(pair)
    m.plan.changes.append(Change(path, lambda _: assembly.fill(), assembly))
    if not adapter.mutable:
        return NewContainer(adapter, obj, type(obj), node.info or {}, assembly)
    if fault := adapter.capacity_error(obj, count):
        m.problems.append(Problem(path, fault))
    m.plan.changes.append(Change(path, partial(adapter.reset, obj), assembly))
    return obj


def _reuse(assembly: Assembly, owners: list[Pair], views: list[Views], used: list[Array]) -> Array:
    """Plan to fill the live objects whose addresses are not `used`, and return all that are now."""
    taken = groups.union(used)
    for pair in owners:
        taken = assembly.reuse(pair, taken)
    # Views may share their base with each other, but not with anything else that is filled.
    for one in [one.where(~groups.contains(taken, one.bases)) for one in views]:
        taken = assembly.reuse(one.pair, taken) if len(one.bases) else taken
    return groups.union([taken, *(one.bases for one in views)])


def _match_one(m: MatchState, visit: Visit, item: object, edge: Edge, path: str) -> object:
    """Match a value in the ordinary way, unless that would lose what the saved one shares."""
    entry = m.graph.at(edge)
    if _is_made(m, entry) or (
        (id(item) in m.visited or any(_is_made(m, part) for part in m.graph.reach(entry)))
        and type(item) is not Resolved  # It may have attributes that were not saved.
        and Holds.OBJECTS not in live.holds(item, path)
    ):
        return build_saved(m, visit, edge, path)
    before = len(m.restored)
    result = visit(item, edge, path)
    del m.restored[before:]  # The sequence is reported as one value.
    # Nothing in columns can stay pending, so a field that the live record lacks would be lost.
    for unclaimed in () if m.rules.partial else m.claims.unclaimed(m.graph, edge, path):
        m.problems += [
            Problem(below, "was saved, but the live record has no such field", _NEW_RECORDS)
            for below, _ in unclaimed.values(m.graph)
        ]
    return result


def _is_made(m: MatchState, entry: Entry) -> bool:
    """Whether a saved array or container has its live object or its recipe already."""
    made = m.made_arrays if type(entry) is ArrayRef else m.made_nodes
    return isinstance(entry, ArrayRef | NodeRef) and entry.index in made


def _addresses_in_use(m: MatchState) -> Array:
    """Return the addresses of the live objects and memory that ordinary matching has reached."""
    arrays = (id(pair.obj) for pair in m.arrays.pairs.values())
    found: list[Iterable[object]] = [
        m.visited,
        arrays,
        m.views.bases,
        m.views.viewed,
        m.ledger.kept,
    ]
    return np.array([key for some in found for key in some if type(key) is int], np.int64)
