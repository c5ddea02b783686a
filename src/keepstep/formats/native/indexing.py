"""Builds the `ChunkIndex` of a save by several ranks, from a short summary of each chunk table.

Rank 0 receives no record of a shard's chunk. Its work in Python grows with the world size and the
number of distinct layouts, and not with the number of sharded arrays.
"""

from collections import defaultdict
from collections.abc import Container

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from keepstep.formats.native.index_lookup import IndexLookup
from keepstep.manifest.schema import Body, Chunk, ChunkIndex, ChunkTable, DataFile, Layout
from keepstep.runtime.errors import CorruptError, UnsupportedError


class TableSummary(Struct, array_like=True):
    """The part of one rank's chunk table that goes into the index.

    Attributes:
        chunks: The chunks of the arrays that the rank has written whole.
        groups: The distinct lists of boxes that it has written of sharded arrays. Each box is its
            start followed by its shape.
        sharded: Two `int32`s for each sharded array: its index, and its position in `groups`.
    """

    files: list[DataFile]
    chunks: list[Chunk]
    groups: list[tuple[tuple[int, ...], ...]]
    sharded: bytes

    def columns(self) -> NDArray[np.int32]:
        """Return `sharded` as two rows: the arrays, and their groups."""
        return np.frombuffer(self.sharded, "<i4").reshape(-1, 2).T


def summarize(table: ChunkTable, sharded: Container[int]) -> TableSummary:
    """Summarize a rank's table. `sharded` has the arrays of which the rank wrote only parts."""
    whole: list[Chunk] = []
    held: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for chunk in table.chunks:
        if chunk.box is not None and chunk.array in sharded:
            held[chunk.array].append(chunk.box.start + chunk.box.shape)
        else:
            whole.append(chunk)
    groups: dict[tuple[tuple[int, ...], ...], int] = {}
    rows = [(array, groups.setdefault(tuple(some), len(groups))) for array, some in held.items()]
    return TableSummary(table.files, whole, list(groups), np.array(rows, "<i4").tobytes())


def build(summaries: list[TableSummary], arrays: int) -> ChunkIndex:
    """Merge the summaries of all tables, in order, for a checkpoint with `arrays` arrays."""
    index, first_file = ChunkIndex([], [], []), 0
    for summary in summaries:
        index.files.append(summary.files)
        index.chunks += [structs.replace(c, file=c.file + first_file) for c in summary.chunks]
        first_file += len(summary.files)
    labels = _label_by_layout(summaries, arrays)
    layouts: dict[int, Layout] = defaultdict(lambda: Layout([], []))
    for array, label in enumerate(labels.tolist()):
        if label:
            layouts[label].arrays.append(array)
    for table, summary in enumerate(summaries):
        held, groups = summary.columns()
        found, first = np.unique(labels[held], return_index=True)
        for label, group in zip(found.tolist(), groups[first].tolist(), strict=True):
            layouts[label].boxes += [n for box in summary.groups[group] for n in (table, *box)]
    index.layouts = list(layouts.values())
    return index


def _label_by_layout(summaries: list[TableSummary], arrays: int) -> NDArray[np.int64]:
    """Label arrays alike if each table has the same boxes of them. An unsharded array gets 0."""
    labels, unused = np.zeros(arrays, np.int64), 1
    for summary in summaries:
        held, groups = summary.columns()
        found, new = np.unique(labels[held] * len(summary.groups) + groups, return_inverse=True)
        labels[held] = new + unused
        unused += len(found)
    return labels


def refuse_unreadable(body: Body) -> None:
    """Raise `UnsupportedError` unless a reader accepts the index, and finds every array whole."""
    try:
        IndexLookup(body).check_layouts()
    except CorruptError as error:
        raise UnsupportedError(
            f"Not saving, since the checkpoint could not be restored: {error}. The ranks' shards "
            "must cover each element once, and split an array along at most eight axes."
        ) from None
