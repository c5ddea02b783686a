"""`Timeline`: recording what happens in a run, without failing or holding up its training.

The training thread, a save's thread and the threads that write the files all use one `Timeline`.
None takes a lock, since a signal handler may save at any line. Instead, a list of points or saves
is replaced and never changed, and a record is encoded in one call.
"""

import contextlib
import functools
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

from keepstep import job
from keepstep.catalog import history
from keepstep.manifest.schema import Head, Lineage
from keepstep.options import CheckpointOptions
from keepstep.proof.files import HistoryFolder
from keepstep.runtime import background, log
from keepstep.runtime.errors import printable, printable_lines
from keepstep.runtime.signals import REQUESTED
from keepstep.runtime.warnings import KeepstepWarning
from keepstep.saving.report import SaveReport
from keepstep.storage.store import Store
from keepstep.timeline import files, thinning
from keepstep.timeline.records import AttemptTimeline, Began, Saves, SlowestRank, Warned

Arguments = ParamSpec("Arguments")

# Reading a metric may wait for a device, so metrics are held for this many calls or seconds.
_MOST_HELD, _HOLD_SECONDS = 1024, 10.0
# A bucket or a mirror is written this long after the last write if there has been a save or a
# warning, and otherwise only after the longer time.
_SOON_SECONDS, _IDLE_SECONDS = 10.0, 60.0
_MOST_NAMES, _LONGEST_NAME = 100, 200
_MOST_WARNINGS, _MOST_PER_CODE, _MOST_RANKS, _LONGEST_MESSAGE = 32, 3, 8, 600
_MOST_BOUNDARIES = 8


