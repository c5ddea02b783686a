"""`keepstep diff`: how two checkpoints differ, whatever their formats."""

from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np

from keepstep.cli import measures, terminal
from keepstep.cli.diff_columns import DIFFERENT, SAME, UNKNOWN, Comparison
from keepstep.cli.terminal import FAILURE, FINE, Cell, CommandResult, Styled
from keepstep.convert import items
from keepstep.convert.items import BoxReader, Item
from keepstep.convert.reshaping import Reshaped
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.columns.stored import StoredColumns, sequences
from keepstep.manifest.saved import ROOT, SavedGraph, size_of
from keepstep.match.mismatch import spec
from keepstep.restoring.opening import open_stored
from keepstep.storage.progress_bar import ProgressBar, ProgressListener

_Facts = dict[str, Any]
# How many of the differing items of a sequence in columns are listed. The rest are counted.
_MOST_ITEMS = 10


def run(
    first: str, second: str, selects: tuple[str, str], tolerance: float | None
) -> CommandResult:
    """Compare arrays and plain values by path."""
    with (
        closing(open_stored(first, select=selects[0])) as a,
        closing(open_stored(second, select=selects[1])) as b,
    ):
        graphs = Reshaped(a, selects[0]).graph(), Reshaped(b, selects[1]).graph()
        same_items, unlisted = _expand_differences((a, b), graphs, tolerance)
        old, new = (list(items.items(graph, graph.at(ROOT))) for graph in graphs)
        pairs = items.pair(old, new)
        paired = [item for item in old if item.path in pairs]
        removed = [{"path": i.path} | _facts(a, i) for i in items.unpaired(old, paired)]
        added = [{"path": i.path} | _facts(b, i) for i in items.unpaired(new, list(pairs.values()))]
        # Tied arrays have several names, but are compared only once.
        distinct: dict[object, Item] = {}
        for item in paired:
            arrays = item.array, pairs[item.path].array
            distinct.setdefault(item.path if None in arrays else arrays, item)
        paired = list(distinct.values())
        total = sum(_facts(a, item).get("size", 0) for item in paired)
        readers, changed = (BoxReader(a), BoxReader(b)), []
        with ProgressBar("Comparing", total, None) as progress:
            for item in paired:
                if change := _change(readers, item, pairs[item.path], tolerance, progress):
                    changed.append(change)
    same = len(paired) - len(changed) + same_items
    changed += unlisted
    data = {"a": a.path, "b": b.path, "removed": removed, "added": added, "changed": changed}
    rows: list[list[Cell]] = [[Styled(f"- {r['path']}", "red"), _text(r)] for r in removed]
    rows += [[Styled(f"+ {r['path']}", "green"), _text(r)] for r in added]
    rows += [[Styled(f"~ {r['path']}", "yellow"), *_change_text(r)] for r in changed]
    counts = f"{len(changed):,} changed, {len(added):,} added, {len(removed):,} removed"
    lines = [*terminal.table(rows), f"{counts}, {same:,} the same"]
    if removed and added and not paired:
        lines.append("No path is in both. Line them up with --select-a or --select-b.")
    return CommandResult(lines, data | {"same": same}, FAILURE if rows else FINE)


def _expand_differences(
    stored: tuple[OpenCheckpoint, OpenCheckpoint],
    graphs: tuple[SavedGraph, SavedGraph],
    tolerance: float | None,
) -> tuple[int, list[_Facts]]:
    """Give ordinary entries to the items of columns that are to be compared one by one.

    Return how many other items are the same, and a change for each sequence in which more differ.
    """
    same, unlisted = 0, list[_Facts]()
    while True:  # An item may hold columns, which the next round finds.
        found = [sequences(graph) for graph in graphs]
        # A sequence that only one side has is listed by its columns.
        wanted = [p for p in found[0] | found[1] if all(graph.route(p) for graph in graphs)]
        if not wanted:
            return same, unlisted
        for path in wanted:
            sides = [
                StoredColumns(graph, nodes[path], path, one)
                for one, graph, nodes in zip(stored, graphs, found, strict=True)
                if path in nodes
            ]
            if len(sides) == 1:
                sides[0].expand()
                continue
            lengths = [side.top.count for side in sides]
            verdicts = np.full(max(lengths), DIFFERENT)
            verdicts[: min(lengths)] = Comparison(sides[0], sides[1], tolerance).verdicts()
            different = np.flatnonzero(verdicts == DIFFERENT)
            listed = np.union1d(np.flatnonzero(verdicts == UNKNOWN), different[:_MOST_ITEMS])
            for side in sides:
                side.expand_only(listed[listed < side.top.count])
            same += int(np.count_nonzero(verdicts == SAME))
            if more := len(different[_MOST_ITEMS:]):
                a, b = ({"length": length} for length in lengths)
                unlisted.append({"path": path, "a": a, "b": b, "more_items": more})


def _facts(stored: OpenCheckpoint, item: Item) -> _Facts:
    if item.array is None:
        return {"value": item.value}
    info = stored.graph.arrays[item.array]
    return {"dtype": info.dtype, "shape": info.shape, "size": size_of(info)}


def _change(
    readers: tuple[BoxReader, BoxReader],
    old: Item,
    new: Item,
    tolerance: float | None,
    progress: ProgressListener,
) -> _Facts | None:
    a, b = _facts(readers[0].stored, old), _facts(readers[1].stored, new)
    change: _Facts = {"path": old.path, "a": a, "b": b}
    if old.array is None or new.array is None:
        # Some formats store only arrays, so a number may be compared with a 0-d array.
        for reader, item, facts in zip(readers, (old, new), (a, b), strict=True):
            if (
                item.array is not None
                and facts["shape"] == ()
                and measures.is_numeric(facts["dtype"])
            ):
                facts["value"] = reader.stored.read_array(item.array).item()
        equal = "value" in a and "value" in b and _equal(a["value"], b["value"])
        return None if equal else change
    numbers = measures.is_numeric(a["dtype"]) and measures.is_numeric(b["dtype"])
    if a["shape"] != b["shape"] or not (numbers or a["dtype"] == b["dtype"]):
        return change
    found = measures.difference(readers[0], old.array, readers[1], new.array, progress)
    if tolerance is not None and found.largest is not None:
        return None if found.largest <= tolerance else change | asdict(found)
    return change | asdict(found) if found.elements or a["dtype"] != b["dtype"] else None


def _equal(first: object, second: object) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second or (first != first and second != second))


def _text(facts: _Facts) -> str:
    if "length" in facts:
        return terminal.counted(facts["length"], "item")
    return (
        terminal.brief(facts["value"]) if "value" in facts else spec(facts["dtype"], facts["shape"])
    )


def _change_text(change: _Facts) -> list[Cell]:
    before, after = _text(change["a"]), _text(change["b"])
    cells: list[Cell] = [before if before == after else f"{before} -> {after}"]
    if more := change.get("more_items"):
        cells.append(f"{more:,} more differ{'s' * (more == 1)}")
    if "elements" in change:
        amounts = [f"{change['elements']:,} differ{'s' * (change['elements'] == 1)}"]
        if change["largest"] is not None:
            amounts.append(f"by at most {terminal.number(change['largest'])}")
        if change["relative"] is not None:
            amounts.append(f"relative {change['relative']:.2g}")
        cells.append(", ".join(amounts))
    return cells
