"""Validates a manifest's `ChunkIndex`, and finds the chunk tables that hold a box of an array."""

from bisect import bisect_right
from itertools import accumulate
from math import prod

import numpy as np

from keepstep.manifest import boxes, dtypes, validate
from keepstep.manifest.schema import ArrayInfo, Body, Box, Chunk, ChunkTable, Layout, Shape
from keepstep.runtime.errors import CorruptError

# The sum of two numbers below this limit fits in an `int64`.
_LARGEST = 1 << 62


class IndexLookup:
    """Answers queries about the index of `body`. Any method may raise `CorruptError`.

    Attributes:
        files: The data files of all tables, in order.
        first_files: For each table, the position of its first file in `files`.
        whole: The chunks of each array. A sharded array has none here.
        sharded: The layout of each sharded array.
    """

    def __init__(self, body: Body) -> None:
        index = body.index
        assert index is not None
        if len(index.files) != len(body.more_tables) or body.table.files or body.table.chunks:
            raise CorruptError("its index does not describe its chunk tables")
        self._arrays, self._index = body.arrays, index
        self.files = [file for some in index.files for file in some]
        self.first_files = list(accumulate(map(len, index.files), initial=0))
        self.sharded: dict[int, _Boxes] = {}
        for layout in index.layouts:
            self._add(layout)
        self.whole = validate.indexed_chunks(
            body.arrays, ChunkTable(self.files, index.chunks), self.sharded
        )

    def tables_with(self, array: int, box: Box) -> list[int]:
        """Return the tables whose chunks together cover a box of an array."""
        if array not in self.sharded:
            return sorted({bisect_right(self.first_files, c.file) - 1 for c in self.whole[array]})
        if (tables := self.sharded[array].tables_with(box)) is None:
            raise self._not_covered(array)
        return tables

    def check_layouts(self) -> None:
        """Check that the boxes of each sharded array cover it exactly."""
        for layout in self._index.layouts:
            self.tables_with(layout.arrays[0], boxes.whole(self._arrays[layout.arrays[0]].shape))

    def shards_in(self, number: int, table: ChunkTable) -> dict[int, list[Chunk]]:
        """Check a table against the index, and return its chunks of each sharded array.

        This changes the chunks' file numbers to positions in `files`.
        """
        if table.files != self._index.files[number]:
            raise CorruptError("its index does not describe its chunk tables")
        found = validate.group_chunks(self._arrays, table)
        for chunk in table.chunks:
            chunk.file += self.first_files[number]
        for array, chunks in found.items():
            if array in self.sharded:
                agrees = self.sharded[array].matches(number, chunks, self._arrays[array])
            else:
                agrees = chunks == self.whole[array]
            if not agrees:
                raise self._not_covered(array)
        return {array: chunks for array, chunks in found.items() if array in self.sharded}

    def _add(self, layout: Layout) -> None:
        if not layout.arrays or not all(0 <= at < len(self._arrays) for at in layout.arrays):
            raise CorruptError("its index refers to an array that is not there")
        shared = _Boxes(layout.boxes, self._arrays[layout.arrays[0]].shape, len(self._index.files))
        for array in layout.arrays:
            if array in self.sharded or self._arrays[array].shape != shared.shape:
                raise self._not_covered(array)
            self.sharded[array] = shared

    def _not_covered(self, array: int) -> CorruptError:
        return validate.not_covered(self._arrays[array])


class _Boxes:
    """The boxes of one `Layout`. Results are cached, since many arrays ask the same questions."""

    def __init__(self, numbers: list[int], shape: Shape, tables: int) -> None:
        width = 1 + 2 * len(shape)
        if not numbers or len(numbers) % width or min(numbers) < 0 or max(numbers) >= _LARGEST:
            raise CorruptError("its index has a malformed list of boxes")
        rows = np.array(numbers, np.int64).reshape(-1, width)
        self.shape, self._tables = shape, rows[:, 0]
        self._starts, self._shapes = np.hsplit(rows[:, 1:], 2)
        self._ends = self._starts + self._shapes
        is_inside = min(shape, default=0) > 0 and max(shape) < _LARGEST
        if not (is_inside and self._shapes.all() and (self._ends <= shape).all()):
            raise CorruptError("its index has a box that is not inside its array")
        if self._tables.max() >= tables:
            raise CorruptError("its index refers to a chunk table that is not there")
        self._by_box: dict[Box, list[int] | None] = {}
        self._by_table: dict[int, list[Box]] = {}

    def tables_with(self, box: Box) -> list[int] | None:
        """Return the tables with chunks in `box`, or `None` unless those cover it exactly."""
        if box not in self._by_box:
            corner = np.array(box.start, np.int64)
            starts = np.maximum(self._starts, corner)
            shapes = np.minimum(self._ends, corner + box.shape) - starts
            inside = (shapes > 0).all(axis=1)
            parts = _as_boxes((starts[inside] - corner).tolist(), shapes[inside].tolist())
            is_covered = 0 in box.shape or boxes.tile(parts, box.shape)
            self._by_box[box] = np.unique(self._tables[inside]).tolist() if is_covered else None
        return self._by_box[box]

    def matches(self, table: int, chunks: list[Chunk], info: ArrayInfo) -> bool:
        """Return whether a table's chunks of an array have these boxes, and the right sizes."""
        if table not in self._by_table:
            own = self._tables == table
            self._by_table[table] = _as_boxes(
                self._starts[own].tolist(), self._shapes[own].tolist()
            )
        expected, item_size = self._by_table[table], dtypes.get(info.dtype).size
        return len(chunks) == len(expected) and all(
            chunk.box == box and chunk.size == prod(box.shape) * item_size
            for chunk, box in zip(chunks, expected, strict=True)
        )


def _as_boxes(starts: list[list[int]], shapes: list[list[int]]) -> list[Box]:
    return list(map(Box, map(tuple, starts), map(tuple, shapes)))
