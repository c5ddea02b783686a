"""Policies for when a `CheckpointManager` saves, and what it keeps beyond `max_to_keep`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, NamedTuple, Protocol, runtime_checkable

__all__ = ["Best", "EveryMinutes", "EverySteps", "Overhead"]


class Moment(NamedTuple):
    """What a manager knows when it decides whether to save.

    Attributes:
        step: The step, or the number of this call to `save` if no steps are passed.
        idle: Seconds since the last save returned to training, or since the run began or resumed.
        cost: Seconds for which the last save blocked training, or `None` before the first save.
        busy: Whether a background save is still being written.
        previous_step: The step that was last saved or restored, if that is known.
    """

    step: int
    idle: float
    cost: float | None
    busy: bool
    previous_step: int | None = None


class Saved(NamedTuple):
    """The information about a checkpoint that a `keep=` policy gets.

    Attributes:
        time: When it was saved, in seconds since the epoch.
        previous_step: The step that its run had saved or restored before it, if that is known.
    """

    step: int
    time: float
    metrics: Mapping[str, float]
    previous_step: int | None = None


@runtime_checkable
class When(Protocol):
    """A policy for `when=`."""

    def due(self, moment: Moment) -> bool:
        """Whether to save now."""


@runtime_checkable
class Keep(Protocol):
    """A policy for `keep=`."""

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        """Return the indices of the checkpoints to keep. `saved` is sorted oldest first."""


def _check(name: str, value: object, kind: type, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < below:  # type: ignore[operator]
        limit = "" if below == math.inf else f" and below {below:g}"
        what = "a whole number" if kind is Integral else "a number"
        raise ValueError(f"{name} must be {what} above 0{limit}, not {value!r}.")


@dataclass(frozen=True)
class EverySteps:
    """Save, or keep, the first step that reaches or passes each multiple of `n`.

    Raises:
        ValueError: `n` is not a whole number above 0.

    Examples:
        >>> ckpt = keepstep.Checkpoint(bias=np.ones(2))
        >>> policy = keepstep.policies.EverySteps(3)
        >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", when=policy)
        >>> [step for step in range(1, 8) if manager.save(step)]
        [3, 6]
        >>> [step for step in (8, 10, 11, 20) if manager.save(step)]
        [10, 20]
    """

    n: int

    def __post_init__(self) -> None:
        _check("EverySteps' n", self.n, Integral)

    def due(self, moment: Moment) -> bool:
        return self._reaches_multiple(moment)

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        return [index for index, one in enumerate(saved) if self._reaches_multiple(one)]

    def _reaches_multiple(self, at: Moment | Saved) -> bool:
        has_passed = at.previous_step is not None and at.step // self.n > at.previous_step // self.n
        return has_passed or at.step % self.n == 0


@dataclass(frozen=True)
class EveryMinutes:
    """Save after each `m` minutes of training, or keep checkpoints that are `m` minutes apart.

    Raises:
        ValueError: `m` is not a number of at least 0.

    Examples:
        >>> ckpt = keepstep.Checkpoint(bias=np.ones(2))
        >>> policy = keepstep.policies.EveryMinutes(5)
        >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", when=policy)
        >>> manager.should_save()
        False
    """

    m: float

    def __post_init__(self) -> None:
        if self.m != 0:
            _check("EveryMinutes' m", self.m, Real)

    def due(self, moment: Moment) -> bool:
        return moment.idle >= self.m * 60

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        # Counting from the oldest makes sure that a checkpoint kept now is kept next time too.
        kept: list[int] = []
        for index, one in enumerate(saved):
            if not kept or one.time - saved[kept[-1]].time >= self.m * 60:
                kept.append(index)
        return kept


@dataclass(frozen=True)
class Overhead:
    """Save as often as possible while saves block training for at most this fraction of the time.

    The first call saves, to measure the cost. After each save, the policy waits until enough
    training time has passed to stay within the fraction. It never starts a save while a background
    save is still being written.

    Raises:
        ValueError: `fraction` is not between 0 and 1.

    Examples:
        >>> ckpt = keepstep.Checkpoint(bias=np.ones(2))
        >>> policy = keepstep.policies.Overhead(1e-6)
        >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", when=policy)
        >>> [step for step in range(1, 4) if manager.save(step)]
        [1]
    """

    fraction: float

    def __post_init__(self) -> None:
        _check("Overhead's fraction", self.fraction, Real, below=1)

    def due(self, moment: Moment) -> bool:
        if moment.cost is None:
            return True
        return not moment.busy and moment.cost <= self.fraction * (moment.cost + moment.idle)


@dataclass(frozen=True)
class Best:
    """Keep the `n` checkpoints with the best value of a metric. NaN is never best.

    Attributes:
        metric: A name among the `metrics` of a save.
        mode: Whether the lowest value is the best, or the highest.
        n: How many to keep.

    Raises:
        ValueError: `mode` is neither of those, or `n` is not a whole number above 0.

    Examples:
        >>> ckpt = keepstep.Checkpoint(bias=np.ones(2))
        >>> policy = keepstep.policies.Best("loss")
        >>> manager = keepstep.CheckpointManager(ckpt, "runs/a", 1, keep=policy)
        >>> for step, loss in enumerate([0.9, 0.2, 0.5]):
        ...     path = manager.save(step, metrics={"loss": loss})
        >>> manager.best_checkpoint
        '.../runs/a/ckpt-1'
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    n: int = 1

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise ValueError(f"Best's mode must be 'min' or 'max', not {self.mode!r}.")
        _check("Best's n", self.n, Integral)

    def spare(self, saved: Sequence[Saved]) -> list[int]:
        """Return the indices of the `n` best checkpoints, best first. The older one wins a tie."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * s.metrics.get(self.metric, math.nan), i) for i, s in enumerate(saved)]
        return [i for _, i in sorted(pair for pair in scores if not math.isnan(pair[0]))][: self.n]
