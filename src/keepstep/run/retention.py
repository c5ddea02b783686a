"""Deciding which checkpoints a run folder or a mirror keeps. Nothing here touches a file.

A *pin* is an empty file that records that a policy has kept a checkpoint, so that the checkpoint
stays when a later manager lacks that policy. The pin of a milestone (`EverySteps`, `EveryMinutes`)
is permanent. The pin of a `Best` policy is removed only by a manager that ranks by the same metric.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keepstep.catalog import lineage
from keepstep.catalog.listing import number_of
from keepstep.formats.entries import RunEntry
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import Head
from keepstep.policies import Best, EveryMinutes, EverySteps, Keep, Saved
from keepstep.tf_spellings import EveryHours

MILESTONE = "keep-milestone"


class Verdict(NamedTuple):
    """The pins that a checkpoint should have, and whether a pin or a policy keeps it."""

    pins: frozenset[str]
    is_kept: bool


class Retention:
    """Applies `max_to_keep` and `keep=`. Its methods take one run's checkpoints, oldest first."""

    def __init__(self, max_to_keep: int | None, policies: Sequence[Keep]) -> None:
        self.max_to_keep, self.policies = max_to_keep, tuple(policies)
        self._best = {_pin_of(policy): policy for policy in policies if isinstance(policy, Best)}

    def review(self, entries: Sequence[RunEntry]) -> list[Verdict]:
        """Return for each entry whether `keep=` or a pin keeps it, and the pins it needs."""
        saved, kept = list(map(as_saved, entries)), set[int]()
        pins = [entry.pins.difference(self._best) for entry in entries]
        for policy in self.policies:
            pin = _pin_of(policy)
            for index in policy.spare(saved):
                kept.add(index)
                if pin:
                    pins[index] |= {pin}
        return [Verdict(own, bool(own) or index in kept) for index, own in enumerate(pins)]

    def prunable(self, entries: Sequence[RunEntry], verdicts: Sequence[Verdict]) -> list[RunEntry]:
        """Return the old checkpoints that can be deleted, given the `verdicts` from `review`.

        The last entry must be the latest save.
        """
        if self.max_to_keep is None:
            return []
        needed = _rollback_targets(entries)
        older = zip(entries[: -self.max_to_keep], verdicts, strict=False)
        return [
            e for e, verdict in older if not (verdict.is_kept or e.alias or e.save_id in needed)
        ]

    def would_lose_best(self, old: RunEntry, new: Head) -> bool:
        """Whether a save would replace a best checkpoint with different, worse weights."""
        head = lineage.head_of(old)
        if head.weights_checksum and head.weights_checksum == new.weights_checksum:
            return False
        both = [Saved(0, 0.0, _metrics(one)) for one in (new, head)]
        return any(
            pin not in self._best or self._best[pin].spare(both)[:1] == [1]
            for pin in old.pins - {MILESTONE}
        )


def as_saved(entry: RunEntry) -> Saved:
    """Convert an entry to the `Saved` record that policies receive."""
    head = lineage.head_of(entry)
    return Saved(step_of(entry), head.time, _metrics(head), head.previous_step)


def pinned_by(entries: Sequence[RunEntry]) -> list[Best]:
    """Return the `Best` policies that have pinned any of these checkpoints."""
    found: dict[Best, None] = {}
    for entry in entries:
        for name in lineage.head_of(entry).metrics if entry.pins else ():
            both = Best(name, "min"), Best(name, "max")
            found |= dict.fromkeys(policy for policy in both if _pin_of(policy) in entry.pins)
    return sorted(found, key=lambda policy: (policy.metric, policy.mode))


def step_of(entry: RunEntry) -> int:
    """The step number in an entry's name."""
    if entry.head is not None and entry.name.endswith(f"-{entry.head.step}"):
        return entry.head.step or 0  # The name alone is ambiguous if its prefix ends in a dash.
    step = lineage.step_in(entry.name)
    return (number_of(entry.name) or 0) if step is None else step


def _metrics(head: Head) -> dict[str, float]:
    return {name: float(value) for name, value in head.metrics.items()}


def _pin_of(policy: Keep) -> str:
    """The name of a policy's pin. A custom policy has none, because its choice may change."""
    if isinstance(policy, Best):
        return f"keep-best-{checksum(ascii((policy.metric, policy.mode)).encode())[:8]}"
    return MILESTONE if isinstance(policy, EverySteps | EveryMinutes | EveryHours) else ""


def _rollback_targets(entries: Sequence[RunEntry]) -> set[str]:
    """Return the save ids of the checkpoints that a rollback may need, which are never pruned.

    That is the newest finite checkpoint. If an earlier attempt saved it, the result also has the
    latest finite checkpoint of each branch, and the one that was resumed from if it is finite.
    """
    last, needed = lineage.head_of(entries[-1]), set[str]()
    # A checkpoint whose `finite` is `None` was never checked and may be finite, so it is kept. But
    # it does not replace a checkpoint that is known to be finite.
    for acceptable in ((True,), (True, None)):
        finite = [entry for entry in entries if lineage.head_of(entry).finite in acceptable]
        if not finite:
            continue
        newest = lineage.head_of(finite[-1])
        needed.add(newest.save_id)
        if last.lineage is not None and newest.lineage != last.lineage:
            # The newest may be from a branch that the run has left by a rollback or a fork.
            needed.update(tip.save_id for tip in lineage.latest_entries(finite))
            needed.update({entry.save_id for entry in finite} & {last.lineage.resumed_from})
    return needed
