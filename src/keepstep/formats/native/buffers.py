"""Finds the large buffers among the arrays, and decides which of them to store in stripes.

A replay buffer changes the same few rows in each of its *fields*, such as actions and rewards.
Weights change throughout or not at all, and stripes would only give them more files.

All this is a guess about later changes. A wrong guess only makes a later save write more, because
checksums alone decide what is linked.
"""

from collections.abc import Mapping, Set
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from keepstep.formats import finite
from keepstep.formats.native.changes import Change
from keepstep.formats.native.extents import OwnArrays
from keepstep.formats.native.rings import CHUNKS_PER_BLOCK, Field, FieldFinder
from keepstep.manifest.schema import Body

# The smallest buffer that is worth cutting, and the smallest share of it that one rank would cut.
_SMALLEST_BUFFER, _SMALLEST_SHARE = 16 << 20, 2 << 20
# The smallest fields are stored whole, up to this share of their buffer. They cost little, and
# scattered changes, as to the priorities of a replay buffer, then leave the stripes alone.
_WHOLE_FIELDS = 0.005
# Fields of one buffer may differ in length by this factor, as when one has an extra row.
_LENGTH_TOLERANCE = 1.005
# A buffer with more separate arrays than this looks like the layers of a model.
_LIKELY_ARRAYS = 32
# Stripes suit a change up to this share of a field, even if it is always in the same place.
_SMALL_CHANGE = 0.02
# A buffer in this many files was stored in stripes.
_STRIPED_FILES = 28


class Buffer(NamedTuple):
    """Fields of one length, which may be those of a replay buffer.

    Attributes:
        striped: The fields to store in stripes.
        others: The fields to store like any other array.
        is_in_use: Whether it has just changed as a buffer does.
    """

    striped: list[Field]
    others: list[Field]
    is_in_use: bool


def find_buffers(
    own: OwnArrays,
    body: Body,
    changes: Mapping[int, Change],
    replaced_before: Set[str] | None,
    world_size: int,
) -> list[Buffer]:
    """Return the buffers that are large enough for stripes, from the largest to the smallest.

    `replaced_before` has the keys of the arrays that had changed throughout at the previous save.
    It is `None` if that is not known.
    """
    smallest = max(_SMALLEST_BUFFER // world_size, _SMALLEST_SHARE)
    arrays = _possible_buffers(own, body, changes) if sum(own.sizes) >= smallest else []
    if (size := sum(map(own.sizes.__getitem__, arrays))) < smallest:
        return []
    groups: list[list[Field]] = []
    for field in sorted(FieldFinder(own, changes).fields(arrays), key=attrgetter("rows")):
        if not groups or field.rows > groups[-1][0].rows * _LENGTH_TOLERANCE:
            groups.append([])
        groups[-1].append(field)
    groups = [_large_fields(group) for group in groups if _size(group) >= smallest]
    groups.sort(key=_size, reverse=True)
    # Before any change is seen, a few arrays that make up most of the state are likely buffers.
    are_buffers = 2 * sum(map(_size, filter(_has_few_arrays, groups))) >= size
    usage = _Usage(own, changes, replaced_before)
    return [usage.as_buffer(g, is_likely=are_buffers and _has_few_arrays(g)) for g in groups]


def _possible_buffers(own: OwnArrays, body: Body, changes: Mapping[int, Change]) -> list[int]:
    """Return the arrays that may be buffers.

    That leaves out all with the shape of a weight or of optimizer state, as gradients and averages
    have. Such an array counts once only its smaller part has changed, or if it is in stripes.
    """
    slots = finite.slots_of(body)
    dense = {info.shape for info in body.arrays if info.role or finite.is_parameter(info)}
    dense |= {place.info.shape for place in own.places if place.array in slots}
    sparse = {a for a, c in changes.items() if 0 < c.changed <= c.same or len(c.files) > 1}
    return [
        array
        for array, place in enumerate(own.places)
        if own.sizes[array] and (place.info.shape not in dense or array in sparse)
    ]


def _size(fields: list[Field]) -> int:
    return sum(field.size for field in fields)


def _has_few_arrays(fields: list[Field]) -> bool:
    allocations = [field.allocations for field in fields]
    return max(map(len, allocations)) == 1 and len(set().union(*allocations)) <= _LIKELY_ARRAYS


def _large_fields(fields: list[Field]) -> list[Field]:
    by_size = sorted(fields, key=attrgetter("size"))
    ends = list(accumulate(field.size for field in by_size))
    return [c for c, end in zip(by_size, ends, strict=True) if end > ends[-1] * _WHOLE_FIELDS]


class _Usage:
    """Tells buffers from weights by how they have changed."""

    def __init__(
        self, own: OwnArrays, changes: Mapping[int, Change], replaced_before: Set[str] | None
    ) -> None:
        self._replaced = {array for array, change in changes.items() if change.is_throughout}
        self._partly_same = {a for a, change in changes.items() if 0 < change.same < own.sizes[a]}
        self._partly_same -= self._replaced
        self._replaced_before: set[int] | None = None
        if replaced_before is not None:
            self._replaced_before = {a for a in changes if own.infos[a].key in replaced_before}

    def as_buffer(self, fields: list[Field], *, is_likely: bool) -> Buffer:
        """Choose the fields for stripes. `is_likely` is the guess that they are not weights."""
        is_in_use = any(map(self._is_in_use, fields))
        change = Change.total(field.change for field in fields)
        was_striped = len(change.files) >= _STRIPED_FILES
        striped = []
        if is_in_use or was_striped or is_likely:
            # A buffer may be refilled once. Otherwise such a field would change every stripe.
            is_refilled = was_striped and change.is_throughout and not is_in_use
            striped = [
                field
                for field in fields
                if not self._is_trained(field) and (is_refilled or not _is_replaced(field))
            ]
        chosen = set(striped)
        return Buffer(striped, [c for c in fields if c not in chosen], is_in_use)

    def _is_in_use(self, field: Field) -> bool:
        """Return whether a part of an array has changed, or other arrays than the last time."""
        if not field.change.same or field.change.is_throughout:
            return False
        before = self._replaced_before
        has_moved = before is not None and bool((field.arrays & self._replaced) - before)
        return has_moved or not self._partly_same.isdisjoint(field.arrays)

    def _is_trained(self, field: Field) -> bool:
        """Return whether the same arrays have been replaced twice, and the others not touched."""
        replaced = field.arrays & self._replaced
        return (
            field.change.changed > _SMALL_CHANGE * field.size
            and field.change.chunks >= CHUNKS_PER_BLOCK
            and replaced == field.arrays & (self._replaced_before or set())
            and self._partly_same.isdisjoint(field.arrays)
        )


def _is_replaced(field: Field) -> bool:
    """Return whether nearly all of a field has changed, seen in enough chunks to tell."""
    return field.change.chunks >= CHUNKS_PER_BLOCK and field.change.is_throughout
