"""Warnings for trainers: applying `harmless=`, and finding state that no checkpoint holds."""

from collections.abc import Callable, Iterable

from keepstep import Checkpoint
from keepstep.checkpoint.checkpoint import saves_of
from keepstep.checks.base import Check
from keepstep.checks.untracked_state.callback_state import (
    is_set_at_each_start as is_set_at_each_start,
)
from keepstep.checks.untracked_state.check import callback_message as callback_message
from keepstep.checks.untracked_state.reads import method_reads as method_reads
from keepstep.checks.untracked_state.watching import Watched as Watched
from keepstep.checks.untracked_state.watching import watch as watch
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest.patterns import PathPatterns as PathPatterns
from keepstep.manifest.patterns import Patterns as Patterns
from keepstep.runtime.warnings import DeferredWarning, WarningScope

# Takes all the objects that a checkpoint tracks, and returns warnings about what is missing.
SaveCheck = Callable[[Iterable[object]], list[DeferredWarning]]


class Checks:
    """The warning scope of a trainer that has no manager.

    Args:
        harmless: Warning codes and path patterns not to warn about, as for a manager.

    Attributes:
        harmless: Those codes and patterns.
        warnings: The scope through which the trainer issues its warnings.
    """

    def __init__(self, harmless: PathPatterns = ()) -> None:
        patterns = Patterns(harmless, "harmless")
        self.harmless, self.warnings = patterns.texts, WarningScope(patterns)

    def fresh(self) -> "Checks":
        """Return checks with the same `harmless=` that have not seen or reported anything."""
        return Checks(self.harmless)


def check_each_save(checkpoint: Checkpoint, check: SaveCheck) -> None:
    """Run `check` at each save of `checkpoint`, and issue the warnings that it returns.

    A warning with `once` is issued once in the checkpoint's lifetime, whichever manager saves it. A
    warning is dropped if the saving manager has its code in `harmless=`.
    """
    saves_of(checkpoint).checks.append(_SaveInspector(check))


class _SaveInspector(Check):
    """Runs a `SaveCheck` on the objects that a save has captured, and warns later in the save."""

    def __init__(self, check: SaveCheck) -> None:
        self._check, self._warnings = check, WarningScope()
        self._found: list[DeferredWarning] = []

    def inspect(self, capture: ReadOnlyCapture) -> None:
        self._found = self._check(captured.obj for captured in capture.stateful_objects)

    def report(self) -> None:
        found, self._found = self._found, []
        for one in found:
            self._warnings.warn(one.code, one.message, paths=one.paths, once=one.once)
