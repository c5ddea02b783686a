"""`keepstep show`: printing the contents of one checkpoint."""

import fnmatch
from contextlib import closing
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any

from keepstep import CorruptError, NotFoundError
from keepstep.cli import measures, terminal
from keepstep.cli.terminal import Cell, CommandResult, Styled
from keepstep.convert import items
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest.saved import size_of
from keepstep.restoring.opening import open_listing
from keepstep.runtime.log import byte_count
from keepstep.runtime.walking import walking
from keepstep.runtime.warnings import warn
from keepstep.storage.progress_bar import ProgressBar

_Row = dict[str, Any]


@dataclass
class _Branch:
    rows: list[_Row] = field(default_factory=list)
    children: "dict[str, _Branch]" = field(default_factory=dict)
    size: int = 0
    count: int = 0
    values: int = 0


def run(path: str, patterns: list[str], stats: bool, depth: int | None) -> CommandResult:
    """List a checkpoint's arrays and values. Array data is read only if `stats` is true."""
    with closing(open_listing(path)) as stored, walking():
        rows, indices = _rows(stored)
        if patterns:
            rows = [row for row in rows if any(_matches(row["path"], p) for p in patterns)]
            if not rows:
                raise NotFoundError(f"No key of {stored.path} matches {' or '.join(patterns)}.")
        first: dict[int, str] = {}
        for row in rows:
            if (index := indices.get(row["path"])) is not None:
                row |= {"same_as": first[index]} if index in first else {}
                first.setdefault(index, row["path"])
        arrays = [row for row in rows if "shape" in row and "same_as" not in row]
        if stats:
            reader = items.BoxReader(stored)
            with ProgressBar(f"Reading {stored.path}", sum(r["size"] for r in arrays), None) as bar:
                for row in arrays:
                    if row["path"] in indices:
                        row["stats"] = asdict(measures.stats(reader, indices[row["path"]], bar))
        metadata = items.items(stored.graph, stored.body.metadata)
        data = {
            "path": stored.path,
            "format": stored.format,
            "checksums": stored.checksummed,
            "step": stored.head.step,
            "metrics": stored.head.metrics,
            "metadata": {item.path: item.value for item in metadata},
            "arrays": len(arrays),
            "elements": sum(prod(row["shape"]) for row in arrays),
            "size": sum(row["size"] for row in arrays),
            "items": rows,
        }
        return CommandResult([*_heading(data), *_tree(rows, stats, depth)], data)


def _rows(stored: OpenCheckpoint) -> tuple[list[_Row], dict[str, int]]:
    """Return a row for each array and value, and a mapping from paths to array indices."""
    damaged, rows = [source for source in stored.sources if source.error], list[_Row]()
    for source in damaged[:3]:
        warn("values-unreadable", f"The values in {source.path} cannot be read: {source.error}.")
    try:
        stored.complete()
        found = list(items.items(stored.graph, stored.body.root))
    except CorruptError:
        if not damaged:
            raise
        found = [items.Item(info.key, i) for i, info in enumerate(stored.graph.arrays)]
        rows = [
            {"path": key, "dtype": ragged.dtype, "shape": ragged.shape, "size": ragged.size}
            for key, ragged in stored.ragged.items()
        ]
    for path, array, value in found:
        if array is None:
            rows.append({"path": path, "value": value})
        else:
            info = stored.graph.arrays[array]
            rows.append(
                {"path": path, "dtype": info.dtype, "shape": info.shape, "size": size_of(info)}
            )
    return rows, {item.path: item.array for item in found if item.array is not None}


def _matches(path: str, pattern: str) -> bool:
    """Whether a pattern, with or without wildcards, is found in a path or in its dotted form."""
    return any(
        pattern in name or fnmatch.fnmatchcase(name, f"*{pattern}")
        for name in (path, path.replace("/", "."))
    )


def _heading(data: dict[str, Any]) -> list[str]:
    facts = [data["format"] + ("" if data["checksums"] else " (no checksums)")]
    facts += [] if data["step"] is None else [f"step {data['step']}"]
    facts += [f"{name} {terminal.number(float(v))}" for name, v in data["metrics"].items()]
    facts += [
        terminal.counted(data["arrays"], "array"),
        terminal.counted(data["elements"], "element"),
    ]
    title = terminal.paint(Styled(terminal.short_path(data["path"]), "bold"))
    notes = [Styled(f"{k}: {terminal.brief(v)}", "dim") for k, v in data["metadata"].items()]
    summary = ", ".join([*facts, byte_count(data["size"])])
    return [f"{title}: {terminal.paint(summary)}", *map(terminal.paint, notes)]


def _tree(rows: list[_Row], stats: bool, depth: int | None) -> list[str]:
    root = _Branch()
    for row in rows:
        branch = root
        for name in row["path"].split("/", 100):
            branch = branch.children.get(name) or branch.children.setdefault(name, _Branch())
            branch.values += "value" in row
            if "size" in row and "same_as" not in row:
                branch.size, branch.count = branch.size + row["size"], branch.count + 1
        branch.rows.append(row)
    lines: list[list[Cell]] = []
    if stats:
        lines.append([Styled(t, "dim") for t in ("", "", "", "min", "max", "mean", "NaN", "Inf")])

    def draw(branch: _Branch, level: int) -> None:
        for name, child in branch.children.items():
            while len(child.children) == 1 and not child.rows:
                ((more, child),) = child.children.items()
                name = f"{name}/{more}"
            label = "  " * level + name
            lines.extend(_cells(label, row) for row in child.rows)
            if child.children:
                folded = depth is not None and level + 1 >= depth
                what = terminal.counted(
                    child.count or child.values, "array" if child.count else "value"
                )
                facts = (what if folded else "", byte_count(child.size) if child.count else "")
                lines.append(
                    [Styled(f"{label}/", "bold"), *(Styled(fact, "dim") for fact in facts)]
                )
                if not folded:
                    draw(child, level + 1)

    draw(root, 0)
    return terminal.table(lines, right=range(2, 8))


def _cells(label: str, row: _Row) -> list[Cell]:
    if "value" in row:
        return [label, Styled(f"= {terminal.brief(row['value'])}", "cyan")]
    if "same_as" in row:
        return [label, Styled(f"same as {row['same_as']}", "dim")]
    cells: list[Cell] = [label, f"{row['dtype']}{list(row['shape'])}", byte_count(row["size"])]
    if found := row.get("stats"):
        cells += [terminal.number(found[name]) for name in ("min", "max", "mean")]
        cells += [Styled(f"{found[n]:,}", "red" if found[n] else "dim") for n in ("nan", "inf")]
    return cells
