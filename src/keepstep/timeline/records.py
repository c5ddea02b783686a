"""What the timeline of one attempt holds."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

# The bounds make a damaged file fail when it is decoded, and not later when it is displayed.
Step = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Began = Literal["start", "resume", "rollback"]
# JSON has no NaN or infinity, so those are strings, as in a manifest.
Number = float | Literal["nan", "inf", "-inf"]


class Summary(Struct, array_like=True, frozen=True, gc=False):
    """The values of a metric at several steps, from the step `first` on.

    `mean`, `low` and `high` describe the finite values, and are 0 if there are none. The last three
    fields count the other values.
    """

    first: Step
    finite: Count
    mean: float
    low: float
    high: float
    nan: Count = 0
    inf: Count = 0
    minus_inf: Count = 0


class Point(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """A metric's `value` at the step `last`. With `merged`, it stands for earlier steps too."""

    last: Step
    value: Number
    merged: Summary | None = None

    @property
    def first(self) -> int:
        """The first step that the point stands for."""
        return self.last if self.merged is None else self.merged.first

    @property
    def count(self) -> int:
        """How many values the point stands for."""
        own = self.merged
        return 1 if own is None else own.finite + own.nan + own.inf + own.minus_inf

    @property
    def summary(self) -> Summary:
        """The summary of those values, even if there is only one."""
        value = self.value
        if self.merged is not None:
            return self.merged
        if isinstance(value, str):
            counts = (int(value == kind) for kind in ("nan", "inf", "-inf"))
            return Summary(self.last, 0, 0.0, 0.0, 0.0, *counts)
        return Summary(self.last, 1, value, value, value)


def stored(value: float) -> Number:
    """Return a number in the form that JSON can hold."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"


class SlowestRank(Struct, array_like=True, frozen=True):
    """The rank that took longest to capture, copy and write its part of a save.

    `seconds` is its time, and `median_seconds` that of all ranks. Neither includes waiting for
    other ranks.
    """

    rank: Count
    seconds: Seconds
    median_seconds: Seconds


class Saves(Struct, array_like=True, frozen=True):
    """One save, or `count` consecutive saves from the step `first` to the step `last`.

    Attributes:
        time: When the last one was made, in seconds since the epoch.
        bytes: The size of the last one.
        seconds: How long they took until they were durable, in total.
        held_seconds: How long they stalled training, in total.
        slowest: With several ranks, the slowest rank in any of the saves.
    """

    first: Step
    last: Step
    count: Positive
    time: Seconds
    bytes: Count
    seconds: Seconds | None = None
    held_seconds: Seconds | None = None
    slowest: SlowestRank | None = None


class Warned(Struct, omit_defaults=True):
    """A warning, with the `time` and `step` of the first of its `count` occurrences.

    `ranks` has the first few ranks that issued it.
    """

    code: str
    message: str
    time: Seconds
    step: Step | None
    ranks: list[Count]
    count: Positive = 1


class AttemptTimeline(Struct, omit_defaults=True):
    """What happened in one attempt, which is the part of a run from a start or restore to the next.

    Attributes:
        time: When the attempt began, in seconds since the epoch.
        updated: When this record was written. Of several copies, the latest counts.
        step: The step of the restored checkpoint.
        parent: The id of the attempt that saved the restored checkpoint.
        parent_reached: The last step that `parent` has left a probe of.
        last_step: The last step that the attempt is known to have reached.
        ended: `closed`, `exited`, `restored`, `preempted`, or the name of a signal or an exception.
            It is empty if the job was killed or is still running.
    """

    attempt: str
    began: Began
    time: Seconds
    updated: Seconds = 0.0
    world_size: Positive | None = None
    step: Step | None = None
    parent: str = ""
    parent_reached: Step | None = None
    last_step: Step | None = None
    ended: str = ""
    saves: list[Saves] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    metrics: dict[str, list[Point]] = field(default_factory=dict)
