"""Matching live arrays with saved ones: ties, shapes, dtypes, and how each is to be filled."""

from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import structs

from keepstep.graph.adapter import ArrayAdapter, Fill, View
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.saved import DONE, Edge
from keepstep.manifest.schema import UNBUILT, ArrayInfo, ArrayRef, NodeRef, Shape
from keepstep.match import report
from keepstep.match.plan import Change, Derived, InPlace, NewArray

if TYPE_CHECKING:
    from keepstep.match.matcher import Matcher


class ArrayPair(NamedTuple):
    """A live array, the path at which it met its saved one, and what its parent is to hold."""

    obj: Any
    path: str
    array: int
    result: Any


class ArrayMatcher:
    """The part of a `Matcher` that deals with arrays.

    Attributes:
        pairs: By identity, every live array that has a saved one.
        unpaired: By identity, the path of every live array that has none.
        shaped: By `id`, the shapes that lazy arrays are to get.
        hollow: Whether any live array had a shape and no values.
    """

    def __init__(self, matcher: "Matcher") -> None:
        self._matcher, self._graph, self._plan = matcher, matcher.graph, matcher.plan
        self.pairs: dict[Hashable, ArrayPair] = {}
        self.unpaired: dict[Hashable, str] = {}
        self.shaped: dict[int, Shape] = {}
        self.hollow = False
        self.hollow_unpaired: set[Hashable] = set()
        self._weights: list[tuple[Any, str, int]] = []

    def match(
        self, adapter: ArrayAdapter, obj: Any, edge: Edge | None, path: str, typed: bool
    ) -> Any:
        """Match one array, and return it or what is to replace it."""
        matcher, view = self._matcher, adapter.view(obj)
        entry = UNBUILT if edge is None else self._graph.at(edge)
        if edge is not None and type(entry) is ArrayRef:
            if not matcher.late or matcher.fetch.readable(entry.index):
                matcher.claim(edge, path)
                return self._with_array(adapter, obj, view, entry.index, path)
            entry = UNBUILT
        if entry == UNBUILT or (entry is None and (typed or view.role)):
            if edge is not None:
                matcher.claims.mark(edge, DONE)
            if edge is not None and view.shape is None:
                matcher.whole.append(path)  # It was not built then either.
            else:
                self.hollow |= view.hollow
                if view.hollow:
                    self.hollow_unpaired.add(view.identity)
                self.unpaired[view.identity] = path
                matcher.miss(path, report.spec(view.dtype, view.shape), view.identity)
            return obj
        assert edge is not None
        value = None if isinstance(entry, NodeRef | ArrayRef) else matcher.builder.value(entry)
        if entry is None or (is_number(value) and view.shape == ()):
            matcher.claim(edge, path)
            keep = typed or bool(view.role)
            return value if entry is None else self._with_number(adapter, obj, value, path, keep)
        matcher.misfit(path, report.spec(view.dtype, view.shape), entry)
        return obj

    def weights(self) -> list[tuple[Any, str, int]]:
        """The weights that are to be filled, each with its path and its saved array."""
        return self._weights

    def pair(self, obj: Any, view: View, array: int, path: str) -> None:
        """Note a pairing for which something else does the filling."""
        self.pairs.setdefault(view.identity, ArrayPair(obj, path, array, obj))

    def fits(self, view: View, array: int, path: str, *, any_shape: bool = False) -> bool:
        """Check a saved array against a live one, and report it if they differ."""
        info, cast = self._graph.arrays[array], self._matcher.rules.cast
        shape_fits = any_shape or view.shape is None or view.shape == info.shape
        if shape_fits and (view.dtype == info.dtype or info.dtype in view.accepts):
            return True
        castable = dtypes.get(view.dtype).floating and dtypes.get(info.dtype).floating
        if shape_fits and castable and cast:
            return True
        remedy = report.CAST if shape_fits and castable else report.TRANSFORM
        self._matcher.misfit(path, report.spec(view.dtype, view.shape), ArrayRef(array), remedy)
        return False

    def fill(self, adapter: ArrayAdapter, obj: Any, view: View, array: int, path: str) -> Any:
        """Plan to give a live array the values of a saved one that fits it."""
        info = self._graph.arrays[array]
        if view.fill is Fill.IN_PLACE:
            memory = view.memory if view.dtype == info.dtype else None
            self._plan.fills.append(InPlace(path, adapter, obj, array, memory))
            return obj
        info = structs.replace(
            info,
            dtype=info.dtype if info.dtype in view.accepts else view.dtype,
            origin=adapter.origin(view.origin, info.origin),
            role=view.role,
        )
        new = NewArray(adapter, array, info, obj)
        self._plan.fresh.append(new)
        if view.fill is Fill.REPLACE:
            return new
        self.hollow |= view.hollow
        if view.shape is None:
            self.shaped[id(obj)] = info.shape
        self._plan.changes.append(Change(path, partial(adapter.adopt, obj), new))
        return obj

    def _with_array(
        self, adapter: ArrayAdapter, obj: Any, view: View, array: int, path: str
    ) -> Any:
        matcher = self._matcher
        earlier = self.pairs.get(view.identity)
        if earlier is None and matcher.late:
            known = matcher.ledger.saved_array(obj)
            earlier = None if known is None else ArrayPair(obj, *known, obj)
        # What cannot be written ties nothing, so each of its places takes its own saved array.
        if earlier is not None and (earlier.array == array or view.fill is not Fill.REPLACE):
            if earlier.array != array and not matcher.fetch.same(earlier.array, array):
                matcher.clash(path, earlier.path)
            if earlier.obj is obj or view.fill is Fill.REPLACE:
                return earlier.result
            return obj  # Another object for the same memory.
        source = (
            array
            if matcher.rules.transform is None
            else matcher.fetch.transformed(array, path, None)
        )
        fits = self.fits(view, source, path)
        result = self.fill(adapter, obj, view, source, path) if fits else obj
        self.pairs[view.identity] = ArrayPair(obj, path, array, result)
        if view.role and result is obj:
            self._weights.append((obj, path, source))
        matcher.builder.made_arrays.setdefault(array, result)
        return result

    def _with_number(
        self, adapter: ArrayAdapter, obj: Any, number: Any, path: str, keep: bool
    ) -> Any:
        """Fill a 0-d array if it can hold the number exactly, or has to stay an array."""
        view = adapter.view(obj)
        try:
            with np.errstate(all="ignore"):
                value = np.array(number, dtypes.to_numpy(view.dtype))
            exact = value.item() == number or (keep and dtypes.get(view.dtype).floating)
        except (TypeError, ValueError, OverflowError):
            exact = False
        if exact and view.fill is Fill.IN_PLACE:

            def assign(_: None) -> None:
                adapter.write(obj, view.dtype, boxes.whole(()), dtypes.bytes_of(value))
                adapter.written([obj])

            self._plan.changes.append(Change(path, assign))
            return obj
        if exact and keep and view.fill is Fill.ADOPT and not view.hollow:
            info = ArrayInfo(path, view.dtype, (), view.origin, view.role)
            new = Derived(lambda _: adapter.finish(value, info, obj, None))
            self._plan.changes.append(Change(path, partial(adapter.adopt, obj), new))
            return obj
        if keep:
            self._matcher.misfit(path, report.spec(view.dtype, view.shape), repr(number))
        return obj if keep else number


def is_number(value: Any) -> bool:
    """Whether a value can stand for a 0-d array."""
    return isinstance(value, int | float | complex | np.number | np.bool_)
