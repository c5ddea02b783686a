"""The result of scanning a run folder, and what follows from it. Nothing here touches a file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from keepstep.errors import CorruptError
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.leases import UNKNOWN_ID
from keepstep.policies import Keep, Saved

_MOST_DIGITS = 18


@dataclass(frozen=True)
class Listing:
    """The entries of a run folder at one moment.

    Attributes:
        path: The run folder.
        entries: What was inspected. Other tools' checkpoints are in the order they were saved.
        other_order: The highest order among the entries that were not inspected.
    """

    path: str
    entries: Sequence[RunEntry] = ()
    other_order: int = 0

    @cached_property
    def checkpoints(self) -> list[RunEntry]:
        """The checkpoints, damaged ones included, oldest first."""
        found = [entry for entry in self.entries if entry.is_checkpoint]
        ours = _by_order([entry for entry in found if entry.ours])
        return _merge(ours, [entry for entry in found if not entry.ours])

    @property
    def sound(self) -> list[RunEntry]:
        """The checkpoints that are not known to be damaged, oldest first."""
        return [entry for entry in self.checkpoints if entry.state is EntryState.COMMITTED]

    def latest(self, *, past_damage: bool = True) -> RunEntry | None:
        """The sound checkpoint that was saved last, or `None` if there are no checkpoints.

        Args:
            past_damage: If false, damage to a newer one is an error until that has been flagged.

        Raises:
            CorruptError: There are checkpoints, and none can be used.
        """
        for entry in reversed(self.checkpoints):
            if entry.state is EntryState.COMMITTED:
                return entry
            if not (past_damage or entry.flagged):
                raise CorruptError(entry.fault)
        if self.checkpoints:
            raise all_damaged(self.path, [entry.fault for entry in self.checkpoints])
        return None

    def next_order(self, restored: int, now: float) -> int:
        """The order for a new save: above all here, and above that of what was restored.

        It is at least the time in milliseconds. So a checkpoint that is copied here from another
        folder, or that could not be read, still sorts by when it was saved.
        """
        orders = [entry.head.order for entry in self.entries if entry.head is not None]
        return max(max(self.other_order, restored, *orders) + 1, int(now * 1000))

    def prunable(
        self, max_to_keep: int, keep: Sequence[Keep], saved: Sequence[Saved]
    ) -> list[RunEntry]:
        """The oldest checkpoints that no policy spares.

        Never among them are a link, another tool's checkpoint, and the newest finite one.

        Args:
            max_to_keep: How many of the latest stay in any case.
            keep: Policies that spare older ones.
            saved: What the policies see of each of `own`.
        """
        spared = {index for policy in keep for index in policy.spare(saved)}
        # One that has no record may be finite, and does not stand in for one that is known to be.
        for acceptable in ((True,), (True, None)):
            finite = [i for i, e in enumerate(self.own) if e.head and e.head.finite in acceptable]
            spared.update(finite[-1:])
        older = enumerate(self.own[:-max_to_keep])
        return [entry for index, entry in older if index not in spared and not entry.alias]

    @property
    def own(self) -> list[RunEntry]:
        """The sound checkpoints that keepstep wrote, oldest first."""
        return [entry for entry in self.sound if entry.ours]

    def with_saved(self, saved: RunEntry) -> "Listing":
        """The listing after a save, which replaces what was at its path."""
        replaced = {e.save_id for e in self.entries if e.path == saved.path} - {UNKNOWN_ID}
        others = [
            entry
            for entry in self.entries
            if entry.path != saved.path and not (entry.alias and entry.save_id in replaced)
        ]
        return replace(self, entries=[*others, saved])

    def without(self, paths: Collection[str]) -> "Listing":
        """The listing after some entries have been deleted."""
        return replace(self, entries=[entry for entry in self.entries if entry.path not in paths])

    def with_damage(self, faults: Mapping[tuple[str, str], str]) -> "Listing":
        """The listing with damage that only reading the data shows, by path and save id."""
        entries = [
            replace(entry, state=EntryState.DAMAGED, fault=faults[entry.path, entry.save_id])
            if entry.is_checkpoint and (entry.path, entry.save_id) in faults
            else entry
            for entry in self.entries
        ]
        return replace(self, entries=entries)


def all_damaged(run: str, faults: list[str]) -> CorruptError:
    """The error for a run that has checkpoints, none of which can be used."""
    return CorruptError(
        f"Every checkpoint in {run} is damaged, so the run cannot be resumed. Nothing was "
        "deleted. Repair one, or move them away to start afresh.\n" + "\n".join(faults[:10])
    )


# The words that trainers and other libraries put before the number of a step, as a pattern.
STEP_WORDS = "ckpt|checkpoint|model|weights|epoch|step|iter"


def number_of(name: str) -> int | None:
    """The number that a checkpoint's name ends in, before any suffix such as `.pt`."""
    stem = table.suffix_pattern().sub("", name)
    digits = stem[len(stem.rstrip("0123456789")) :][-_MOST_DIGITS:]
    return int(digits) if digits else None


def _by_order(ours: list[RunEntry]) -> list[RunEntry]:
    by_save: dict[tuple[int, str], list[RunEntry]] = {}
    for entry in ours:
        if entry.head is not None:
            by_save.setdefault((entry.head.order, entry.save_id), []).append(entry)
    ordered = []
    for _, same in sorted(by_save.items()):
        # A link such as `latest` is no further checkpoint. Of copies, the original counts last.
        real = [entry for entry in same if not entry.alias] or same[:1]
        ordered += sorted(
            real, key=lambda entry: (not entry.mirrored, -len(entry.path), entry.path)
        )
    for entry in sorted(ours, key=lambda entry: entry.save_id):
        if entry.head is None:
            # Its place in the order is lost with its head, but its id tells when it was begun.
            older = [i for i, other in enumerate(ordered) if other.save_id <= entry.save_id]
            unknown = entry.save_id == UNKNOWN_ID
            ordered.insert(len(ordered) if unknown else max(older, default=-1) + 1, entry)
    return ordered


def _merge(ours: list[RunEntry], others: list[RunEntry]) -> list[RunEntry]:
    """Put other tools' checkpoints in order among keepstep's.

    They are older, as when a run has moved to keepstep, unless both their time and their step
    say that the other tool has carried on since. Either alone could be a clock or a rollback.
    """
    last = next((entry.head for entry in reversed(ours) if entry.head), None)
    for index, entry in enumerate(others):
        head = entry.head
        if head and last and head.time > last.time and (head.step or 0) > (last.step or 0):
            return [*others[:index], *ours, *others[index:]]
    return [*others, *ours]
