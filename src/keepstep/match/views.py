"""Choosing between filling a view and replacing it, so that no untracked memory is written to.

A model's arrays are filled wherever they lie. Any other view is filled if it covers its base or
lies where it lay at the save, as `graph.places` has recorded. Nothing is written to a part of a
mapped file.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from keepstep.graph import places
from keepstep.graph.adapter import ArrayAdapter, Fill, HasViews, Placement, View, locate
from keepstep.manifest.schema import ArrayInfo
from keepstep.match import filling
from keepstep.match.plan import Undecided
from keepstep.match.state import ArrayPair, MatchState
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import DeferredWarning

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


@dataclass(slots=True)
class _Candidate:
    """A live view, and the saved array that it is paired with.

    Attributes:
        source: That array after the user's `transform`.
        is_variable: Whether it is a parameter, a buffer or an entry of a state dict.
        in_file: Whether it lies in a part of a mapped file.
        kind: Equal for the items of one buffer that have the same shape, in bases of the same size.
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
        return places.saved_position(self.saved) == places.position(self.placement)


def match(
    m: MatchState,
    adapter: ArrayAdapter,
    view: View,
    pair: ArrayPair,
    source: int,
    fixed_types: bool,
) -> bool:
    """Take on a writable array, unless it can simply be filled. Sets the result of its pair."""
    views, is_variable = m.views, is_models(m, view, fixed_types)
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
    # The rest depends on what else lies in its base, which is known after the walk.
    if not views.waiting:
        m.after_walk(lambda: _decide(m))
    views.waiting.append(one)
    pair.result = Undecided(pair.obj)
    return True


def is_models(m: MatchState, view: View, fixed_types: bool) -> bool:
    """Whether an array is a model's own. A NumPy array that a layer holds is plain data."""
    return bool(view.role) or m.in_variables or (fixed_types and view.origin != "numpy")


def may_write(m: MatchState, adapter: ArrayAdapter, obj: object, view: View) -> bool:
    """Whether one of a model's or an optimizer's arrays can be filled in place."""
    placement = None if view.owns else locate(adapter, obj)
    return view.fill is Fill.IN_PLACE and not (placement and m.views.files.is_part(placement))


def _decide(m: MatchState) -> None:
    waiting, m.views.waiting = m.views.waiting, []
    groups: dict[Hashable, list[_Candidate]] = defaultdict(list)
    for one in waiting:
        groups[one.placement.base].append(one)
    filled, warned = _filled_bases(m), defaultdict[str, list[str]](list)
    for base, group in groups.items():
        names, tiles, is_all_filled = filled[base], _tile_base(group), False
        for one in sorted(group, key=lambda one: not one.placement.covers_base):
            undecided, warning = one.pair.result, ""
            assert isinstance(undecided, Undecided)
            is_known = bool(names or tiles or one.saved.place or one.saved.role)
            is_guess = not (is_known or one.placement.covers_base or _is_in_model(m, one))
            if not _is_state(m, one, names, tiles=tiles):
                is_guess = is_guess and not one.in_file
                warning = _GUESSED_SAMPLE if is_guess and not _holds_saved_values(m, one) else ""
                result = _replace(m, one)
            elif one.in_file and not is_all_filled:
                warning = "" if _holds_saved_values(m, one) else _LEFT_FILE
                result = _replace(m, one) if warning else one.pair.obj
            else:
                warning = _GUESSED_STATE if is_guess and not _holds_saved_values(m, one) else ""
                result = _fill(m, one, one.view)
                if one.saved.place or one.placement.covers_base:
                    names.add(places.saved_base(one.saved))
                is_all_filled |= one.placement.covers_base
            undecided.value = one.pair.result = result
            if warning:
                warned[warning].append(one.pair.path)
    m.plan.warnings += [
        DeferredWarning(
            "mapped-file-unchanged" if text == _LEFT_FILE else "view-position-unknown",
            text.format(listed(paths)),
        )
        for text, paths in warned.items()
    ]


def _is_state(m: MatchState, one: _Candidate, names: set[str], *, tiles: bool) -> bool:
    """Whether a view stands for its memory, given the saved bases of the others that do."""
    saved, placement, is_item = one.saved, one.placement, one.pair.in_sequence
    if one.is_variable or (not placement.covers_base and _is_in_model(m, one)):
        return True
    if placement.covers_base and not names:
        # A dataset may have a file for each sample.
        is_other_file = placement.file and saved.place not in ("", places.file_place(placement))
        return not ((is_item or one.in_file) and is_other_file and not one.has_stayed)
    if not saved.place:
        return bool(saved.role) or tiles or not is_item or placement.covers_base
    # Among bases of one size, such as episodes, an item can have its old position by chance.
    others = m.views.moved.get(one.kind, ()) if is_item else ()
    is_by_chance = any(base != placement.base for base in others)
    return one.has_stayed and not is_by_chance and (not names or places.saved_base(saved) in names)


def _filled_bases(m: MatchState) -> dict[Hashable, set[str]]:
    """For each live base that is to be written to, the saved bases of the arrays in it."""
    filled: dict[Hashable, set[str]] = defaultdict(set)
    for pair in m.arrays.pairs.values():
        if (fill := pair.fill) is not None and fill.view.base is not None:
            filled[fill.view.base].add(places.saved_base(m.graph.arrays[pair.array]))
    return filled


def _tile_base(group: list[_Candidate]) -> bool:
    sizes = {one.placement.offset: one.placement.size for one in group}
    return len(sizes) == len(group) and sum(sizes.values()) == group[0].placement.base_size


def _is_in_model(m: MatchState, one: _Candidate) -> bool:
    """Whether it is another object for a model's array, as in a filtered state dict."""
    if not isinstance(one.adapter, HasViews):
        return False
    known = m.views.in_models
    if one.adapter not in known:
        known[one.adapter] = one.adapter.variables_in_process()
    return one.view.identity in known[one.adapter]


def _fill(m: MatchState, one: _Candidate, view: View) -> Any:
    return filling.fill(m, one.adapter, one.pair.obj, view, one.source, one.pair.path)


def _replace(m: MatchState, one: _Candidate) -> Any:
    m.views.replaced += [] if one.pair.in_sequence else [one.pair.path]
    # An optimizer holds a parameter by its identity.
    way = Fill.ADOPT if one.view.role else Fill.REPLACE
    return _fill(m, one, structs.replace(one.view, fill=way))


def _holds_saved_values(m: MatchState, one: _Candidate) -> bool:
    return filling.holds_saved_values(m, one.adapter, one.pair.obj, one.source)
