"""`keepstep ls` and `keepstep verify`: listing the checkpoints of a run, and checking them."""

import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field

from keepstep import CorruptError, KeepstepError, NotFoundError, UnsupportedError
from keepstep.catalog.finding import identify
from keepstep.catalog.listing import Listing, number_of
from keepstep.catalog.scanning import scan
from keepstep.checkpoint.reader import check_all
from keepstep.cli import ls_runs, terminal
from keepstep.cli.terminal import FAILURE, FINE, MISUSE, Cell, CommandResult, Styled
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.policies import Best, Saved
from keepstep.restoring.opening import open_listing
from keepstep.run.retention import MILESTONE, pinned_by
from keepstep.runtime.errors import listed
from keepstep.runtime.log import byte_count
from keepstep.storage.locate import locate

_COLOURS = {"ok": "green", "incomplete": "yellow", "damaged": "red", "unreadable": "red"}


@dataclass
class _Row:
    name: str
    path: str
    state: str = "ok"
    fault: str | None = None
    format: str | None = None
    checksums: bool | None = None
    step: int | None = None
    time: float | None = None
    size: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    finite: bool | None = None
    unchecked: list[str] = field(default_factory=list)
    run: str | None = None
    milestone: bool = False


def _survey(location: str, check: Callable[[OpenCheckpoint], None]) -> tuple[list[_Row], Listing]:
    """Open and check the checkpoint at a path, or all checkpoints of a run, oldest first."""
    store, path = locate(location)
    try:
        found = identify(store, path)
    except CorruptError as error:
        return [_Row(store.split(path)[1], path, "damaged", str(error))], Listing(path)
    except NotFoundError:
        with suppress(NotADirectoryError):
            if rows := _other_rows(scan(store, path)):
                return rows, Listing(path)
        raise
    if not isinstance(found, Listing):
        return [_examine(RunEntry(found.path, EntryState.COMMITTED), path, check)], Listing(path)
    rows = [_examine(entry, entry.path, check) for entry in found.checkpoints]
    run_of = {entry.path: run for run, entries in found.all_runs.items() for entry in entries}
    for row in rows:
        row.run = run_of.get(row.path)
    return [row for row in rows if row.state != "gone"] + _other_rows(found), found


def _examine(entry: RunEntry, path: str, check: Callable[[OpenCheckpoint], None]) -> _Row:
    """Open and check one checkpoint through `path`, and describe the result.

    `path` may be a folder that holds more files than those of the entry.
    """
    name, head = entry.name, entry.head
    row = _Row(name, entry.path, step=number_of(name), milestone=MILESTONE in entry.pins)
    try:
        if entry.error:
            raise CorruptError(entry.error)
        with closing(open_listing(path)) as stored:
            head = head or stored.head
            row.format, row.checksums = stored.format, stored.checksummed
            row.size, row.unchecked = stored.head.data_size, stored.unchecked
            check(stored)
    except CorruptError as error:
        row.state, row.fault = "damaged", str(error)
    except (UnsupportedError, OSError) as error:
        gone = isinstance(error, NotFoundError)  # It was pruned after we listed it.
        row.state, row.fault = "gone" if gone else "unreadable", str(error)
    if head is not None:
        row.step, row.time = row.step if head.step is None else head.step, head.time or None
        row.metrics = {key: float(value) for key, value in head.metrics.items()}
        row.finite, row.run = head.finite, head.lineage.run if head.lineage else None
    return row


def _other_rows(listing: Listing) -> list[_Row]:
    """Return rows for the unreadable entries and the unfinished saves.

    An empty folder counts only if it is named like a checkpoint.
    """
    unreadable = [
        _Row(entry.name, entry.path, "unreadable", entry.error, step=number_of(entry.name))
        for entry in listing.entries
        if entry.state is EntryState.UNREADABLE
    ]
    return unreadable + [
        _Row(entry.name, entry.path, "incomplete", step=number_of(entry.name))
        for entry in listing.entries
        if entry.state is EntryState.UNFINISHED
        and (entry.has_leftovers or entry.format != NATIVE or re.search(r"-[0-9]+\Z", entry.name))
    ]


