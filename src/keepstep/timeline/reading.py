"""Reading the log of each run in a folder: its attempts, and its metrics with each step only once.

The timeline has most of it. Manifests and attempt records add what a killed job could not write,
and all that is known about a run of an earlier release or of a trainer without a manager.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from keepstep.catalog import history, scanning
from keepstep.catalog.lineage import AttemptRecord, head_of
from keepstep.manifest.schema import Head
from keepstep.proof.files import HistoryFolder
from keepstep.proof.records import Verdict
from keepstep.runtime.errors import NotFoundError
from keepstep.storage.store import Store
from keepstep.timeline import files, thinning
from keepstep.timeline.records import AttemptTimeline, Began, Point, Saves, Step, stored

_MOST_FILES = 2000
_UNUSABLE = OSError, EOFError, ValueError, RecursionError


class RecordedVerdict(Struct):
    """The result of an attempt's resume check, as in `ResumeCheck`, and the rank that found it."""

    verdict: Verdict
    step: Step | None = None
    paths: tuple[str, ...] = ()
    reason: str = ""
    rank: int = 0


class Span(NamedTuple):
    """The steps from `first` to `last`, both included."""

    first: int
    last: int

    @property
    def length(self) -> int:
        """How many steps there are."""
        return self.last - self.first + 1


@dataclass
class AttemptLog:
    """One attempt, and how it relates to the one before.

    Attributes:
        lost: The steps that the attempt before had trained after the restored checkpoint.
        is_lost_exact: False if that attempt was killed, and may have got further than is known.
        repeated: Those of the lost steps that this attempt is known to have trained again.
    """

    timeline: AttemptTimeline
    verdict: RecordedVerdict | None
    lost: Span | None = None
    is_lost_exact: bool = True
    repeated: Span | None = None


@dataclass
class RunLog:
    """A run's attempts, oldest first, and the metrics of the steps that its state descends from."""

    run_id: str | None
    attempts: list[AttemptLog]
    metrics: dict[str, list[Point]]


def read(store: Store, folder: str) -> list[RunLog]:
    """Return the log of each run in a folder.

    Raises:
        NotFoundError: The folder has no run.
    """
    listing = scanning.scan(store, folder)
    names = history.log_files(store, folder)
    runs = {run_id: list(map(head_of, own)) for run_id, own in listing.all_runs.items()}
    runs = runs or {name.run: [] for name in names if name.kind in files.KINDS}
    logs = [
        _read_run(store, folder, run_id, heads, [name for name in names if name.run == run_id])
        for run_id, heads in runs.items()
    ]
    if logs := [log for log in logs if log.attempts]:
        return logs
    if heads := [e.head for e in listing.valid if e.head is not None and e.head.step is not None]:
        return [_joined(None, _with_checkpoints([], heads, []), {})]  # Another library's run.
    raise NotFoundError(
        f"{folder} is not a run folder with a checkpoint. `keepstep ls` lists the runs in a folder."
    )


def _read_run(
    store: Store, folder: str, run_id: str, heads: list[Head], names: list[history.Name]
) -> RunLog:
    own = [name for name in names if name.kind in files.KINDS][-_MOST_FILES:]
    attempts = files.latest_copies(one for name in own for one in files.read(store, folder, name))
    records = history.attempts(store, folder, skipped={attempt.attempt for attempt in attempts})
    records = [record for record in records if record.lineage.run == run_id]
    attempts = _with_checkpoints(attempts, heads, records)
    by_id = {attempt.attempt: attempt for attempt in attempts}
    saved_by = {head.save_id: head.lineage.attempt for head in heads if head.lineage}
    for name in names:
        attempt = by_id.get(saved_by.get(name.subject, "?"))
        if name.kind == "probes" and name.rank == 0 and attempt is not None and not attempt.ended:
            found = HistoryFolder(store, folder).read(name)
            _reach(attempt, found[1][-1].step if found else None)
    for attempt in attempts:
        if (parent := by_id.get(attempt.parent)) is not None:
            _reach(parent, attempt.step)
            _reach(parent, attempt.parent_reached)
    return _joined(run_id, attempts, dict(_verdicts(store, folder, names)))


def _reach(attempt: AttemptTimeline, step: int | None) -> None:
    """Record that an attempt is known to have reached a step."""
    if step is not None and abs(step) < 2**63:
        attempt.last_step = step if attempt.last_step is None else max(attempt.last_step, step)


def _verdicts(
    store: Store, folder: str, names: list[history.Name]
) -> Iterator[tuple[str, RecordedVerdict]]:
    """Yield each attempt's verdict. Other ranks than 0 write only a difference, which wins."""
    by_attempt: dict[str, list[history.Name]] = {}
    for name in sorted((name for name in names if name.kind == "verdict"), key=attrgetter("rank")):
        by_attempt.setdefault(name.subject, []).append(name)
    for attempt in sorted(by_attempt)[-_MOST_FILES:]:
        for name in by_attempt[attempt][:2]:
            with contextlib.suppress(*_UNUSABLE):
                data = history.read(store, name.path_in(store, folder))
                found = msgspec.json.decode(data, type=RecordedVerdict)
                yield attempt, structs.replace(found, rank=name.rank)
                if found.verdict == "differs":
                    break


