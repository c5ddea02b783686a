"""Planning how a live array gets the values of a saved one."""

from functools import partial
from typing import Any

from msgspec import structs

from keepstep.graph.adapter import ArrayAdapter, Fill, View
from keepstep.match.plan import Change, InPlace, NewArray
from keepstep.match.state import MatchState


def fill(
    m: MatchState, adapter: ArrayAdapter, obj: object, view: View, array: int, path: str
) -> Any:
    """Plan to give a live array the values of a saved one that fits it."""
    info = m.graph.arrays[array]
    if view.fill is Fill.IN_PLACE:
        m.plan.fills.append(InPlace(path, adapter, obj, array, view))
        return obj
    info = structs.replace(
        info,
        dtype=info.dtype if info.dtype in view.accepts else view.dtype,
        origin=adapter.origin(view.origin, info.origin),
        role=view.role,
    )
    new = NewArray(adapter, array, info, obj)
    m.plan.fresh.append(new)
    if view.fill is Fill.REPLACE:
        return new
    m.arrays.hollow |= view.hollow
    if view.shape is None:
        m.arrays.shaped[id(obj)] = info.shape
    m.plan.changes.append(Change(path, partial(adapter.adopt, obj), new))
    return obj
