"""`keepstep log`: a run's starts and resumes, saves, warnings and metrics."""

import shutil
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from keepstep.cli import plot, terminal
from keepstep.cli.terminal import CommandResult, Styled, counted, number, paint
from keepstep.runtime.errors import listed, printable
from keepstep.runtime.log import byte_count
from keepstep.storage.locate import locate
from keepstep.timeline import reading, thinning
from keepstep.timeline.reading import AttemptLog, RecordedVerdict, RunLog, Span
from keepstep.timeline.records import AttemptTimeline, Point, Saves, Warned

_BEGAN = {"start": "Started", "resume": "Resumed", "rollback": "Rolled back"}
_ENDED = {
    "": "killed, or still running",
    "closed": "closed",
    "exited": "the process exited",
    "restored": "restored a checkpoint",
    "preempted": "saved and stopped after preempt()",
}
_COLOURS = {"exact": "green", "rounding": "green", "differs": "red", "unchecked": "yellow"}
_MOST_ATTEMPTS, _WIDEST, _INDENT = 20, 120, " " * 11


def run(location: str, shows_all: bool) -> CommandResult:
    """Show the log of each run in a folder. Unless `shows_all`, only its last attempts are text."""
    store, path = locate(location)
    logs = reading.read(store, path)
    width = min(max(shutil.get_terminal_size().columns, 40), _WIDEST)
    lines = [line for log in logs for line in ("", *_run_lines(log, width, shows_all))]
    return CommandResult(lines[1:], {"path": path, "runs": list(map(_run_data, logs))})


def _run_lines(log: RunLog, width: int, shows_all: bool) -> Iterator[str]:
    attempts = log.attempts
    totals = [counted(len(attempts), "attempt")]
    totals.append(counted(sum(one.count for a in attempts for one in a.timeline.saves), "save"))
    if lost := sum(attempt.lost.length for attempt in attempts if attempt.lost):
        at_least = "" if all(attempt.is_lost_exact for attempt in attempts) else "at least "
        totals.append(f"{at_least}{counted(lost, 'step')} lost")
    title = paint(Styled(f"Run {log.run_id}" if log.run_id else "Run", "bold"))
    yield f"{title}: {', '.join(totals)}"
    hidden = 0 if shows_all else max(len(attempts) - _MOST_ATTEMPTS, 0)
    if hidden:
        yield paint(Styled(f"--all also shows {counted(hidden, 'earlier attempt')}.", "dim"))
    for attempt in attempts[hidden:]:
        yield ""
        yield _heading(attempt.timeline)
        for label, text, style in _facts(attempt, is_last=attempt is attempts[-1]):
            for index, line in enumerate(_wrapped(text, width - len(_INDENT))):
                margin = _INDENT if index else paint(Styled(f"  {label:9}", "dim"))
                yield margin + paint(Styled(line, style))
    yield from _plots(log, width)


def _wrapped(text: str, width: int) -> list[str]:
    paragraphs = map(printable, text[:2000].split("\n"))
    return [
        line for one in paragraphs for line in textwrap.wrap(one, width, break_on_hyphens=False)
    ]


def _heading(attempt: AttemptTimeline) -> str:
    text = _BEGAN[attempt.began]
    if attempt.step is not None:
        text += f" {'to' if attempt.began == 'rollback' else 'from'} step {attempt.step:,}"
    if (attempt.world_size or 1) > 1:
        text += f" on {attempt.world_size:,} ranks"
    try:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.time))
    except (OverflowError, OSError, ValueError):
        when = "(no valid time)"
    return f"{when}  {paint(Styled(text, 'bold'))}"


def _facts(log: AttemptLog, *, is_last: bool) -> Iterator[tuple[str, str, str]]:
    """Yield the label, the text and the colour of each line about an attempt."""
    attempt = log.timeline
    if log.lost is not None:
        again = "none" if log.repeated is None else f"{log.repeated.length:,}"
        again = "all" if log.repeated == log.lost else again
        at_least = "" if log.is_lost_exact else "at least "
        yield "lost", f"{at_least}{_steps(*log.lost)}; {again} repeated", ""
    if log.verdict is not None:
        yield "verdict", _verdict(log.verdict), _COLOURS[log.verdict.verdict]
    elif attempt.began == "resume":
        yield "verdict", "none recorded", ""
    if attempt.saves:
        for index, text in enumerate(_saves(attempt.saves)):
            yield "" if index else "saves", text, ""
    for warning in attempt.warnings:
        yield "warning", _warning(warning, attempt.world_size or 1), "yellow"
    if not attempt.updated:
        yield "end", "not recorded; this attempt has no timeline", ""
        return
    ended = _ENDED.get(attempt.ended, f"stopped by {attempt.ended}")
    text = ended if attempt.ended or is_last else "killed, or cut off from this folder"
    if attempt.last_step is not None:
        text += f", at step {attempt.last_step:,}{'' if attempt.ended else ' or later'}"
    if attempt.ended:
        text += f", after {terminal.duration(attempt.updated - attempt.time)}"
    yield "end", text, ""


