"""Comparing a resumed run's probe with the interrupted run's probe of the same step.

Nondeterministic kernels change the last bits of every value, so floats cannot just be tested for
equality. Instead, the gap between the runs is divided by how far the value has moved since the
checkpoint. Rounding leaves that ratio tiny for several steps, and lost state does not.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from keepstep.graph.sample import Sample, Values
from keepstep.manifest.dtypes import Array
from keepstep.proof.records import Probe, Verdict

# The largest ratio that counts as rounding. `benchmarks/threshold.py` and `gpu.py` measure it.
THRESHOLD = 0.04
# Training amplifies rounding noise. So once there is any, only this many steps are compared.
ROUNDING_STEPS = 4
# An object with fewer moving values than this has no reliable quartile of its own.
_LEAST_VALUES = 8
# A Python number may differ by these shares of its movement and of its value.
_MOVEMENT_TOLERANCE, _VALUE_TOLERANCE = 1e-3, 1e-6
_LEARNING_RATES = ("lr", "learning_rate")


@dataclass
class Difference:
    """How two probes of one step differ.

    Attributes:
        paths: The values that differ, those that rounding cannot explain first.
        size: The lower quartile of gap divided by movement, in the object where that is largest.
        rngs: The libraries whose global RNG state differs, of those that training has drawn from.
    """

    verdict: Verdict
    paths: list[str] = field(default_factory=list)
    size: float = 0.0
    rngs: list[str] = field(default_factory=list)


def compare(
    baseline: Probe, expected: Probe, found: Probe, is_ignored: Callable[[str], bool]
) -> Difference:
    """Compare `found` with `expected`. `baseline` is the probe of the checkpoint before both.

    The verdict is `"unchecked"` if the probes are equal but show no training, as when a script
    gives its weights to the `Checkpoint` only before a save.
    """
    start, old, new = baseline.sample, expected.sample, found.sample
    leaves = old.leaves()
    unequal = {p for p, v in new.leaves().items() if leaves.get(p, v) != v and not is_ignored(p)}
    discrete = [path for path in new.discrete if path in unequal]
    arrays = [path for path in new.arrays if path in unequal]
    numbers = [path for path in new.numbers if path in unequal and path in old.numbers]
    has_trained = any(start.arrays.get(path) != values for path, values in old.arrays.items())
    if old.arrays:
        seconds = expected.time - baseline.time
        numbers = [path for path in numbers if not _is_a_clock(path, start, old, seconds)]
    # A number such as a loss follows the arrays, so it adds nothing once they differ.
    decisive = discrete + [
        path
        for path in numbers
        if (_is_learning_rate(path) or not arrays) and _is_far(path, start, old, new)
    ]
    # A library may draw from an RNG for its own ends, so an RNG alone decides nothing.
    rngs = [
        name
        for name, state in expected.rngs.items()
        if state not in (baseline.rngs.get(name), found.rngs.get(name, state))
    ]
    size = _size(start, old, new, is_ignored) if arrays else 0.0
    paths = list(dict.fromkeys([*decisive, *arrays, *numbers]))
    if decisive or size > THRESHOLD or (arrays and rngs):
        return Difference("differs", paths, size, rngs)
    if paths:
        return Difference("rounding", paths, size, rngs)
    has_evidence = has_trained or (not old.arrays and leaves != start.leaves())
    return Difference("exact" if has_evidence else "unchecked", rngs=rngs)


def _size(start: Sample, old: Sample, new: Sample, is_ignored: Callable[[str], bool]) -> float:
    """Return the largest lower quartile of the ratios of any top-level object.

    Rounding alone can decide half of an object's values, so a median would raise false alarms. Adam
    gives full steps to a bias whose gradient is only noise, and a bfloat16 weight may move by one
    bit in one run and not in the other.
    """
    by_object: dict[str, list[Array]] = defaultdict(list)
    for path, values in new.arrays.items():
        if path in old.arrays and not is_ignored(path):
            ratios = _ratios(start.arrays.get(path), old.arrays[path], values)
            by_object[path.partition("/")[0]].append(ratios)
    groups = [np.concatenate(parts) for parts in by_object.values()]
    large = [group for group in groups if len(group) >= _LEAST_VALUES]
    return max(map(_lower_quartile, large or [np.concatenate([[], *groups])]))


def _lower_quartile(values: Array) -> float:
    return float(np.sort(values)[(len(values) - 1) // 4]) if len(values) else 0.0


def _ratios(start: Values | None, old: Values, new: Values) -> Array:
    """For each value that has moved in either run, return the gap divided by the movement."""
    expected, found = old.as_floats(), new.as_floats()
    if len(expected) != len(found):
        return np.ones(len(found))
    origin = start.as_floats() if start else np.zeros(0)
    if len(origin) != len(found):  # An optimizer creates its state in its first step.
        origin = np.zeros(len(found))
    with np.errstate(all="ignore"):
        moved = np.maximum(abs(expected - origin), abs(found - origin))
        ratios = np.nan_to_num(abs(found - expected) / moved, nan=1.0, posinf=1.0)
    is_equal = (expected == found) | (np.isnan(expected) & np.isnan(found))
    moving: Array = np.where(is_equal, 0.0, ratios)[~is_equal | (moved > 0)]
    return moving


def _is_learning_rate(path: str) -> bool:
    return path.rpartition("/")[2] in _LEARNING_RATES


def _is_far(path: str, start: Sample, old: Sample, new: Sample) -> bool:
    expected, found = float(old.numbers[path]), float(new.numbers[path])
    moved = abs(expected - float(start.numbers.get(path, expected)))
    if not math.isfinite(gap := abs(found - expected)):
        return True
    tolerance = _MOVEMENT_TOLERANCE * moved if math.isfinite(moved) else 0.0
    return gap > max(tolerance, _VALUE_TOLERANCE * abs(expected))


def _is_a_clock(path: str, start: Sample, old: Sample, seconds: float) -> bool:
    """Whether a number has advanced by no more than the time, as a total of seconds does.

    If such a number is really state that training depends on, the arrays differ too.
    """
    advance = float(old.numbers[path]) - float(start.numbers.get(path, math.nan))
    return not _is_learning_rate(path) and 0 < advance <= 2 * seconds + 0.05
