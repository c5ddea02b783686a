"""Decides whether to fill a live view or replace it, so that no untracked memory is overwritten.

A view's *base* is its underlying buffer, which may be a whole dataset. A model's arrays are filled.
Any other view is filled if it covers its base, or has the position in its base that
`graph.view_positions` recorded at the save. A restore never writes to just a part of a
memory-mapped file.
"""

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from msgspec import structs

from keepstep.graph import view_positions
from keepstep.graph.adapter import ArrayAdapter, Fill, HasViews, Placement, View, locate
from keepstep.manifest.schema import ArrayInfo
from keepstep.match import filling
from keepstep.match.match_state import ArrayPair, MatchState
from keepstep.match.plan import Undecided
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import Code, DeferredWarning

_NO_RECORD = "These are views of larger arrays, and the checkpoint does not record where they lay."
_GUESSED_STATE = (
    _NO_RECORD + " They were filled in place, which has changed those arrays: {}. If one is a "
    "window on your data, load that data again and track a copy of the window."
)
_GUESSED_SAMPLE = (
    _NO_RECORD + " They were replaced, and those arrays are unchanged: {}. That is right for "
    "samples of your data. If they are state, copy them back into the views after this restore."
)
_LEFT_FILE = (
    "These lie in parts of mapped files, which a restore does not write to. They now have their "
    "saved values in memory, and the files are unchanged: {}. To have a file filled, track the "
    "array that maps all of it."
)
_CODES: dict[str, Code] = {
    _GUESSED_STATE: "view-filled",
    _GUESSED_SAMPLE: "view-replaced",
    _LEFT_FILE: "mapped-file-unchanged",
}


@dataclass(slots=True)
class _Candidate:
    """A live view and its saved array.

    Attributes:
        source: The index of the saved array after the user's `transform=`.
        is_variable: Whether the view is a parameter, a buffer or an entry of a state dict.
        in_file: Whether the view is a part of a memory-mapped file.
        kind: A key that is equal for the items of one sequence that have the same dtype, shape and
            size of base.
    """

    adapter: ArrayAdapter
    view: View
    placement: Placement
    pair: ArrayPair
    saved: ArrayInfo
    source: int
    is_variable: bool
    in_file: bool
    kind: Hashable

    @property
    def has_stayed(self) -> bool:
        """Whether the view has the position in its base that it had at the save."""
        return view_positions.saved_position(self.saved) == view_positions.position(self.placement)


@dataclass(slots=True)
class _Base:
    """What is known about one allocation that live views share.

    Attributes:
        saved_bases: The saved bases of the arrays in it that are going to be filled.
        is_tiled: Whether the live views cover it exactly, with no gap or overlap.
        is_filled_whole: Whether an array that covers all of it is going to be filled.
    """

    saved_bases: set[str]
    is_tiled: bool
    is_filled_whole: bool = False


def match(
    m: MatchState,
    adapter: ArrayAdapter,
    view: View,
    pair: ArrayPair,
    source: int,
    fixed_types: bool,
) -> bool:
    """Plan the restore of a writable array if it may be a view of untracked memory.

    Return `False` if the caller can simply fill the array. Otherwise set `pair.result` and return
    `True`. `source` is the index of the saved array after the user's `transform=`.
    """
    views, is_variable = m.views, belongs_to_model(m, view, fixed_types)
    if view.owns and (is_variable or view.base not in views.bases):
        if view.base is not None:
            views.bases.add(view.base)
        return False
    if (placement := locate(adapter, pair.obj)) is None:
        return False
    in_file = not view.owns and views.files.is_part(placement)
    if is_variable and not in_file:
        views.bases.add(view.base)
        return False
    views.viewed.add(view.base)
    if not is_variable:
        placement = views.lenders.resolve(placement)
        in_file = in_file or (bool(placement.file) and views.files.is_part(placement))
    saved = m.graph.arrays[pair.array]
    kind = m.in_sequence and m.views.sequence, view.dtype, view.shape, placement.base_size
    one = _Candidate(adapter, view, placement, pair, saved, source, is_variable, in_file, kind)
    is_elsewhere = saved.place and not (placement.covers_base or one.has_stayed)
    if is_elsewhere and not (is_variable or _is_in_model(m, one)):
        views.moved[one.kind].add(placement.base)
        pair.result = _replace(m, one)
        return True
    # The decision depends on the other arrays in its base, which are known after the walk.
    if not views.waiting:
        m.after_walk(lambda: _decide(m))
    views.waiting.append(one)
    pair.result = Undecided(pair.obj)
    return True


def belongs_to_model(m: MatchState, view: View, fixed_types: bool) -> bool:
    """Whether an array is a model's variable. A NumPy array in a layer is plain data."""
    return bool(view.role) or m.in_variables or (fixed_types and view.origin != "numpy")


def may_write(m: MatchState, adapter: ArrayAdapter, obj: object, view: View) -> bool:
    """Whether a model's or an optimizer's array can be filled in place."""
    placement = None if view.owns else locate(adapter, obj)
    return view.fill is Fill.IN_PLACE and not (placement and m.views.files.is_part(placement))


