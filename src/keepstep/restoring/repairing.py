"""Restores from a damaged checkpoint when the live arrays already hold the damaged values.

Incremental saves share the files of frozen weights, so damage to one of those files affects every
checkpoint of the run. But the script has usually loaded the same weights again before it resumes. A
live chunk that has the stored checksum equals the stored chunk, and can be used in its place.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import prod

from keepstep.formats.entries import NATIVE
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.capture import Capture
from keepstep.manifest import boxes, dtypes
from keepstep.manifest.codec import checksum
from keepstep.manifest.payload import Payload, Sharded
from keepstep.manifest.ranks import base_key
from keepstep.manifest.schema import COLUMNS_VERSION, ArrayInfo, Box, Shape
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.runtime.errors import CorruptError, KeepstepError


def use_live_chunks(root: object, stored: OpenCheckpoint, rendezvous: Rendezvous) -> list[str]:
    """Substitute live data with the same checksum for each damaged chunk. All ranks call this.

    Only the open checkpoint `stored` changes. Its files are not repaired.

    Returns:
        The paths of the files in which any rank has replaced a chunk.
    """
    own: tuple[list[int], list[int]] = [], []
    if stored.format == NATIVE:
        live = _LiveArrays(root, as_columns=stored.head.version >= COLUMNS_VERSION)
        own = _replace_damaged(live, stored)

    def join(sent: list[tuple[list[int], list[int]]]) -> Answer:
        return Answer(
            [sorted({file for files in kind for file in files}) for kind in zip(*sent, strict=True)]
        )

    (repaired, unneeded), _ = rendezvous.round("repairing a checkpoint", own, join)
    stored.unneeded_files.update(unneeded)
    return [stored.sources[file].path for file in repaired]


def _replace_damaged(live: "_LiveArrays", stored: OpenCheckpoint) -> tuple[list[int], list[int]]:
    """Replace the damaged chunks for which a live array has the same data.

    Return the indices of the files with any replaced chunk, and of those with only replaced chunks.
    """
    opens = functools.cache(functools.partial(_opens, stored))
    replaced: Counter[int] = Counter()
    for array, info in enumerate(stored.graph.arrays):
        near = {c.box: c for box in live.boxes_like(info) for c in stored.chunks_in(array, box)}
        for chunk in near.values():
            box = chunk.box or boxes.whole(info.shape)
            is_damaged = live.may_hold(info, box) and not (
                opens(chunk.file) and _verifies(stored, array, box, chunk.size)
            )
            if is_damaged and (data := live.find(info, box, chunk.checksum)) is not None:
                replaced[chunk.file] += chunk.size
                copy = stored.spool_chunk(array, chunk.box, data)
                chunk.file, chunk.offset = copy.file, copy.offset
    unneeded = [file for file, size in replaced.items() if size == stored.sources[file].data_size]
    return sorted(replaced), sorted(unneeded)


def _opens(stored: OpenCheckpoint, file: int) -> bool:
    try:
        stored.check_file(file)
    except CorruptError:
        return False
    return True


def _verifies(stored: OpenCheckpoint, array: int, box: Box, size: int) -> bool:
    try:
        stored.read_box(array, box, memoryview(bytearray(size)))
    except CorruptError:
        return False
    return True


class _LiveArrays:
    """Searches the live arrays under a root by checksum. Each box is hashed at most once."""

    def __init__(self, root: object, *, as_columns: bool) -> None:
        self._by_type: dict[tuple[str, Shape], dict[str, Payload]] = defaultdict(dict)
        self._boxes: dict[tuple[str, Shape], set[Box]] = defaultdict(set)
        self._checksums: dict[tuple[str, Box], str] = {}
        capture = Capture(columns_except=() if as_columns else None)
        try:
            capture.walk(root)
            if capture.collective:  # Another rank's walk may have failed, and it would not join.
                return
            capture.body()
        except KeepstepError:  # Objects that have no values yet, as on the meta device.
            return
        for info, payload in zip(capture.arrays, capture.payloads, strict=True):
            self._by_type[info.dtype, info.shape][info.key] = payload
            self._boxes[info.dtype, info.shape].update(
                [shard.box for shard in payload.shards]
                if isinstance(payload, Sharded)
                else [boxes.whole(info.shape)]
            )

    def boxes_like(self, info: ArrayInfo) -> Iterable[Box]:
        """Return the slices that this process holds of live arrays with this dtype and shape."""
        return self._boxes[info.dtype, info.shape]

    def may_hold(self, info: ArrayInfo, box: Box) -> bool:
        """Whether any live array has this dtype and shape, with the slice `box` in this process."""
        return next(self._candidates(info, box), None) is not None

    def find(self, info: ArrayInfo, box: Box, wanted: str) -> memoryview | None:
        """Return the slice `box` of a live array if its checksum is `wanted`, else `None`."""
        for key, payload in self._candidates(info, box):
            if self._checksums.get((key, box), wanted) != wanted:
                continue
            data = memoryview(bytearray(prod(box.shape) * dtypes.get(info.dtype).size))
            if isinstance(payload, memoryview):
                boxes.copy_overlap(data, box, boxes.whole(info.shape), payload)
            else:
                payload(box, data)
            if self._checksums.setdefault((key, box), checksum(data)) == wanted:
                return data
        return None

    def _candidates(self, info: ArrayInfo, box: Box) -> Iterator[tuple[str, Payload]]:
        """Yield the live arrays to try: first the one at the same path, then any renamed ones."""
        alike, key = self._by_type[info.dtype, info.shape], base_key(info.key)
        for name in itertools.chain([key] if key in alike else [], alike):
            if not isinstance(payload := alike[name], Sharded) or payload.covers(box):
                yield name, payload