def _with_checkpoints(
    attempts: list[AttemptTimeline], heads: Sequence[Head], records: Sequence[AttemptRecord]
) -> list[AttemptTimeline]:
    """Add the attempts, saves and metrics that only manifests and attempt records have."""
    by_id = {attempt.attempt: attempt for attempt in attempts}
    by_save = {head.save_id: head for head in heads}
    sources = [(r.lineage, r.time, r.decision) for r in records if r.decision != "choice"]
    for own, time, decision in [*sources, *((head.lineage, head.time, "") for head in heads)]:
        if (key := own.attempt if own else "") not in by_id:
            began: Began = "resume" if own and own.resumed_from else "start"
            new = by_id[key] = AttemptTimeline(key, "rollback" if decision else began, time)
            if own and (restored := by_save.get(own.resumed_from)) is not None:
                new.step = new.last_step = restored.step
                new.parent = restored.lineage.attempt if restored.lineage else ""
    for head in heads:
        attempt, step = by_id[head.lineage.attempt if head.lineage else ""], head.step
        if step is None or (attempt.updated and head.time <= _time_of_last_save(attempt)):
            continue
        _reach(attempt, step)
        attempt.saves.append(Saves(step, step, 1, head.time, head.data_size))
        for name, value in head.metrics.items():
            points = attempt.metrics.setdefault(name, [])
            if not points or points[-1].last < step:
                points.append(Point(step, stored(float(value))))
    return sorted(by_id.values(), key=lambda attempt: (attempt.time, attempt.attempt))


def _time_of_last_save(attempt: AttemptTimeline) -> float:
    return attempt.saves[-1].time if attempt.saves else 0.0


def _has_trained(attempt: AttemptTimeline) -> bool:
    """Whether an attempt has changed the run's course, as against only logging an evaluation."""
    return attempt.began != "resume" or bool(attempt.saves) or attempt.last_step != attempt.step


def _joined(
    run_id: str | None, attempts: list[AttemptTimeline], verdicts: dict[str, RecordedVerdict]
) -> RunLog:
    logs: list[AttemptLog] = []
    before: AttemptTimeline | None = None
    for attempt in attempts:
        logs.append(log := AttemptLog(attempt, verdicts.get(attempt.attempt)))
        if not _has_trained(attempt):
            continue
        start, reached = attempt.step, before.last_step if before else None
        if before is not None and start is not None and reached is not None and reached > start:
            log.lost, log.is_lost_exact = Span(start + 1, reached), bool(before.ended)
            if attempt.last_step is not None and attempt.last_step > start:
                log.repeated = Span(start + 1, min(attempt.last_step, reached))
        before = attempt
    return RunLog(run_id, logs, _surviving_metrics(attempts))


def _surviving_line(attempts: list[AttemptTimeline]) -> list[AttemptTimeline]:
    """Return the last attempt that has trained, and those that it descends from, oldest first."""
    trained = list(filter(_has_trained, attempts))
    position = {attempt.attempt: index for index, attempt in enumerate(trained)}
    line, index = [], len(trained) - 1
    while index >= 0:
        line.append(attempt := trained[index])
        parent = position.get(attempt.parent, index)
        # If the parent is not known, the attempt before is the best guess.
        index = parent if parent < index else index - 1
    return line[::-1]


def _surviving_metrics(attempts: list[AttemptTimeline]) -> dict[str, list[Point]]:
    metrics: dict[str, list[Point]] = {}
    line = _surviving_line(attempts)
    for attempt in line:
        for name in metrics.keys() | attempt.metrics.keys():
            own, ends = attempt.metrics.get(name, []), [attempt.step]
            ends += [point.first - 1 for point in own[:1]]
            end = min((step for step in ends if step is not None), default=None)
            metrics[name] = [*_up_to(metrics.get(name, []), end), *own]
    # A script that is run again after its last step may still log an evaluation.
    ids = {attempt.attempt for attempt in line}
    for attempt in attempts:
        is_evaluation = not _has_trained(attempt) and attempt.parent in ids
        for name, own in attempt.metrics.items() if is_evaluation else ():
            points = metrics.setdefault(name, [])
            if own and (not points or points[-1].last < own[0].first):
                points += own
    most = thinning.most_points(1) * 4
    return {
        name: thinning.at_most(metrics[name], most) for name in sorted(metrics) if metrics[name]
    }


def _up_to(points: list[Point], step: int | None) -> list[Point]:
    """Return the points up to a step. A merged point that goes beyond it is left out."""
    return points if step is None else points[: bisect_left(points, step + 1, key=lambda p: p.last)]
