"""Matches live arrays with saved ones: checks shapes, dtypes and ties, and plans the fills."""

from functools import partial

import numpy as np
from msgspec import structs

from keepstep.graph.adapter import ArrayAdapter, Fill, PytreeLeaf, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import UNBUILT, ArrayInfo, ArrayRef, NodeRef, Shape
from keepstep.match import filling, mismatch, views
from keepstep.match.match_state import ArrayPair, MatchState, Reshaping
from keepstep.match.mismatch import Problem
from keepstep.match.plan import Change, Derived, InPlace

# A constant, since `is_number` is called for every child of a container.
_NUMBERS = (int, float, complex, np.number, np.bool_)


def match(
    m: MatchState,
    adapter: ArrayAdapter,
    obj: object,
    edge: Edge | None,
    path: str,
    fixed_types: bool,
) -> object:
    """Match one live array with the saved value at `edge`, which is `None` if there is none.

    Return the array itself, or the value or recipe that replaces it. `fixed_types` says that the
    array's parent needs it to stay an array.
    """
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
        _record_unsaved(m, view, edge, path)
        return obj
    assert edge is not None
    value = None if isinstance(entry, NodeRef | ArrayRef) else m.value(entry)
    if entry is None or (is_number(value) and view.shape == ()):
        m.claim(edge, path)
        keep = fixed_types or bool(view.role)
        return value if entry is None else _match_number(m, adapter, obj, value, path, keep)
    m.add_mismatch(path, mismatch.spec(view.dtype, view.shape), entry)
    return obj


def _record_unsaved(m: MatchState, view: View, edge: Edge | None, path: str) -> None:
    """Record a live array for which the checkpoint has no values."""
    if edge is not None:
        m.claims.mark(edge, DONE)
        if view.shape is None:
            m.settled.append(path)  # It had not been built at the save either.
            return
    if view.is_abstract:
        m.arrays.has_abstract = True
        m.arrays.unpaired_abstract.add(view.identity)
    m.arrays.unpaired[view.identity] = path
    m.add_missing(path, mismatch.spec(view.dtype, view.shape), view.identity)


def fits(
    m: MatchState,
    view: View,
    array: int,
    path: str,
    *,
    any_shape: bool = False,
    resizes: bool = False,
) -> bool:
    """Whether the saved `array` fits a live array's shape and dtype. If not, record a mismatch.

    Args:
        resizes: Whether the live array could be resized, in which case the error suggests
            `resize=`.
    """
    info, cast = m.graph.arrays[array], m.rules.cast
    shape_fits = any_shape or view.shape is None or view.shape == info.shape
    if shape_fits and (view.dtype == info.dtype or info.dtype in view.accepts):
        return True
    castable = dtypes.get(view.dtype).floating and dtypes.get(info.dtype).floating
    if shape_fits and castable and cast:
        return True
    remedy = mismatch.CAST if shape_fits and castable else mismatch.TRANSFORM
    if resizes and not shape_fits:
        remedy = f"{mismatch.RESIZE}\n{remedy}"
    m.add_mismatch(path, mismatch.spec(view.dtype, view.shape), ArrayRef(array), remedy)
    return False


def _match_array(
    m: MatchState,
    adapter: ArrayAdapter,
    obj: object,
    view: View,
    array: int,
    path: str,
    fixed_types: bool,
) -> object:
    earlier = m.arrays.pairs.get(view.identity)
    if earlier is None and m.kind.late:
        earlier = _from_earlier_pass(m, obj)
    if earlier is not None:
        is_item = m.in_sequence or earlier.in_sequence
        if is_item and earlier.array != array and not (view.role or fixed_types):
            # The live items of a replay buffer share an array by chance, and the saved ones don't.
            view = structs.replace(view, identity=object(), fill=Fill.REPLACE)
        elif (
            earlier.is_view
            and earlier.array == array
            and not views.belongs_to_model(m, view, fixed_types)
        ):
            return earlier.result
        elif _is_tied(m, view, earlier, array, fixed_types):
            return _match_tied(m, adapter, obj, view, earlier, array, path)
    source = best_copy(m, view, array)
    source = source if m.rules.transform is None else m.fetch.transformed(source, path, None)
    pair = ArrayPair(obj, path, array, obj, None, m.in_sequence)
    if m.rules.resizable:
        view = _resized(m, adapter, view, m.graph.arrays[source].shape, path)
    if fits(m, view, source, path, resizes=adapter.resizes is not None and not view.is_sharded):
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


