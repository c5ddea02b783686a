"""Plans how a live array receives the values of a saved one."""

from functools import partial
from math import prod

from msgspec import structs

from keepstep.graph.adapter import ArrayAdapter, Fill, PytreeLeaf, View
from keepstep.manifest import boxes, dtypes
from keepstep.match.match_state import MatchState
from keepstep.match.plan import Change, InPlace, NewArray


def fill(
    m: MatchState, adapter: ArrayAdapter, obj: object, view: View, array: int, path: str
) -> object:
    """Plan to restore the saved `array` into the live array `obj`, which it is known to fit.

    Return `obj`, or the recipe for the array that replaces it.
    """
    info = m.graph.arrays[array]
    if view.fill is Fill.IN_PLACE:
        m.plan.fills.append(InPlace(path, adapter, obj, array, view))
        return obj
    info = structs.replace(
        info,
        dtype=info.dtype if info.dtype in view.accepts else view.dtype,
        origin=adapter.origin(view.origin, info.origin)
        if isinstance(adapter, PytreeLeaf)
        else view.origin,
        role=view.role,
    )
    new = NewArray(adapter, array, info, obj)
    m.plan.new_arrays.append(new)
    if view.fill is Fill.REPLACE:
        return new
    m.arrays.has_abstract |= view.is_abstract
    if view.shape is None:
        m.arrays.shaped[id(obj)] = info.shape
    m.plan.changes.append(Change(path, partial(adapter.adopt, obj), new))
    return obj


def holds_saved_values(m: MatchState, adapter: ArrayAdapter, obj: object, array: int) -> bool:
    """Whether a live array already equals a saved one, bit for bit."""
    info, view = m.graph.arrays[array], adapter.view(obj)
    if (info.dtype, info.shape) != (view.dtype, view.shape) or view.is_collective:
        return False
    item_size = dtypes.get(info.dtype).size
    for box in boxes.cut(info.shape, item_size) if 0 not in info.shape else ():
        saved, live = (bytearray(prod(box.shape) * item_size) for _ in range(2))
        m.fetch.read_box(array, box, memoryview(saved))
        adapter.read(obj, box, memoryview(live))
        if saved != live:
            return False
    return True
