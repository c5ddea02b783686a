"""The check for weights that are frozen differently after a resume than they were in the run."""

from keepstep.checks.base import Check, RestoreSummary
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn


class TrainableFlagsCheck(Check):
    """Warns if a resume leaves a weight's `requires_grad` or `trainable` flag different."""

    def after_restore(self, summary: RestoreSummary) -> None:
        warn("trainable-differs", _not_restored, paths=summary.trainable_not_restored)
        unexplained = [
            path
            for path, was_trainable in summary.trainable_as_saved.items()
            if summary.trainable_at_start[path] != was_trainable
        ]
        warn("trainable-differs", lambda p: _unexplained(p, summary.source), paths=unexplained)


def _not_restored(paths: list[str]) -> str:
    return (
        f"The run had frozen or unfrozen {listed(paths)}, which a restore cannot do for you. Set "
        "trainable on their layers as it was in the run, and compile again. If your script does "
        "that after the restore, pass their paths as harmless= to the manager."
    )


def _unexplained(paths: list[str], source: str) -> str:
    return (
        f"{listed(paths)} had another requires_grad in {source}, which does not record whether "
        "the run or an edit of the script changed it. The parameters stay as they are now. If the "
        "run froze or unfroze them, do that again after this restore."
    )
