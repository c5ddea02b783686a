"""How a long sequence of similar records is stored as columns. See `docs/format.md`.

A `Column` describes one value for each of its *rows*. The whole sequence is one column, and each
field of a column of records is a column again. In the graph, a column is an array or a node, so
code that copies, checks or lists a graph needs to know nothing about columns.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from keepstep.manifest import dtypes, paths
from keepstep.manifest.schema import (
    COLUMNS_VERSION,
    FORMAT_VERSION,
    ArrayInfo,
    Entry,
    Node,
    NodeRef,
)

# The kinds of the node for a whole sequence, and of the nodes below it.
COLUMNS, COLUMN = "columns", "column"
# The key of a sequence's only child, which stands for every position.
EVERY = "*"

# The forms of a column that is stored as one array.
ROWS, NUMBERS, SCALARS, NONE, SHARED = "rows", "numbers", "scalars", "none", "shared"
# The forms of a column that is stored as a node.
RECORDS, RAGGED, MIXED, LOOKUP, TEXT = "records", "ragged", "mixed", "lookup", "text"
VIEWS, OTHERS = "views", "others"

# For each form of node whose first child is an array of integers, that child's key.
INDEX_KEYS = {RAGGED: "lengths", TEXT: "lengths", MIXED: "which", LOOKUP: "index", VIEWS: "bases"}
# The forms whose values have an identity, and so are numbered for `SHARED` to refer to.
NUMBERED = frozenset({ROWS, RECORDS, RAGGED})
# The forms that hold immutable values.
IMMUTABLE = frozenset({NUMBERS, SCALARS, NONE, TEXT})
# The `ArrayInfo.origin` of a column is this prefix and its form, and for `ROWS` the rows' origin.
PREFIX = "column."
ROWS_PREFIX, INDEX = f"{PREFIX}{ROWS}.", f"{PREFIX}index"

# Returns the path of the value in a row. Few are ever needed, so they are not computed in advance.
PathOf = Callable[[int], str]


@dataclass(eq=False)
class Column:
    """The values of `count` rows.

    Attributes:
        data: The array that is the column, or the integers that say how to use its `parts`.
        record: For `RECORDS` and `RAGGED`, the node that each row would have, without its values.
        row: For `ROWS`, the description that each array would have.
        others: For `OTHERS`, the ordinary list node that has the values.
        places: For `ROWS` that were views, each one's base, the size of that base and its offset.
    """

    form: str
    count: int
    data: dtypes.Array = field(default_factory=lambda: np.empty(0, np.uint8))
    parts: list["Column"] = field(default_factory=list)
    record: Node = field(default_factory=lambda: Node("list", []))
    row: ArrayInfo = field(default_factory=lambda: ArrayInfo("", "", (), ""))
    others: NodeRef = field(default_factory=lambda: NodeRef(-1))
    places: tuple[dtypes.Array, ...] = ()

    def walk(self) -> Iterator["Column"]:
        """Yield the columns below this one and then this one, which is the order of numbering."""
        for part in self.parts:
            yield from part.walk()
        yield self


def segments_of(record: Node, fields: int) -> list[str]:
    """Return the path segments of a record's fields."""
    return paths.segments(record.kind, record.keys, fields)


def path_in_sequence(path: str) -> PathOf:
    """Return the paths of the items of the sequence at `path`."""
    return lambda row: paths.join(path, str(row))


def path_in_part(path_of: PathOf, rows: dtypes.Array) -> PathOf:
    """Return the paths in a column that has only the given rows of another."""
    return lambda row: path_of(int(rows[row]))


def path_in_field(path_of: PathOf, segment: str) -> PathOf:
    """Return the paths in one field of a column of records."""
    return lambda row: f"{path_of(row)}/{segment}"


def path_in_ragged(path_of: PathOf, lengths: dtypes.Array) -> PathOf:
    """Return the paths in the column that has the items of a `RAGGED` column."""
    starts = np.cumsum(lengths, dtype=np.int64) - lengths.astype(np.int64)

    def path(item: int) -> str:
        row = int(starts.searchsorted(item, "right")) - 1
        return f"{path_of(row)}/{item - starts[row]}"

    return path