def _status(rows: list[_Row]) -> int:
    states = {row.state for row in rows}
    return FAILURE if "damaged" in states else MISUSE if "unreadable" in states else FINE


def ls(location: str, metric: str | None, mode: str | None) -> CommandResult:
    """List the checkpoints of a run, or else the runs below a folder."""
    store, path = locate(location)

    def runs_beside(rows: list[_Row]) -> CommandResult | None:
        with suppress(OSError):  # It is no folder, or cannot be listed.
            return ls_runs.ls(store, path, {row.path for row in rows}, metric, mode)
        return None

    try:
        rows, listing = _survey(location, OpenCheckpoint.check_files)
    except (OSError, KeepstepError):
        if (runs := runs_beside([])) is None:
            raise
        return runs
    is_run_or_checkpoint = listing.all_runs or any(row.path == path for row in rows)
    saved = [row for row in rows if row.state in ("ok", "damaged")]
    if is_run_or_checkpoint or (runs := runs_beside(saved)) is None:
        return _checkpoints(location, rows, listing, metric, mode)
    if not saved:
        return runs
    own = _checkpoints(location, saved, listing, None, None)
    lines = [*runs.lines, "", *own.lines]
    return CommandResult(lines, runs.data | own.data, runs.status or own.status)


def _checkpoints(
    location: str, rows: list[_Row], listing: Listing, metric: str | None, mode: str | None
) -> CommandResult:
    """List checkpoints. The sizes and headers of their files are checked, but no values."""
    valid = [row for row in rows if row.state == "ok"]
    latest, problem = _latest(valid, listing)
    run_ids = list(listing.all_runs)
    several = len(run_ids) > 1
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    own = [row for row in valid if not several or (latest and row.run == latest.run)]
    paths = {row.path for row in own}
    recorded = pinned_by([entry for entry in listing.entries if entry.path in paths])
    policy = _policy(metric, mode, names, recorded)
    best = _best(own, policy)
    states = [_state(row, row is latest, policy if row is best else None) for row in rows]
    text = [*_run_table(rows, states, names, show_runs=several), *_trends(rows, names)]
    text += [terminal.paint(Styled(row.fault, "red")) for row in rows if row.fault]
    if several:
        text += ["", terminal.paint(Styled(problem or _several_runs(location, run_ids), "yellow"))]
    data = {
        "checkpoints": list(map(asdict, rows)),
        "runs": run_ids,
        "latest": latest and latest.path,
        "best": best and best.path,
        "best_by": policy and {"metric": policy.metric, "mode": policy.mode},
    }
    return CommandResult(text, data, _status(rows))


def _best(rows: list[_Row], policy: Best | None) -> _Row | None:
    ranked = policy.spare([Saved(0, 0.0, row.metrics) for row in rows]) if policy else []
    return rows[ranked[0]] if ranked else None


def _state(row: _Row, is_latest: bool, best_by: Best | None) -> Styled:
    """Return a row's last cell: the labels of a valid checkpoint, or else what is wrong."""
    if row.state != "ok":
        return Styled(row.state, _COLOURS[row.state])
    labels = ["latest"] if is_latest else []
    labels += [f"best ({best_by.mode} {best_by.metric})"] if best_by else []
    labels += ["milestone"] if row.milestone else []
    labels += ["not finite"] if row.finite is False else []
    return Styled(", ".join(labels), "yellow" if row.finite is False else _COLOURS["ok"])