def _decide(m: MatchState) -> None:
    """After the walk, fill or replace each view that had to wait for the others in its base."""
    waiting, m.views.waiting = m.views.waiting, []
    by_base: dict[Hashable, list[_Candidate]] = defaultdict(list)
    for one in waiting:
        by_base[one.placement.base].append(one)
    filled, warned = _filled_bases(m), defaultdict[str, list[str]](list)
    for key, candidates in by_base.items():
        base = _Base(filled[key], _tile_base(candidates))
        for one in sorted(candidates, key=lambda one: not one.placement.covers_base):
            undecided = one.pair.result
            assert isinstance(undecided, Undecided)
            result, warning = _decide_one(m, one, base)
            undecided.value = one.pair.result = result
            if warning:
                warned[warning].append(one.pair.path)
    for text, paths in warned.items():
        m.plan.warnings.append(DeferredWarning(_CODES[text], partial(_format, text), paths=paths))


def _format(text: str, paths: list[str]) -> str:
    return text.format(listed(paths))


def _decide_one(m: MatchState, one: _Candidate, base: _Base) -> tuple[object, str]:
    """Plan to fill or replace one view. Return the result, and a warning's text if one is due."""
    is_known = bool(base.saved_bases or base.is_tiled or one.saved.place or one.saved.role)
    is_guess = not (is_known or one.placement.covers_base or _is_in_model(m, one))
    if not _is_state(m, one, base.saved_bases, tiles=base.is_tiled):
        warns = is_guess and not one.in_file and not _holds_saved_values(m, one)
        return _replace(m, one), _GUESSED_SAMPLE if warns else ""
    if one.in_file and not base.is_filled_whole:
        if _holds_saved_values(m, one):
            return one.pair.obj, ""
        return _replace(m, one), _LEFT_FILE
    warns = is_guess and not _holds_saved_values(m, one)
    if one.saved.place or one.placement.covers_base:
        base.saved_bases.add(view_positions.saved_base(one.saved))
    base.is_filled_whole |= one.placement.covers_base
    return _fill(m, one, one.view), _GUESSED_STATE if warns else ""


def _is_state(m: MatchState, one: _Candidate, saved_bases: set[str], *, tiles: bool) -> bool:
    """Whether a view is state, to be filled, rather than a sample of some data, to be replaced.

    `saved_bases` and `tiles` describe its base, as in `_Base`.
    """
    saved, placement, is_item = one.saved, one.placement, one.pair.in_sequence
    if one.is_variable or (not placement.covers_base and _is_in_model(m, one)):
        return True
    if placement.covers_base and not saved_bases:
        # A dataset may have a file for each sample.
        is_other_file = placement.file and saved.place not in (
            "",
            view_positions.file_place(placement),
        )
        return not ((is_item or one.in_file) and is_other_file and not one.has_stayed)
    if not saved.place:
        return bool(saved.role) or tiles or not is_item or placement.covers_base
    # Among bases of one size, such as episodes, an item can have its old position by chance.
    others = m.views.moved.get(one.kind, ()) if is_item else ()
    is_by_chance = any(base != placement.base for base in others)
    return (
        one.has_stayed
        and not is_by_chance
        and (not saved_bases or view_positions.saved_base(saved) in saved_bases)
    )


def _filled_bases(m: MatchState) -> dict[Hashable, set[str]]:
    """Map each live buffer that will be written to the `saved_base` labels of the arrays in it."""
    filled: dict[Hashable, set[str]] = defaultdict(set)
    for pair in m.arrays.pairs.values():
        if (fill := pair.fill) is not None and fill.view.base is not None:
            filled[fill.view.base].add(view_positions.saved_base(m.graph.arrays[pair.array]))
    return filled


def _tile_base(group: list[_Candidate]) -> bool:
    """Whether the views cover their base exactly, with no gap or overlap."""
    sizes = {one.placement.offset: one.placement.size for one in group}
    if len(sizes) < len(group) or sum(sizes.values()) != group[0].placement.base_size:
        return False
    # Strided views, such as a matrix's columns, interleave without overlapping.
    starts = sorted(one.placement.offset for one in group if not one.placement.strides)
    return all(start + sizes[start] <= following for start, following in pairwise(starts))


def _is_in_model(m: MatchState, one: _Candidate) -> bool:
    """Whether the view has the memory of a model's array, as in a filtered state dict."""
    return one.view.identity in variables_of_models(m, one.adapter)


def variables_of_models(m: MatchState, adapter: ArrayAdapter) -> Set[Hashable]:
    """Return the `View.identity` of each array of any model in the process."""
    if not isinstance(adapter, HasViews):
        return frozenset()
    known = m.views.in_models
    if adapter not in known:
        known[adapter] = adapter.variables_in_process()
    return known[adapter]


def _fill(m: MatchState, one: _Candidate, view: View) -> object:
    return filling.fill(m, one.adapter, one.pair.obj, view, one.source, one.pair.path)


def _replace(m: MatchState, one: _Candidate) -> object:
    m.views.replaced += [] if one.pair.in_sequence else [one.pair.path]
    # An optimizer refers to its parameters, so they must stay the same objects.
    way = Fill.ADOPT if one.view.role else Fill.REPLACE
    return _fill(m, one, structs.replace(one.view, fill=way))


def _holds_saved_values(m: MatchState, one: _Candidate) -> bool:
    return filling.holds_saved_values(m, one.adapter, one.pair.obj, one.source)
