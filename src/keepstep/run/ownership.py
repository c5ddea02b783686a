"""Which checkpoints of a run folder a manager can account for, and so may prune."""

from collections.abc import Set

from keepstep.catalog.listing import Listing
from keepstep.errors import listed, warn
from keepstep.formats.entries import RunEntry
from keepstep.formats.leases import UNKNOWN_ID


class Ownership:
    """A manager accounts for what it wrote, and for what was there when it first looked.

    Attributes:
        has_steps: Whether its last save was given a step, rather than the next free number.
    """

    def __init__(self) -> None:
        self.has_steps = True
        self._at_first_look: set[tuple[str, str]] | None = None
        self._written: set[tuple[str, str]] = set()
        self._told_of_writer = self._told_of_restore = self._has_resumed = False

    def note_look(self, listing: Listing) -> None:
        """Note what a scan has found. Only the first one counts."""
        if self._at_first_look is None:
            self._at_first_look = {_key(entry) for entry in listing.entries if entry.is_checkpoint}

    def note_resume(self) -> None:
        """Note that the manager has chosen where to go on from, though perhaps not from here."""
        self._has_resumed = True

    def note_written(self, name: str, save_id: str) -> None:
        """Note a save before its commit, since it may be there even if that seems to fail."""
        self._written.add((name, save_id))

    def spared(
        self, listing: Listing, further_on: list[RunEntry], restored_ids: Set[str]
    ) -> list[str]:
        """The paths that must stay after a save. Warns once of each cause.

        Args:
            listing: The folder, with that save in it.
            further_on: Its checkpoints from further on in training than that save.
            restored_ids: The ids of the saves that the objects have been restored from.
        """
        first = self._at_first_look or set()
        others = [e for e in listing.own if _key(e) not in self._written and not e.alias]
        appeared = [entry for entry in others if _key(entry) not in first]
        early_and_ahead = first.intersection(map(_key, further_on))
        ahead = [entry for entry in others if _key(entry) in early_and_ahead]
        first_ids = {save_id for _, save_id in first} - {UNKNOWN_ID}
        if self._has_resumed or not restored_ids.isdisjoint(first_ids):
            ahead = []
        if appeared and not self._told_of_writer:
            self._told_of_writer = True
            warn(
                f"There is another writer in {listing.path}, or a volume or a copy has arrived "
                f"late: {_names(appeared)} appeared after this manager first looked. They are not "
                f"pruned. If they are the real run, stop this one. {_REMEDY}"
            )
        if ahead and not self._told_of_restore:
            self._told_of_restore = True
            warn(
                f"Saving to {listing.path} without having restored from it, though it "
                f"has {_names(ahead)}. They are not pruned while they are ahead. If the script "
                f"forgot to call restore_or_initialize(), stop it. {_REMEDY}"
            )
        return [entry.path for entry in (*appeared, *ahead)]


_REMEDY = (
    "Then move its new checkpoints away, since a restart resumes from whichever was saved last. "
    "Give each separate run a folder of its own."
)


def _key(entry: RunEntry) -> tuple[str, str]:
    return entry.name, entry.save_id


def _names(entries: list[RunEntry]) -> str:
    return listed([entry.name for entry in reversed(entries)], 3)