def _never_fails(method: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(method)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            log.info(f"The run's timeline has skipped a record: {error!r}")

    return guarded


@dataclass
class _Place:
    """The history of one tier, and when the current attempt last wrote to it."""

    folder: HistoryFolder
    written: float = float("-inf")
    has_news: bool = True
    has_tidied: bool = False


class Timeline:
    """Records the attempts of one run. Only rank 0 writes them.

    An attempt is written once the run has a checkpoint and the attempt has trained, saved or rolled
    back. So a job that only restores, such as an evaluator, leaves no trace.
    """

    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._options: CheckpointOptions | None = None
        self._record, self._run_id = AttemptTimeline("", "start", time.time()), ""
        self._process, self._is_active = os.getpid(), False
        self._held: list[tuple[int, dict[str, Any]]] = []
        self._next_tick = float("-inf")
        self._boundaries: list[int] = []

    def store_in(self, folders: Sequence[HistoryFolder], options: CheckpointOptions | None) -> None:
        """Write to the history of these tiers from now on. The run folder comes first."""
        self._places, self._options = list(map(_Place, folders)), options

    @_never_fails
    def begin(self, own: Lineage, restored: Head | None, *, is_rollback: bool = False) -> None:
        """Begin the attempt `own`, which has restored a checkpoint or starts a new run."""
        warnings = [] if self._is_active else self._record.warnings  # They are this restore's.
        self._end("restored", waits=False)
        began: Began = "start" if restored is None else "rollback" if is_rollback else "resume"
        record = AttemptTimeline(own.attempt, began, time.time(), warnings=warnings)
        if restored is not None:
            record.step = record.last_step = restored.step
            record.parent = restored.lineage.attempt if restored.lineage else ""
        self._record, self._run_id = record, "" if restored is None else own.run
        self._process, self._is_active, self._next_tick = os.getpid(), False, float("-inf")
        self._held, self._boundaries = [], []
        self.store_in([place.folder for place in self._places], self._options)
        self.settle()

    def record_last_probe(self, step: int | None) -> None:
        """Record how far the interrupted attempt got, since its probes will be deleted."""
        self._record.parent_reached = step

    def record_step(self, step: int | None) -> None:
        """Record that the attempt is training, and has reached `step` if that is known."""
        record = self._record
        if step is not None and (record.last_step is None or step > record.last_step):
            record.last_step = step
        if time.monotonic() >= self._next_tick:
            self._tick()

    def record_metrics(self, step: int, metrics: Mapping[str, object]) -> None:
        """Record numbers or 0-d arrays by name. They are read later, and must not change.

        If a step has several values under one name, the last one counts.
        """
        self._held.append((step, dict(metrics)))
        if len(self._held) >= _MOST_HELD:
            self._read_held()
        self.record_step(step)

    @_never_fails
    def record_warning(self, warning: KeepstepWarning) -> None:
        """Record a warning of this rank. Rank 0 learns of the other ranks' at the next save."""
        text = str(warning).removesuffix(f" [{warning.code}]")
        text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
        rank, step = job.world_of(self._options).rank, self._record.last_step
        known = len(self._record.warnings)
        self._add_warning(Warned(warning.code, printable_lines(text), time.time(), step, [rank]))
        if len(self._record.warnings) > known:
            self._note_news()

    def begin_save(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record the metrics of a save that is about to be made, and read all that are held."""
        self._boundaries = [*self._boundaries[1 - _MOST_BOUNDARIES :], step]
        self.record_metrics(step, metrics)
        self._read_held()

    def take_warnings(self) -> list[Warned]:
        """On a rank other than 0: return the warnings that rank 0 does not know yet."""
        warnings, self._record.warnings = self._record.warnings, []
        return warnings

    @_never_fails
    def record_save(self, head: Head, report: SaveReport, ranks: Sequence[Any]) -> None:
        """On rank 0, and on any thread: record a durable save, which has the header `head`.

        `ranks` has a pair from each rank: its own seconds of work, and its `take_warnings`.
        """
        assert head.lineage is not None
        step = head.step or 0
        if head.lineage.attempt != self._record.attempt and self._run_id:
            # A forked child continues as a new attempt.
            old = self._record
            self._record = AttemptTimeline("", "resume", head.time, step=head.previous_step)
            self._record.parent, self._record.last_step = old.attempt, step
        record, held = self._record, report.held_seconds + report.waited_seconds
        record.attempt, self._run_id = head.lineage.attempt, head.lineage.run
        self._process = os.getpid()
        seconds = round(report.seconds, 6), round(held, 6)
        times = [round(own, 6) for own, _ in ranks]
        longest, median = max(times), statistics.median_low(times)
        slowest = SlowestRank(times.index(longest), longest, median) if times[1:] else None
        for _, warnings in ranks:
            for fields in warnings:
                self._add_warning(Warned(**fields))
        new = Saves(step, step, 1, head.time, report.bytes, *seconds, slowest)
        record.saves = thinning.with_save(record.saves, new)
        self._note_news()
        self.settle()
        # At exit, the timeline is ended after the mirror has got this save.
        background.forget(self._at_exit)
        background.do_at_the_end(self._at_exit)

    def settle(self) -> None:
        """Let a write to a local run folder end, so that the caller may copy or delete it."""
        for place in self._places[:1]:
            place.folder.settle()

    @_never_fails
    def flush(self) -> None:
        """Read the metrics that are held, and write the timeline. Waits a few seconds at most."""
        self._read_held()
        self._write(self._places)
        for place in self._places:
            place.folder.flush()

    @_never_fails
    def close(self, signal_number: int | None = None) -> None:
        """Record that the job has ended, perhaps after a signal, and write the timeline."""
        error = sys.exception()
        # A `Run` closes from within its loop's generator after a `break`.
        reason = "closed" if isinstance(error, GeneratorExit | None) else type(error).__name__
        if signal_number is not None:
            reason = "preempted" if signal_number == REQUESTED else _name_of(signal_number)
        self._end(reason, waits=True)

    @_never_fails
    def _at_exit(self) -> None:
        # In a script, Python sets `last_value` to the exception that has ended it.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self._end("exited" if error is None else type(error).__name__, waits=True)

    def _end(self, reason: str, *, waits: bool) -> None:
        background.forget(self._at_exit)
        if not self._record.ended:
            self._read_held()
            self._record.ended, self._next_tick = printable(reason), float("-inf")
            self._write(self._places)
            for place in self._places if waits else ():
                place.folder.flush()

    @_never_fails
    def _tick(self) -> None:
        """At an attempt's first step, and then every few seconds: read metrics, and write."""
        is_first = self._next_tick == float("-inf")
        self._next_tick = time.monotonic() + _HOLD_SECONDS
        if is_first:  # The manager may have been closed, and is being used again.
            self._is_active, self._record.ended = True, ""
            background.do_at_the_end(self._at_exit)
        self._read_held()
        self._write_where_due()

    @_never_fails
    def _read_held(self) -> None:
        held, self._held, record = self._held, [], self._record
        if not held or job.world_of(self._options).rank:
            return
        by_name: dict[str, dict[int, float]] = {}
        for step, metrics in held:
            for name, value in metrics.items():
                try:
                    number = float(value.item() if hasattr(value, "item") else value)
                except Exception:  # For example, the array has been deleted since.
                    continue
                by_name.setdefault(name, {})[step] = number
        for name, values in by_name.items():
            name = printable(name[:_LONGEST_NAME])
            if name in record.metrics or len(record.metrics) < _MOST_NAMES:
                most = thinning.most_points(max(len(record.metrics), len(by_name)))
                points = record.metrics.get(name, [])
                record.metrics[name] = thinning.with_values(points, values, most, self._boundaries)

    def _add_warning(self, new: Warned) -> None:
        """Add a warning, or count it as a repeat. Beyond a few texts, all with one code count."""
        warnings = self._record.warnings
        alike = [old for old in warnings if old.code == new.code]
        same = next((old for old in alike if old.message == new.message), None)
        is_full = len(alike) >= _MOST_PER_CODE or len(warnings) >= _MOST_WARNINGS
        if (same := same or (alike[-1] if alike and is_full else None)) is None:
            warnings.append(new)
        else:
            same.count += new.count
            same.ranks = sorted({*same.ranks, *new.ranks})[:_MOST_RANKS]

    def _note_news(self) -> None:
        for place in self._places:
            place.has_news = True
        self._write_where_due()

    def _write_where_due(self) -> None:
        now, due = time.monotonic(), []
        for index, place in enumerate(self._places):
            interval = _SOON_SECONDS if place.has_news else _IDLE_SECONDS
            if (place.folder.is_local and index == 0) or now - place.written >= interval:
                due.append(place)
        self._write(due)

    def _write(self, places: Sequence[_Place]) -> None:
        is_stored = self._is_active and self._run_id and self._process == os.getpid()
        if not is_stored or (world := job.world_of(self._options)).rank:
            return
        record = self._record
        record.world_size, record.updated = world.size, max(time.time(), record.updated + 1e-6)
        name = history.Name(self._run_id, record.attempt, "timeline", 0)
        for place in places:
            place.written, place.has_news = time.monotonic(), False
            place.folder.submit(name, functools.partial(self._put, place, name, record))

    def _put(
        self, place: _Place, name: history.Name, record: AttemptTimeline, store: Store, run: str
    ) -> None:
        """On a folder's own thread: write the record, and once look after earlier attempts'."""
        if place.folder.is_local and not store.exists(run):
            place.has_news = True  # The folder is created when its first checkpoint arrives.
            return
        files.write(store, run, name.run, record)
        if record.began != "start" and not place.has_tidied:
            if place.folder is not (local := self._places[0].folder):
                files.copy_earlier(local.store, local.path, store, run, name)
            place.has_tidied = True
            files.archive_earlier(store, run, name)


def _name_of(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
