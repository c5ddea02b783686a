"""Matching live arrays with saved ones: ties, shapes, dtypes, and how each is to be filled."""

from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from keepstep.graph.adapter import ArrayAdapter, Fill, PytreeLeaf, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import UNBUILT, ArrayInfo, ArrayRef, NodeRef, Shape
from keepstep.match import filling, report, views
from keepstep.match.plan import Change, Derived, InPlace
from keepstep.match.report import Problem
from keepstep.match.state import ArrayPair, MatchState, Reshaping

# Made once, since every child of a container is asked whether it is a number.
_NUMBERS = (int, float, complex, np.number, np.bool_)


def match(
    m: MatchState,
    adapter: ArrayAdapter,
    obj: object,
    edge: Edge | None,
    path: str,
    fixed_types: bool,
) -> Any:
    """Match one array, and return it or what is to replace it."""
    view = adapter.view(obj)
    entry = UNBUILT if edge is None else m.graph.at(edge)
    if edge is not None and type(entry) is ArrayRef:
        if not m.kind.late or m.fetch.readable(entry.index):
            m.claim(edge, path)
            result = _match_array(m, adapter, obj, view, entry.index, path, fixed_types)
            m.arrays.resizings += view.identity in m.arrays.resized
            return result
        entry = UNBUILT
    if entry == UNBUILT or (entry is None and (fixed_types or view.role)):
        if edge is not None:
            m.claims.mark(edge, DONE)
        if edge is not None and view.shape is None:
            m.whole.append(path)  # It was not built then either.
        else:
            m.arrays.hollow |= view.is_abstract
            if view.is_abstract:
                m.arrays.hollow_unpaired.add(view.identity)
            m.arrays.unpaired[view.identity] = path
            m.miss(path, report.spec(view.dtype, view.shape), view.identity)
        return obj
    assert edge is not None
    value = None if isinstance(entry, NodeRef | ArrayRef) else m.value(entry)
    if entry is None or (is_number(value) and view.shape == ()):
        m.claim(edge, path)
        keep = fixed_types or bool(view.role)
        return value if entry is None else _match_number(m, adapter, obj, value, path, keep)
    m.misfit(path, report.spec(view.dtype, view.shape), entry)
    return obj


def fits(
    m: MatchState,
    view: View,
    array: int,
    path: str,
    *,
    any_shape: bool = False,
    resizes: bool = False,
) -> bool:
    """Check a saved array against a live one, and report it if they differ.

    Args:
        resizes: Whether `resize` would work on it.
    """
    info, cast = m.graph.arrays[array], m.rules.cast
    shape_fits = any_shape or view.shape is None or view.shape == info.shape
    if shape_fits and (view.dtype == info.dtype or info.dtype in view.accepts):
        return True
    castable = dtypes.get(view.dtype).floating and dtypes.get(info.dtype).floating
    if shape_fits and castable and cast:
        return True
    remedy = report.CAST if shape_fits and castable else report.TRANSFORM
    if resizes and not shape_fits:
        remedy = f"{report.RESIZE}\n{remedy}"
    m.misfit(path, report.spec(view.dtype, view.shape), ArrayRef(array), remedy)
    return False


