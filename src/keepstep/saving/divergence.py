"""Deciding whether a save has diverged, from its NaNs and those of the previous checkpoint.

NaN or infinity in a parameter or in optimizer state is divergence. In any other array infinity is
normal, as in an attention mask, and so is a NaN that was there from the start as a placeholder.
Such an array counts as diverged only if its NaN is new.

The verdict is stored in the manifest header, and pruning and `rollback` depend on it. That is why
this module is not part of `checks`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from keepstep.formats.finite import Findings
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.ranks import base_key
from keepstep.manifest.schema import ArrayInfo, Head
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import WarningScope

_MAX_NAMED = 8


class NanBaseline(NamedTuple):
    """The manifest header and the arrays of the checkpoint that new NaNs are measured against."""

    head: Head
    arrays: Sequence[ArrayInfo]


class DivergenceTracker:
    """Tracks which arrays of one set of objects hold NaN, from save to save.

    Args:
        warns: Whether `warn_if_first` warns at all.

    Attributes:
        baseline: The checkpoint that the objects were last saved as or restored from.
    """

    def __init__(self, *, warns: bool = False) -> None:
        self.baseline: NanBaseline | None = None
        self._warns, self._warnings = warns, WarningScope()
        # A manifest header names only a few arrays, so the last verdict's full list is kept here.
        self._last_verdict: tuple[str, list[str]] = "", []

    def judge(
        self,
        head: Head,
        findings: Findings,
        harmless: Patterns,
        previous: Callable[[], NanBaseline | None],
    ) -> Head:
        """Return `head` with `finite`, `not_finite` and `harmless_nan` filled in from `findings`.

        `previous` reads the previous checkpoint from storage. It is called only if an array holds
        NaN and `baseline` is `None`.
        """
        findings = without_harmless(findings, harmless)
        with_nan = list(dict.fromkeys(findings.with_nan))
        new: set[str] = set()
        if (
            with_nan
            and (baseline := self.baseline or previous())
            and baseline.head.finite is not None
        ):
            known = {base_key(info.key) for info in baseline.arrays}.union(baseline.head.not_finite)
            new = known.intersection(with_nan).difference(baseline.head.harmless_nan)
        diverged = [*dict.fromkeys(findings.diverged), *(key for key in with_nan if key in new)]
        self._last_verdict = head.save_id, diverged
        return structs.replace(
            head,
            finite=not diverged,
            not_finite=diverged[:_MAX_NAMED],
            harmless_nan=[key for key in with_nan if key not in new],
        )

    def record(self, head: Head, arrays: Sequence[ArrayInfo]) -> None:
        """Record that the objects were saved as this checkpoint, or restored from it."""
        if head.finite is None and self.baseline is not None:
            return  # This checkpoint was never checked for NaN, so keep the old baseline.
        self.baseline = NanBaseline(head, arrays)
        if head.finite:
            self._warnings = WarningScope()  # The next divergence is reported again.

    def warn_if_first(self, path: str, head: Head) -> None:
        """Warn about the first non-finite save since the objects were last finite."""
        if head.finite is False and self._warns and not self._warnings.has_warned("not-finite"):
            save_id, diverged = self._last_verdict
            self._warnings.warn(
                "not-finite",
                f"{path} is not finite: there is NaN or infinity in {listed(head.not_finite, 3)}. "
                "It was saved, and a manager also keeps the newest finite checkpoint. To go back "
                "to that one, call manager.rollback(). If the run does not depend on those arrays, "
                "pass their paths as harmless= to the manager.",
                paths=(diverged if save_id == head.save_id else head.not_finite) or None,
                once=True,
            )


def without_harmless(findings: Findings, harmless: Patterns) -> Findings:
    """The findings, except for the paths that the user has listed in `harmless=`."""
    return Findings(*([k for k in keys if not harmless.covering(base_key(k))] for keys in findings))


def has_diverged(head: Head, harmless: Patterns) -> bool:
    """Whether a manifest header says that its checkpoint is not finite, given `harmless=`.

    The header names only the first few non-finite arrays. The checkpoint is excused only if that
    list is certainly complete, and `harmless` covers all of it.
    """
    names_all = 0 < len(head.not_finite) < _MAX_NAMED
    is_ignored = names_all and all(map(harmless.covering, head.not_finite))
    return head.finite is False and not is_ignored