def best_copy(m: MatchState, view: View, array: int) -> int:
    """Return a saved weight's master copy if only that has a dtype that fits, or else `array`."""
    if view.dtype == m.graph.arrays[array].dtype:
        return array
    master = m.graph.masters.get(array, array)
    return master if m.graph.arrays[master].dtype in (view.dtype, *view.accepts) else array


def _from_earlier_pass(m: MatchState, obj: object) -> ArrayPair | None:
    """Return the pair for a live array that an earlier pass has restored, or `None`."""
    known = m.ledger.saved_array(obj)
    return None if known is None else ArrayPair(obj, *known, obj)


def _is_tied(m: MatchState, view: View, earlier: ArrayPair, array: int, fixed_types: bool) -> bool:
    """Whether a live array must get the same values as the `earlier` one that shares its memory."""
    if earlier.is_view and (
        views.belongs_to_model(m, view, fixed_types) or m.graph.arrays[array].place
    ):
        return False  # The earlier view may be replaced.
    # An immutable array ties nothing together, so each of its paths takes its own saved array.
    return earlier.array == array or view.fill is not Fill.REPLACE


def _match_tied(
    m: MatchState,
    adapter: ArrayAdapter,
    obj: object,
    view: View,
    earlier: ArrayPair,
    array: int,
    path: str,
) -> object:
    """Match a live array that is tied to an `earlier` one, whose saved values must be the same."""
    if earlier.array != array and not m.fetch.same(earlier.array, array):
        m.add_tie_conflict(path, earlier.path)
    if earlier.obj is obj or view.fill is Fill.REPLACE:
        return earlier.result
    # This is another object for the same memory. User code may separate the two before the fill.
    if earlier.fill is not None:
        m.plan.fills.append(InPlace(path, adapter, obj, earlier.fill.array, view, earlier.fill))
    return obj


def _resized(m: MatchState, adapter: ArrayAdapter, view: View, shape: Shape, path: str) -> View:
    """Return a description of the array with the saved shape if `resize=` applies, else `view`."""
    if view.shape in (None, shape) or adapter.resizes is None or view.is_sharded:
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
    """Record a mismatch for a resized pytree leaf, unless it looks like optimizer state.

    It does if `resize=` covers a parameter with the same name and the same change of shape.
    """
    if change not in m.arrays.reshapings:
        live, saved = (mismatch.spec(view.dtype, shape) for shape in change[1:])
        m.problems.append(Problem(path, f"live {live}, saved {saved}", mismatch.RESIZE))


def _match_number(
    m: MatchState, adapter: ArrayAdapter, obj: object, number: object, path: str, keep: bool
) -> object:
    """Restore a saved number into a live 0-d array.

    The array is filled if it can hold the number exactly, or if `keep` says that it must stay an
    array. Otherwise the number replaces it.
    """
    view = adapter.view(obj)
    try:
        with np.errstate(all="ignore"):
            value = np.array(number, dtypes.to_numpy(view.dtype))
        exact = value.item() == number or (keep and dtypes.get(view.dtype).floating)
    except (TypeError, ValueError, OverflowError):
        exact = False
    # A saved number was not a view, so a live view of other data must not be written to.
    if (
        exact
        and views.may_write(m, adapter, obj, view)
        and (view.owns or views.belongs_to_model(m, view, keep))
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
        m.add_mismatch(path, mismatch.spec(view.dtype, view.shape), repr(number))
    return obj if keep else number


def is_number(value: object) -> bool:
    """Whether a value is a Python or NumPy number, which can be matched with a 0-d array."""
    return isinstance(value, _NUMBERS)