def _match_array(
    m: MatchState,
    adapter: ArrayAdapter,
    obj: object,
    view: View,
    array: int,
    path: str,
    fixed_types: bool,
) -> Any:
    earlier = m.arrays.pairs.get(view.identity)
    if earlier is None and m.kind.late:
        known = m.ledger.saved_array(obj)
        earlier = None if known is None else ArrayPair(obj, *known, obj)
    is_item = earlier is not None and (m.in_sequence or earlier.in_sequence)
    if (
        earlier is not None
        and is_item
        and earlier.array != array
        and not (view.role or fixed_types)
    ):
        # The items of a replay buffer share arrays by chance, and the saved ones did not.
        view, earlier = structs.replace(view, identity=object(), fill=Fill.REPLACE), None
    if earlier is not None and earlier.is_view:
        is_variable = views.is_models(m, view, fixed_types)
        if earlier.array == array and not is_variable:
            return earlier.result
        if is_variable or m.graph.arrays[array].place:  # The other one may be replaced.
            earlier = None
    # What cannot be written ties nothing, so each of its places takes its own saved array.
    if earlier is not None and (earlier.array == array or view.fill is not Fill.REPLACE):
        if earlier.array != array and not m.fetch.same(earlier.array, array):
            m.clash(path, earlier.path)
        if earlier.obj is obj or view.fill is Fill.REPLACE:
            return earlier.result
        # It is another object for the same memory, unless the user's code parts the two.
        if earlier.fill is not None:
            m.plan.fills.append(InPlace(path, adapter, obj, earlier.fill.array, view, earlier.fill))
        return obj
    source = array if m.rules.transform is None else m.fetch.transformed(array, path, None)
    pair = ArrayPair(obj, path, array, obj, None, m.in_sequence)
    if m.rules.resizable:
        view = _resized(m, adapter, view, m.graph.arrays[source].shape, path)
    if fits(m, view, source, path, resizes=adapter.resizes is not None):
        if view.fill is not Fill.IN_PLACE:
            pair.result = filling.fill(m, adapter, obj, view, source, path)
        elif views.match(m, adapter, view, pair, source, fixed_types):
            pair.is_view = True
        else:
            pair.fill = InPlace(path, adapter, obj, source, view)
            m.plan.fills.append(pair.fill)
    m.arrays.pairs[view.identity] = pair
    if view.role and pair.result is obj:
        m.arrays.weights.append((obj, path, source))
    m.made_arrays.setdefault(array, pair.result)
    return pair.result


def _resized(m: MatchState, adapter: ArrayAdapter, view: View, shape: Shape, path: str) -> View:
    """The view with the saved shape, if `resize` allows that."""
    if view.shape in (None, shape) or adapter.resizes is None:
        return view
    change = path.rpartition("/")[2], view.shape, shape
    if m.rules.resizable.covering(path):
        m.arrays.reshapings.add(change)
    elif isinstance(adapter, PytreeLeaf):
        m.after_walk(partial(_check_slot, m, change, view, path))
    else:
        return view
    m.arrays.resized[view.identity] = shape
    return structs.replace(view, shape=shape, memory=None, fill=adapter.resizes)


def _check_slot(m: MatchState, change: Reshaping, view: View, path: str) -> None:
    if change not in m.arrays.reshapings:
        live, saved = (report.spec(view.dtype, shape) for shape in change[1:])
        m.problems.append(Problem(path, f"live {live}, saved {saved}", report.RESIZE))


def _match_number(
    m: MatchState, adapter: ArrayAdapter, obj: object, number: Any, path: str, keep: bool
) -> Any:
    """Fill a 0-d array if it can hold the number exactly, or has to stay an array."""
    view = adapter.view(obj)
    try:
        with np.errstate(all="ignore"):
            value = np.array(number, dtypes.to_numpy(view.dtype))
        exact = value.item() == number or (keep and dtypes.get(view.dtype).floating)
    except (TypeError, ValueError, OverflowError):
        exact = False
    # A saved number was no view, so a live view has moved.
    if (
        exact
        and views.may_write(m, adapter, obj, view)
        and (view.owns or views.is_models(m, view, keep))
    ):

        def assign(_: None) -> None:
            adapter.write(obj, view.dtype, boxes.whole(()), dtypes.bytes_of(value))
            adapter.written([obj])

        m.plan.changes.append(Change(path, assign))
        return obj
    if exact and keep and not view.is_abstract:
        info = ArrayInfo(path, view.dtype, (), view.origin, view.role)
        new = Derived(lambda _: adapter.finish(value, info, obj, None))
        if view.fill is not Fill.ADOPT:
            return new
        m.plan.changes.append(Change(path, partial(adapter.adopt, obj), new))
        return obj
    if keep:
        m.misfit(path, report.spec(view.dtype, view.shape), repr(number))
    return obj if keep else number


def is_number(value: Any) -> bool:
    """Whether a value can stand for a 0-d array."""
    return isinstance(value, _NUMBERS)
