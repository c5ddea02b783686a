"""Records at a save where each view lies in its *base*, the underlying buffer that it views.

A restore must write through `flat[8:16]`, which is training state, but not through `dataset[i]`,
which is a sample. The difference is that the first still has the position that it had at the save.
`match.views` makes that comparison. The record is a short string in `ArrayInfo.place`.
"""

import bisect
import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from operator import attrgetter
from typing import Any

import numpy as np
import xxhash

from keepstep.graph import heap, registry
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter, Placement, Subtree, View, locate
from keepstep.manifest import module_metadata, ranks
from keepstep.manifest.schema import ArrayInfo

# The `ArrayInfo.place` of an array that shares its memory with no other.
OWN = "own"
_FILE = "file "


def holds_variables(adapter: ContainerAdapter, obj: object) -> bool:
    """Whether a container's arrays are a model's variables, which are always filled."""
    is_state_dict = isinstance(obj, dict) and module_metadata.ATTRIBUTE in getattr(
        obj, "__dict__", ()
    )
    has_buffers = adapter.fixed_types and hasattr(obj, "named_buffers")
    return has_buffers or is_state_dict or type(obj) is Subtree


class NumpyBufferFinder:
    """Finds the NumPy array whose memory a tensor uses, as after `torch.from_numpy`.

    The tensor does not expose that array, so this searches the heap, at most once.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._arrays: list[tuple[weakref.ref[object], Placement]] = []
        self._has_searched = False

    def resolve(self, placement: Placement) -> Placement:
        """Return a tensor's placement relative to the NumPy array that owns its memory.

        If no such array is found, return the placement unchanged.
        """
        if not placement.is_borrowed:
            return placement
        if not self._has_searched:
            self._search()
        at = bisect.bisect_right(self._starts, placement.address) - 1
        if at < 0 or self._arrays[at][0]() is None:
            return placement
        lender, offset = self._arrays[at][1], placement.address - self._starts[at]
        if offset + placement.size > lender.base_size:
            return placement
        return lender._replace(
            offset=offset, size=placement.size, strides=placement.strides, address=placement.address
        )

    def _search(self) -> None:
        self._has_searched, bases = True, {}
        for array in heap.numpy_arrays():
            while isinstance(array.base, np.ndarray):  # The outermost array lives longest.
                array = array.base
            bases[id(array)] = array
        found = {}
        for array in bases.values():
            placement = locate(registry.array_adapter(array), array)
            if placement is not None and placement.base_size and not placement.is_borrowed:
                found[placement.address - placement.offset] = weakref.ref(array), placement
        self._starts = sorted(found)
        self._arrays = [found[start] for start in self._starts]


# One search for each root object. Searching at every save would stall training, so a root that
# allows no weak reference, such as a dict, gets no search.
_lenders: weakref.WeakKeyDictionary[Any, NumpyBufferFinder] = weakref.WeakKeyDictionary()


def lenders_for(root: object) -> NumpyBufferFinder | None:
    """Return the finder for the saves of a root object, or `None` if it gets no search."""
    with contextlib.suppress(TypeError):
        return _lenders.setdefault(root, NumpyBufferFinder())
    return None


def record(
    infos: Sequence[ArrayInfo],
    views: Sequence[View],
    live: Sequence[tuple[ArrayAdapter, object, str]],
    plain: Set[int],
    root: object,
) -> None:
    """Set `ArrayInfo.place` for the captured arrays that are plain data and not a model's.

    `infos`, `views` and `live` have one item for each captured array. `plain` has the `id`s of the
    arrays to record, and `root` is the object being saved.
    """
    chosen = [at for at, (_, obj, _) in enumerate(live) if id(obj) in plain and not views[at].role]
    for at in chosen:
        infos[at].place = OWN
    bases = [base for base in map(attrgetter("base"), views) if base is not None] if chosen else []
    if len(set(bases)) == len(bases) and all(views[at].owns for at in chosen):
        return
    lenders = lenders_for(root)
    placements: dict[int, Placement] = {}
    members: dict[Hashable, list[int]] = defaultdict(list)
    for at, (adapter, obj, _) in enumerate(live):
        if views[at].base is not None and (found := locate(adapter, obj)) is not None:
            placements[at] = lenders.resolve(found) if lenders and infos[at].place else found
            members[placements[at].base].append(at)
    for sharing in members.values():
        # A parameter has no place, so a base that has one is named after it.
        anchor = min(sharing, key=lambda at: bool(infos[at].place))
        label = _hash(infos[anchor].key)
        for at in (at for at in sharing if infos[at].place):
            infos[at].place = _place(placements[at], label, is_alone=len(sharing) == 1)


def _place(placement: Placement, label: str, *, is_alone: bool) -> str:
    """Return an array's `ArrayInfo.place`. `label` names its underlying buffer.

    `is_alone` says that no other captured array lies in that buffer.
    """
    if not (is_alone and placement.covers_base):
        return f"{label} {position(placement)}"
    if placement.is_borrowed:
        return ""  # Its lender may have been made after the search.
    return file_place(placement) if placement.file else OWN


def position(placement: Placement) -> str:
    """Format an array's buffer size, offset and strides, as text that is equal across processes."""
    return " ".join(map(str, (placement.base_size, placement.offset, *placement.strides)))


def place_of_row(sequence: str, base: int, base_size: int, offset: int) -> str:
    """Return the `place` of a view in the columns of the sequence at a path, given its numbers."""
    return f"{_hash(f'{sequence} {base}')} {base_size} {offset}" if base_size else ""


def file_place(placement: Placement) -> str:
    """Return the `place` of an array that is a whole memory-mapped region of a file.

    It depends on the file's name and the offset, but not on the folder.
    """
    return f"{_FILE}{_hash(os.path.basename(placement.file))} {placement.file_offset}"


def saved_position(info: ArrayInfo) -> str | None:
    """Return the `position` that a saved array had, or `None` if it shared no memory."""
    return None if info.place.startswith(_FILE) else info.place.partition(" ")[2] or None


def saved_base(info: ArrayInfo) -> str:
    """Return a label that is equal for saved arrays that were views of the same buffer."""
    return info.place.partition(" ")[0] if saved_position(info) else _hash(ranks.base_key(info.key))


def _hash(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode("utf-8", "surrogatepass"))
