"""Checks that warn when a resume may not be exact.

A check may guess, because it can only warn. Code that changes a value, a file or the contents of a
checkpoint does not belong here. import-linter enforces that: this package cannot import storage or
adapters, and sees live objects only through `keepstep.graph.readonly`.

To add a check:

1. Add its warning code to `runtime/warnings.py` and to docs/troubleshooting.md.
2. Subclass `Check` in a new file here, and name the file after what it checks.
3. Add the class to `CHECKS` below, and its tests to tests/state/.

A check whose findings the run needs for more than a warning is created by its owner instead.

A check may read the attributes of the objects that it is given. For a fact that only an adapter
knows, add a function to `graph/readonly.py`. A check that needs a trainer belongs to that trainer's
integration, which adds it with `integrations.common.checks.check_each_save`.
"""

from keepstep.checks.base import Check
from keepstep.checks.overwritten_edits import OverwrittenEditsCheck
from keepstep.checks.trainable_flags import TrainableFlagsCheck
from keepstep.checks.untracked_gradients import UntrackedGradientsCheck
from keepstep.checks.untracked_rng import UntrackedRngCheck

CHECKS: tuple[type[Check], ...] = (
    UntrackedGradientsCheck,
    UntrackedRngCheck,
    TrainableFlagsCheck,
    OverwrittenEditsCheck,
)


def create_checks(*, per_manager: bool) -> list[Check]:
    """New instances of the checks that a manager owns, or of those that a `Checkpoint` owns."""
    return [check() for check in CHECKS if check.per_manager == per_manager]
