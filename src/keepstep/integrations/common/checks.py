"""Warnings for trainers: applying `harmless=`, and finding state that no checkpoint holds."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from keepstep import Checkpoint, UnsupportedError
from keepstep.checkpoint.checkpoint import saves_of
from keepstep.checks.base import Check
from keepstep.checks.untracked_state.check import UntrackedStateCheck
from keepstep.checks.untracked_state.reads import method_reads as method_reads
from keepstep.checks.untracked_state.watching import Watched as Watched
from keepstep.checks.untracked_state.watching import watch as watch
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest.patterns import PathPatterns as PathPatterns
from keepstep.manifest.patterns import Patterns
from keepstep.runtime.warnings import DeferredWarning, WarningScope

# Takes all the objects that a checkpoint tracks, and returns warnings about what is missing.
SaveCheck = Callable[[Iterable[object]], list[DeferredWarning]]


class Checks:
    """The warning scope and the untracked-state check of a trainer that has no manager.

    Args:
        harmless: Warning codes and path patterns not to warn about, as for a manager.

    Attributes:
        warnings: The scope through which the trainer issues its warnings.
    """

    def __init__(self, harmless: PathPatterns = ()) -> None:
        self._harmless = Patterns(harmless, "harmless")
        self.warnings = WarningScope(self._harmless)
        self._untracked: UntrackedStateCheck | None = None

    def fresh(self) -> "Checks":
        """Return checks with the same `harmless=` that have not seen or reported anything."""
        return Checks(self._harmless.texts)

    def untracked_state(self, root: object) -> list[str]:
        """Return the paths of the unsaved attributes under `root` that changed since the last call.

        Each attribute is returned only once, and harmless ones are left out.
        """
        check = self._untracked = self._untracked or UntrackedStateCheck(self.warnings)
        with suppress(UnsupportedError):  # The save itself reports a value that it cannot store.
            check.inspect_all(ReadOnlyCapture.of(root))
        return [attribute.path for attribute in check.take()]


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
