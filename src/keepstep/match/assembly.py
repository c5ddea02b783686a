"""Plans the items of a sequence that was saved as columns."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import Rebuildable
from keepstep.graph.columns.groups import Arrays, Records, contains, union
from keepstep.graph.columns.pairing import Pair
from keepstep.graph.columns.stored import StoredColumns
from keepstep.graph.live import Resolved
from keepstep.manifest import columns, paths
from keepstep.manifest.columns import Column
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import RECORDS, Edge
from keepstep.manifest.schema import Key, Node
from keepstep.match.plan import Recipe, make


class Builds(Protocol):
    """The part of `Builder` that an `Assembly` uses."""

    framework: str | None
    device: object

    def build(self, edge: Edge, like: object, path: str) -> object:
        """Return the value, or a recipe for it, that an edge leads to."""

    def value(self, stored: Key) -> Any:
        """Decode a key."""

    def container_type(self, node: Node, like: object) -> tuple[Rebuildable, object, object]:
        """Return the adapter, the live example and the class with which to rebuild a container."""


class Assembly(Recipe):
    """A recipe for the list of a sequence's items.

    Each saved record or array comes from one of three places. If it has an ordinary entry, it is
    matched or built in the ordinary way. Otherwise it is a live object that `reuse` has chosen, or
    else it is created together with the rest of its column.
    """

    def __init__(self, stored: StoredColumns, path: str) -> None:
        self._stored, self._path = stored, path
        self._examples: dict[Column, object] = {}
        # By column: the results of ordinary matching by row, and the live objects to fill.
        self._ordinary: dict[Column, dict[int, object]] = defaultdict(dict)
        self._reused: dict[Column, list[Pair]] = defaultdict(list)
        # Each function takes the `_contents` of some rows, and returns a new object for each.
        self._create: dict[Column, Callable[[Any], list[Any]]] = {}
        self._fills: list[Callable[[], None]] = []
        self._items: list[Any] | None = None

    def imitate(self, pair: Pair) -> None:
        """Give a column's new objects the class and the device of live values that fit it."""
        if pair.column.form == columns.ROWS or pair.column.record.kind in RECORDS:
            self._examples.setdefault(pair.column, pair.live.items[0])

    def match_each(self, pair: Pair, match: Callable[[object, Edge, str], object]) -> None:
        """Call `match` with each live value, its saved edge and its path, and use the results."""
        results, edges = self._ordinary[pair.column], self._stored.edges(pair.column, pair.rows)
        for at, (row, item) in enumerate(zip(pair.rows.tolist(), pair.live.items, strict=True)):
            if row not in results:
                results[row] = match(item, edges[at], pair.path_of(at))

    def reuse(self, pair: Pair, taken: Array) -> Array:
        """Plan to fill live objects that fit their column, so that what is shared is as it was.

        No object gets two rows, and no row two objects. `taken` has the sorted addresses of the
        objects not to fill. Return it with those of the newly chosen ones.
        """
        addresses = pair.live.addresses()
        at = np.flatnonzero(~(contains(taken, addresses) | self._is_set(pair.column)[pair.rows]))
        for numbers in (addresses, pair.rows):
            at = at[np.sort(np.unique(numbers[at], return_index=True)[1])]
        self._reused[pair.column] += [pair.only(at)] if len(at) else []
        return union([taken, addresses[at]])

    def finish(self, builder: Builds) -> None:
        """Plan the objects for which no live one has been found."""
        every, path = list(self._stored.top.walk()), paths.join(self._path, columns.EVERY)
        for column in every:
            if column.form in columns.NUMBERED:
                is_arrays = column.form == columns.ROWS
                creator = self._array_creator if is_arrays else self._record_creator
                if create := creator(column, builder):
                    self._create[column] = create
                else:
                    self._stored.entries(column, np.flatnonzero(~self._is_set(column)))
        for column in every:
            results, is_others = self._ordinary[column], column.form == columns.OTHERS
            wanted = range(column.count) if is_others else self._stored.expanded[column]
            rows = [row for row in wanted if row not in results]
            for row, edge in zip(
                rows, self._stored.edges(column, np.array(rows, int)), strict=True
            ):
                results[row] = builder.build(edge, None, path)

    def make(self) -> list[Any]:
        # One of these may contain the sequence, in which case making it has made the items.
        for results in self._ordinary.values():
            results.update(zip(results, map(_made, results.values()), strict=True))
        if self._items is None:
            self._items = self._values(self._stored.top, [])
        return self._items

    def fill(self) -> None:
        """After `make`, write the saved values into the live objects that are reused."""
        for fill in self._fills:
            fill()

    def _is_set(self, column: Column) -> Array:
        """Return whether each row is in a live object, or has an ordinary entry."""
        is_set = np.zeros(column.count, bool)
        is_set[list(self._stored.expanded[column])] = True
        for pair in self._reused[column]:
            is_set[pair.rows] = True
        return is_set

    def _array_creator(self, column: Column, builder: Builds) -> Callable[[Any], Any] | None:
        origin = builder.framework or column.row.origin
        registry.named(origin)  # This loads the framework's adapters.
        bulk = next((b for b in registry.bulk_arrays.values() if b.origin == origin), None)
        if bulk is None or not bulk.supports(column.row.dtype):
            return None
        saved_device = "" if builder.framework else column.row.device
        return partial(bulk.unstack, self._examples.get(column), builder.device, saved_device)

    def _record_creator(self, column: Column, builder: Builds) -> Callable[[Any], Any] | None:
        node = column.record
        keys = None if node.keys is None else [builder.value(key) for key in node.keys]
        found, _, cls = builder.container_type(node, self._examples.get(column))
        adapter: Any = found
        if cls is None:  # It is one of Python's containers, or a record that becomes a dict.
            cls = type(found.create(None, None, node.info or {}, [] if keys is None else {}))
            adapter = registry.adapter_for_class(cls)
        if column.form == columns.RAGGED:
            return lambda contents: list(map(cls, contents))  # type: ignore[call-overload]
        bulk = registry.bulk_records.get(type(adapter))
        return None if bulk is None else partial(bulk.create, cls, keys)

    def _values(self, column: Column, numbered: list[Any]) -> list[Any]:
        """Return the value of each row, and append the records and arrays to `numbered`."""
        form, data = column.form, column.data
        if form == columns.SHARED:
            return _at(numbered, data)
        if form in columns.IMMUTABLE:
            values = columns.values_of(column)
        elif form == columns.OTHERS:
            values = [None] * column.count
        else:
            parts = [self._values(part, numbered) for part in column.parts]
            if form == columns.LOOKUP:
                return _at(parts[0], data)
            if form == columns.MIXED:
                return list(map(next, _at(list(map(iter, parts)), data)))
            values = self._objects(column, parts)
        for row, result in self._ordinary[column].items():
            values[row] = result
        numbered += values if form in columns.NUMBERED else ()
        return values

    def _objects(self, column: Column, parts: list[list[Any]]) -> list[Any]:
        """Create the new records or arrays of a column, and put the reused ones among them."""
        new = np.flatnonzero(~self._is_set(column))
        created = self._create[column](_contents(column, parts, new)) if len(new) else []
        if len(new) == column.count:
            return created
        objects: list[Any] = [None] * column.count
        deque(map(objects.__setitem__, new.tolist(), created), maxlen=0)
        for pair in self._reused[column]:
            deque(map(objects.__setitem__, pair.rows.tolist(), pair.live.objects()), maxlen=0)
            live, contents = pair.live, _contents(column, parts, pair.rows)
            assert isinstance(live, Arrays | Records)
            if isinstance(live, Records) and column.form == columns.RAGGED:
                self._fills.append(partial(_reset, live, contents))
            else:
                self._fills.append(partial(live.fill, contents))
        return objects


def _contents(column: Column, parts: list[list[Any]], rows: Array) -> Any:
    """Return some rows as one array, or as a list for each field, or if `RAGGED` for each row."""
    is_all = len(rows) == column.count and bool((np.diff(rows) > 0).all())
    if column.form == columns.ROWS:
        return column.data if is_all else column.data[rows]
    if column.form == columns.RAGGED:
        return _at(columns.cut(parts[0], column.data), rows)
    return parts if is_all else [_at(part, rows) for part in parts]


def _reset(records: Records, contents: list[list[Any]]) -> None:
    """Give live lists their saved items, however many."""
    if records.node.keys is None:  # The others are empty dicts.
        for record, items in zip(records.items, contents, strict=True):
            adapter, obj = registry.resolve(record, "")
            assert isinstance(adapter, Rebuildable)
            adapter.reset(obj, items)


def _at(items: list[Any], positions: Array) -> list[Any]:
    return list(map(items.__getitem__, positions.tolist()))


def _made(result: object) -> object:
    value = make(result)
    return value.obj if type(value) is Resolved else value
