"""The verdict of `keepstep check` and of `check_resume`, from runs that were recorded in full."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from keepstep.proof import causes, comparison
from keepstep.proof.causes import Losses
from keepstep.proof.comparison import Difference
from keepstep.proof.records import AfterRestore, Baseline, Probe, ResumeCheck, Unsaved
from keepstep.runtime.errors import listed

_NOT_REPRODUCIBLE = (
    "The script is not reproducible at all: two resumes from the same checkpoint also differ from "
    "each other, so no checkpoint can make it exact. Seed every RNG, and draw nothing from the "
    "clock or the operating system."
)
_NO_TRAINING = (
    "No tracked weight changed in these steps, so they show nothing. If training begins later, "
    "save at a later step. If it does not, the Checkpoint lacks the weights that the script trains."
)
_NOT_SEEDED = (
    "Two runs from scratch differ from each other, as they do if the script sets no seed. The "
    "resumed run was compared with the run that it continues."
)
_ROUNDING = (
    "The values differ by {size:.1g} of their movement. Two runs without a restore differ like "
    "that too, so some operations are not deterministic."
)


@dataclass
class Trace:
    """What one rank did in one start of the script.

    Attributes:
        probes: The state after each step, in order.
        baseline: The state at the save, if this start saved.
        restored: The state just after the restore, if this start resumed.
    """

    probes: list[Probe] = field(default_factory=list)
    baseline: Baseline | None = None
    restored: AfterRestore | None = None

    @property
    def after_save(self) -> list[Probe]:
        """The steps that follow the save or the restore."""
        return self.probes[self.baseline.probe.position if self.baseline else 0 :]


class Judgement(NamedTuple):
    """A verdict, and remarks that do not change it."""

    check: ResumeCheck
    notes: list[str]


class _Twins(NamedTuple):
    """How two runs differ that did exactly the same.

    Attributes:
        unstable: The paths and the variables that differ, such as those that hold times.
        is_deterministic: Whether all arrays are equal.
    """

    unstable: set[str]
    is_deterministic: bool


def judge(
    unbroken: Trace, killed: Trace, resumed: Trace, resume_again: Callable[[], Trace]
) -> Judgement:
    """Compare a resumed run with the run that was killed, which had gone on past its save.

    `unbroken` is another run from scratch. `resume_again` resumes once more from the same
    checkpoint, and is called only if the two runs from scratch do not show whether the script is
    deterministic.
    """
    assert killed.baseline is not None
    start, expected, found = killed.baseline.probe, killed.after_save, resumed.probes
    if found[0].step is None and found[0].digests == start.digests != expected[0].digests:
        found = found[1:] or found  # The script saves at the top of its loop.
    if start.step is not None and found[0].step is not None and found[0].step < start.step:
        reason = causes.step_went_back(start.step, found[0].step, killed.baseline)
        return Judgement(ResumeCheck("differs", _number(expected[0]), ("step",), reason), [])
    twins, again = _twins(unbroken.probes, killed.probes), None
    notes = [] if twins.is_deterministic else [_NOT_SEEDED]
    if not twins.is_deterministic and _first_unequal(expected, found, set()):
        again = resume_again().probes[len(resumed.probes) - len(found) :]
        twins = _twins(found, again)
    ignored = twins.unstable if twins.is_deterministic else set()
    assert resumed.restored is not None
    numbers = {one.key for one in killed.baseline.unsaved if one.kind == "numbers"}
    is_a_time = (twins.unstable & numbers).__contains__
    losses = Losses(killed.baseline, resumed.restored, expected[0], found[0], is_a_time)
    if (first := _first_unequal(expected, found, ignored)) is None:
        if len(found) > len(expected) and (found[-1].step or 0) > (expected[-1].step or 0):
            return _ran_too_long(expected[-1], losses)
        return _without_difference(start, expected[: len(found)], losses, notes)
    index, paths = first
    measured = _measure(start, expected[index:], found[index:])
    step = _number(expected[index])
    if not twins.is_deterministic and not losses.redrawn:
        if measured.verdict != "differs" and not losses.certain(has_noise=True):
            reason = _ROUNDING.format(size=measured.size)
            return Judgement(ResumeCheck("rounding", step, tuple(paths), reason), [])
        if again and _measure(start, found, again).verdict == "differs":
            return Judgement(ResumeCheck("unchecked", step, tuple(paths), _NOT_REPRODUCIBLE), [])
    reason = "\n".join(losses.explain(dataclasses.replace(measured, paths=paths)))
    return Judgement(ResumeCheck("differs", step, tuple(paths), reason), [])


def _ran_too_long(last: Probe, losses: Losses) -> Judgement:
    """Judge a resumed run that has gone on after the step at which the script had ended."""
    lost = _names(one for one in losses.lost if one.kind != "attribute")
    reason = f"The script ends after step {_number(last)}, but the resumed run went on."
    reason += f" These variables are not restored: {lost}." if lost else ""
    return Judgement(ResumeCheck("differs", _number(last) + 1, ("step",), reason), [])


def _without_difference(
    start: Probe, expected: list[Probe], losses: Losses, notes: list[str]
) -> Judgement:
    """Judge a resume in which every tracked value is equal."""
    if certain := losses.certain(has_noise=False):
        names = tuple(dict.fromkeys(one.name for one in certain))
        reason = "\n".join(causes.describe(certain))
        return Judgement(ResumeCheck("differs", _number(expected[0]), names, reason), [])
    weights = [path for path, text in expected[-1].digests.items() if _is_float_array(text)]
    if weights and all(start.digests.get(p) == expected[-1].digests[p] for p in weights):
        return Judgement(ResumeCheck("unchecked", reason=_NO_TRAINING), notes)
    if lost := _names(one for one in losses.lost if one.kind != "attribute"):
        notes = [
            *notes,
            f"These variables are not restored, which changed nothing in these steps: {lost}.",
        ]
    reason = f"{len(expected[-1].digests):,} values are equal in every bit after each step."
    return Judgement(ResumeCheck("exact", _number(expected[-1]), (), reason), notes)


def _names(lost: Iterable[Unsaved]) -> str:
    return listed(list(dict.fromkeys(one.name for one in lost)))


def _number(probe: Probe) -> int:
    return probe.position if probe.step is None else probe.step


def _unequal(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def _first_unequal(
    expected: list[Probe], found: list[Probe], ignored: set[str]
) -> tuple[int, list[str]] | None:
    """Return the index of the first step at which any bit differs, and the paths that do."""
    for index, (old, new) in enumerate(zip(expected, found, strict=False)):
        paths = [path for path in _unequal(old.digests, new.digests) if path not in ignored]
        if paths or old.step != new.step:
            return index, paths or ["step"]
    return None


def _twins(first: list[Probe], second: list[Probe]) -> _Twins:
    unstable, is_deterministic = set[str](), True
    for one, other in zip(first, second, strict=False):
        paths = _unequal(one.digests, other.digests)
        unstable.update(paths, _unequal(one.variables, other.variables))
        is_deterministic &= not any(_is_float_array(one.digests.get(p, "")) for p in paths)
    # Without arrays, there is nothing to show that the other values do not matter.
    has_arrays = any(_is_float_array(text) for one in first[-1:] for text in one.digests.values())
    is_equal = all(a.digests == b.digests for a, b in zip(first, second, strict=False))
    return _Twins(unstable, is_deterministic and (has_arrays or is_equal))


def _measure(start: Probe, expected: list[Probe], found: list[Probe]) -> Difference:
    """Compare the first few steps as a real resume does, and return the first that differs."""
    pairs = list(zip(expected, found, strict=False))[: comparison.ROUNDING_STEPS]
    results = [comparison.compare(start, old, new, lambda _: False) for old, new in pairs]
    worst = max(results, key=lambda result: (result.verdict == "differs", result.size))
    if not any(old.sample.arrays for old, _ in pairs) and any(
        old.digests != new.digests for old, new in pairs
    ):
        worst.verdict = "differs"  # Only arrays have rounding noise.
    return next((result for result in results if result.verdict == "differs"), worst)


def _is_float_array(digest: str) -> bool:
    return digest.startswith(("float", "bfloat", "complex"))
