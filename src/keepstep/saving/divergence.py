"""Deciding whether a save is finite, from what it holds and what the state held before.

NaN or infinity in a parameter or an optimizer slot is divergence. In another array, infinity is
ordinary, as in a mask, and so is a NaN that has been there from the start, as a placeholder. Only a
NaN that is new counts there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from keepstep.formats.finite import Findings
from keepstep.manifest.patterns import Patterns
from keepstep.manifest.ranks import base_key
from keepstep.manifest.schema import ArrayInfo, Head
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn

_MOST_NAMED = 8


class Earlier(NamedTuple):
    """The head and the arrays of the checkpoint that a state comes from."""

    head: Head
    arrays: Sequence[ArrayInfo]


class DivergenceWatch:
    """Follows one state from save to save.

    Attributes:
        earlier: What was last saved or restored.
    """

    def __init__(self, *, warns: bool = False) -> None:
        self.earlier: Earlier | None = None
        self._warns, self._warned = warns, False

    def judge(
        self,
        head: Head,
        findings: Findings,
        harmless: Patterns,
        previous: Callable[[], Earlier | None],
    ) -> Head:
        """A head with the verdict. `previous` gives what to go by if nothing earlier is known."""
        findings = without_harmless(findings, harmless)
        with_nan = list(dict.fromkeys(findings.with_nan))
        new: set[str] = set()
        if with_nan and (earlier := self.earlier or previous()) and earlier.head.finite is not None:
            known = {base_key(info.key) for info in earlier.arrays}.union(earlier.head.not_finite)
            new = known.intersection(with_nan).difference(earlier.head.harmless_nan)
        diverged = [*dict.fromkeys(findings.diverged), *(key for key in with_nan if key in new)]
        return structs.replace(
            head,
            finite=not diverged,
            not_finite=diverged[:_MOST_NAMED],
            harmless_nan=[key for key in with_nan if key not in new],
        )

    def note(self, head: Head, arrays: Sequence[ArrayInfo]) -> None:
        """Note that the state has been saved as this, or restored from it."""
        if head.finite is None and self.earlier is not None:
            return  # An export has no verdict, and says nothing of which NaN is new.
        self.earlier = Earlier(head, arrays)
        if head.finite:
            self._warned = False

    def warn_if_first(self, path: str, head: Head) -> None:
        """Warn of a save that is not finite, unless the one before it was not either."""
        if head.finite is False and self._warns and not self._warned:
            self._warned = True
            warn(
                "not-finite",
                f"{path} is not finite: there is NaN or infinity in {listed(head.not_finite, 3)}. "
                "It is saved, and a manager keeps the newest finite checkpoint too. To go back to "
                "that one, call manager.rollback(). If the run does not depend on those arrays, "
                "pass their paths as harmless= to the manager.",
            )


def without_harmless(findings: Findings, harmless: Patterns) -> Findings:
    """The findings without the paths that the user has called harmless."""
    return Findings(*([k for k in keys if not harmless.covering(base_key(k))] for keys in findings))


def has_diverged(head: Head, harmless: Patterns) -> bool:
    """Whether a checkpoint is recorded as not finite, in more than harmless paths."""
    names_all = 0 < len(head.not_finite) < _MOST_NAMED
    is_excused = names_all and all(map(harmless.covering, head.not_finite))
    return head.finite is False and not is_excused