def is_columns(node: Node | None) -> bool:
    """Whether a node is a sequence that is stored as columns."""
    return node is not None and node.kind == COLUMNS


def holds_values(info: ArrayInfo) -> bool:
    """Whether an array is a column of something other than live arrays, such as Python's floats."""
    return info.origin.startswith(PREFIX) and not info.origin.startswith(ROWS_PREFIX)


def version_for(arrays: Iterable[ArrayInfo]) -> int:
    """Return the lowest version of the format that can hold a checkpoint with these arrays."""
    origins = set(map(attrgetter("origin"), arrays))
    return COLUMNS_VERSION if any(o.startswith(PREFIX) for o in origins) else FORMAT_VERSION


def as_ordinary(node: Node) -> Node:
    """Return the node, without its values, that a sequence or a record has outside columns."""
    info = dict(node.info or {})
    kind, _, _ = info.pop("of", ""), info.pop("form", ""), info.pop("length", 0)
    keys = None if node.kind == COLUMNS else node.keys
    return Node(str(kind), [], keys, info or None)


def narrow(numbers: dtypes.Array) -> dtypes.Array:
    """Convert 64-bit integers to the smallest type of integer that holds them all."""
    low, high = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    dtype = np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
    return numbers.astype(dtype, copy=False)


def store(
    column: Column,
    path: str,
    add_node: Callable[[Node], NodeRef],
    add_array: Callable[[dtypes.Array, str, str, str], Entry],
) -> Entry:
    """Add a column to a graph. `add_array` takes the values, a key, an origin and a device."""
    form = column.form
    if form == OTHERS:
        return column.others
    if form == ROWS and not column.places:
        return add_array(column.data, path, ROWS_PREFIX + column.row.origin, column.row.device)
    if form in (NUMBERS, SCALARS, NONE, SHARED):
        return add_array(column.data, path, PREFIX + form, "")
    if form == ROWS:
        bases, sizes, offsets = column.places
        parts = [Column(NUMBERS, column.count, numbers) for numbers in (sizes, offsets)]
        parts.append(Column(ROWS, column.count, column.data, row=column.row))
        column, form = Column(VIEWS, column.count, bases, parts), VIEWS
    node = Node(COLUMN, [], column.record.keys, {"form": form})
    if form in (RECORDS, RAGGED):
        node.info = (column.record.info or {}) | {"form": form, "of": column.record.kind}
    if form != RECORDS:
        node.keys = [INDEX_KEYS[form], *map(str, range(len(column.parts)))]
        node.values.append(add_array(column.data, f"{path}/{INDEX_KEYS[form]}", INDEX, ""))
    segments = segments_of(node, len(column.parts))[len(node.values) :]
    for segment, part in zip(segments, column.parts, strict=True):
        node.values.append(store(part, f"{path}/{segment}", add_node, add_array))
    return add_node(node)


def turn_into_columns(node: Node, length: int, column: Entry) -> None:
    """Change a sequence's empty node into one whose items are the rows of a stored column."""
    node.info = (node.info or {}) | {"of": node.kind, "length": length}
    node.kind, node.keys, node.values = COLUMNS, [EVERY], [column]


def values_of(column: Column) -> list[Any]:
    """Return the value of each row of a column whose form is in `IMMUTABLE`."""
    if column.form == TEXT:
        return cut(text_of(column), column.data)
    if column.form == NONE:
        return [None] * column.count
    return list(column.data if column.form == SCALARS else column.data.tolist())


def item_rows(ragged: Column, rows: dtypes.Array, lengths: dtypes.Array) -> dtypes.Array:
    """Return where the first `lengths` items of some rows of a `RAGGED` column are in its part."""
    all_lengths = ragged.data.astype(np.int64)
    starts = (all_lengths.cumsum() - all_lengths)[rows]
    shifts: dtypes.Array = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    shifts += np.arange(len(shifts))
    return shifts


def text_of(column: Column) -> str:
    """Return the strings of a `TEXT` column as one."""
    return column.parts[0].data.tobytes().decode("utf-8", "surrogatepass")


def cut(items: Any, lengths: dtypes.Array) -> list[Any]:
    """Cut a list or a string into consecutive slices of the given lengths."""
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    return [items[start:end] for start, end in pairwise([0, *ends])]
