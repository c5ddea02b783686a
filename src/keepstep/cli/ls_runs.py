"""`keepstep ls` on a folder of runs: finding the run folders in it, and one row for each run."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field

from keepstep import CorruptError, KeepstepError
from keepstep.catalog import history, scanning
from keepstep.catalog.lineage import head_of
from keepstep.catalog.listing import Listing, number_of
from keepstep.cli import terminal
from keepstep.cli.terminal import FAILURE, FINE, MISUSE, Cell, CommandResult, Styled
from keepstep.formats.entries import RunEntry
from keepstep.policies import Best
from keepstep.run.retention import as_saved, pinned_by, step_of
from keepstep.storage.store import Store

# The search is bounded, since the folder may also hold a data set or a virtual environment.
_DEEPEST, _MOST_FOLDERS, _MOST_ENTRIES = 4, 2000, 2000
_MOST_METRICS = 3


@dataclass
class _Best:
    metric: str
    mode: str
    value: float
    step: int
    path: str


@dataclass
class _Row:
    name: str
    path: str
    run: str | None = None
    state: str = "ok"
    fault: str | None = None
    latest: str | None = None
    step: int | None = None
    time: float | None = None
    finite: bool | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    best: list[_Best] = field(default_factory=list)


def ls(
    store: Store, folder: str, skipped: Collection[str], metric: str | None, mode: str | None
) -> CommandResult | None:
    """List the runs below a folder, or return `None` if there are none.

    `skipped` has the paths of checkpoints, which are not searched.
    """
    rows: list[_Row] = []
    waiting = deque((path, name, 1) for path, name in _folders_in(store, folder, skipped))
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        path, name, depth = waiting.popleft()
        try:
            listing = _scan_if_run(store, path)
            if listing is not None:
                rows += _rows(name, listing, metric, mode)
            elif depth < _DEEPEST and not scanning.inspect(store, path).is_checkpoint:
                below = _folders_in(store, path, ())
                waiting += ((own, f"{name}/{last}", depth + 1) for own, last in below)
        except (FileNotFoundError, NotADirectoryError):  # It has been deleted meanwhile.
            continue
        except (OSError, KeepstepError) as error:
            rows.append(_Row(name, path, state="unreadable", fault=str(error)))
    states = {row.state for row in rows}
    if states <= {"unreadable"}:
        return None
    rows.sort(key=lambda row: row.name)
    lines = _table(rows) + [terminal.paint(Styled(row.fault, "red")) for row in rows if row.fault]
    if waiting:
        note = f"Only the first {_MOST_FOLDERS:,} folders were searched. List a subfolder."
        lines.append(terminal.paint(Styled(note, "yellow")))
    status = FAILURE if "damaged" in states else MISUSE if "unreadable" in states else FINE
    data = {"run_folders": list(map(asdict, rows)), "complete": not waiting}
    return CommandResult(lines, data, status)


def _folders_in(store: Store, folder: str, skipped: Collection[str]) -> list[tuple[str, str]]:
    """Return the path and the name of the visible subfolders. One more than the limit is enough."""
    entries = store.entries(folder)
    names = sorted(name for name, is_folder in entries.items() if is_folder)
    found = [(store.join(folder, name), name) for name in names if not name.startswith(".")]
    found = [(path, name) for path, name in found if name != "lost+found" and path not in skipped]
    return found[: _MOST_FOLDERS + 1]


def _scan_if_run(store: Store, path: str) -> Listing | None:
    """Return the listing of a run folder, or `None` for any other folder."""
    names = store.names(path)
    has_history = history.FOLDER in names
    if not has_history and (len(names) > _MOST_ENTRIES or all(number_of(n) is None for n in names)):
        return None
    try:
        listing = scanning.scan(store, path)
    except (OSError, KeepstepError):
        if has_history or any(map(scanning.NUMBERED.fullmatch, names)):
            raise
        return None  # It may be a sweep, in which only one run is unreadable.
    has_steps = any(number_of(entry.name) is not None for entry in listing.checkpoints)
    return listing if has_steps or (has_history and listing.checkpoints) else None


def _rows(name: str, listing: Listing, metric: str | None, mode: str | None) -> Iterator[_Row]:
    runs = listing.all_runs
    for run_id in runs or [None]:
        own = listing if run_id is None else listing.of_run(run_id, runs[run_id])
        row = _Row(name, listing.path, run_id)
        try:
            latest = own.latest()
        except CorruptError:
            row.state, row.fault = "damaged", f"Every checkpoint in {listing.path} is damaged."
        else:
            assert latest is not None
            head = head_of(latest)
            row.latest, row.step, row.time = latest.path, step_of(latest), head.time or None
            row.finite, row.metrics = head.finite, dict(as_saved(latest).metrics)
            row.best = list(_best(own.valid, metric, mode))
            if damaged := own.damaged_before(latest):
                row.state, row.fault = "damaged", damaged[0].error
        yield row


def _best(entries: list[RunEntry], metric: str | None, mode: str | None) -> Iterator[_Best]:
    """Yield the best checkpoint by `metric` if it is given, or else by each `Best` of the run."""
    policies = [policy for policy in pinned_by(entries) if metric in (None, policy.metric)]
    if mode is not None:
        names = dict.fromkeys([metric] if metric else (policy.metric for policy in policies))
        policies = [Best(name, "max" if mode == "max" else "min") for name in names]
    saved = list(map(as_saved, entries))
    if metric is not None and not policies and any(metric in one.metrics for one in saved):
        raise ValueError(f"Pass --mode min or --mode max, to say which {metric!r} is the best.")
    for policy in policies:
        for index in policy.spare(saved)[:1]:
            value, step = saved[index].metrics[policy.metric], saved[index].step
            yield _Best(policy.metric, policy.mode, value, step, entries[index].path)


def _table(rows: list[_Row]) -> list[str]:
    """Format the table. A run without a best checkpoint shows the metrics of its latest."""
    names = [row.name for row in rows]
    lines: list[list[Cell]] = [[Styled(t, "dim") for t in ("run", "step", "age", "metric")]]
    for row in rows:
        name = f"{row.name} ({row.run})" if names.count(row.name) > 1 else row.name
        metrics = [
            f"{best.mode} {best.metric} {terminal.number(best.value)} at step {best.step}"
            for best in row.best
        ] or [f"last {key} {terminal.number(value)}" for key, value in row.metrics.items()]
        state = Styled("not finite" if row.finite is False else "", "yellow")
        state = state if row.state == "ok" else Styled(row.state, "red")
        cells = name, terminal.number(row.step), terminal.age(row.time)
        lines.append([*cells, ", ".join(metrics[:_MOST_METRICS]), state])
    return terminal.table(lines, right=(1, 2))
