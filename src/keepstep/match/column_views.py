"""Chooses which live views to fill from columns, by the rules of `match.views`, many at a time.

A view that covers its *base*, the underlying buffer, is filled. The other views of a base are
filled only if they are all where they were at the save, and no base of the same size has views that
moved. The rest are samples of some data, and are replaced.
"""

from typing import NamedTuple

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import Fill, locate
from keepstep.graph.columns.groups import Arrays, contains, union
from keepstep.graph.columns.pairing import Pair
from keepstep.manifest.dtypes import Array
from keepstep.match import views
from keepstep.match.match_state import MatchState

_MOVED = 0


class Views(NamedTuple):
    """Live views that fit their column, with the address of each one's base."""

    pair: Pair
    bases: Array

    def where(self, is_chosen: Array) -> "Views":
        """Return some of the views."""
        return Views(self.pair.only(np.flatnonzero(is_chosen)), self.bases[is_chosen])


def choose(m: MatchState, pairs: list[Pair]) -> tuple[list[Views], list[Pair]]:
    """Return the views to fill, and those that have to be matched one by one."""
    pairs = [pair for pair in pairs if _is_writable(pair.live.items[0])]
    if not pairs:
        return [], []
    numbers = {pair.column: number for number, pair in enumerate(pairs)}
    facts = [_facts(m, pair, numbers[pair.column]) for pair in pairs]
    bases, sizes, sources, is_part = map(np.concatenate, zip(*facts, strict=True))
    # Views of one live base that were saved from several bases would overwrite each other.
    distinct, first, inverse = np.unique(bases, return_index=True, return_inverse=True)
    has_moved = (sources == _MOVED) | (sources != sources[first][inverse])
    is_sample = contains(union([bases[has_moved]]), bases)
    is_sample |= is_part & contains(union([sizes[sources == _MOVED]]), sizes)
    items = [item for pair in pairs for item in pair.live.items]
    is_file = sizes[first] < 0
    for at in np.flatnonzero(~(is_file | is_sample[first])).tolist():
        is_file[at] = _is_part_of_file(m, items[first[at]])
    samples, files = union([bases[is_sample]]), distinct[is_file]
    filled, single = [], []
    for pair, (own, *_) in zip(pairs, facts, strict=True):
        is_single = contains(files, own) | _are_variables(m, pair)
        filled.append(Views(pair, own).where(~(is_single | contains(samples, own))))
        single.append(pair.only(np.flatnonzero(is_single)))
    return filled, single


def _facts(m: MatchState, pair: Pair, column_number: int) -> tuple[Array, ...]:
    """Return each view's base, that base's size, its source, and whether it is only a part of it.

    The *source* says where the base would get its values from. It is positive for a saved base,
    negative for a single saved row, or else `_MOVED`.
    """
    assert isinstance(pair.live, Arrays)
    bases, sizes, offsets = pair.live.places(m.views.lenders)
    is_part = sizes > pair.column.data[:1].nbytes
    sources = np.where(is_part, _MOVED, ~(pair.rows + (column_number << 40)))
    if pair.column.places:
        saved = (numbers[pair.rows].astype(np.int64) for numbers in pair.column.places)
        saved_bases, saved_sizes, saved_offsets = saved
        has_stayed = (saved_sizes == sizes) & (saved_offsets == offsets)
        sources = np.where(has_stayed, saved_bases + 1, sources)
    return bases, sizes, sources, is_part


def _is_writable(array: object) -> bool:
    return registry.array_adapter(array).view(array).fill is Fill.IN_PLACE


def _is_part_of_file(m: MatchState, array: object) -> bool:
    placement = locate(registry.array_adapter(array), array)
    return placement is not None and m.views.files.is_part(placement)


def _are_variables(m: MatchState, pair: Pair) -> Array | bool:
    """Return whether each view is a model's, as in a list of a state dict's values."""
    adapter = registry.array_adapter(pair.live.items[0])
    # Finding the models takes a search of the heap, which is not worth it for fields of records.
    if not (pair.are_items and (known := views.variables_of_models(m, adapter))):
        return False
    return np.array([adapter.view(array).identity in known for array in pair.live.items])