def _run_table(
    rows: list[_Row], states: list[Styled], metrics: list[str], *, show_runs: bool
) -> list[str]:
    """Format the table of checkpoints. It has a format column only if a format is foreign."""
    show_formats = {row.format for row in rows} - {None, NATIVE}
    titles = ["name", "step", "age", "size", *metrics, *(["format"] if show_formats else [])]
    titles += ["run"] if show_runs else []
    lines: list[list[Cell]] = [[*(Styled(title, "dim") for title in titles), ""]]
    for row, state in zip(rows, states, strict=True):
        cells: list[Cell] = [row.name, terminal.number(row.step), terminal.age(row.time)]
        cells.append("" if row.size is None else byte_count(row.size))
        cells += [terminal.number(row.metrics.get(name)) for name in metrics]
        cells += [row.format or ""] if show_formats else []
        cells += [row.run or ""] if show_runs else []
        lines.append([*cells, state])
    return terminal.table(lines, right=range(1, 4 + len(metrics)))


def _trends(rows: list[_Row], metrics: list[str]) -> list[str]:
    """Format a sparkline for each metric, after an empty line."""
    trends: list[list[Cell]] = []
    for name in metrics:
        values = [row.metrics.get(name) for row in rows if row.metrics]
        known = [value for value in values if value is not None]
        span = f"{terminal.number(known[0])} to {terminal.number(known[-1])}"
        trends.append([name, Styled(terminal.sparkline(values), "cyan"), span])
    return ["", *terminal.table(trends)] if trends else []


def _several_runs(location: str, run_ids: list[str]) -> str:
    return (
        f"This folder holds {len(run_ids)} runs: {listed(run_ids)}. `keepstep rm {location} "
        "--run ID` deletes one."
    )


def _latest(valid: list[_Row], listing: Listing) -> tuple[_Row | None, str]:
    """Return the row that a restart would take, or `None` and why the user has to choose."""
    by_path = {row.path: row for row in valid}
    try:
        in_order = (by_path[entry.path] for entry in listing.candidates() if entry.path in by_path)
        return next(in_order, valid[-1] if valid and not listing.entries else None), ""
    except KeepstepError as error:
        return None, str(error)


def _policy(
    metric: str | None, mode: str | None, names: list[str], recorded: list[Best]
) -> Best | None:
    """Return the policy that ranks checkpoints: the run's own, else a loss, else an accuracy."""
    if metric is not None and metric not in names:
        raise NotFoundError(
            f"No checkpoint has the metric {metric!r}. They have: {listed(names) or 'none'}."
        )
    if own := next((policy for policy in recorded if metric in (None, policy.metric)), None):
        return own if mode is None else Best(own.metric, "max" if mode == "max" else "min")
    losses = sorted((n for n in names if "loss" in n.lower()), key=lambda n: "val" not in n.lower())
    metric = metric or next(iter(losses or [n for n in names if "acc" in n.lower()]), None)
    if metric is None:
        return None
    higher = mode == "max" if mode else "acc" in metric.lower() and "loss" not in metric.lower()
    return Best(metric, "max" if higher else "min")


def verify(location: str) -> CommandResult:
    """Read and verify every byte of a checkpoint, or of all checkpoints of a run."""
    rows, _ = _survey(location, lambda stored: check_all(stored, None))
    lines: list[list[Cell]] = []
    for row in rows:
        state = Styled(row.state, _COLOURS[row.state])
        detail = row.fault or "a save that has not finished, and would not be restored"
        if row.state == "ok":
            detail = f"{byte_count(row.size or 0)}, and every checksum matches"
        if row.state == "ok" and not row.checksums:
            state = Styled("unchecked", "yellow")
            detail = "its layout is valid, but it has no checksums to verify its values by"
        if row.state == "ok" and row.finite is False:
            detail += ", but it is not finite"
        lines.append([row.name, state, detail])
        if row.state == "ok" and row.unchecked:
            lines.append(["", Styled("unchecked", "yellow"), listed(row.unchecked, 100)])
    text, status = terminal.table(lines), _status(rows)
    if all(row.state != "ok" for row in rows):
        text.append(terminal.paint(Styled("There is nothing to restore.", "red")))
        status = status or FAILURE
    return CommandResult(text, {"checkpoints": list(map(asdict, rows))}, status)