def _steps(first: int, last: int) -> str:
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"


def _verdict(found: RecordedVerdict) -> str:
    text: str = found.verdict
    if found.step is not None:
        text += f" {'at' if found.verdict == 'differs' else 'up to'} step {found.step:,}"
    if found.rank:
        text += f" on rank {found.rank}"
    if found.verdict == "differs":
        text += f", in {listed(list(found.paths), 5)}"
    return f"{text}. {found.reason}" if found.verdict in ("differs", "unchecked") else text


def _saves(saves: Sequence[Saves]) -> Iterator[str]:
    whole = thinning.merged_saves(saves)
    yield f"{whole.count:,} at {_steps(whole.first, whole.last)}, of {byte_count(whole.bytes)}"
    if measured := sum(one.count for one in saves if one.seconds is not None):
        seconds, held = (whole.seconds or 0.0) / measured, (whole.held_seconds or 0.0) / measured
        mean = " on average" if measured > 1 else ""
        yield f"took {seconds:.3g} s and held training for {held:.3g} s{mean}"
    if (slowest := whole.slowest) is not None:
        at = next(one for one in saves if one.slowest is slowest)
        yield (
            f"slowest rank: {slowest.rank}, with {slowest.seconds:.3g} s against a median of "
            f"{slowest.median_seconds:.3g} s, at {_steps(at.first, at.last)}"
        )


def _warning(warning: Warned, world_size: int) -> str:
    text = f"[{warning.code}]"
    if warning.step is not None:
        text += f" at step {warning.step:,}"
    if world_size > 1:
        text += f" on rank {listed(list(map(str, warning.ranks)))}"
    if warning.count > 1:
        text += f" ({warning.count:,} times)"
    return f"{text}: {warning.message}"


def _plots(log: RunLog, width: int) -> Iterator[str]:
    """Plot all metrics over the same steps, so that they can be compared."""
    first = min((points[0].first for points in log.metrics.values()), default=0)
    last = max((points[-1].last for points in log.metrics.values()), default=0)
    resumes = {a.timeline.step for a in log.attempts if a.timeline.step is not None}
    rows, has_plots = 6 if len(log.metrics) <= 4 else 3, False
    for name, points in log.metrics.items():
        whole = thinning.merged_points(points)
        summary = whole.summary
        parts = [f"last {number(float(whole.value))} at step {whole.last:,}"]
        if summary.finite and whole.count > 1:
            parts.append(f"min {number(summary.low)}, max {number(summary.high)}")
        odd = {"NaN": summary.nan, "inf": summary.inf, "-inf": summary.minus_inf}
        parts += [f"{kind} at {counted(count, 'step')}" for kind, count in odd.items() if count]
        yield ""
        yield f"{paint(Styled(name, 'bold'))}  {', '.join(parts)}"
        if whole.count > 1:
            has_plots = True
            yield from plot.line_plot(points, (first, last), resumes, width, rows)
    if has_plots:
        yield paint(
            Styled(f"{_INDENT} {plot.RESUMED} resumed  {plot.NOT_FINITE} not finite", "dim")
        )


def _run_data(log: RunLog) -> dict[str, Any]:
    return {
        "run": log.run_id,
        "attempts": list(map(_attempt_data, log.attempts)),
        "metrics": {name: list(map(_point_data, own)) for name, own in log.metrics.items()},
    }


def _attempt_data(log: AttemptLog) -> dict[str, Any]:
    attempt = log.timeline
    return {
        "attempt": attempt.attempt or None,
        "began": attempt.began,
        "time": attempt.time,
        "step": attempt.step,
        "world_size": attempt.world_size,
        "last_step": attempt.last_step,
        "last_time": attempt.updated or None,
        "ended": attempt.ended or None,
        "verdict": log.verdict and structs.asdict(log.verdict),
        "lost": log.lost and {**_span_data(log.lost), "exact": log.is_lost_exact},
        "repeated": log.repeated and _span_data(log.repeated),
        "saves": list(map(_saves_data, attempt.saves)),
        "warnings": list(map(structs.asdict, attempt.warnings)),
    }


def _span_data(span: Span | Saves | Point) -> dict[str, int]:
    return {"first_step": span.first, "last_step": span.last}


def _saves_data(saves: Saves) -> dict[str, Any]:
    fields = ("count", "time", "bytes", "seconds", "held_seconds")
    data = _span_data(saves) | {name: getattr(saves, name) for name in fields}
    return {**data, "slowest_rank": saves.slowest and structs.asdict(saves.slowest)}


def _point_data(point: Point) -> dict[str, Any]:
    summary = point.summary
    finite = {"mean": summary.mean, "min": summary.low, "max": summary.high}
    return {
        **_span_data(point),
        "count": point.count,
        "value": point.value,
        **(finite if summary.finite else dict.fromkeys(finite)),
        "not_finite": point.count - summary.finite,
    }
