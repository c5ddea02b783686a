"""Merging neighbouring points and saves, so that a timeline stays small however long the run is.

Each metric is thinned by itself, so a metric that is rarely logged keeps all its values. Records
are not merged across a *boundary*, which is the step of a checkpoint that the run may resume from.
The steps that were lost after that checkpoint can then be left out exactly.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import TypeVar

from msgspec import structs

from keepstep.timeline.records import AttemptTimeline, Point, Saves, Summary, stored

Record = TypeVar("Record", Point, Saves)

MOST_SAVES = 64
_MOST_POINTS, _MOST_POINTS_OF_ALL_METRICS = 512, 8192


def most_points(metrics: int) -> int:
    """Return how many points each of this many metrics may have."""
    return min(_MOST_POINTS, max(_MOST_POINTS_OF_ALL_METRICS // max(metrics, 1), 32))


def with_values(
    points: list[Point], values: dict[int, float], most: int, boundaries: Collection[int]
) -> list[Point]:
    """Return `points` with new values, given by step. They replace any from the same steps on."""
    steps = sorted(values)
    numbers = [values[step] for step in steps]
    points = points[: bisect_left(points, steps[0], key=attrgetter("last"))]
    # Most new values would soon be merged anyway, and it is much faster to do that in slices.
    width = 1
    if len(points) + len(steps) > most:
        width = _width(sum(point.count for point in points) + len(steps), most)
    # The last value stays by itself, since the same step may be logged again.
    cuts = {*range(0, len(steps), width), len(steps) - 1, len(steps)}
    cuts.update(bisect_left(steps, step + 1) for step in boundaries)
    ends = sorted(cuts)
    for start, end in pairwise(ends):
        points.append(_point_of(steps[start:end], numbers[start:end]))
    if len(points) <= most:
        return points
    return [*_thinned(points[:-1], width, boundaries, merged_points), points[-1]]


def at_most(points: list[Point], most: int) -> list[Point]:
    """Return `points`, merged into fewer if there are more than `most`."""
    return list(_thinned(points, _width_for(points, most), (), merged_points))


def with_save(saves: list[Saves], new: Saves) -> list[Saves]:
    """Return `saves` with a new save. The latest few are never merged."""
    if len(saves) < MOST_SAVES:
        return [*saves, new]
    width = _width(sum(one.count for one in saves), MOST_SAVES)
    return [*_thinned(saves[:-7], width, (), merged_saves), *saves[-7:], new]


def thinned_together(
    attempts: Sequence[AttemptTimeline], resumed_at: Collection[int | None]
) -> list[AttemptTimeline]:
    """Thin several attempts so that all together have about as many records as one may have.

    `resumed_at` has the steps from which any other attempts have resumed.
    """
    steps = (*resumed_at, *(attempt.step for attempt in attempts))
    boundaries = {step for step in steps if step is not None}
    by_name: dict[str, list[Point]] = {}
    for attempt in attempts:
        for name, points in attempt.metrics.items():
            by_name.setdefault(name, []).extend(points)
    most = most_points(len(by_name))
    widths = {name: _width_for(points, most) for name, points in by_name.items()}
    of_saves = _width_for([one for attempt in attempts for one in attempt.saves], MOST_SAVES)
    return [
        structs.replace(
            attempt,
            saves=list(_thinned(attempt.saves, of_saves, (), merged_saves)),
            metrics={
                name: list(_thinned(points, widths[name], boundaries, merged_points))
                for name, points in attempt.metrics.items()
            },
        )
        for attempt in attempts
    ]


def merged_points(points: Sequence[Point]) -> Point:
    """Return one point that stands for several consecutive ones."""
    parts = [point.summary for point in points]
    finite = [part for part in parts if part.finite]
    count = sum(part.finite for part in finite)
    low = min((part.low for part in finite), default=0.0)
    high = max((part.high for part in finite), default=0.0)
    mean = sum(part.mean * (part.finite / count) for part in finite)
    others = (sum(map(attrgetter(kind), parts)) for kind in ("nan", "inf", "minus_inf"))
    summary = Summary(parts[0].first, count, min(max(mean, low), high), low, high, *others)
    return Point(points[-1].last, points[-1].value, summary)


def merged_saves(saves: Sequence[Saves]) -> Saves:
    """Return one record that stands for several consecutive ones."""
    measured = [one for one in saves if one.seconds is not None]
    slowest = (one.slowest for one in saves if one.slowest is not None)
    return structs.replace(
        saves[-1],
        first=saves[0].first,
        count=sum(one.count for one in saves),
        seconds=sum(one.seconds or 0.0 for one in measured) if measured else None,
        held_seconds=sum(one.held_seconds or 0.0 for one in measured) if measured else None,
        slowest=max(slowest, key=attrgetter("seconds"), default=None),
    )


def _point_of(steps: list[int], numbers: list[float]) -> Point:
    if len(steps) == 1:
        return Point(steps[0], stored(numbers[0]))
    if not math.isfinite(total := sum(numbers)):
        return merged_points(list(map(Point, steps, map(stored, numbers))))
    summary = Summary(steps[0], len(steps), total / len(steps), min(numbers), max(numbers))
    return Point(steps[-1], numbers[-1], summary)


def _width(total: int, most: int) -> int:
    """Return how many values a merged record may have, so that a third of `most` becomes free."""
    return max(math.ceil(3 * total / most), 1)


def _width_for(records: Sequence[Point] | Sequence[Saves], most: int) -> int:
    return 1 if len(records) <= most else _width(sum(record.count for record in records), most)


def _thinned(
    records: Sequence[Record],
    width: int,
    boundaries: Collection[int],
    merge: Callable[[Sequence[Record]], Record],
) -> Iterator[Record]:
    """Merge consecutive records into ones that stand for at most `width` values."""
    ordered, start, count = sorted(boundaries), 0, 0
    for end, record in enumerate(records, 1):
        count += record.count
        if end < len(records):
            following = records[end]
            is_cut = bisect_left(ordered, record.last) != bisect_left(ordered, following.last)
            if not is_cut and count + following.count <= width:
                continue
        yield record if end == start + 1 else merge(records[start:end])
        start, count = end, 0
